"""One pass over a stretch of the prefix tree, packed into a single row.

Everything in a block but attention and recurrence treats tokens one by one, so it runs on the
packed row as it is. Those two call `attend` and `recur`, which give each token its own ancestors.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from math import ceil, log

import numpy as np
import torch
from torch import Tensor

from interp.tracing.kernels import attention
from interp.tracing.plan import Branch

State = tuple[Tensor, ...]
Recurrence = Callable[[Tensor, Tensor, State | None], tuple[Tensor, State]]
"""(inputs [row, token, d], lengths [row], state before) -> (outputs, state after)."""
_N_QUERIES = 48


@dataclass
class Memory:
    """What earlier passes leave for later ones."""

    nodes: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    attention: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """By layer: keys and values [node, head, d]."""
    states: dict[int, dict[int, State]] = field(default_factory=dict)
    """By layer and node: the recurrent state just after that node."""


@dataclass(frozen=True)
class _Window:
    """Attention for a few neighbouring branches, over all that any of them sees."""

    branches: list[Branch]
    queries: np.ndarray
    keys: np.ndarray
    causal: bool
    """The queries are the keys, in one line, so the kernel needs no mask."""


class Tree:
    def __init__(
        self,
        branches: list[Branch],
        before: Memory,
        *,
        keep: np.ndarray,
        forks: set[int],
        horizons: dict[int, np.ndarray],
    ) -> None:
        """`keep` is the nodes that later passes need, and `forks` those that branches leave from.

        `horizons` has, for sequences that look ahead, the last position that each token sees.
        """
        self.branches = [branch for branch in branches if len(branch.new)]
        self.new = np.concatenate([branch.new for branch in self.branches])
        self.before, self.after = before, Memory(keep)
        self._nodes = np.concatenate([before.nodes, self.new])
        self._forks, self._horizons = forks, horizons
        self._layouts: dict[object, tuple[list[tuple[Tensor, Tensor, Tensor | None]], Tensor]] = {}
        self._indices: dict[object, Tensor] = {}

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None
    ) -> Tensor:
        """Attention for the packed tokens, all [token, head, d]."""
        if len(self.before.nodes):
            past = self.before.attention[layer]
            k, v = torch.cat([past[0], k]), torch.cat([past[1], v])
        if len(self.after.nodes):
            keep = self._on(k, "keep", lambda: self._nodes.searchsorted(self.after.nodes))
            self.after.attention[layer] = k.index_select(0, keep), v.index_select(0, keep)
        if (window, q.device) not in self._layouts:
            self._layouts[window, q.device] = self._layout(window, q.device)
        batches, order = self._layouts[window, q.device]
        outputs = []
        for queries, keys, mask in batches:
            heads_first = (_gather(q, queries), _gather(k, keys), _gather(v, keys))
            output = attention(*heads_first, mask=mask, scale=scale, causal=mask is None)
            outputs.append(output.transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs).index_select(0, order)

    def _layout(
        self, window: int | None, device: torch.device
    ) -> tuple[list[tuple[Tensor, Tensor, Tensor | None]], Tensor]:
        """Windows of like size as padded batches, and where each token's output then lies."""
        alike = defaultdict(list)
        for found in self._windows(window):
            alike[found.causal, _size_class(found.queries), _size_class(found.keys)].append(found)
        batches, order, n_rows = [], np.empty(len(self.new), np.int64), 0
        for (causal, *_), windows in alike.items():
            queries = _padded([np.maximum(w.queries - self.new[0], 0) for w in windows])
            keys = _padded([self._nodes.searchsorted(w.keys) for w in windows])
            mask = None if causal else np.zeros((*queries.shape, keys.shape[1]), bool)
            for row, found in enumerate(windows):
                own = np.concatenate([branch.new for branch in found.branches])
                order[own - self.new[0]] = n_rows + found.queries.searchsorted(own)
                n_rows += queries.shape[1]
                if mask is not None:
                    self._fill(mask[row], found, window)
            on_device = None if mask is None else _to(mask[:, None], device)
            batches.append((_to(queries, device), _to(keys, device), on_device))
        return batches, _to(order, device)

    def _windows(self, window: int | None) -> Iterator[_Window]:
        groups: list[list[Branch]] = []
        n_queries = 0
        for branch in self.branches:
            # Each window copies its prefix, so after a long prefix windows are made wider.
            if not groups or n_queries + len(branch.new) > max(_N_QUERIES, branch.start // 4):
                groups.append([])
                n_queries = 0
            groups[-1].append(branch)
            n_queries += len(branch.new)
        for group in groups:
            first = group[0]
            plain = first.index not in self._horizons and len(first.path) <= (window or np.inf)
            if len(group) == 1 and plain and first.start <= len(first.new):
                yield _Window(group, first.path, first.path, causal=True)
            else:
                queries = np.concatenate([branch.new for branch in group])
                keys = np.concatenate([first.path[: first.start], queries])
                yield _Window(group, queries, keys, causal=False)

    def _fill(self, mask: np.ndarray, found: _Window, window: int | None) -> None:
        row = 0
        for branch in found.branches:
            seen = np.arange(len(branch.path))
            own = seen[branch.start :, None]
            visible = seen <= self._horizons.get(branch.index, seen)[own]
            if window:
                visible &= seen > own - window
            mask[row : row + len(own), found.keys.searchsorted(branch.path)] = visible
            row += len(own)
        mask[row:, 0] = True  # a padding query that saw nothing would be NaN

    def recur(self, layer: int, x: Tensor, step: Recurrence) -> Tensor:
        """Run a recurrence along every line of the tree, from the state where the line forks."""
        states = dict(self.before.states.get(layer, {}))
        outputs = []
        for n, (parents, lines) in enumerate(self._lines):
            rows = self._on(x, ("rows", n), lambda: _padded(lines) - self.new[0])  # noqa: B023
            lengths = self._on(x, ("n", n), lambda: np.array([*map(len, lines)]))  # noqa: B023
            before = None
            if parents[0] >= 0:
                before = tuple(
                    map(torch.stack, zip(*map(states.__getitem__, parents), strict=True))
                )
            output, after = step(x[rows], lengths, before)
            outputs += [output[row, : len(line)] for row, line in enumerate(lines)]
            for row, line in enumerate(lines):
                if (last := int(line[-1])) in self._forks:
                    states[last] = tuple(part[row].clone() for part in after)
        kept = set(self.after.nodes.tolist())
        self.after.states[layer] = {node: state for node, state in states.items() if node in kept}
        nodes = [line for _, lines in self._lines for line in lines]
        return torch.cat(outputs)[self._on(x, "order", lambda: np.concatenate(nodes).argsort())]

    @cached_property
    def _lines(self) -> list[tuple[list[int], list[np.ndarray]]]:
        """Unbranched runs of nodes and the node before each, in batches, parents first."""
        forks, depths = np.fromiter(self._forks, np.int64), {-1: 0}
        alike: dict[tuple[int, int], tuple[list[int], list[np.ndarray]]] = {}
        for branch in self.branches:
            parent = int(branch.path[branch.start - 1]) if branch.start else -1
            cuts = np.flatnonzero(np.isin(branch.new[:-1], forks)) + 1
            for start, stop in pairwise([0, *cuts, len(branch.new)]):
                line, depth = branch.new[start:stop], depths.get(parent, 1)
                parents, lines = alike.setdefault((depth, _size_class(line)), ([], []))
                parents.append(parent)
                lines.append(line)
                parent = int(line[-1])
                depths[parent] = depth + 1
        return [alike[key] for key in sorted(alike)]

    def _on(self, like: Tensor, name: object, make: Callable[[], np.ndarray]) -> Tensor:
        """An index that every layer needs, made once for each device."""
        if (name, like.device) not in self._indices:
            self._indices[name, like.device] = _to(make(), like.device)
        return self._indices[name, like.device]


def _gather(x: Tensor, index: Tensor) -> Tensor:
    """[token, head, d] to [window, head, token, d]."""
    return x.index_select(0, index.flatten()).unflatten(0, index.shape).transpose(1, 2)


def _size_class(items: np.ndarray) -> int:
    return ceil(log(len(items), 1.4))


def _padded(rows: list[np.ndarray]) -> np.ndarray:
    """Rows made equally long by repeating their last entries."""
    padded = np.empty((len(rows), max(map(len, rows))), np.int64)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)], target[len(row) :] = row, row[-1]
    return padded


def _to(array: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(array).to(device, non_blocking=True)
