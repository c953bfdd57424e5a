"""The image study's internal analysis: the general similarity measures, with maze labels."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from interp.arguments import CACHE_OR_FOLDER, CELL, INDEX, checked
from interp.cache.reading import Cache, Record
from interp.defaults import IMAGE_MODEL, ModelFacts, is_study_model
from interp.display import layer_names
from interp.errors import InputError
from interp.mazes.image_study import CONDITIONS, PUBLISHED, PUBLISHED_AT_0
from interp.mazes.task.maze import TYPES, Cell, Maze
from interp.similarity.analysis import Similarity, similarity_analysis
from interp.similarity.curves import similarity_curves
from interp.text import plain_name

_FIXED_START = (
    "S is in the same cell of every maze, so start-start measures that place as much as the role. "
    "--move-start draws mazes in which it moves."
)


def holds_mazes(cache: Cache) -> bool:
    return all(
        "maze" in record.labels and "on_path" in record.region_labels for record in cache.examples
    )


@checked(cache=CACHE_OR_FOLDER)
def maze_curves(cache: Cache, **options: Any) -> pd.DataFrame:
    """`similarity_curves` with its `options`, by cell type, and the measure `corridor-slope`."""
    return similarity_curves(cache, "type", **_STUDY, **options)


@checked(region=INDEX | CELL)
def maze_analysis(
    cache: Cache, label: str | None = None, *, region: int | Cell | None = None, **options: Any
) -> Similarity:
    """`similarity_analysis` with the measures of `maze_curves`, unless `label` is another one.

    It takes the same `options`, and `region` may be a cell. For the study's own model, its
    published values stand beside ours.
    """
    options["region"] = region if isinstance(region, int) else partial(region_of, cell=region)
    if label is not None and plain_name(label) != "type":
        return similarity_analysis(cache, label, **options)
    result = similarity_analysis(cache, "type", **_STUDY, **options)
    starts = {Maze.from_text(text).start for text in {r.labels["maze"] for r in cache.examples}}
    if len(starts) == 1:
        result = replace(result, notes=[*result.notes, _FIXED_START])
    info = cache.info
    shape = (info["model_type"], info["n_layers"], cache.width)
    model = ModelFacts(info["model"], shape, info["random_weights"])
    if not (is_study_model(IMAGE_MODEL, model) and cache.site == "residual"):
        return result
    note = "published is the study's value (its state 32 is final). Its mazes and prompts differ."
    tables = {"published": beside_published(result.curves)}
    return replace(result, notes=[*result.notes, note], more_tables=tables)


def corridor_contrast(record: Record) -> Float[np.ndarray, "cell cell"]:
    """Steps along corridors between floor cells, less the mean for pairs as far apart in a line.

    Pairs are compared only with others at the same row and column offsets, so no function of
    straight-line distance can produce a slope.
    """
    maze = Maze.from_text(record.labels["maze"])
    floor = [cell for cell in maze.distances if maze.type(cell) == "floor"]
    contrast = np.zeros((len(maze.cells), len(maze.cells)), np.float32)
    if not floor:
        return contrast
    steps = np.array([_steps_to(floor, maze, origin) for origin in floor], float)
    rows, columns = np.array(floor).T
    # One number for each combination of row offset and column offset.
    offset = abs(rows[:, None] - rows) * maze.n_columns + abs(columns[:, None] - columns)
    total_steps = np.bincount(offset.ravel(), weights=steps.ravel())
    n_pairs = np.bincount(offset.ravel())
    regions = rows * maze.n_columns + columns
    contrast[np.ix_(regions, regions)] = steps - total_steps[offset] / n_pairs[offset]
    return contrast


_STUDY: dict[str, Any] = {
    "classes": TYPES,
    "leave_out": ("start", "goal"),
    "contrasts": {"corridor-slope": corridor_contrast},
}


def _steps_to(cells: list[Cell], maze: Maze, origin: Cell) -> list[int]:
    distances = maze.distances_from(origin)
    return [distances[cell] for cell in cells]


def region_of(record: Record, cell: Cell | None) -> int:
    """The region number of a cell: by default (3, 9), or in a smaller maze the nearest to it."""
    maze = Maze.from_text(record.labels["maze"])
    cell = cell or (min(3, maze.n_rows - 1), min(9, maze.n_columns - 1))
    if not maze.contains(cell):
        raise InputError(
            f"{record.id} is {maze.n_rows}x{maze.n_columns}, so it has no cell {cell}."
        )
    return maze.cells.index(cell)


def beside_published(curves: pd.DataFrame) -> pd.DataFrame:
    """Our values and the study's for Qwen3.5-4B. Its state 32 is our "final"."""
    rows = [
        {"condition": condition, "measure": measure, "state": state, "published": value}
        for state, published in (("0", PUBLISHED_AT_0), ("final", PUBLISHED))
        for measure, values in published.items()
        for condition, value in zip(CONDITIONS, values, strict=True)
    ]
    ours = curves.assign(state=layer_names(curves))
    ours = ours[["condition", "measure", "state", "value", "low", "high"]]
    return ours.rename(columns={"value": "ours"}).merge(pd.DataFrame(rows))
