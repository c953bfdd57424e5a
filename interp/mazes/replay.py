"""A second opinion on recorded moves. It shares no code with the mazes that produced them."""

from collections.abc import Mapping, Sequence
from functools import cache
from itertools import product
from typing import Any

import numpy as np
from scipy.sparse.csgraph import floyd_warshall

_STEPS = {"UP": (-1, 0), "RIGHT": (0, 1), "DOWN": (1, 0), "LEFT": (0, -1)}
_Record = Mapping[str, Any]
"""An item of states.json, episodes.json or result.json."""


def replay(
    states: Sequence[_Record],
    episodes: Mapping[str, Sequence[_Record]],
    counts: Mapping[str, _Record],
    details: Mapping[str, _Record],
) -> int:
    """Walk every move again and recount. Returns their number, and raises if anything differs."""
    n_moves = 0
    for policy, played in episodes.items():
        recount = dict.fromkeys(["optimal", "legal", "goals", "actions", "legal_actions"], 0)
        for state in states:
            after = _after(state, state["start"], state["actions"][policy])
            recount["legal"] += after != state["start"]
            recount["optimal"] += _to_goal(state, after) < _to_goal(state, state["start"])
        for episode in played:
            cells = [episode["start"]]
            for action in episode["actions"]:
                cells.append(_after(episode, cells[-1], action))
                recount["legal_actions"] += cells[-1] != cells[-2]
            if cells != episode["cells"] or episode["goal"] in cells[:-1]:
                raise RuntimeError(f"An episode of {policy!r} does not replay as it was recorded.")
            recount["goals"] += cells[-1] == episode["goal"]
            recount["actions"] += len(episode["actions"])
        recorded = {**counts[policy], **details[policy]}
        if not recount.items() <= recorded.items():
            raise RuntimeError(f"A replay of {policy!r} counts {recount}, not {recorded}.")
        n_moves += len(states) + recount["actions"]
    return n_moves


def _after(grid: _Record, cell: list[int], action: str) -> list[int]:
    target = [position + step for position, step in zip(cell, _STEPS[action], strict=True)]
    is_inside = min(target) >= 0 and max(target) < grid["size"]
    return target if is_inside and target not in grid["walls"] else cell


def _to_goal(grid: _Record, cell: list[int]) -> float:
    size = grid["size"]
    distances = _all_distances(size, tuple(map(tuple, grid["walls"])))
    return float(distances.reshape([size] * 4)[*cell, *grid["goal"]])


@cache
def _all_distances(size: int, walls: tuple[tuple[int, ...], ...]) -> np.ndarray:
    cells = list(product(range(size), repeat=2))
    is_open = np.array([cell not in walls for cell in cells])
    are_adjacent = np.abs(np.array(cells)[:, None] - cells).sum(-1) == 1
    return np.asarray(floyd_warshall(are_adjacent & is_open & is_open[:, None]))
