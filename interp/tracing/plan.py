"""The plan: which tokens run in which pass. A pure function of token keys.

Sequences are laid out as a prefix tree in depth-first order. Each distinct prefix is one node
and runs once, and a pass is the next stretch of that order, with no padding. All that a pass
needs from earlier ones lies on a single path from the root, or was known before the plan.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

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
    n_later: int = 0
    """If it is only the sequence's beginning, how many tokens another branch adds."""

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
    so it shares only where that saves more. New nodes are numbered from `n_warm`. Lower ones have
    run already, and `known` has, for each sequence, those of them that it begins with.
    """
    passes: list[list[Branch]] = []
    path = np.empty(0, np.int64)
    fork_depths = [0]
    n_nodes = n_warm
    pass_cost = 0
    order = sorted(range(len(keys)), key=lambda i: keys[i].tobytes())
    n_shared = [0, *(n_common(keys[a], keys[b]) for a, b in pairwise(order)), 0]
    for index, (start, n_with_next) in zip(order, pairwise(n_shared), strict=False):
        sequence = keys[index]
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
        path = np.concatenate([path[:start], np.arange(n_nodes, n_nodes + len(sequence) - start)])
        n_nodes += len(sequence) - start
        # A long prefix runs on its own, so that its KV cache is not held beside a longer pass.
        if start + budget < n_with_next < len(sequence) - budget:
            passes.append([Branch(index, start, path[:n_with_next], len(sequence) - n_with_next)])
            start = n_with_next
            fork_depths.append(start)
        n_new = len(sequence) - start
        if not passes or (n_new and pass_cost + n_new + fork_cost > budget):
            passes.append([])
            pass_cost = 0
        passes[-1].append(Branch(index, start, path))
        pass_cost += n_new + fork_cost
    return passes


def n_new_tokens(branches: Sequence[Branch]) -> int:
    return sum(len(branch.path) - branch.start for branch in branches)


def staggered(passes: Sequence[Sequence[Branch]], n_passes: int) -> list[list[Branch]]:
    """The same branches in at most `n_passes` of like size, the first and the last half as large.

    A pass cannot overtake the one before it. This keeps two lanes half a pass apart.
    """
    branches = [branch for of_pass in passes for branch in of_pass]
    sizes = np.array([len(branch.path) - branch.start for branch in branches])
    middles = sizes.cumsum() - sizes / 2
    numbers = np.floor(middles / sizes.sum() * (n_passes - 1) + 0.5)
    # A branch with nothing new stays with the one before it.
    numbers = np.maximum.accumulate(np.where(sizes > 0, numbers, 0))
    by_number = groupby(zip(numbers, branches, strict=True), lambda pair: pair[0])
    return [[branch for _, branch in pairs] for _, pairs in by_number]


def n_common(a: Keys, b: Keys) -> int:
    """The length of the common prefix."""
    n = min(len(a), len(b))
    if not n:
        return 0
    differs = a[:n] != b[:n]
    first = int(differs.argmax())
    return first if differs[first] else n
