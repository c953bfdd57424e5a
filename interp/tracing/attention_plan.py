"""Which tokens of a pass attend together, and over which keys. A pure function of its branches.

A long prefix that neighbouring branches share is their trunk. All their queries see all of it, so
it needs no mask and no copy for each. What each sees after the trunk goes into small groups.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from interp.encoding.prompts import Positions
from interp.tracing.plan import Branch, Nodes, n_common

MIN_TRUNK = 32
MIN_TRUNK_SCORES = 2**14
"""Keys, and queries times keys. A smaller trunk does not repay a call of its own."""
MAX_MASKED_QUERIES = 512
_GROUP_QUERIES = 48
_MAX_REPEATED = 3
"""The causal kernel repeats the queries of a prefix. Up to this many for each new one, that is
cheaper than a mask."""


class Piece(NamedTuple):
    """Consecutive new tokens of one branch."""

    path: Nodes
    start: int
    stop: int
    """Positions in the path."""
    last_seen: Positions | None
    """For each of its tokens, if any sees past itself."""
    first_key: int
    """The first position that is in the window of any of its tokens."""
    is_causal: bool
    """Whether each of its tokens sees just all those up to itself."""

    @property
    def queries(self) -> Nodes:
        return self.path[self.start : self.stop]


@dataclass(frozen=True)
class Trunk:
    queries: range
    keys: Nodes


@dataclass(frozen=True)
class Group:
    """A few neighbouring pieces, which attend over all that any of them sees after their trunk."""

    queries: Nodes
    keys: Nodes
    n_repeated: int = 0
    """The first so many queries are not its own, and their outputs are not used."""
    visible: Bool[np.ndarray, "query key"] | None = None
    """None if the queries are the keys, in one line, so that the causal kernel can run them."""


class AttentionPlan(NamedTuple):
    trunks: list[Trunk]
    groups: list[Group]
    """They hold every new token once, in order."""


def plan_attention(
    branches: Sequence[Branch],
    horizons: Mapping[int, Positions],
    window: int | None,
    *,
    with_trunks: bool,
) -> AttentionPlan:
    pieces = [piece for b in branches for piece in _pieces(b, horizons.get(b.index), window)]
    plan = AttentionPlan([], [])
    for family, n_trunk in _families(pieces, window) if with_trunks else [(pieces, 0)]:
        queries = range(family[0].queries[0], family[-1].queries[-1] + 1)
        if len(queries) * n_trunk < MIN_TRUNK_SCORES:
            n_trunk = 0
        else:
            plan.trunks.append(Trunk(queries, family[0].path[:n_trunk]))
        plan.groups.extend(_group(run, n_trunk, window) for run in _neighbours(family, n_trunk))
    return plan


def sees(
    queries: Positions, last_seen: Positions, keys: np.ndarray, window: int | None
) -> Bool[np.ndarray, "query key"]:
    """From positions in a sequence. `keys` is one row for all queries, or a row for each."""
    visible = keys <= last_seen[:, None]
    if window:
        visible &= keys > queries[:, None] - window
    return np.asarray(visible)


def _pieces(branch: Branch, horizon: Positions | None, window: int | None) -> Iterator[Piece]:
    """One that needs a mask is cut up, so that masks do not grow with the square of its length."""
    path = branch.path
    if horizon is None and len(path) <= (window or len(path)):
        yield Piece(path, branch.start, len(path), None, first_key=0, is_causal=True)
        return
    for start in range(branch.start, len(path), MAX_MASKED_QUERIES):
        stop = min(start + MAX_MASKED_QUERIES, len(path))
        last_seen = None if horizon is None else horizon[start:stop]
        first_key = max(start + 1 - window, 0) if window else 0
        yield Piece(path, start, stop, last_seen, first_key, is_causal=False)


def _families(pieces: Sequence[Piece], window: int | None) -> Iterator[tuple[list[Piece], int]]:
    """Runs of pieces, each with the length of its trunk, or 0."""
    family: list[Piece] = []
    n_trunk = 0
    for piece in pieces:
        sees_all_before = not window or piece.stop <= window
        n_before = piece.start if sees_all_before and piece.start >= MIN_TRUNK else 0
        n_shared = n_common(family[0].path[:n_trunk], piece.path[:n_before]) if n_trunk else 0
        # Neither it nor the others should be left with much of their prefix outside the trunk.
        longest = max(n_trunk, n_before)
        is_near = n_shared >= MIN_TRUNK and longest - n_shared <= max(MIN_TRUNK, longest // 8)
        if family and (is_near or not longest):
            family.append(piece)
            n_trunk = n_shared
            continue
        if family:
            yield family, n_trunk
        family = [piece]
        n_trunk = n_before
    yield family, n_trunk


def _neighbours(pieces: Sequence[Piece], n_trunk: int) -> Iterator[list[Piece]]:
    """Runs of pieces with a few dozen tokens between them."""
    run: list[Piece] = []
    n_queries = 0
    for piece in pieces:
        n_new = piece.stop - piece.start
        # Each run copies its prefix, so after a long prefix runs are made longer.
        n_copied = piece.start - max(n_trunk, piece.first_key)
        if run and n_queries + n_new > max(_GROUP_QUERIES, n_copied // 2):
            yield run
            run = []
            n_queries = 0
        run.append(piece)
        n_queries += n_new
    yield run


def _group(pieces: Sequence[Piece], n_trunk: int, window: int | None) -> Group:
    first = pieces[0]
    n_repeated = first.start - n_trunk
    is_line = len(pieces) == 1 and first.is_causal
    if is_line and n_repeated <= _MAX_REPEATED * (first.stop - first.start):
        line = first.path[n_trunk:]
        return Group(line, line, n_repeated)

    queries = [np.arange(piece.start, piece.stop) for piece in pieces]
    last_seen = [
        own if piece.last_seen is None else piece.last_seen
        for piece, own in zip(pieces, queries, strict=True)
    ]
    seen = [
        np.arange(max(n_trunk, piece.first_key), last[-1] + 1)
        for piece, last in zip(pieces, last_seen, strict=True)
    ]
    nodes = [piece.path[positions] for piece, positions in zip(pieces, seen, strict=True)]
    keys, columns = np.unique(np.concatenate(nodes), return_inverse=True)
    # For each piece, the position of each key on its path. Those off it lie beyond any query.
    positions = np.full((len(pieces), len(keys)), np.iinfo(np.int32).max, np.int32)
    positions[np.arange(len(pieces)).repeat([*map(len, seen)]), columns] = np.concatenate(seen)
    by_query = positions.repeat([*map(len, queries)], axis=0) if len(pieces) > 1 else positions
    visible = sees(np.concatenate(queries), np.concatenate(last_seen), by_query, window)
    return Group(np.arange(first.queries[0], pieces[-1].queries[-1] + 1), keys, visible=visible)
