"""Greedy generation, whose replies `capture` can replay."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from tqdm.auto import tqdm

from interp.edits import Edit, Edits, check_ids, edits_for
from interp.encoding.prompts import Encoder
from interp.encoding.selection import place_edits
from interp.errors import OUT_OF_MEMORY, InputError, about
from interp.examples import Example, Reply
from interp.inputs import Inputs, read_examples
from interp.models.model import Model
from interp.tracing.decoding import decode
from interp.tracing.requests import Request, token_keys
from interp.tracing.run import Runner

_TURN_ENDS = ("<|im_end|>", "<end_of_turn>", "<|eot_id|>", "<end_of_utterance>")
_CPU_BATCH, _GPU_BATCH = 32, 64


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
    replied = replies(model, given, max_new_tokens=max_new_tokens, edits=edits)
    found = {e.id: e for e in tqdm(replied, "Generating", len(given), disable=not progress or None)}
    return [found[example.id] for example in given]


def replies(
    model: Model, examples: Sequence[Example], *, max_new_tokens: int, edits: Edits = None
) -> Iterator[Example]:
    """Each example with its reply, as soon as that has ended."""
    if max_new_tokens < 1:
        raise InputError(f"The token limit must be at least 1, not {max_new_tokens}.")
    check_ids(edits, {example.id for example in examples})
    encoder = Encoder(model)
    requests = [_request(encoder, example, edits) for example in examples]
    requests.sort(key=lambda request: token_keys(model, request).tobytes())
    runner, stop = Runner(encoder), _stop_tokens(model)
    context = getattr(model.text_config, "max_position_embeddings", None) or 2**31
    size = _CPU_BATCH if model.device.type == "cpu" else _GPU_BATCH
    while requests:
        batch, ended = requests[:size], set()
        limits = [min(max_new_tokens, context - len(request.prompt.ids)) for request in batch]
        own = [edits_for(edits, request.prompt.example.id) for request in batch]
        steering = [[edit for edit in found if _acts_on_new(edit)] for found in own]
        try:
            for index, ids in decode(runner, batch, steering, limits=limits, stop=stop):
                ended.add(index)
                reply = Reply(encoder.decode(ids), tuple(ids), finished=ids[-1] in stop)
                yield replace(batch[index].prompt.example, reply=reply)
        except torch.OutOfMemoryError:
            if size == 1:
                raise InputError(OUT_OF_MEMORY) from None
            size //= 2
        requests = [request for index, request in enumerate(requests) if index not in ended]


def _acts_on_new(edit: Edit) -> bool:
    return edit.regions is None and str(edit.tokens) in ("all", "response")


def _request(encoder: Encoder, example: Example, edits: Edits) -> Request:
    with about(example.title):
        if example.turns[-1]["role"] == "assistant":
            raise InputError("It ends with the assistant's turn, so there is nothing to reply to.")
        prompt = encoder.encode(replace(example, reply=None))
        encoder.check_length(len(prompt.ids) + 1)
        own = edits_for(edits, example.id)
        if any(e.vector.shape[-1:] not in ((), (encoder.model.d_model,)) for e in own) or any(
            _acts_on_new(edit) and edit.vector.ndim == 2 for edit in own
        ):
            raise InputError("An edit on new tokens takes one vector of the model's width.")
        now = [e for e in own if e.regions is not None or str(e.tokens) != "response"]
        return Request(prompt, np.array([len(prompt.ids) - 1]), place_edits(encoder, prompt, now))


def _stop_tokens(model: Model) -> set[int]:
    """Checkpoints name the end of a turn in different places, and some in none."""
    added = model.tokenizer.get_added_vocab()
    named: Iterable[int | list[int] | None] = (
        model.loaded().generation_config.eos_token_id,
        getattr(model.text_config, "eos_token_id", None),
        model.tokenizer.eos_token_id,
        [added[token] for token in _TURN_ENDS if token in added],
    )
    return {int(id) for ids in named if ids is not None for id in np.atleast_1d(ids)}
