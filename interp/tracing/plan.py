"""The plan: which tokens run in which pass. A pure function of token keys.

Sequences are laid out as a prefix tree in depth-first order. Each distinct prefix is one node
and runs once, and a pass is the next stretch of that order, with no padding. All that a pass
needs from earlier ones lies on a single path from the root, or was known before the plan.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Int64

Keys = Int64[np.ndarray, " token"]
Nodes = Int64[np.ndarray, " node"]
"""Nodes are numbered in the order in which they run."""
ROOT = -1


@dataclass(frozen=True, eq=False)
class Branch:
    """One sequence's place in the tree."""

    index: int
    start: int
    """How many of its tokens an earlier sequence has already run."""
    path: Nodes
    """The node of each of its tokens."""

    @property
    def new(self) -> Nodes:
        return self.path[self.start :]

    @property
    def parent(self) -> int:
        """The node that its new tokens follow."""
        return int(self.path[self.start - 1]) if self.start else ROOT


def plan(
    keys: Sequence[Keys],
    *,
    budget: int,
    fork_cost: int = 0,
    known: Sequence[Nodes] = (),
    n_warm: int = 0,
) -> list[list[Branch]]:
    """Passes of at most `budget` new tokens, or of one sequence if that is longer.

    Tokens with equal keys after equal prefixes must have equal activations. `fork_cost` is what
    a point of branching costs, in tokens: a recurrent model has to stop and keep its state there,
    so it shares only where that saves more. The nodes below `n_warm` have already run, and `known`
    has, for each sequence, those of them that it begins with.
    """
    passes: list[list[Branch]] = []
    previous = np.empty(0, np.int64)
    path = np.empty(0, np.int64)
    fork_depths = [0]
    n_nodes = n_warm
    pass_cost = 0
    for index in sorted(range(len(keys)), key=lambda i: keys[i].tobytes()):
        sequence = keys[index]
        start = n_common(previous, sequence)
        known_nodes = known[index] if known else path[:0]
        # The sequence before may know nodes at which this one wants rows, so those run again.
        if start <= len(known_nodes) or len(known_nodes) < fork_depths[0]:
            path = known_nodes
            start = len(path)
            fork_depths = [start]
        while fork_depths[-1] > start:
            fork_depths.pop()
        if start - fork_depths[-1] < fork_cost and start < len(sequence):
            start = fork_depths[-1]
        fork_depths.append(start)
        n_new = len(sequence) - start
        if not passes or (n_new and pass_cost + n_new + fork_cost > budget):
            passes.append([])
            pass_cost = 0
        path = np.concatenate([path[:start], np.arange(n_nodes, n_nodes + n_new)])
        passes[-1].append(Branch(index, start, path))
        previous = sequence
        n_nodes += n_new
        pass_cost += n_new + fork_cost
    return passes


def n_common(a: Keys, b: Keys) -> int:
    """The length of the common prefix."""
    n = min(len(a), len(b))
    differ = np.flatnonzero(a[:n] != b[:n])
    return int(differ[0]) if len(differ) else n
