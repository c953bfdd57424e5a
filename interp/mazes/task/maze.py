"""A maze, and what breadth-first search says about it."""

import os
import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise, product
from pathlib import Path

from interp.arguments import TEXT, checked
from interp.errors import InputError, about
from interp.text import read_text

Cell = tuple[int, int]
"""(row, column), from zero."""
MOVES = {"U": (-1, 0), "R": (0, 1), "D": (1, 0), "L": (0, -1)}
TYPES = ("wall", "floor", "start", "goal")
MAX_SIZE = 101
_SIGNS = "#.SE"
"""In the order of TYPES."""
_MAZE_LINE = re.compile(r"[#.SEse\s]+")


def moved(cell: Cell, move: str) -> Cell:
    row, column = cell
    down, right = MOVES[move]
    return row + down, column + right


@dataclass(frozen=True)
class Maze:
    """A grid of walls and floor, with a start and a goal."""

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
    @checked(text=TEXT, name=TEXT)
    def from_text(cls, text: str, *, name: str = "maze") -> "Maze":
        """Rows of # . S E, with or without spaces."""
        rows = ["".join(line.split()).upper() for line in text.splitlines() if line.strip()]
        _check_rows(rows)
        cells: dict[str, list[Cell]] = {sign: [] for sign in _SIGNS}
        for row, signs in enumerate(rows):
            for column, sign in enumerate(signs):
                cells[sign].append((row, column))
        starts = cells["S"]
        goals = cells["E"]
        if len(starts) != 1 or len(goals) != 1:
            raise InputError(f"A maze has one S and one E, not {len(starts)} and {len(goals)}.")
        return cls(len(rows), len(rows[0]), frozenset(cells["#"]), starts[0], goals[0], name)

    def to_text(self, signs: str = _SIGNS) -> str:
        """`signs` are those of wall, floor, start and goal."""
        rows = []
        for row in range(self.n_rows):
            types = [self.type((row, column)) for column in range(self.n_columns)]
            rows.append(" ".join(signs[TYPES.index(kind)] for kind in types))
        return "\n".join(rows)

    def __str__(self) -> str:
        return self.to_text()

    @property
    def cells(self) -> list[Cell]:
        """Row by row, which is the order of a maze example's regions."""
        return list(product(range(self.n_rows), range(self.n_columns)))

    def type(self, cell: Cell) -> str:
        if cell == self.start:
            return "start"
        if cell == self.goal:
            return "goal"
        return "wall" if cell in self.walls else "floor"

    def contains(self, cell: Cell) -> bool:
        row, column = cell
        return 0 <= row < self.n_rows and 0 <= column < self.n_columns

    def is_open(self, cell: Cell) -> bool:
        return self.contains(cell) and cell not in self.walls

    def exits(self, cell: Cell) -> dict[str, Cell]:
        """The legal moves from a cell, and where each leads."""
        exits = {}
        for move in MOVES:
            neighbour = moved(cell, move)
            if self.is_open(neighbour):
                exits[move] = neighbour
        return exits

    def distances_from(self, origin: Cell) -> dict[Cell, int]:
        """Moves to every cell that can be reached, by breadth-first search."""
        distances = {origin: 0}
        queue = [origin]
        for cell in queue:
            for neighbour in self.exits(cell).values():
                if neighbour not in distances:
                    distances[neighbour] = distances[cell] + 1
                    queue.append(neighbour)
        return distances

    @cached_property
    def distances(self) -> dict[Cell, int]:
        """Moves to the goal."""
        return self.distances_from(self.goal)

    def optimal_moves(self, cell: Cell) -> list[str]:
        """Every move that begins a shortest path to the goal."""
        if cell not in self.distances:
            raise InputError(f"In {self.name} the goal cannot be reached from {cell}.")
        return [
            move
            for move, neighbour in self.exits(cell).items()
            if self.distances[neighbour] < self.distances[cell]
        ]

    @cached_property
    def path(self) -> list[Cell]:
        """A shortest path, from start to goal."""
        cells = [self.start]
        while cells[-1] != self.goal:
            cells.append(moved(cells[-1], self.optimal_moves(cells[-1])[0]))
        return cells

    @property
    def corners(self) -> list[Cell]:
        """The ends of `path`, and the cells where it turns."""
        steps = zip(self.path[1:-1], pairwise(self.solution), strict=True)
        turns = [cell for cell, (move_in, move_out) in steps if move_in != move_out]
        return [self.start, *turns, self.goal]

    @property
    def solution(self) -> str:
        """The moves along `path`, a letter for each."""
        return "".join(self.optimal_moves(cell)[0] for cell in self.path[:-1])

    @property
    def density(self) -> float:
        """The share of cells that are open."""
        return 1 - len(self.walls) / (self.n_rows * self.n_columns)

    @property
    def n_decisions(self) -> int:
        """Cells on the solution with more than one way onward."""
        n_decisions = 0
        for cell in self.path[:-1]:
            n_ways_back = 0 if cell == self.start else 1
            if len(self.exits(cell)) - n_ways_back > 1:
                n_decisions += 1
        return n_decisions

    @property
    def n_dead_ends(self) -> int:
        floor = (cell for cell in self.cells if self.type(cell) == "floor")
        return sum(len(self.exits(cell)) == 1 for cell in floor)

    def starting_at(self, cell: Cell) -> "Maze":
        return replace(self, start=cell)


def _check_rows(rows: list[str]) -> None:
    for number, row in enumerate(rows, 1):
        if unknown := set(row) - set(_SIGNS):
            raise InputError(f"Maze row {number} has {unknown.pop()!r}. Use only # . S and E.")
        if len(row) != len(rows[0]):
            raise InputError(
                f"Maze row {number} has {len(row)} cells and row 1 has {len(rows[0])}. "
                "Make them equal, with . for open floor."
            )


def looks_like_mazes(text: str) -> bool:
    """Whether two or more lines, and at least half of all, are rows of a maze."""
    lines = [line for line in text.splitlines() if line.strip()]
    rows = [line for line in lines if "#" in line and _MAZE_LINE.fullmatch(line)]
    return len(rows) >= max(2, len(lines) / 2)


@checked()
def read_mazes(path: str | os.PathLike[str]) -> list[Maze]:
    """The mazes in the file `path`. Blank lines separate them, and a line of words is a title."""
    path = Path(path)
    lines = ["" if _is_title(line) else line for line in read_text(path).split("\n")]
    blocks = re.split(r"\n\s*\n", "\n".join(lines).strip())
    if sum(block.upper().count("S") for block in blocks) == 1:
        # With a single start, the blank lines lie inside one maze.
        blocks = ["\n".join(blocks)]
    mazes = []
    for number, block in enumerate(blocks, 1):
        with about(f"{path.name}, maze {number}"):
            name = f"{path.stem}-{number}" if len(blocks) > 1 else path.stem
            mazes.append(Maze.from_text(block, name=name))
    return mazes


def _is_title(line: str) -> bool:
    """Mostly letters, unlike a row with a few wrong signs in it."""
    n_letters = len(re.findall(r"[^\W\d_SEse]", line))
    return n_letters >= 2 and n_letters > line.count("#") + line.count(".")
