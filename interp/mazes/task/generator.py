"""Seeded mazes: one winding solution, and side corridors that lead nowhere.

A room is a cell whose row and column are both odd. The cell between two rooms is their door.
"""

import random
from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import pairwise, product
from typing import NamedTuple

from interp.arguments import COUNT, NUMBER, TEXT, WHOLE, checked, list_of
from interp.errors import InputError
from interp.mazes.task.maze import MAX_SIZE, MOVES, Cell, Maze

_RANGE = NUMBER | list_of(NUMBER, "(least, most)", n=2)

Bounds = tuple[float, float]
"""The lowest and the highest value allowed."""


class _Range(NamedTuple):
    low: float
    high: float

    def holds(self, value: float) -> bool:
        return self.low <= value <= self.high


@dataclass(frozen=True)
class _Level:
    solution_length: Bounds
    decision_points: Bounds | None
    density: Bounds


_LEVELS = {
    1: _Level(solution_length=(16, 20), decision_points=(0, 1), density=(0.12, 0.15)),
    2: _Level(solution_length=(22, 28), decision_points=(2, 3), density=(0.18, 0.23)),
    3: _Level(solution_length=(30, 36), decision_points=(3, 4), density=(0.25, 0.30)),
    4: _Level(solution_length=(38, 46), decision_points=(5, 6), density=(0.31, 0.35)),
}
"""At the standard size."""
_STANDARD_SIZE = 13
_STANDARD_N_ROOMS = (_STANDARD_SIZE // 2) ** 2
_N_ATTEMPTS = 3000
"""Up to the standard size. Larger mazes get fewer, since each attempt takes longer."""
_START = (1, 1)


@checked(
    size=COUNT,
    seed=WHOLE | TEXT,
    solution_length=_RANGE,
    decision_points=_RANGE,
    dead_ends=_RANGE,
    density=_RANGE,
)
def generate(
    size: int = 13,
    *,
    seed: int | str = 0,
    solution_length: int | Bounds | None = None,
    decision_points: int | Bounds | None = None,
    dead_ends: int | Bounds | None = None,
    density: float | Bounds | None = None,
    move_start: bool = False,
) -> Maze:
    """A maze with a wall border and exactly one way to E. S is at (1, 1) unless `move_start`.

    `size` is its side in cells. Each of `solution_length`, `decision_points`, `dead_ends` and
    `density` is a value or inclusive (low, high) bounds. Corridors lie on every other row and
    column, so solution lengths are even, and a single density is met to within a cell.
    """
    if size % 2 == 0 or not 5 <= size <= MAX_SIZE:
        raise InputError(f"A maze's size is an odd number from 5 to {MAX_SIZE}, not {size}.")
    n_rooms = (size // 2) ** 2
    lengths = _as_range(solution_length, default=_Range(2, 2 * n_rooms))
    decisions = _as_range(decision_points, default=_Range(0, n_rooms))
    ends = _as_range(dead_ends, default=_Range(0, n_rooms))
    densities = _as_range(density, default=_Range(0, 1), slack=1.001 / size**2)

    # A tree of n rooms has n - 1 doors, and a step from room to room is two moves.
    room_counts = [n for n in range(2, n_rooms + 1) if densities.holds((2 * n - 1) / size**2)]
    step_counts = [n for n in range(1, max(room_counts, default=0)) if lengths.holds(2 * n)]
    if not solution_length:
        step_counts = step_counts[: len(step_counts) // 2 + 1]

    rng = random.Random(f"{size}/{seed}")
    n_attempts = _N_ATTEMPTS * _STANDARD_N_ROOMS // max(n_rooms, _STANDARD_N_ROOMS) + 20
    for _ in range(n_attempts if step_counts else 0):
        n_steps = rng.choice(step_counts)
        n_open = rng.choice([n for n in room_counts if n > n_steps])
        start = rng.choice(sorted(_rooms(size))) if move_start else _START
        path = _wander(rng, size, start, n_steps)
        if not path:
            continue
        maze = _branch(
            rng, size, path, n_open, max_decisions=int(decisions.high), max_ends=int(ends.high)
        )
        if maze and decisions.low <= maze.n_decisions and ends.holds(maze.n_dead_ends):
            return replace(maze, name=f"maze-{seed}")
    raise InputError(
        f"Found no {size}x{size} maze with solution length {solution_length}, {decision_points} "
        f"decision points, {dead_ends} dead ends and density {density}. Widen one of them."
    )


def _as_range(control: float | Bounds | None, *, default: _Range, slack: float = 0) -> _Range:
    if control is None:
        return default
    if isinstance(control, int | float):
        return _Range(control - slack, control + slack)
    return _Range(*control)


def _rooms(size: int) -> set[Cell]:
    odd = range(1, size, 2)
    return set(product(odd, odd))


def _rooms_beside(room: Cell, among: Collection[Cell]) -> list[Cell]:
    row, column = room
    beside = [(row + 2 * down, column + 2 * right) for down, right in MOVES.values()]
    return [other for other in beside if other in among]


def _door(a: Cell, b: Cell) -> Cell:
    return (a[0] + b[0]) // 2, (a[1] + b[1]) // 2


def _wander(rng: random.Random, size: int, start: Cell, n_steps: int) -> list[Cell]:
    """The rooms of a solution of `n_steps` steps, or none if the search fails."""
    unvisited = _rooms(size) - {start}
    path = [start]
    # Depth-first search, which backs out of corners until the way is long enough.
    while path and len(path) <= n_steps:
        if onward := _rooms_beside(path[-1], unvisited):
            path.append(rng.choice(onward))
            unvisited.remove(path[-1])
        else:
            path.pop()
    return path


def _branch(
    rng: random.Random,
    size: int,
    path: list[Cell],
    n_open: int,
    *,
    max_decisions: int,
    max_ends: int,
) -> Maze | None:
    """Grow side corridors from a solution until `n_open` rooms are open. None if they get stuck."""
    on_path = set(path)
    closed = _rooms(size) - on_path
    opened = on_path | {_door(a, b) for a, b in pairwise(path)}
    rooms = path[:-1]  # no corridor leaves from the goal
    forks: set[Cell] = set()
    dead_ends: list[Cell] = []

    def can_grow(room: Cell) -> bool:
        adds_decision = room in on_path and room not in forks
        if adds_decision and len(forks) >= max_decisions:
            return False
        return bool(_rooms_beside(room, closed))

    for _ in range(n_open - len(path)):
        # Lengthening a dead end is the only way to grow without adding one.
        candidates = rooms if len(dead_ends) < max_ends else dead_ends
        roots = [room for room in candidates if can_grow(room)]
        if not roots:
            return None
        root = rng.choice(roots)
        new_room = rng.choice(_rooms_beside(root, closed))
        opened |= {_door(root, new_room), new_room}
        closed.remove(new_room)
        rooms.append(new_room)
        if root in on_path:
            forks.add(root)
        if root in dead_ends:
            dead_ends.remove(root)
        dead_ends.append(new_room)
    walls = frozenset(product(range(size), range(size))) - opened
    return Maze(size, size, walls, start=path[0], goal=path[-1])


@checked(n_mazes=COUNT, size=COUNT, seed=WHOLE)
def graded(
    n_mazes: int = 12, *, size: int = 13, seed: int = 0, move_start: bool = False
) -> list[Maze]:
    """`n_mazes` distinct mazes, spread evenly over four levels whose bounds scale with `size`.

    S is at (1, 1) unless `move_start`.
    """
    if n_mazes < 1:
        raise InputError(f"The number of mazes must be at least 1, not {n_mazes}.")
    mazes: dict[Maze, None] = {}  # a set that keeps its order
    for index in range(n_mazes):
        number = index // len(_LEVELS)
        level = index % len(_LEVELS) + 1
        bounds = _scaled(_LEVELS[level], size)
        maze = _new_maze(size, bounds, seed=f"{seed}/{index}", taken=mazes, move_start=move_start)
        mazes[replace(maze, name=f"L{level}-{number}", level=level)] = None
    return sorted(mazes, key=lambda maze: maze.level or 0)


def _new_maze(
    size: int, level: _Level, *, seed: str, taken: Collection[Maze], move_start: bool
) -> Maze:
    for attempt in range(50):
        maze = generate(
            size,
            seed=f"{seed}/{attempt}",
            solution_length=level.solution_length,
            decision_points=level.decision_points,
            density=level.density,
            move_start=move_start,
        )
        if maze not in taken:
            return maze
    raise InputError(f"There are too few {size}x{size} mazes. Ask for fewer, or larger.")


def _scaled(level: _Level, size: int) -> _Level:
    """A level's bounds at any size. Only the standard size bounds the decision points."""
    if size == _STANDARD_SIZE:
        return level
    side_ratio = (size // 2) / (_STANDARD_SIZE // 2)
    # Long solutions are rare on large grids, so lengths grow more slowly than the area.
    length_scale = side_ratio ** (2 if size < _STANDARD_SIZE else 1.5)
    shortest, longest = (round(length * length_scale) for length in level.solution_length)
    longest += 1
    density_scale = side_ratio**2 * _STANDARD_SIZE**2 / size**2
    sparsest, densest = (density * density_scale for density in level.density)
    densest = max(densest, (longest + 2) / size**2)
    return _Level((shortest, longest), decision_points=None, density=(sparsest, densest))


def fixed_set() -> list[Maze]:
    """The twelve 13x13 mazes of the image study: four levels of three."""
    return graded(12)
