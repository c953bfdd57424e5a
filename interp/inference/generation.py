"""Greedy generation, whose replies `capture` can replay."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from tqdm.auto import tqdm

from interp.arguments import checked
from interp.edits import Edit, Edits, check_ids, edits_for
from interp.encoding.encoder import Encoder
from interp.encoding.selection import check_edit
from interp.errors import OUT_OF_MEMORY, InputError, about
from interp.examples import Example, Reply
from interp.inputs import Inputs, read_examples
from interp.layers import as_slice
from interp.models.hardware import is_out_of_memory
from interp.models.model import Model
from interp.tracing.decoding import ReplyRequest, decode_plain
from interp.tracing.requests import make_requests, token_keys
from interp.tracing.run import Runner
from interp.tracing.tree_decoding import decode_on_tree

_TURN_ENDS = ("<|im_end|>", "<end_of_turn>", "<|eot_id|>", "<end_of_utterance>")
_CPU_BATCH = 32
_GPU_BATCH = 64


@checked()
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
    "all" or "response" also act on every new token, and so on the choice of each one.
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
    runner.check_sites({edit.site for e in examples for edit in edits_for(edits, e.id)})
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
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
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
                    "It ends with the assistant's turn, so there is nothing to reply to. "
                    "To have the model continue that text, give it as prefill."
                )
            if any(_name(edit) == "assistant" for edit in edits_for(edits, example.id)):
                raise InputError("In `generate`, edit the tokens 'response', not 'assistant'.")
        on_prompt[example.id] = [
            # The reply's first token is predicted from the prompt's last.
            replace(edit, tokens="last") if _name(edit) == "response" else edit
            for edit in edits_for(edits, example.id)
        ]
    unanswered = [replace(example, reply=None) for example in examples]
    asked = []
    for request in make_requests(encoder, unanswered, tokens="last", edits=on_prompt):
        example = request.prompt.example
        n_tokens = len(request.prompt.ids)
        steering = [e for e in edits_for(edits, example.id) if _acts_on_new_tokens(e)]
        with about(example.title):
            encoder.check_length(n_tokens + 1)
            if any(check_edit(architecture, edit) is not None for edit in steering):
                raise InputError("An edit on new tokens takes one row, which serves for them all.")
        room = architecture.max_tokens - n_tokens if architecture.max_tokens else max_new_tokens
        asked.append(ReplyRequest(request, steering, min(max_new_tokens, room)))
    return asked


def _acts_on_new_tokens(edit: Edit) -> bool:
    """Whether it would when `capture` replays the reply."""
    stretch = as_slice(edit.tokens) if edit.regions is None else None
    if stretch is None:
        return _name(edit) in ("all", "response")
    if stretch.stop is not None or (stretch.start or 0) < 0:
        return False
    if stretch.step not in (None, 1):
        raise InputError("An edit in `generate` cannot act on every few tokens of a reply.")
    return True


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
