"""The image study's behavioural experiments: each is its questions, their answers and a scorer."""

import json
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise, product
from string import Template
from typing import Literal, NamedTuple

from interp.examples import Example
from interp.mazes.behaviour import marking
from interp.mazes.behaviour.marking import Mark
from interp.mazes.task.generator import generate
from interp.mazes.task.maze import Cell, Maze
from interp.mazes.task.pictures import cell_point, draw

View = Literal["text", "axes", "no-axes"]
"""A maze is shown as text, or as a picture with or without numbered axes."""
_PICTURE_VIEWS: tuple[View, ...] = ("axes", "no-axes")
_FORMS: dict[str, View] = {"text": "text", "image": "axes"}
"""The two forms in which a maze is given to be solved."""
_MOVE_WORDS = {"U": "up", "R": "right", "D": "down", "L": "left"}


@dataclass(frozen=True, kw_only=True)
class Question:
    experiment: str
    id: str
    maze: Maze
    view: View
    prompt: str
    """The name of its prompt."""
    system: str | None = None
    """The name of its system prompt."""
    placeholders: Mapping[str, str] = field(default_factory=dict)
    """What fills the prompt, besides $maze."""
    known: str
    """A right reply."""
    mark: Callable[[str, bool], list[Mark]]
    """From a reply, and whether it ended by itself."""

    def example(self, prompts: Mapping[str, str], *, thinking: bool = False) -> Example:
        """`prompts` holds the text of each prompt, by name."""
        template = Template(prompts[self.prompt])
        return Example(
            self.id,
            template.safe_substitute(maze=self.maze.to_text(), **self.placeholders),
            system=prompts[self.system] if self.system else None,
            image=None if self.view == "text" else draw(self.maze, axes=self.view == "axes"),
            group=self.maze.name,
            thinking=thinking,
        )


def _cell_text(cell: Cell) -> str:
    row, column = cell
    return f"({row},{column})"


def _points_json(maze: Maze, cells: Sequence[Cell], *, axes: bool) -> str:
    return json.dumps([{"point_2d": cell_point(maze, cell, axes=axes)} for cell in cells])


def solve(mazes: Sequence[Maze]) -> Iterator[Question]:
    """Give the route in a set format, with the rules spelled out."""
    for answer, form, maze in product(("moves", "runs"), _FORMS, mazes):
        prompt = f"solve-{form}-{answer}"
        route = maze.solution if answer == "moves" else _solution_runs(maze)
        yield Question(
            experiment="solve",
            id=f"{prompt}-{maze.name}",
            maze=maze,
            view=_FORMS[form],
            prompt=prompt,
            system=f"system-{form}",
            known=f"FINAL ANSWER: {route}",
            mark=partial(
                marking.mark_path, condition=f"{form}, {answer}", maze=maze, answer=answer
            ),
        )


def _solution_runs(maze: Maze) -> str:
    runs = []
    for first, last in pairwise(maze.corners):
        direction = maze.optimal_moves(first)[0]
        runs.append(f"{direction} {_cell_text(first)} -> {_cell_text(last)}")
    return "; ".join(runs)


def minimal(mazes: Sequence[Maze]) -> Iterator[Question]:
    """Give the route in any words, with no rules given."""
    for form, maze in product(_FORMS, mazes):
        route = ", ".join(_MOVE_WORDS[move] for move in maze.solution)
        yield Question(
            experiment="minimal",
            id=f"minimal-{form}-{maze.name}",
            maze=maze,
            view=_FORMS[form],
            prompt=f"minimal-{form}",
            known=f"Go {route}.",
            mark=partial(marking.mark_path, condition=form, maze=maze, answer="prose"),
        )


def lookup(mazes: Sequence[Maze]) -> Iterator[Question]:
    """Say what is in each of eight cells."""
    for maze in mazes:
        cells = lookup_cells(maze)
        yield Question(
            experiment="lookup",
            id=f"lookup-{maze.name}",
            maze=maze,
            view="axes",
            prompt="lookup",
            placeholders={"cells": ", ".join(map(_cell_text, cells))},
            known="\n".join(maze.type(cell).upper() for cell in cells),
            mark=partial(marking.mark_lookup, maze=maze, cells=cells),
        )


def lookup_cells(maze: Maze) -> list[Cell]:
    """S, E, three walls and three open cells, shuffled."""
    rng = random.Random(maze.to_text())
    cells = [maze.start, maze.goal]
    for kind in ("wall", "floor"):
        candidates = [cell for cell in maze.cells if maze.type(cell) == kind]
        cells += rng.sample(candidates, min(3, len(candidates)))
    return rng.sample(cells, len(cells))


def size(_: Sequence[Maze]) -> Iterator[Question]:
    """Count the rows and columns. It has mazes of its own, in five sizes."""
    for view, side in product(_PICTURE_VIEWS, (7, 9, 11, 13, 15)):
        maze = replace(generate(side, density=(0.25, 0.35)), name=f"{side}x{side}")
        yield Question(
            experiment="size",
            id=f"size-{view}-{side}",
            maze=maze,
            view=view,
            prompt="size",
            known=maze.name,
            mark=partial(marking.mark_size, condition=view, maze=maze),
        )


class _Target(NamedTuple):
    """A cell to point at, and how it is asked for."""

    cell: Cell
    condition: str
    view: View
    prompt: str
    placeholders: Mapping[str, str]


def _targets(maze: Maze) -> Iterator[_Target]:
    """S and E by their letters, then two random cells by their coordinates in both views."""
    for letter, cell in (("S", maze.start), ("E", maze.goal)):
        yield _Target(cell, "S or E, no-axes", "no-axes", "point-marker", {"target": letter})
    inside_border = list(product(range(1, maze.n_rows - 1), range(1, maze.n_columns - 1)))
    candidates = inside_border or maze.cells
    cells = random.Random(maze.to_text()).sample(candidates, min(2, len(candidates)))
    for view, cell in product(_PICTURE_VIEWS, cells):
        yield _Target(cell, f"coordinate, {view}", view, "point-cell", {"cell": _cell_text(cell)})


def pointing(mazes: Sequence[Maze]) -> Iterator[Question]:
    """Point at a cell in the picture."""
    for maze in mazes:
        for number, target in enumerate(_targets(maze)):
            axes = target.view == "axes"
            mark = partial(
                marking.mark_point,
                condition=target.condition,
                maze=maze,
                axes=axes,
                cell=target.cell,
            )
            yield Question(
                experiment="pointing",
                id=f"pointing-{maze.name}-{number}",
                maze=maze,
                view=target.view,
                prompt=target.prompt,
                placeholders=target.placeholders,
                known=_points_json(maze, [target.cell], axes=axes),
                mark=mark,
            )


def points(mazes: Sequence[Maze]) -> Iterator[Question]:
    """Draw the route as a point on each of its cells."""
    return (_drawn_route("points", maze, maze.path) for maze in mazes)


def polyline(mazes: Sequence[Maze]) -> Iterator[Question]:
    """Draw the route as points on its ends and corners."""
    return (_drawn_route("polyline", maze, maze.corners) for maze in mazes)


def _drawn_route(experiment: str, maze: Maze, cells: Sequence[Cell]) -> Question:
    return Question(
        experiment=experiment,
        id=f"{experiment}-{maze.name}",
        maze=maze,
        view="axes",
        prompt=experiment,
        known=_points_json(maze, cells, axes=True),
        mark=partial(marking.mark_polyline, maze=maze),
    )


EXPERIMENTS = {
    make.__name__: make for make in (solve, minimal, lookup, size, pointing, points, polyline)
}
