"""Greedy generation, whose replies `capture` can replay."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from tqdm.auto import tqdm

from interp.edits import Edit, Edits, check_ids, edits_for
from interp.encoding.encoder import Encoder
from interp.encoding.selection import check_edit
from interp.errors import OUT_OF_MEMORY, InputError, about
from interp.examples import Example, Reply
from interp.inputs import Inputs, read_examples
from interp.models.model import Model
from interp.tracing.decoding import ReplyRequest, decode_plain
from interp.tracing.requests import make_requests, token_keys
from interp.tracing.run import Runner
from interp.tracing.tree_decoding import decode_on_tree

_TURN_ENDS = ("<|im_end|>", "<end_of_turn>", "<|eot_id|>", "<end_of_utterance>")
_CPU_BATCH = 32
_GPU_BATCH = 64


def generate(
    model: Model,
    examples: Inputs,
    *,
    max_new_tokens: int = 2048,
    edits: Edits = None,
    progress: bool = True,
) -> list[Example]:
    """The examples, in order, each with its `reply`.

    Decoding is greedy, whatever the checkpoint's generation settings say. Edits on the tokens
    "all" or "response" also act on every new token.
    """
    given = read_examples(examples)
    as_they_end = replies(model, given, max_new_tokens=max_new_tokens, edits=edits)
    bar = tqdm(as_they_end, "Generating", len(given), disable=None if progress else True)
    by_id = {example.id: example for example in bar}
    return [by_id[example.id] for example in given]


def replies(
    model: Model, examples: Sequence[Example], *, max_new_tokens: int, edits: Edits = None
) -> Iterator[Example]:
    """Each example with its reply, as soon as that has ended."""
    if max_new_tokens < 1:
        raise InputError(f"The token limit must be at least 1, not {max_new_tokens}.")
    check_ids(edits, {example.id for example in examples})
    encoder = Encoder(model)
    waiting = _reply_requests(encoder, examples, edits, max_new_tokens)
    waiting.sort(key=lambda asked: token_keys(model.architecture, asked.request).tobytes())
    runner = Runner(encoder)
    decode = decode_on_tree if runner.engine.on_tree else decode_plain
    stop_tokens = _stop_tokens(model)
    batch_size = _CPU_BATCH if model.device.type == "cpu" else _GPU_BATCH
    while waiting:
        batch = waiting[:batch_size]
        ended = set()
        try:
            for decoded in decode(runner, batch, stop_tokens):
                ended.add(decoded.index)
                ids = decoded.token_ids
                reply = Reply(encoder.decode(ids), tuple(ids), finished=ids[-1] in stop_tokens)
                yield replace(batch[decoded.index].request.prompt.example, reply=reply)
        except torch.OutOfMemoryError:
            if batch_size == 1:
                raise InputError(OUT_OF_MEMORY) from None
            batch_size //= 2
        waiting = [asked for index, asked in enumerate(waiting) if index not in ended]


def _reply_requests(
    encoder: Encoder, examples: Sequence[Example], edits: Edits, max_new_tokens: int
) -> list[ReplyRequest]:
    architecture = encoder.model.architecture
    on_prompt = {}
    for example in examples:
        with about(example.title):
            if example.turns[-1]["role"] == "assistant":
                raise InputError(
                    "It ends with the assistant's turn, so there is nothing to reply to."
                )
        on_prompt[example.id] = [e for e in edits_for(edits, example.id) if _name(e) != "response"]
    unanswered = [replace(example, reply=None) for example in examples]
    asked = []
    for request in make_requests(encoder, unanswered, tokens="last", edits=on_prompt):
        example = request.prompt.example
        n_tokens = len(request.prompt.ids)
        steering = [e for e in edits_for(edits, example.id) if _name(e) in ("all", "response")]
        with about(example.title):
            encoder.check_length(n_tokens + 1)
            if any(check_edit(architecture, edit) is not None for edit in steering):
                raise InputError("An edit on new tokens takes one row, which serves for them all.")
        room = architecture.max_tokens - n_tokens if architecture.max_tokens else max_new_tokens
        asked.append(ReplyRequest(request, steering, min(max_new_tokens, room)))
    return asked


def _name(edit: Edit) -> str | None:
    """The name of the selection that it acts on, if it has one."""
    return edit.tokens if edit.regions is None and isinstance(edit.tokens, str) else None


def _stop_tokens(model: Model) -> set[int]:
    """Checkpoints name the end of a turn in different places, and some in none."""
    added = model.tokenizer.get_added_vocab()
    named = (
        model.loaded().generation_config.eos_token_id,
        model.architecture.eos_token_ids,
        model.tokenizer.eos_token_id,
        [added[token] for token in _TURN_ENDS if token in added],
    )
    return {int(id) for ids in named if ids is not None for id in np.atleast_1d(ids)}
