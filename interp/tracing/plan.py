"""The plan: which tokens run in which pass. A pure function of token keys.

Sequences are laid out as a prefix tree in depth-first order. Each distinct prefix is one node
and runs once, and a pass is the next stretch of that order, with no padding. All that a pass
needs from earlier ones lies on a single path from the root.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Branch:
    """One sequence's place in the tree."""

    index: int
    start: int
    """How many of its tokens an earlier sequence has already run."""
    path: np.ndarray
    """The node of each of its tokens. Nodes are numbered in the order in which they run."""

    @property
    def new(self) -> np.ndarray:
        return self.path[self.start :]


def plan(
    keys: Sequence[np.ndarray], *, budget: int, fork_cost: int = 0, n_warm: int = 0
) -> list[list[Branch]]:
    """Passes of at most `budget` new tokens, or of one sequence if that is longer.

    Tokens with equal keys after equal prefixes must have equal activations. `fork_cost` is what
    a point of branching costs, in tokens: a recurrent model has to stop and keep its state there,
    so it shares only where that saves more. The first `n_warm` tokens of every sequence are the
    same, and have already run as nodes 0 to `n_warm` - 1.
    """
    passes: list[list[Branch]] = []
    before, path, forks = np.empty(0, np.int64), np.arange(n_warm), [n_warm]
    n_nodes, cost = n_warm, 0
    for index in sorted(range(len(keys)), key=lambda i: keys[i].tobytes()):
        start = max(n_common(before, keys[index]), n_warm)
        while forks[-1] > start:
            forks.pop()
        if start - forks[-1] < fork_cost and start < len(keys[index]):
            start = forks[-1]
        forks.append(start)
        n_new = len(keys[index]) - start
        if not passes or (n_new and cost + n_new + fork_cost > budget):
            passes.append([])
            cost = 0
        path = np.concatenate([path[:start], np.arange(n_nodes, n_nodes + n_new)])
        passes[-1].append(Branch(index, start, path))
        before, n_nodes, cost = keys[index], n_nodes + n_new, cost + n_new + fork_cost
    return passes


def n_common(a: np.ndarray, b: np.ndarray) -> int:
    """The length of the common prefix."""
    n = min(len(a), len(b))
    differ = np.flatnonzero(a[:n] != b[:n])
    return int(differ[0]) if len(differ) else n
