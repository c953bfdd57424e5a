"""A maze, and what breadth-first search says about it."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from pathlib import Path

from interp.errors import InputError, about
from interp.text import read_text

Cell = tuple[int, int]
"""(row, column), from zero."""
MOVES = {"U": (-1, 0), "R": (0, 1), "D": (1, 0), "L": (0, -1)}
TYPES = ("wall", "floor", "start", "goal")
MAX_SIZE = 101
_MAZE_LINE = re.compile(r"[#.SEse\s]+")


def moved(cell: Cell, move: str) -> Cell:
    return cell[0] + MOVES[move][0], cell[1] + MOVES[move][1]


@dataclass(frozen=True)
class Maze:
    n_rows: int
    n_columns: int
    walls: frozenset[Cell] = field(repr=False)
    start: Cell
    goal: Cell
    name: str = field(default="maze", compare=False)
    level: int | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        if max(self.n_rows, self.n_columns) > MAX_SIZE:
            raise InputError(f"A maze has at most {MAX_SIZE} rows and columns.")
        if not (self.is_open(self.start) and self.is_open(self.goal)):
            raise InputError(f"The start {self.start} and goal {self.goal} must be open cells.")

    @classmethod
    def from_text(cls, text: str, *, name: str = "maze") -> "Maze":
        """Rows of # . S E, with or without spaces."""
        rows = ["".join(line.split()).upper() for line in text.splitlines() if line.strip()]
        for number, row in enumerate(rows, 1):
            if odd := set(row) - set("#.SE"):
                raise InputError(f"Maze row {number} has {odd.pop()!r}. Use only # . S and E.")
            if len(row) != len(rows[0]):
                raise InputError(
                    f"Maze row {number} has {len(row)} cells and row 1 has {len(rows[0])}. "
                    "Make them equal, with . for open floor."
                )
        cells = [((r, c), sign) for r, row in enumerate(rows) for c, sign in enumerate(row)]
        walls, starts, goals = ([cell for cell, sign in cells if sign == own] for own in "#SE")
        if len(starts) != 1 or len(goals) != 1:
            raise InputError(f"A maze has one S and one E, not {len(starts)} and {len(goals)}.")
        return cls(len(rows), len(rows[0]), frozenset(walls), starts[0], goals[0], name)

    def to_text(self, signs: str = "#.SE") -> str:
        """`signs` are those of wall, floor, start and goal."""
        rows = [[self.type((r, c)) for c in range(self.n_columns)] for r in range(self.n_rows)]
        return "\n".join(" ".join(signs[TYPES.index(kind)] for kind in row) for row in rows)

    def __str__(self) -> str:
        return self.to_text()

    @property
    def cells(self) -> list[Cell]:
        """Row by row, which is the order of a maze example's regions."""
        return list(product(range(self.n_rows), range(self.n_columns)))

    def type(self, cell: Cell) -> str:
        if cell in (self.start, self.goal):
            return "start" if cell == self.start else "goal"
        return "wall" if cell in self.walls else "floor"

    def contains(self, cell: Cell) -> bool:
        return 0 <= cell[0] < self.n_rows and 0 <= cell[1] < self.n_columns

    def is_open(self, cell: Cell) -> bool:
        return self.contains(cell) and cell not in self.walls

    def exits(self, cell: Cell) -> Iterator[tuple[str, Cell]]:
        """The legal moves from a cell, and where each leads."""
        return ((move, to) for move in MOVES if self.is_open(to := moved(cell, move)))

    def distances_from(self, origin: Cell) -> dict[Cell, int]:
        """Moves to every cell that can be reached, by breadth-first search."""
        found, queue = {origin: 0}, [origin]
        for cell in queue:
            for _, to in self.exits(cell):
                if to not in found:
                    found[to] = found[cell] + 1
                    queue.append(to)
        return found

    @cached_property
    def distances(self) -> dict[Cell, int]:
        """Moves to the goal."""
        return self.distances_from(self.goal)

    def optimal_moves(self, cell: Cell) -> list[str]:
        """Every move that begins a shortest path to the goal."""
        if cell not in self.distances:
            raise InputError(f"In {self.name} the goal cannot be reached from {cell}.")
        return [move for move, to in self.exits(cell) if self.distances[to] < self.distances[cell]]

    @cached_property
    def path(self) -> list[Cell]:
        """A shortest path, from start to goal."""
        cells = [self.start]
        while cells[-1] != self.goal:
            cells.append(moved(cells[-1], self.optimal_moves(cells[-1])[0]))
        return cells

    @property
    def solution(self) -> str:
        return "".join(self.optimal_moves(cell)[0] for cell in self.path[:-1])

    @property
    def density(self) -> float:
        """The share of cells that are open."""
        return 1 - len(self.walls) / (self.n_rows * self.n_columns)

    @property
    def n_decisions(self) -> int:
        """Cells on the solution with more than one way onward."""
        return sum(len([*self.exits(cell)]) > 1 + (cell != self.start) for cell in self.path[:-1])

    @property
    def n_dead_ends(self) -> int:
        floor = (cell for cell in self.cells if self.type(cell) == "floor")
        return sum(len([*self.exits(cell)]) == 1 for cell in floor)

    def starting_at(self, cell: Cell) -> "Maze":
        return replace(self, start=cell)


def looks_like_mazes(text: str) -> bool:
    lines = [line for line in text.splitlines() if line.strip()]
    rows = [line for line in lines if "#" in line and _MAZE_LINE.fullmatch(line)]
    return len(rows) >= max(2, len(lines) / 2)


def read_mazes(path: str | os.PathLike[str]) -> list[Maze]:
    """The mazes of a text file. Blank lines separate them, and a line of words is a title."""
    path = Path(path)
    lines = ["" if _is_title(line) else line for line in read_text(path).split("\n")]
    blocks = re.split(r"\n\s*\n", "\n".join(lines).strip())
    if sum(block.upper().count("S") for block in blocks) == 1:
        blocks = ["\n".join(blocks)]
    found = []
    for number, block in enumerate(blocks, 1):
        with about(f"{path.name}, maze {number}"):
            name = f"{path.stem}-{number}" if len(blocks) > 1 else path.stem
            found.append(Maze.from_text(block, name=name))
    return found


def _is_title(line: str) -> bool:
    """Mostly letters, unlike a row with a few wrong signs in it."""
    n_letters = len(re.findall(r"[^\W\d_SEse]", line))
    return n_letters >= 2 and n_letters > line.count("#") + line.count(".")
