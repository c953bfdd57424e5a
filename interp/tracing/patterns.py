"""A twin's attention. Rows whose pattern is read or edited are computed again, on their own.

The fast kernel gives no weights, and the model's eager function would form a square matrix. So
that function is given only the chosen queries.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int64
from torch import Tensor, nn

from interp.changes import Cut
from interp.layers import PATTERN, Tap
from interp.models.inner_values import HeadsFirst, InsideAttention, TokensFirst
from interp.tracing.activations import concatenated
from interp.tracing.kernels import Scoring
from interp.tracing.mixers import UNSEEN, Heads, KeyPositions, Mixer, in_batch
from interp.tracing.visit import PassEdit, Visit

_Rows = Int64[np.ndarray, " row"]
_Weights = Float[Tensor, "row head key"]
_WEIGHTS_AT_ONCE = 2**23
_MAX_ROWS = 128
"""Rows go together with the keys of all their sequences, so few take few."""
_KNOWN_OPTIONS = {
    "scaling",
    "sliding_window",
    "softcap",
    "s_aux",
    "dropout",
    "position_ids",
    "use_cache",
}
_KNOWN_OPTIONS |= {
    "output_attentions",
    "output_router_logits",
    "output_hidden_states",
    "return_dict",
}


class Attention:
    def __init__(self, blocks: nn.ModuleList, window_of: Callable[[int], int | None]) -> None:
        """It takes over in these blocks of a twin."""
        self._window_of = window_of
        self._visit: Visit | None = None
        for layer, block in enumerate(blocks):
            for part in block.modules():
                if isinstance(part, InsideAttention):
                    part.attend = partial(self._attend, layer)

    @contextmanager
    def serving(self, visit: Visit) -> Iterator[None]:
        self._visit = visit
        try:
            yield
        finally:
            self._visit = None

    def _attend(
        self,
        layer: int,
        module: Any,
        q: HeadsFirst,
        k: HeadsFirst,
        v: HeadsFirst,
        attention_mask: Tensor | None,
        *,
        mixer: Mixer | None = None,
        **options: Any,
    ) -> tuple[TokensFirst, _Weights | None]:
        inside: InsideAttention = module.inside
        window = options.get("sliding_window") or self._window_of(layer)
        if mixer:
            scoring = _scoring(attention_mask, options | {"sliding_window": window})
            output = mixer.attend(layer, _by_token(q), _by_token(k), _by_token(v), scoring)[None]
        else:
            output, _ = inside.stock(module, q, k, v, attention_mask, **options)
        visit = self._visit
        tap = Tap(PATTERN, layer)
        if visit is None or not (tap in visit.taps or tap in visit.edits_at):
            return output, None

        keys, values = map(_by_token, (k, v))
        is_causal = options.get("is_causal") or getattr(module, "is_causal", True)
        positions_for = partial(_positions_in_batch, attention_mask, is_causal, k.shape[2])
        if mixer:
            keys, values = mixer.all_keys(layer, keys, values)
            positions_for = partial(mixer.key_positions, window=window)
        eager = partial(inside.eager, module, **options)
        cuts = visit.edits_at.get(tap, [])
        rows = _ChosenRows(eager, _by_token(q), keys, values, positions_for, cuts)
        output = rows.with_cuts(output.flatten(0, 1)).view(output.shape)
        return output, rows.patterns(visit.rows.cpu().numpy()) if tap in visit.taps else None


@dataclass(frozen=True)
class _ChosenRows:
    """Attention of any of a pass's tokens over all of its keys."""

    eager: Callable[..., tuple[TokensFirst, Tensor | None]]
    queries: Heads
    keys: Heads
    values: Heads
    positions_for: Callable[[_Rows], KeyPositions]
    cuts: Sequence[PassEdit]

    def with_cuts(self, output: Heads) -> Heads:
        if not self.cuts:
            return output
        output = output.clone()
        for rows in self._pieces(np.unique(np.concatenate([cut.tokens for cut in self.cuts]))):
            output[rows] = self._attend(rows, self.positions_for(rows))[0].to(output.dtype)
        return output

    def patterns(self, rows: _Rows) -> _Weights:
        """With keys by their position in each row's own sequence."""
        parts = [self.queries.new_zeros(0, self.queries.shape[1], 1, dtype=torch.float32)]
        for piece in self._pieces(rows):
            seen = self.positions_for(piece)
            _, weights = self._attend(piece, seen)
            positions = seen.positions
            row, key = np.nonzero(positions != UNSEEN)
            parts.append(weights.new_zeros(*weights.shape[:2], positions.max() + 1))
            parts[-1][row, :, positions[row, key]] = weights[row, :, key]
        tap = Tap(PATTERN, 0)
        return concatenated([{tap: part} for part in parts])[tap]

    @cached_property
    def _cuts_of(self) -> dict[int, list[int]]:
        """For each token, by their numbers."""
        numbers = defaultdict(list)
        for number, cut in enumerate(self.cuts):
            for token in cut.tokens.tolist():
                numbers[token].append(number)
        return numbers

    def _pieces(self, rows: _Rows) -> Iterator[_Rows]:
        n_rows = np.clip(_WEIGHTS_AT_ONCE // (self.queries.shape[1] * len(self.keys)), 1, _MAX_ROWS)
        return (rows[start : start + n_rows] for start in range(0, len(rows), n_rows))

    def _attend(self, rows: _Rows, seen: KeyPositions) -> tuple[Heads, _Weights]:
        visible = torch.from_numpy(self._visible(rows, seen.positions)).to(self.keys.device)
        mask = torch.where(visible, 0.0, torch.finfo(torch.float32).min)
        chosen = (self.queries[rows], self.keys[seen.keys], self.values[seen.keys])
        output, weights = self.eager(*(x.float().transpose(0, 1)[None] for x in (*chosen, mask)))
        assert weights is not None
        # A query that is cut off from every key would otherwise attend to all of them alike.
        sees_any = visible.any(-1, keepdim=True)
        return output[0] * sees_any, weights[0].transpose(0, 1) * sees_any

    def _visible(
        self, rows: _Rows, positions: Int64[np.ndarray, "row key"]
    ) -> Bool[np.ndarray, "row head key"]:
        """The axis of heads has length 1 if they are all treated alike."""
        cuts = [self.cuts[n] for n in {n for row in rows.tolist() for n in self._cuts_of[row]}]
        by_head = any(cut.edit.heads is not None for cut in cuts)
        visible = (positions != UNSEEN)[:, None].repeat(self.queries.shape[1] if by_head else 1, 1)
        for cut in cuts:
            assert isinstance(cut.edit.change, Cut)
            chosen = np.flatnonzero(np.isin(rows, cut.tokens))
            heads = (
                np.arange(visible.shape[1]) if cut.edit.heads is None else np.array(cut.edit.heads)
            )
            is_cut = np.isin(positions[chosen], cut.edit.change.positions or [])
            visible[np.ix_(chosen, heads)] &= ~is_cut[:, None]
        return np.asarray(visible)


def _scoring(mask: Tensor | None, options: Mapping[str, Any]) -> Scoring:
    """What the tree does not know of, it does not run without."""
    given = {name for name, value in options.items() if value is not None}
    if mask is not None:
        given.add("a mask of its own")
    if unknown := given - _KNOWN_OPTIONS:
        raise NotImplementedError(f"its attention takes {', '.join(sorted(unknown))}")
    return Scoring(*map(options.get, ("scaling", "sliding_window", "softcap", "s_aux")))


def _by_token(x: HeadsFirst) -> Heads:
    return x.transpose(1, 2).flatten(0, 1)


def _positions_in_batch(
    mask: Float[Tensor, "batch 1 query key"] | None, is_causal: bool, length: int, rows: _Rows
) -> KeyPositions:
    """On the plain path. `is_causal` counts only where there is no mask."""
    line, query = np.divmod(rows, length)
    if mask is None:
        return in_batch((np.arange(length) <= query[:, None]) | (not is_causal), line)
    of_rows = mask[line % len(mask), 0, query, :length].cpu()
    return in_batch((of_rows if mask.dtype == torch.bool else of_rows == 0).numpy(), line)
