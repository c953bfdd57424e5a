"""The image study's behavioural experiments: each is its questions, their answers and a scorer."""

import json
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise, product
from string import Template
from typing import Any

from interp.examples import Example
from interp.mazes.task import parsing
from interp.mazes.task.generator import generate
from interp.mazes.task.maze import Cell, Maze
from interp.mazes.task.pictures import draw
from interp.mazes.task.scoring import answer_of, cell_point, corners, point_cell, refined, score

Mark = dict[str, Any]
"""One thing judged in a reply: its condition, whether it is correct, the cause, what was read."""


@dataclass(frozen=True)
class Question:
    id: str
    maze: Maze
    axes: bool | None
    """None shows the maze as text."""
    prompt: str
    known: str
    """A right reply."""
    mark: Callable[[str, bool], list[Mark]]
    """From a reply, and whether it ended by itself."""
    system: str | None = None
    fill: Mapping[str, str] = field(default_factory=dict)

    def example(self, prompts: Mapping[str, str], *, thinking: bool = False) -> Example:
        return Example(
            self.id,
            Template(prompts[self.prompt]).safe_substitute(maze=self.maze.to_text(), **self.fill),
            system=self.system and prompts[self.system],
            image=None if self.axes is None else draw(self.maze, axes=self.axes),
            group=self.maze.name,
            thinking=thinking,
        )


def _written(cell: Cell) -> str:
    return "({},{})".format(*cell)


def _as_json(maze: Maze, cells: Sequence[Cell], axes: bool) -> str:
    return json.dumps([{"point_2d": cell_point(maze, cell, axes=axes)} for cell in cells])


def _mark(condition: str, cause: str | None, reply: str, finished: bool, **read: Any) -> Mark:
    return {
        "condition": condition,
        "correct": not cause,
        "cause": cause and refined(cause, reply, finished),
        **read,
    }


def _mark_path(condition: str, maze: Maze, answer: str, reply: str, finished: bool) -> list[Mark]:
    found = score(maze, reply, answer=answer, finished=finished)
    return [_mark(condition, found.cause, reply, finished, path=found.path)]


def solve(mazes: Sequence[Maze]) -> Iterator[Question]:
    for answer, (form, axes), maze in product(
        ("moves", "runs"), (("text", None), ("image", True)), mazes
    ):
        stretches = pairwise(corners(maze.path))
        runs = "; ".join(
            f"{maze.optimal_moves(a)[0]} {_written(a)} -> {_written(b)}" for a, b in stretches
        )
        known, name = (
            f"FINAL ANSWER: {maze.solution if answer == 'moves' else runs}",
            f"solve-{form}-{answer}",
        )
        mark = partial(_mark_path, f"{form}, {answer}", maze, answer)
        yield Question(f"{name}-{maze.name}", maze, axes, name, known, mark, f"system-{form}")


def minimal(mazes: Sequence[Maze]) -> Iterator[Question]:
    words = {"U": "up", "R": "right", "D": "down", "L": "left"}
    for (form, axes), maze in product((("text", None), ("image", True)), mazes):
        known = f"Go {', '.join(words[move] for move in maze.solution)}."
        mark = partial(_mark_path, form, maze, "prose")
        yield Question(f"minimal-{form}-{maze.name}", maze, axes, f"minimal-{form}", known, mark)


def lookup_cells(maze: Maze) -> list[Cell]:
    """S, E, three walls and three open cells, shuffled."""
    rng, cells = random.Random(maze.to_text()), [maze.start, maze.goal]
    for kind in ("wall", "floor"):
        own = [cell for cell in maze.cells if maze.type(cell) == kind]
        cells += rng.sample(own, min(3, len(own)))
    return rng.sample(cells, len(cells))


def _mark_lookup(maze: Maze, reply: str, finished: bool) -> list[Mark]:
    cells, marks = lookup_cells(maze), []
    for cell, said in zip(cells, parsing.cell_types(answer_of(reply), cells), strict=True):
        cause = None if said == maze.type(cell) else "wrong type" if said else "no answer"
        marks.append(_mark(maze.type(cell), cause, reply, finished, asked=cell, said=said))
    return marks


def lookup(mazes: Sequence[Maze]) -> Iterator[Question]:
    for maze in mazes:
        cells, mark = lookup_cells(maze), partial(_mark_lookup, maze)
        known, fill = (
            "\n".join(maze.type(c).upper() for c in cells),
            {"cells": ", ".join(map(_written, cells))},
        )
        yield Question(f"lookup-{maze.name}", maze, True, "lookup", known, mark, fill=fill)


def _mark_size(condition: str, n: int, reply: str, finished: bool) -> list[Mark]:
    said = parsing.grid_size(answer_of(reply))
    cause = None if said == (n, n) else "wrong size" if said else "no answer"
    return [_mark(condition, cause, reply, finished, said=said)]


def size(_: Sequence[Maze]) -> Iterator[Question]:
    for (condition, axes), n in product((("axes", True), ("no-axes", False)), (7, 9, 11, 13, 15)):
        maze = replace(generate(n, density=(0.25, 0.35)), name=f"{n}x{n}")
        yield Question(
            f"size-{condition}-{n}",
            maze,
            axes,
            "size",
            maze.name,
            partial(_mark_size, condition, n),
        )


def _mark_point(
    condition: str, maze: Maze, axes: bool, cell: Cell, reply: str, finished: bool
) -> list[Mark]:
    found = parsing.points(answer_of(reply))
    said = point_cell(maze, found[0], axes=axes) if found else None
    miss = "no answer" if not said else "wrong cell" if maze.contains(said) else "off the grid"
    return [
        _mark(condition, None if said == cell else miss, reply, finished, asked=cell, said=said)
    ]


def pointing(mazes: Sequence[Maze]) -> Iterator[Question]:
    for maze in mazes:
        inner = list(product(range(1, maze.n_rows - 1), range(1, maze.n_columns - 1))) or maze.cells
        named = random.Random(maze.to_text()).sample(inner, min(2, len(inner)))
        asked = [("marker", "S or E, no-axes", False, cell) for cell in (maze.start, maze.goal)]
        asked += [("cell", "coordinate, axes", True, cell) for cell in named]
        asked += [("cell", "coordinate, no-axes", False, cell) for cell in named]
        for number, (kind, condition, axes, cell) in enumerate(asked):
            fill = (
                {"target": "S" if cell == maze.start else "E"}
                if kind == "marker"
                else {"cell": _written(cell)}
            )
            known, mark = (
                _as_json(maze, [cell], axes),
                partial(_mark_point, condition, maze, axes, cell),
            )
            yield Question(
                f"pointing-{maze.name}-{number}",
                maze,
                axes,
                f"point-{kind}",
                known,
                mark,
                fill=fill,
            )


def _mark_polyline(maze: Maze, reply: str, finished: bool) -> list[Mark]:
    cells = [point_cell(maze, point) for point in parsing.points(answer_of(reply))]
    missing = None if cells else "no answer"
    causes = {
        "returned JSON": missing,
        "started at S": missing or (None if cells[0] == maze.start else "wrong cell"),
        "ended at E": missing or (None if cells[-1] == maze.goal else "wrong cell"),
    }
    (solved,) = _mark_path("solved", maze, "polyline", reply, finished)
    return [
        *(_mark(*found, reply, finished) for found in causes.items()),
        solved | {"points": cells},
    ]


def polyline(mazes: Sequence[Maze]) -> Iterator[Question]:
    for maze in mazes:
        known = _as_json(maze, corners(maze.path), True)
        yield Question(
            f"polyline-{maze.name}", maze, True, "polyline", known, partial(_mark_polyline, maze)
        )


EXPERIMENTS = {make.__name__: make for make in (solve, minimal, lookup, size, pointing, polyline)}
PUBLISHED = {
    "solve": {
        "text, moves": "4/12",
        "image, moves": "1/12",
        "text, runs": "3/12",
        "image, runs": "1/12",
    },
    "minimal": {"text": "0/12", "image": "0/12"},
    "lookup": {
        "start": "12/12",
        "goal": "8/12",
        "floor": "24/36",
        "wall": "23/36",
        "overall": "67/96",
    },
    "size": {"axes": "5/5", "no-axes": "5/5", "overall": "10/10"},
    "pointing": {
        "S or E, no-axes": "4/6",
        "coordinate, axes": "1/12",
        "coordinate, no-axes": "0/12",
        "overall": "5/30",
    },
    "polyline": {
        "returned JSON": "3/3",
        "started at S": "3/3",
        "ended at E": "0/3",
        "solved": "0/3",
    },
}
"""The study's counts for Qwen3.5-4B, on its own mazes and prompts. It also orders our tables."""
