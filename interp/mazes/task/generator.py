"""Seeded mazes: one winding solution, and side corridors that lead nowhere."""

import random
from dataclasses import replace
from itertools import product

from interp.errors import InputError
from interp.mazes.task.maze import MAX_SIZE, MOVES, Cell, Maze

Bounds = tuple[float, float]
_N_ATTEMPTS = 3000
_LEVELS = {
    1: ((16, 20), (0, 1), (0.12, 0.15)),
    2: ((22, 28), (2, 3), (0.18, 0.23)),
    3: ((30, 36), (3, 4), (0.25, 0.30)),
    4: ((38, 46), (5, 6), (0.31, 0.35)),
}
"""At 13x13: the solution's length, its decision points, and the share of open floor."""


def generate(
    size: int = 13,
    *,
    seed: int | str = 0,
    solution_length: int | Bounds | None = None,
    decision_points: int | Bounds | None = None,
    dead_ends: int | Bounds | None = None,
    density: float | Bounds | None = None,
) -> Maze:
    """A maze with a wall border, S at (1, 1) and exactly one way to E.

    Each control is a value or inclusive (low, high) bounds. Corridors lie on every other row and
    column, so solution lengths are even, and a single density is met to within a cell.
    """
    if size % 2 == 0 or not 5 <= size <= MAX_SIZE:
        raise InputError(f"A maze's size is an odd number from 5 to {MAX_SIZE}, not {size}.")
    n_rooms = (size // 2) ** 2
    length = _bounds(solution_length, (2, 2 * n_rooms))
    decisions, ends = (_bounds(value, (0, n_rooms)) for value in (decision_points, dead_ends))
    share = _bounds(density, (0, 1), slack=1.001 / size**2)
    counts = [n for n in range(2, n_rooms + 1) if share[0] <= (2 * n - 1) / size**2 <= share[1]]
    steps = [n for n in range(1, max(counts, default=0)) if length[0] <= 2 * n <= length[1]]
    rng = random.Random(f"{size}/{seed}")
    for _ in range(_N_ATTEMPTS * 36 // max(n_rooms, 36) + 20 if steps else 0):
        n_steps = rng.choice(steps if solution_length else steps[: len(steps) // 2 + 1])
        n_open = rng.choice([n for n in counts if n > n_steps])
        maze = _carve(rng, size, n_steps, n_open, int(decisions[1]), int(ends[1]))
        if maze and decisions[0] <= maze.n_decisions and ends[0] <= maze.n_dead_ends <= ends[1]:
            return replace(maze, name=f"maze-{seed}")
    raise InputError(
        f"Found no {size}x{size} maze with solution length {solution_length}, {decision_points} "
        f"decision points, {dead_ends} dead ends and density {density}. Widen one of them."
    )


def _bounds(value: float | Bounds | None, default: Bounds, slack: float = 0) -> Bounds:
    if value is None:
        return default
    return (value - slack, value + slack) if isinstance(value, int | float) else value


def _carve(
    rng: random.Random, size: int, n_steps: int, n_rooms: int, max_decisions: int, max_ends: int
) -> Maze | None:
    opened, free = {(1, 1)}, set(product(range(1, size, 2), repeat=2)) - {(1, 1)}

    def beside(room: Cell) -> list[Cell]:
        return [to for r, c in MOVES.values() if (to := (room[0] + 2 * r, room[1] + 2 * c)) in free]

    def door(a: Cell, b: Cell) -> set[Cell]:
        return {b, ((a[0] + b[0]) // 2, (a[1] + b[1]) // 2)}

    # Depth-first search, which backs out of corners until the way is long enough.
    path = [(1, 1)]
    while path and len(path) <= n_steps:
        if onward := beside(path[-1]):
            path.append(rng.choice(onward))
            free.remove(path[-1])
        else:
            path.pop()
    if not path:
        return None
    free = set(product(range(1, size, 2), repeat=2)) - set(path)
    opened.update(*map(door, path, path[1:]))
    forks: set[Cell] = set()
    rooms, on_path, tips = path[:-1], set(path), dict.fromkeys(path[:0])
    for _ in range(n_rooms - len(path)):
        may_branch = len(tips) < max_ends
        roots = [
            room
            for room in (rooms if may_branch else tips)
            if beside(room) and (room not in on_path or room in forks or len(forks) < max_decisions)
        ]
        if not roots:
            return None
        room = rng.choice(roots)
        new = rng.choice(beside(room))
        opened |= door(room, new)
        forks |= {room} & on_path
        free.remove(new)
        rooms.append(new)
        tips.pop(room, None)
        tips[new] = None
    walls = frozenset(product(range(size), range(size))) - opened
    return Maze(size, size, walls, path[0], path[-1])


def graded(n_mazes: int = 12, *, size: int = 13, seed: int = 0) -> list[Maze]:
    """Distinct mazes spread evenly over four levels, whose bounds scale with the size."""
    if n_mazes < 1:
        raise InputError(f"The number of mazes must be at least 1, not {n_mazes}.")
    found: dict[Maze, None] = {}
    for index in range(n_mazes):
        number, level = index // 4, index % 4 + 1
        for attempt in range(50):
            maze = generate(size, seed=f"{seed}/{index}/{attempt}", **_controls(level, size))
            if maze not in found:
                break
        else:
            raise InputError(f"There are too few {size}x{size} mazes. Ask for fewer, or larger.")
        found[replace(maze, name=f"L{level}-{number}", level=level)] = None
    return sorted(found, key=lambda maze: maze.level or 0)


def _controls(level: int, size: int) -> dict[str, Bounds]:
    length, decisions, density = _LEVELS[level]
    if size == 13:
        return {"solution_length": length, "decision_points": decisions, "density": density}
    # Long solutions are rare on large grids, so lengths grow more slowly than the area.
    scale = (size // 2 / 6) ** (2 if size < 13 else 1.5)
    low, high = round(length[0] * scale), round(length[1] * scale) + 1
    rooms = (size // 2 / 6) ** 2 * 169 / size**2
    return {
        "solution_length": (low, high),
        "density": (density[0] * rooms, max(density[1] * rooms, (high + 2) / size**2)),
    }


def fixed_set() -> list[Maze]:
    """The twelve 13x13 mazes of the image study: four levels of three."""
    return graded(12)
