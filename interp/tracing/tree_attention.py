"""Softmax attention on a stretch of the prefix tree, as a few padded batches."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Float, Int64
from torch import Tensor

from interp.encoding.prompts import Positions
from interp.tracing.kernels import Scoring, attention
from interp.tracing.mixers import Heads, on_device, padded, size_class
from interp.tracing.plan import Branch, Nodes

_N_QUERIES = 48


@dataclass(frozen=True)
class _Group:
    """A few neighbouring branches, which attend over all that any of them sees."""

    branches: list[Branch]
    queries: Nodes
    keys: Nodes
    causal: bool
    """The queries are the keys, in one line, so the kernel needs no mask."""


@dataclass(frozen=True)
class _Batch:
    """Groups of like size, as rows of the pass's queries and of its keys."""

    queries: Int64[Tensor, "group query"]
    keys: Int64[Tensor, "group key"]
    mask: Bool[Tensor, "group 1 query key"] | None


class TreeAttention:
    def __init__(
        self,
        branches: Sequence[Branch],
        key_nodes: Nodes,
        horizons: Mapping[int, Positions],
        window: int | None,
        device: torch.device,
    ) -> None:
        """The queries will be the branches' new tokens, and the keys those of `key_nodes`."""
        self._horizons = horizons
        self._window = window
        alike: dict[tuple[bool, int, int], list[_Group]] = defaultdict(list)
        for group in map(self._group, _neighbours(branches)):
            sizes = size_class(len(group.queries)), size_class(len(group.keys))
            alike[group.causal, *sizes].append(group)

        first_node = branches[0].new[0]
        output_rows = np.empty(branches[-1].new[-1] + 1 - first_node, np.int64)
        n_outputs = 0
        self._batches: list[_Batch] = []
        for groups in alike.values():
            # A causal group also has queries before the pass. Any row will do: they are not used.
            queries = padded([np.maximum(group.queries - first_node, 0) for group in groups])
            keys = padded([key_nodes.searchsorted(group.keys) for group in groups])
            for group in groups:
                new = np.concatenate([branch.new for branch in group.branches])
                output_rows[new - first_node] = n_outputs + group.queries.searchsorted(new)
                n_outputs += queries.shape[1]
            mask = None
            if not groups[0].causal:
                masks = [self._mask(group, queries.shape[1], keys.shape[1]) for group in groups]
                mask = on_device(np.stack(masks)[:, None], device)
            self._batches.append(_Batch(on_device(queries, device), on_device(keys, device), mask))
        self._output_rows = on_device(output_rows, device)

    def __call__(self, q: Heads, k: Heads, v: Heads, scoring: Scoring) -> Heads:
        outputs = []
        for batch in self._batches:
            output = attention(
                _gathered(q, batch.queries),
                _gathered(k, batch.keys),
                _gathered(v, batch.keys),
                mask=batch.mask,
                scoring=scoring,
                causal=batch.mask is None,
            )
            outputs.append(output.transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs).index_select(0, self._output_rows)

    def _group(self, branches: list[Branch]) -> _Group:
        first = branches[0]
        fits_window = not self._window or len(first.path) <= self._window
        is_one_line = len(branches) == 1 and first.index not in self._horizons and fits_window
        # The causal kernel is faster, but repeats the queries of the prefix, so that must be short.
        if is_one_line and first.start <= len(first.new):
            return _Group(branches, first.path, first.path, causal=True)
        queries = np.concatenate([branch.new for branch in branches])
        keys = np.unique(np.concatenate([branch.path for branch in branches]))
        return _Group(branches, queries, keys, causal=False)

    def _mask(self, group: _Group, n_queries: int, n_keys: int) -> Bool[np.ndarray, "query key"]:
        mask = np.zeros((n_queries, n_keys), bool)
        row = 0
        for branch in group.branches:
            queries = np.arange(branch.start, len(branch.path))
            visible = visible_keys(branch, queries, self._horizons, self._window)
            mask[row : row + len(visible), group.keys.searchsorted(branch.path)] = visible
            row += len(visible)
        mask[row:, 0] = True  # a padding query that saw nothing would be NaN
        return mask


def visible_keys(
    branch: Branch, queries: Positions, horizons: Mapping[int, Positions], window: int | None
) -> Bool[np.ndarray, "query key"]:
    """Queries and keys are positions in the branch's sequence."""
    keys = np.arange(len(branch.path))
    visible = keys <= horizons.get(branch.index, keys)[queries, None]
    if window:
        visible &= keys > queries[:, None] - window
    return np.asarray(visible)


def _neighbours(branches: Sequence[Branch]) -> Iterator[list[Branch]]:
    """Runs of branches with a few dozen new tokens between them."""
    run: list[Branch] = []
    n_queries = 0
    for branch in branches:
        # Each run copies its prefix, so after a long prefix runs are made longer.
        if run and n_queries + len(branch.new) > max(_N_QUERIES, branch.start // 4):
            yield run
            run = []
            n_queries = 0
        run.append(branch)
        n_queries += len(branch.new)
    yield run


def _gathered(x: Heads, rows: Int64[Tensor, "group token"]) -> Float[Tensor, "group head token d"]:
    return x.index_select(0, rows.flatten()).unflatten(0, rows.shape).transpose(1, 2)
