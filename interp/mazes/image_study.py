"""The image study's examples, and its published figures for Qwen3.5-4B.

The study is peeache/maze-solving-qwen35. Its mazes and prompts are not ours.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from interp.arguments import CELL, MAZE, TEXT, checked, list_of
from interp.errors import InputError
from interp.examples import Example
from interp.mazes.prompts import PROMPTS
from interp.mazes.task.generator import fixed_set
from interp.mazes.task.maze import Cell, Maze
from interp.mazes.task.pictures import CELL_SIZE, cell_boxes, draw
from interp.text import Label

CONDITIONS = ("axes", "no-axes")
PUBLISHED = {
    "wall-wall": (0.412, 0.418),
    "floor-floor": (0.471, 0.512),
    "wall-floor": (0.407, 0.429),
    "separation": (0.035, 0.036),
    "start-start": (0.977, 0.911),
    "goal-goal": (0.930, 0.729),
    "start-goal": (0.688, 0.362),
    "same-coordinate": (0.561, 0.597),
    "other-coordinate": (0.411, 0.417),
    "coordinate-gap": (0.150, 0.180),
    "distance-gap": (0.185, 0.193),
}
"""At the study's state 32, which is our "final", for each of CONDITIONS."""
PUBLISHED_AT_0 = {"separation": (0.046, 0.042)}


@checked(mazes=list_of(MAZE, "a list of mazes"), conditions=list_of(TEXT, "a list of names"))
def examples(
    mazes: Iterable[Maze] | None = None,
    *,
    conditions: Iterable[str] = CONDITIONS,
    cell_size: int = CELL_SIZE,
) -> Iterator[Example]:
    """Each of `mazes`, by default the fixed twelve, as a picture in each of the `conditions`.

    Those are "axes" and "no-axes". `cell_size` is in pixels.
    """
    conditions = list(conditions)
    for maze in fixed_set() if mazes is None else mazes:
        for condition in conditions:
            axes = condition == "axes"
            yield Example(
                f"{maze.name}-{condition}",
                PROMPTS["solve-image-moves"],
                system=PROMPTS["system-image"],
                image=draw(maze, axes=axes, cell_size=cell_size),
                regions=cell_boxes(maze, axes=axes, cell_size=cell_size),
                region_labels=cell_labels(maze),
                labels={"condition": condition, "level": maze.level, "maze": maze.to_text()},
                group=maze.name,
                data_name="mazes",
            )


def cell_labels(maze: Maze) -> dict[str, list[Label | None]]:
    """The built-in probe targets. Walls have neither `on_path` nor `distance`."""
    path = set(maze.path)
    distances = {cell: float(n_moves) for cell, n_moves in maze.distances.items()}
    return {
        "type": [maze.type(cell) for cell in maze.cells],
        "row": [row for row, _ in maze.cells],
        "column": [column for _, column in maze.cells],
        "on_path": [cell in path if maze.is_open(cell) else None for cell in maze.cells],
        "distance": [distances.get(cell) for cell in maze.cells],
    }


def processor_options(model_type: str) -> dict[str, dict[str, int]]:
    """SmolVLM would upscale a maze to 32x32 tokens; this gives 16x16, as Qwen3.5 has."""
    return {"size": {"longest_edge": 1024}} if model_type == "idefics3" else {}


@checked(cell=CELL)
def pair(
    maze: Maze, cell: Cell | None = None, *, cell_size: int = CELL_SIZE
) -> tuple[Example, Example, tuple[str, str]]:
    """Two examples of a `maze` that ask about one `cell`, a wall and then floor; and the answers.

    `cell_size` is in pixels.
    """
    cell = cell or maze.path[len(maze.path) // 2]
    if not maze.contains(cell) or cell in (maze.start, maze.goal):
        raise InputError(f"Choose a wall or floor cell of the maze, not {cell}.")
    row, column = cell
    question = f"What is at row {row}, column {column} of this maze? Answer Wall or Floor."

    def version(name: str, walls: frozenset[Cell]) -> Example:
        image = draw(replace(maze, walls=walls), axes=True, cell_size=cell_size)
        regions = cell_boxes(maze, axes=True, cell_size=cell_size)
        return Example(f"{maze.name}-{name}", question, image=image, regions=regions)

    wall = version("wall", maze.walls | {cell})
    floor = version("floor", maze.walls - {cell})
    return wall, floor, ("Wall", "Floor")
