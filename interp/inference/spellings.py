"""Which tokens an answer is: with a space before it or without, as the model would write it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from interp.encoding.encoder import Encoder
from interp.encoding.prompts import Prompt
from interp.errors import InputError, about
from interp.layers import FINAL
from interp.tracing.requests import Request
from interp.tracing.run import Runner

Answer = str | int | Sequence[int]
"""Text, or token ids."""
TokenIds = tuple[int, ...]
Spelling = tuple[TokenIds, ...]
"""The tokens of each answer."""
_CONTEXT_CHARACTERS = 200
_PROMPTS_AT_ONCE = 1024


def possible_spellings(
    encoder: Encoder, prompt: Prompt, answers: Sequence[Answer]
) -> list[Spelling]:
    """Without and with a space. Token ids, and text that starts with a space, are as given."""
    with about(prompt.example.title):
        check_open(encoder, prompt)
        spellings = [
            tuple(_token_ids(encoder, prompt, answer, space) for answer in answers)
            for space in ("", " ")
        ]
    return list(dict.fromkeys(spellings))


def check_open(encoder: Encoder, prompt: Prompt) -> None:
    """Refuse a prompt after which the model would not be answering."""
    if prompt.example.reply and prompt.example.reply.finished:
        raise InputError(
            "It has a finished reply, so the next token would follow the end of that turn. Give "
            "the example without it, or the beginning of the reply as prefill."
        )
    if encoder.ends_with_closed_turn(prompt):
        raise InputError(
            "It ends with the assistant's turn, which the chat template closes, so the next token "
            "would follow the end of that turn. Give that text as prefill, which is left open."
        )


def likeliest_spellings(
    runner: Runner, prompts: Sequence[Prompt], candidates: Sequence[Sequence[Spelling]]
) -> list[dict[Spelling, float]]:
    """For each prompt, the log of each spelling's total probability under the unedited model.

    A spelling that has no rival gets 0, without a pass.
    """
    scores = [dict.fromkeys(spellings, 0.0) for spellings in candidates]
    undecided = [index for index, spellings in enumerate(candidates) if len(spellings) > 1]
    for start in range(0, len(undecided), _PROMPTS_AT_ONCE):
        asked = {
            index: {answer for spelling in candidates[index] for answer in spelling}
            for index in undecided[start : start + _PROMPTS_AT_ONCE]
        }
        logprobs = _logprobs(runner, prompts, asked)
        for index in asked:
            for spelling in candidates[index]:
                parts = [logprobs[index, answer] for answer in spelling]
                scores[index][spelling] = float(np.logaddexp.reduce(parts))
    return scores


def _logprobs(
    runner: Runner, prompts: Sequence[Prompt], asked: dict[int, set[TokenIds]]
) -> dict[tuple[int, TokenIds], float]:
    """The summed log-probability of each answer to each prompt, by the prompt's number."""
    # An answer's last token need not run, so answers of one token all share one request.
    runs = sorted({(index, answer[:-1]) for index, answers in asked.items() for answer in answers})
    requests = []
    for index, begun in runs:
        prompt = prompts[index]
        ids = np.concatenate([prompt.ids, np.array(begun, np.int64)])
        with about(prompt.example.title):
            runner.encoder.check_length(len(ids))
        requests.append(Request(replace(prompt, ids=ids), np.arange(len(prompt.ids) - 1, len(ids))))
    logprobs = {}
    for (index, begun), rows in zip(runs, runner.read(requests, [FINAL]), strict=True):
        by_step = runner.logits(rows[FINAL]).log_softmax(-1)
        for answer in asked[index]:
            if answer[:-1] == begun:
                steps = by_step[torch.arange(len(answer)), list(answer)]
                logprobs[index, answer] = float(steps.sum())
    return logprobs


def _token_ids(encoder: Encoder, prompt: Prompt, answer: Answer, space: str) -> TokenIds:
    if not isinstance(answer, str):
        ids = tuple(np.reshape(answer, -1).tolist())
        encoder.check_token_ids(ids)
        return ids
    text = answer if answer[0].isspace() else space + answer
    tokenizer = encoder.model.tokenizer
    # The prompt's tokens are fixed. An answer that would merge with the last of them is taken as
    # it is after a line break, where tokenizers start afresh and add no space of their own.
    for context in (prompt.text[-_CONTEXT_CHARACTERS:], "\n", ""):
        before, after = tokenizer([context, context + text], add_special_tokens=False)["input_ids"]
        if after[: len(before)] == before and len(after) > len(before):
            return tuple(after[len(before) :])
    raise InputError(f"The answer {answer!r} has no tokens.")
