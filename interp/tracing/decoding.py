"""Greedy decoding: prompts run as a tree, then every reply grows by one token a pass."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import GenerationConfig

from interp.edits import Edit
from interp.errors import InputError
from interp.layers import FINAL
from interp.tracing.engine import Visit
from interp.tracing.kernels import attention
from interp.tracing.packing import position_ids
from interp.tracing.requests import Request
from interp.tracing.run import Kept, Runner
from interp.tracing.tree import Recurrence
from interp.tracing.unshared import stock_inputs

_GROWTH = 64


class _Replies:
    """The state of a batch of replies, a row each. It mixes tokens as a `Tree` does."""

    def __init__(self, kept: Kept, device: torch.device) -> None:
        paths = [torch.from_numpy(path) for _, path in sorted(kept.paths.items())]
        self.lengths = torch.tensor([len(path) for path in paths], device=device)
        self.width = max(map(len, paths))
        nodes = torch.nn.utils.rnn.pad_sequence(paths, batch_first=True)
        self.attention = {
            layer: [part[nodes].transpose(1, 2).contiguous() for part in pair]
            for layer, pair in kept.memory.attention.items()
        }
        self.states = {
            layer: tuple(map(torch.stack, zip(*(at[int(p[-1])] for p in paths), strict=True)))
            for layer, at in kept.memory.states.items()
        }

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None
    ) -> Tensor:
        if self.attention[layer][0].shape[2] <= self.width:
            self.attention[layer] = [F.pad(x, (0, 0, 0, _GROWTH)) for x in self.attention[layer]]
        keys, values = (x[:, :, : self.width + 1] for x in self.attention[layer])
        rows, own = torch.arange(len(q), device=q.device), self.lengths.to(q.device)
        keys[rows, :, own], values[rows, :, own] = k, v
        behind = own[:, None] - torch.arange(self.width + 1, device=q.device)
        mask = (behind >= 0) & (behind < window) if window else behind >= 0
        q, mask = q[:, :, None], mask[:, None, None]
        return attention(q, keys, values, mask=mask, scale=scale, causal=False)[:, :, 0]

    def recur(self, layer: int, x: Tensor, step: Recurrence) -> Tensor:
        lengths = torch.ones_like(self.lengths, device=x.device)
        output, self.states[layer] = step(x[:, None], lengths, self.states[layer])
        return output[:, 0]

    def advance(self) -> None:
        self.lengths, self.width = self.lengths + 1, self.width + 1

    def keep(self, rows: list[int]) -> None:
        self.lengths = self.lengths[rows]
        self.attention = {at: [x[rows] for x in pair] for at, pair in self.attention.items()}
        self.states = {at: tuple(x[rows] for x in state) for at, state in self.states.items()}


def decode(
    runner: Runner,
    requests: Sequence[Request],
    steering: Sequence[Sequence[Edit]],
    *,
    limits: Sequence[int],
    stop: set[int],
) -> Iterator[tuple[int, list[int]]]:
    """Yield each request's new tokens as its reply ends. `steering` acts on every new token."""
    model, engine = runner.model, runner.engine
    if not engine.branches:
        if any(request.edits for request in requests) or any(steering):
            raise InputError(f"Generating with edits is not supported for {model.name}.")
        for index, (request, limit) in enumerate(zip(requests, limits, strict=True)):
            yield index, _stock(runner, request, limit, stop)
        return
    kept = Kept()
    final = torch.cat([rows[0] for rows in runner.read(requests, FINAL, kept=kept)])
    state = _Replies(kept, model.device)
    del kept
    last = [position_ids(model, engine, request.prompt) for request in requests]
    places = torch.from_numpy(np.stack([np.full(at.shape[:-1], at.max()) for at in last], -1))
    replies: dict[int, list[int]] = {index: [] for index in range(len(requests))}
    while True:
        if not final.isfinite().all():
            raise InputError("The activations are not finite. Use float32 or bfloat16.")
        tokens, going = engine.logits(final).argmax(-1), []
        for row, (index, token) in enumerate(zip(list(replies), tokens.tolist(), strict=True)):
            replies[index].append(token)
            if token in stop or len(replies[index]) >= limits[index]:
                yield index, replies.pop(index)
            else:
                going.append(row)
        if not going:
            return
        if len(going) < len(tokens):
            state.keep(going)
            tokens, places = tokens[going], places[..., going]
        places, rows = places + 1, torch.arange(len(going))
        changes = [(e, rows[[row]], rows[:1]) for row, i in enumerate(replies) for e in steering[i]]
        inputs = {"input_ids": tokens[None], "position_ids": places, "use_cache": False}
        visit = Visit(FINAL, rows.to(model.device), changes)
        final = engine.trace(engine.decoder, {**inputs, "mixer": state}, visit)[0]
        state.advance()


def _stock(runner: Runner, request: Request, limit: int, stop: set[int]) -> list[int]:
    twin: Any = runner.engine.twin
    # The checkpoint's own settings, a repetition penalty above all, would not be greedy.
    twin.generation_config = GenerationConfig(
        do_sample=False, max_new_tokens=limit, eos_token_id=sorted(stop) or None, pad_token_id=0
    )
    inputs = stock_inputs(runner.encoder, [request.prompt])
    output = twin.generate(**{name: value.to(twin.device) for name, value in inputs.items()})
    return list(output[0, len(request.prompt.ids) :].tolist())
