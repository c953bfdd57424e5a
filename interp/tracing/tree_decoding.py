"""Decoding on the tree: prompts share prefixes, then each reply grows by a token a pass."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int64
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from interp.edits import Edit
from interp.layers import FINAL
from interp.tracing.decoding import Decoded, ReplyRequest, check_finite
from interp.tracing.kernels import Scoring, attention
from interp.tracing.mixers import Heads, KeyPositions, KeysAndValues, Recurrence, in_batch, stacked
from interp.tracing.packing import position_ids
from interp.tracing.run import Runner
from interp.tracing.sampling import Sampling, TokenChooser
from interp.tracing.tree_path import KeptState
from interp.tracing.visit import PassEdit, Visit

_GROWTH_TOKENS = 64


class _Replies:
    """The mixer of a batch of replies, each with one new token."""

    def __init__(self, kept: KeptState, device: torch.device) -> None:
        paths = [torch.from_numpy(path) for _, path in sorted(kept.paths.items())]
        nodes = pad_sequence(paths, batch_first=True)
        self._lengths = torch.tensor([len(path) for path in paths], device=device)
        self._longest = nodes.shape[1]
        self._kv_cache = {
            layer: KeysAndValues(*(x[nodes].transpose(1, 2).contiguous() for x in cached))
            for layer, cached in kept.memory.kv_cache.items()
        }
        """By layer, each [reply, head, token, d]."""
        self._states = {
            layer: stacked([by_node[int(path[-1])] for path in paths])
            for layer, by_node in kept.memory.states.items()
        }

    def attend(self, layer: int, q: Heads, k: Heads, v: Heads, scoring: Scoring) -> Heads:
        n_keys = self._longest + 1
        if self._kv_cache[layer].keys.shape[2] < n_keys:
            grown = (F.pad(x, (0, 0, 0, _GROWTH_TOKENS)) for x in self._kv_cache[layer])
            self._kv_cache[layer] = KeysAndValues(*grown)
        keys, values = (x[:, :, :n_keys] for x in self._kv_cache[layer])
        replies = torch.arange(len(q), device=q.device)
        positions = self._lengths.to(q.device)
        keys[replies, :, positions] = k
        values[replies, :, positions] = v
        distance = positions[:, None] - torch.arange(n_keys, device=q.device)
        visible = distance >= 0
        if scoring.window:
            visible &= distance < scoring.window
        mask = visible[:, None, None]
        attended = attention(q[:, :, None], keys, values, mask=mask, scoring=scoring, causal=False)
        return attended.output[:, :, 0]

    def all_keys(self, layer: int, k: Heads, v: Heads) -> KeysAndValues:
        by_reply = (x[:, :, : self._longest + 1].transpose(1, 2) for x in self._kv_cache[layer])
        return KeysAndValues(*(x.flatten(0, 1) for x in by_reply))

    def key_positions(self, rows: Int64[np.ndarray, " row"], window: int | None) -> KeyPositions:
        keys = np.arange(self._longest + 1)
        distance = self._lengths.cpu().numpy()[rows, None] - keys
        return in_batch((distance >= 0) & (distance < (window or len(keys))), rows)

    def recur(
        self, layer: int, x: Float[Tensor, "reply d_in"], step: Recurrence
    ) -> Float[Tensor, "reply ..."]:
        lengths = torch.ones_like(self._lengths, device=x.device)
        output, self._states[layer] = step(x[:, None], lengths, self._states[layer])
        return output[:, 0]

    def advance(self) -> None:
        self._lengths = self._lengths + 1
        self._longest += 1

    def keep_only(self, replies: list[int]) -> None:
        self._lengths = self._lengths[replies]
        for layer, cached in self._kv_cache.items():
            self._kv_cache[layer] = KeysAndValues(cached.keys[replies], cached.values[replies])
        for layer, state in self._states.items():
            self._states[layer] = tuple(part[replies] for part in state)


def decode_on_tree(
    runner: Runner,
    batch: Sequence[ReplyRequest],
    stop_tokens: Collection[int],
    sampling: Sampling | None,
) -> Iterator[Decoded]:
    """Yield each reply as it ends."""
    engine = runner.engine
    device = engine.twin.device
    kept = KeptState()
    prompts = runner.read([asked.prompt.request for asked in batch], [FINAL], kept=kept)
    final = torch.cat([rows[FINAL] for rows in prompts])
    mixer = _Replies(kept, device)
    del kept  # the mixer has its own copy, and both are large
    positions = _last_positions(runner, batch)
    going = [Decoded(index, []) for index in range(len(batch))]
    choose = TokenChooser(sampling, [asked.seed for asked in batch])
    while True:
        check_finite(final)
        tokens = choose(runner.logits(final), [reply.index for reply in going])
        unfinished = []
        for row, (reply, token) in enumerate(zip(going, tokens.tolist(), strict=True)):
            reply.token_ids.append(token)
            if token in stop_tokens or len(reply.token_ids) >= batch[reply.index].max_new_tokens:
                yield reply
            else:
                unfinished.append(row)
        if not unfinished:
            return
        if len(unfinished) < len(going):
            mixer.keep_only(unfinished)
            going = [going[row] for row in unfinished]
            tokens = tokens[unfinished]
            positions = positions[..., unfinished]
        positions = positions + 1
        edits = _step_edits([batch[reply.index].prompt.steering for reply in going])
        visit = Visit(len(going), [FINAL], torch.arange(len(going), device=device), edits)
        inputs = {"input_ids": tokens[None], "position_ids": positions, "use_cache": False}
        final = engine.trace(engine.decoder, {**inputs, "mixer": mixer}, visit)[FINAL]
        mixer.advance()


def _step_edits(by_reply: Sequence[Sequence[Edit]]) -> list[PassEdit]:
    """Each edit once, with all the replies that it acts on, in each reply's order."""
    rows: dict[tuple[int, Edit], list[int]] = defaultdict(list)
    for row, edits in enumerate(by_reply):
        for turn, edit in enumerate(edits):
            rows[turn, edit].append(row)
    return [
        PassEdit(
            edit, tokens=torch.tensor(edited), chosen=torch.zeros(len(edited), dtype=torch.int64)
        )
        for (_, edit), edited in sorted(rows.items(), key=lambda item: item[0][0])
    ]


def _last_positions(runner: Runner, batch: Sequence[ReplyRequest]) -> Tensor:
    """[*axis, 1, reply]. Under M-RoPE, text goes on from the largest position on any axis."""
    whole = [position_ids(runner.engine, asked.prompt.request.prompt) for asked in batch]
    return torch.from_numpy(np.stack([np.full(ids.shape[:-1], ids.max()) for ids in whole], -1))
