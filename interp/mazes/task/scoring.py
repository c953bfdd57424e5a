"""Scoring a reply by walking the path that it gives."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice, pairwise

from interp.errors import InputError, listed
from interp.mazes.task import parsing
from interp.mazes.task.maze import Cell, Maze, moved
from interp.mazes.task.pictures import CELL, MARGIN

ANSWERS = ("moves", "runs", "prose", "polyline")
_DISCONNECTED = "disconnected runs"


@dataclass(frozen=True)
class Score:
    solved: bool
    cause: str | None
    """wall, off the grid, stopped short, disconnected runs, no answer, cut off or looping."""
    path: list[Cell]
    """The cells that were read, from S. A solved path ends at E."""


def score(
    maze: Maze, reply: str, *, answer: str = "moves", finished: bool = True, axes: bool = True
) -> Score:
    """A pass reaches E without entering a wall; whatever follows E is ignored.

    `answer` is "moves" or "runs" after FINAL ANSWER, free "prose", or a "polyline" of points on
    a picture with or without `axes`. `finished` is False if the token limit cut the reply off.
    """
    if answer not in ANSWERS:
        raise InputError(f"There is no answer format {answer!r}. Use {listed(ANSWERS)}.")
    found = _read(maze, answer_of(reply), answer, axes)
    moves = list(
        islice(found if isinstance(found, str) else _join(maze.start, found), parsing.MAX_MOVES)
    )
    joined = None not in moves
    path = list(accumulate([move for move in moves if move], moved, initial=maze.start))
    cause = "no answer" if not found else "stopped short" if joined else _DISCONNECTED
    for index, cell in enumerate(path):
        if cell == maze.goal:
            return Score(True, None, path[: index + 1])
        if not maze.is_open(cell):
            cause = "wall" if maze.contains(cell) else "off the grid"
            break
    if cause == "stopped short" and max(Counter(path).values()) > 2:
        cause = "looping"
    return Score(False, refined(cause, reply, finished), path[:1000])


def answer_of(reply: str) -> str:
    """The reply without its thinking, and with plain spaces, letters and digits."""
    return unicodedata.normalize("NFKC", reply).rpartition("</think>")[2].partition("<think>")[0]


def refined(cause: str, reply: str, finished: bool) -> str:
    """Looping explains any failure, and the token limit an answer that is missing or short."""
    if parsing.is_looping(reply):
        return "looping"
    return "cut off" if not finished and cause in ("no answer", "stopped short") else cause


def _read(maze: Maze, text: str, answer: str, axes: bool) -> str | list[parsing.Run]:
    if answer == "polyline":
        return _chain([point_cell(maze, point, axes=axes) for point in parsing.points(text)])
    if answer == "prose":
        found = parsing.prose_path(text, maze.start, maze.goal)
        return found if isinstance(found, str) else _chain(found)
    final = parsing.final_answer(text) or ""
    return parsing.listed_moves(final) if answer == "moves" else parsing.listed_runs(final)


def _chain(cells: list[Cell]) -> list[parsing.Run]:
    return [(None, cells)] if cells else []


def _join(at: Cell, runs: Sequence[parsing.Run]) -> Iterator[str | None]:
    """The runs' single moves, ending in None at one that is detached, slanted or mislabelled."""
    for direction, cells in runs:
        if cells[0] != at:
            yield None
            return
        for (row, column), at in pairwise(cells):
            down, right = at[0] - row, at[1] - column
            move = "D" if down > 0 else "U" if down else "R" if right > 0 else "L"
            if (down and right) or (direction not in (None, move) and (down or right)):
                yield None
                return
            yield from move * min(abs(down + right), parsing.MAX_MOVES)


def _size(maze: Maze, axes: bool) -> tuple[int, int]:
    return MARGIN * axes + CELL * maze.n_columns, MARGIN * axes + CELL * maze.n_rows


def point_cell(maze: Maze, point: Sequence[float], *, axes: bool = True) -> Cell:
    """The cell under (x, y), from 0 to 1000 over the whole picture. It may be off the grid."""
    x, y = (
        value / 1000 * side - MARGIN * axes
        for value, side in zip(point, _size(maze, axes), strict=True)
    )
    return int(y // CELL), int(x // CELL)


def cell_point(maze: Maze, cell: Cell, *, axes: bool = True) -> list[int]:
    pixels = (MARGIN * axes + CELL * (index + 0.5) for index in cell[::-1])
    return [
        round(1000 * value / side) for value, side in zip(pixels, _size(maze, axes), strict=True)
    ]


def corners(path: Iterable[Cell]) -> list[Cell]:
    """A path's ends, and the cells where it turns."""
    cells = list(path)
    turns = zip(cells, cells[1:], cells[2:], strict=False)
    return [cells[0], *(b for a, b, c in turns if a[0] != c[0] and a[1] != c[1]), cells[-1]]
