"""Figures of what a model said about mazes."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from interp.figures.annotations import set_caption
from interp.figures.style import COLOURS, panels, styled
from interp.mazes.task.maze import Cell, Maze

_BLUE = COLOURS[0]
_ORANGE = COLOURS[1]


def show_maze(axes: Axes, maze: Maze, title: str, letters: str = "SE") -> None:
    walls = np.array([cell in maze.walls for cell in maze.cells]).reshape(maze.n_rows, -1)
    axes.imshow(walls, cmap="Greys", vmin=0, vmax=2.5)
    for letter, (row, column) in zip(letters, (maze.start, maze.goal), strict=True):
        axes.text(column, row, letter, ha="center", va="center", weight="bold", zorder=5)
    axes.set(
        xticks=[], yticks=[], xlim=(-0.5, maze.n_columns - 0.5), ylim=(maze.n_rows - 0.5, -0.5)
    )
    axes.spines[:].set_visible(True)
    axes.set_title(title, fontsize=8)


def xy(cells: Sequence[Cell], *, shift: float = 0) -> Float[np.ndarray, "xy cell"]:
    """Where to plot cells. A `shift` down and to the right keeps two lines apart."""
    rows, columns = np.array(cells, float).reshape(-1, 2).T
    return np.stack([columns, rows]) + shift


def mark_figures(marks: pd.DataFrame, mazes: Mapping[str, Maze]) -> dict[str, Callable[[], Figure]]:
    """How to draw each set of scored replies that has something to show on a maze.

    `mazes` holds each question's maze, by its id.
    """
    figures: dict[str, Callable[[], Figure]] = {}
    for experiment, experiment_marks in marks.groupby("experiment", sort=False):
        if experiment == "lookup":
            figures[experiment] = partial(_draw_lookup, experiment_marks, mazes)
        elif experiment == "pointing":
            figures[experiment] = partial(_draw_pointing, experiment_marks, mazes)
        elif experiment in ("polyline", "points"):
            with_path = experiment_marks[experiment_marks["path"].notna()]
            figures[experiment] = partial(
                _draw_paths, experiment, with_path, mazes, column="points"
            )
        elif experiment in ("solve", "minimal"):
            for condition, condition_marks in experiment_marks.groupby("condition"):
                name = f"{experiment}-{condition.replace(', ', '-')}"
                figures[name] = partial(_draw_paths, name, condition_marks, mazes, column="path")
    return figures


class _Panel(NamedTuple):
    axes: Axes
    maze: Maze
    marks: pd.DataFrame


def _maze_panels(marks: pd.DataFrame, mazes: Mapping[str, Maze]) -> tuple[Figure, list[_Panel]]:
    """A figure with an empty panel for each maze, in two rows."""
    groups = [maze_marks for _, maze_marks in marks.groupby("maze", sort=False)]
    figure, grid = panels(2, math.ceil(len(groups) / 2), (1.6, 1.9))
    return figure, [
        _Panel(axes, mazes[maze_marks["id"].iloc[0]], maze_marks)
        for axes, maze_marks in zip(grid.flat, groups, strict=False)
    ]


@styled
def _draw_paths(
    title: str, marks: pd.DataFrame, mazes: Mapping[str, Maze], *, column: str
) -> Figure:
    """`column` holds the cells of each answer."""
    figure, maze_panels = _maze_panels(marks, mazes)
    for axes, maze, maze_marks in maze_panels:
        mark = maze_marks.iloc[0]
        verdict = "solved" if mark["correct"] else mark["cause"]
        show_maze(axes, maze, f"{maze.name}: {verdict}")
        axes.plot(*xy(maze.path, shift=-0.12), color=_BLUE)
        axes.plot(*xy(mark[column], shift=0.12), color=_ORANGE)
    figure.suptitle(f"{title}: the true path in blue, the answer in orange")
    set_caption(figure, "The path that the model gave for each maze, and why it fails.")
    return figure


@styled
def _draw_lookup(marks: pd.DataFrame, mazes: Mapping[str, Maze]) -> Figure:
    figure, maze_panels = _maze_panels(marks, mazes)
    for panel in maze_panels:
        _show_counted_maze(panel)
        for mark in panel.marks.itertuples():
            if mark.correct:
                _outline_cell(panel.axes, mark.asked, marker="o", colour=_BLUE)
            else:
                _outline_cell(panel.axes, mark.asked, marker="x", colour=_ORANGE)
    figure.suptitle("lookup: circles are hits, crosses misses")
    set_caption(figure, "The cells that the model was asked to name, and whether it was right.")
    return figure


@styled
def _draw_pointing(marks: pd.DataFrame, mazes: Mapping[str, Maze]) -> Figure:
    figure, maze_panels = _maze_panels(marks, mazes)
    for panel in maze_panels:
        _show_counted_maze(panel)
        for mark in panel.marks.itertuples():
            _outline_cell(panel.axes, mark.asked, marker="s", colour=_BLUE)
            if isinstance(mark.said, tuple):
                x, y = xy([mark.asked, mark.said])
                panel.axes.plot(
                    x, y, marker="o", markevery=[1], color=_ORANGE, linewidth=0.7, markersize=4
                )
    figure.suptitle("pointing: squares were asked for, dots pointed at")
    set_caption(figure, "The cells that the model was asked to point at, and where it pointed.")
    return figure


def _show_counted_maze(panel: _Panel) -> None:
    n_correct = panel.marks["correct"].sum()
    show_maze(panel.axes, panel.maze, f"{panel.maze.name}: {n_correct}/{len(panel.marks)}")


def _outline_cell(axes: Axes, cell: Cell, *, marker: str, colour: str) -> None:
    x, y = xy([cell])
    axes.plot(
        x, y, marker=marker, color=colour, markersize=9, markerfacecolor="none", markeredgewidth=1.5
    )
