"""Which tokens an answer is: with a space before it or without, as the model would write it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Int

from interp.edits import Edits, check_ids
from interp.encoding.encoder import Encoder
from interp.encoding.prompts import Prompt
from interp.errors import InputError, about
from interp.examples import Example
from interp.inference.choices import Answer, Answers, answers_of
from interp.tracing.continuations import OpenPrompt, open_prompts

TokenIds = tuple[int, ...]
Spelling = tuple[TokenIds, ...]
"""The tokens of each answer."""
_CONTEXT_CHARACTERS = 64


@dataclass(frozen=True, eq=False)
class Question:
    prompt: OpenPrompt
    answers: Sequence[Answer]
    spellings: Sequence[Spelling]
    """Without a space before the answers and with one, unless those are the same."""

    def spelt(self, index: int) -> "Question":
        return replace(self, spellings=[self.spellings[index]])


def make_questions(
    encoder: Encoder, examples: Sequence[Example], answers: Answers, edits: Edits = None
) -> list[Question]:
    check_ids(edits, {example.id for example in examples})
    speller = _Speller(encoder)
    questions = []
    for prompt in open_prompts(encoder, examples, edits):
        with about(prompt.example.title):
            check_open(encoder, prompt.request.prompt)
            its_answers = answers_of(prompt.example, answers)
            spellings = speller.spellings(prompt.request.prompt, its_answers)
            longest = max(len(tokens) for spelling in spellings for tokens in spelling)
            encoder.check_length(len(prompt.request.prompt.ids) + longest - 1)
        questions.append(Question(prompt, its_answers, spellings))
    return questions


def first_token_spellings(
    encoder: Encoder, prompt: Prompt, words: Sequence[Answer]
) -> Int[np.ndarray, "word spelling"]:
    return np.array(
        [[tokens[0] for tokens in x] for x in _Speller(encoder).spellings(prompt, words)]
    ).T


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


def cautions(questions: Sequence[Question]) -> Iterator[str]:
    """Sentences on prompts that may not end where the user thinks."""
    n_replies = sum(question.prompt.example.reply is not None for question in questions)
    if n_replies:
        yield f"{n_replies:,} examples have an unfinished reply, and are scored after it."
    n_spaces = sum(_ending(q.prompt.request.prompt).endswith(" ") for q in questions)
    if n_spaces:
        yield (
            f"{n_spaces:,} of {len(questions):,} prompts end with a space. Most models write that "
            "as part of the next word, and find words unlikely after it: consider removing it."
        )


def _ending(prompt: Prompt) -> str:
    reply = prompt.example.reply
    text = prompt.text + reply.text if reply else prompt.text
    return text[-_CONTEXT_CHARACTERS:]


class _Speller:
    """Prompts that end alike, as those of one template do, have their answers tokenized once."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._known: dict[tuple[str, str], TokenIds] = {}

    def spellings(self, prompt: Prompt, answers: Sequence[Answer]) -> list[Spelling]:
        """Token ids, and text that starts with a space, are the same in each."""
        ending = _ending(prompt)
        versions = [[_spaced(answer, space) for answer in answers] for space in ("", " ")]
        self._tokenize(ending, {a for version in versions for a in version if isinstance(a, str)})
        spellings = [tuple(self._token_ids(ending, a) for a in version) for version in versions]
        return list(dict.fromkeys(spellings))

    def _token_ids(self, ending: str, answer: Answer) -> TokenIds:
        if not isinstance(answer, str):
            ids = tuple(np.reshape(answer, -1).tolist())
            self._encoder.check_token_ids(ids)
            return ids
        if (ending, answer) not in self._known:
            raise InputError(f"The answer {answer!r} has no tokens.")
        return self._known[ending, answer]

    def _tokenize(self, ending: str, texts: set[str]) -> None:
        # The prompt's tokens are fixed. An answer that would merge with the last of them is taken
        # as it is after a line break, where tokenizers start afresh and add no space of their own.
        for context in (ending, "\n", ""):
            lacking = [text for text in texts if (ending, text) not in self._known]
            if not lacking:
                return
            joined = [context, *(context + text for text in lacking)]
            before, *wholes = self._encoder.model.tokenizer(
                joined, add_special_tokens=False, return_attention_mask=False, verbose=False
            )["input_ids"]
            for text, whole in zip(lacking, wholes, strict=True):
                if whole[: len(before)] == before and len(whole) > len(before):
                    self._encoder.check_known(text, whole[len(before) :])
                    self._known[ending, text] = tuple(whole[len(before) :])


def _spaced(answer: Answer, space: str) -> Answer:
    return space + answer if isinstance(answer, str) and not answer[0].isspace() else answer
