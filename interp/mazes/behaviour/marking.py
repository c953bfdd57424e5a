"""Judging replies. Each scorer takes a reply and whether it ended by itself, and gives marks."""

from typing import TypedDict, Unpack

from interp.mazes.task import parsing
from interp.mazes.task.maze import Cell, Maze
from interp.mazes.task.pictures import point_cell
from interp.mazes.task.scoring import answer_of, refine_cause, score


class Reading(TypedDict, total=False):
    """What was read from a reply. Each scorer gives only the fields that apply."""

    path: list[Cell]
    points: list[Cell]
    """The cells under a polyline's points."""
    asked: Cell
    said: str | tuple[int, int] | None
    """A cell's type, a cell, or a size."""


class Mark(Reading):
    """One thing judged in a reply, as scores.jsonl holds it."""

    condition: str
    """The row of the experiment's table that it counts in."""
    correct: bool
    cause: str | None
    """Why it is wrong."""


def _mark(
    condition: str, cause: str | None, reply: str, finished: bool, **reading: Unpack[Reading]
) -> Mark:
    if cause is not None:
        cause = refine_cause(cause, reply, finished)
    return {"condition": condition, "correct": cause is None, "cause": cause, **reading}


def _cause(said: object, expected: object, *, if_wrong: str) -> str | None:
    if said is None:
        return "no answer"
    return None if said == expected else if_wrong


def mark_path(reply: str, finished: bool, *, condition: str, maze: Maze, answer: str) -> list[Mark]:
    walked = score(maze, reply, answer=answer, finished=finished)
    return [_mark(condition, walked.cause, reply, finished, path=walked.path)]


def mark_lookup(reply: str, finished: bool, *, maze: Maze, cells: list[Cell]) -> list[Mark]:
    """A mark for each cell, with its true type as the condition."""
    marks = []
    for cell, said in zip(cells, parsing.cell_types(answer_of(reply), cells), strict=True):
        cause = _cause(said, maze.type(cell), if_wrong="wrong type")
        marks.append(_mark(maze.type(cell), cause, reply, finished, asked=cell, said=said))
    return marks


def mark_size(reply: str, finished: bool, *, condition: str, maze: Maze) -> list[Mark]:
    said = parsing.grid_size(answer_of(reply))
    cause = _cause(said, (maze.n_rows, maze.n_columns), if_wrong="wrong size")
    return [_mark(condition, cause, reply, finished, said=said)]


def mark_point(
    reply: str, finished: bool, *, condition: str, maze: Maze, axes: bool, cell: Cell
) -> list[Mark]:
    """Only the first point counts."""
    points = parsing.points(answer_of(reply))
    said = point_cell(maze, points[0], axes=axes) if points else None
    is_outside = said is not None and not maze.contains(said)
    cause = _cause(said, cell, if_wrong="off the grid" if is_outside else "wrong cell")
    return [_mark(condition, cause, reply, finished, asked=cell, said=said)]


def mark_polyline(reply: str, finished: bool, *, maze: Maze) -> list[Mark]:
    """Four marks: for giving points at all, for the first, for the last, and for the route."""
    cells = [point_cell(maze, point) for point in parsing.points(answer_of(reply))]
    first = cells[0] if cells else None
    last = cells[-1] if cells else None
    causes = {
        "returned JSON": None if cells else "no answer",
        "started at S": _cause(first, maze.start, if_wrong="wrong cell"),
        "ended at E": _cause(last, maze.goal, if_wrong="wrong cell"),
    }
    marks = [_mark(condition, cause, reply, finished) for condition, cause in causes.items()]
    (solved,) = mark_path(reply, finished, condition="solved", maze=maze, answer="polyline")
    solved["points"] = cells
    return [*marks, solved]
