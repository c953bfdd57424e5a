"""Scoring a reply by walking the path that it gives."""

import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice, pairwise

from interp.arguments import SWITCH, TEXT, checked
from interp.errors import InputError, listed
from interp.mazes.task import parsing
from interp.mazes.task.maze import Cell, Maze, moved
from interp.mazes.task.parsing import Route, Run
from interp.mazes.task.pictures import point_cell

ANSWERS = ("moves", "runs", "prose", "polyline")
_MAX_FAILED_PATH = 1000
"""The most cells that are kept of a path that fails."""


@dataclass(frozen=True)
class Score:
    solved: bool
    cause: str | None
    """wall, off the grid, stopped short, disconnected runs, no answer, cut off or looping."""
    path: list[Cell]
    """The cells that were read, from S. A solved path ends at E."""


@checked(reply=TEXT, answer=TEXT, finished=SWITCH)
def score(
    maze: Maze, reply: str, *, answer: str = "moves", finished: bool = True, axes: bool = True
) -> Score:
    """Mark a `reply` to a `maze`. It passes if it reaches E without entering a wall.

    Whatever follows E is ignored. `answer` is "moves" or "runs" after FINAL ANSWER, free "prose",
    or a "polyline" of points on a picture with or without `axes`. `finished` is False if the token
    limit cut the reply off.
    """
    if answer not in ANSWERS:
        raise InputError(f"There is no answer format {answer!r}. Use {listed(ANSWERS)}.")
    route = _read_route(maze, answer_of(reply), answer, axes)
    every_move = route if isinstance(route, str) else _moves_along(route, maze.start)
    moves = list(islice(every_move, parsing.MAX_MOVES))
    path = list(accumulate([move for move in moves if move], moved, initial=maze.start))

    end = next((cell for cell in path if cell == maze.goal or not maze.is_open(cell)), None)
    if end == maze.goal:
        return Score(solved=True, cause=None, path=path[: path.index(maze.goal) + 1])
    if end is not None:
        cause = "wall" if maze.contains(end) else "off the grid"
    elif not route:
        cause = "no answer"
    elif None in moves:
        cause = "disconnected runs"
    elif max(Counter(path).values()) > 2:
        cause = "looping"
    else:
        cause = "stopped short"
    cause = refine_cause(cause, reply, finished)
    return Score(solved=False, cause=cause, path=path[:_MAX_FAILED_PATH])


def answer_of(reply: str) -> str:
    """The reply without its thinking, and with plain spaces, letters and digits."""
    text = unicodedata.normalize("NFKC", reply)
    _, _, after_thinking = text.rpartition("</think>")
    answer, _, _ = after_thinking.partition("<think>")
    return answer


def refine_cause(cause: str, reply: str, finished: bool) -> str:
    """Looping explains any failure, and the token limit an answer that is missing or short."""
    if parsing.is_looping(reply):
        return "looping"
    if not finished and cause in ("no answer", "stopped short"):
        return "cut off"
    return cause


def _read_route(maze: Maze, text: str, answer: str, axes: bool) -> Route:
    if answer == "polyline":
        cells = [point_cell(maze, point, axes=axes) for point in parsing.points(text)]
        return [Run(None, cells)] if cells else []
    if answer == "prose":
        return parsing.prose_route(text, maze.start, maze.goal)
    final = parsing.final_answer(text) or ""
    return parsing.listed_moves(final) if answer == "moves" else parsing.listed_runs(final)


def _moves_along(runs: Sequence[Run], start: Cell) -> Iterator[str | None]:
    """The runs' single moves, ending in None at one that is detached, slanted or mislabelled."""
    position = start
    for run in runs:
        if run.cells[0] != position:
            yield None
            return
        for (row, column), (next_row, next_column) in pairwise(run.cells):
            down = next_row - row
            right = next_column - column
            if down == right == 0:
                continue
            move = _straight_move(down, right)
            if move is None or run.direction not in (None, move):
                yield None
                return
            yield from move * min(abs(down + right), parsing.MAX_MOVES)
        position = run.cells[-1]


def _straight_move(down: int, right: int) -> str | None:
    """The direction of an offset, or None if it is slanted."""
    if down and right:
        return None
    if down:
        return "D" if down > 0 else "U"
    return "R" if right > 0 else "L"
