"""Figures of what a policy or a model did in a maze."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from interp.figures.style import COLOURS, panels, styled
from interp.mazes.actions import Episode
from interp.mazes.task.maze import Cell, Maze

TRUE, ANSWERED = COLOURS[0], COLOURS[1]


def show_maze(axes: Any, maze: Maze, title: str = "") -> None:
    walls = np.array([cell in maze.walls for cell in maze.cells]).reshape(maze.n_rows, -1)
    axes.imshow(walls, cmap="Greys", vmin=0, vmax=2.5)
    for letter, (row, column) in (("S", maze.start), ("E", maze.goal)):
        axes.text(column, row, letter, ha="center", va="center", weight="bold", zorder=5)
    axes.set(
        xticks=[], yticks=[], xlim=(-0.5, maze.n_columns - 0.5), ylim=(maze.n_rows - 0.5, -0.5)
    )
    axes.spines[:].set_visible(True)
    axes.set_title(title, fontsize=8)


def show_cells(axes: Any, cells: Sequence[Cell], *, shift: float = 0, **style: Any) -> None:
    rows, columns = np.array(cells, float).reshape(-1, 2).T + shift
    axes.plot(columns, rows, **style)


@styled
def draw_episodes(episodes: Mapping[str, Sequence[Episode]]) -> Figure:
    """A row for each policy. A cross marks where it walked into a wall or an edge."""
    figure, grid = panels(len(episodes), len(next(iter(episodes.values()))), (1.15, 1.45))
    for row, (name, own) in zip(grid, episodes.items(), strict=True):
        for axes, episode in zip(row, own, strict=True):
            ending = f"goal in {len(episode.actions)}" if episode.reached else "no goal"
            show_maze(axes, episode.maze, ending)
            show_cells(
                axes, episode.cells, color=TRUE if episode.reached else ANSWERED, lw=2.5, alpha=0.7
            )
            stuck = [a for a, b in zip(episode.cells, episode.cells[1:], strict=False) if a == b]
            show_cells(axes, stuck, shift=0.25, color=ANSWERED, marker="x", linestyle="")
        row[0].set_ylabel(name)
    figure.suptitle("Episodes from S to E; a cross marks an illegal move")
    return figure


def draw_marks(marks: pd.DataFrame, mazes: Mapping[str, Maze]) -> dict[str, Figure]:
    """A figure for each set of scored replies that has something to show on a maze."""
    drawn = {}
    for name, own in marks.groupby("experiment", sort=False):
        if name in ("lookup", "pointing"):
            drawn[name] = _draw_cells(name, own, mazes)
        elif name != "size":
            for condition, part in own[own["path"].notna()].groupby("condition"):
                stem = name if name == "polyline" else f"{name}-{condition.replace(', ', '-')}"
                drawn[stem] = _draw_paths(stem, part, mazes)
    return drawn


def _by_maze(
    marks: pd.DataFrame, mazes: Mapping[str, Maze]
) -> tuple[Figure, list[tuple[Any, Maze, Any]]]:
    groups = [own for _, own in marks.groupby("maze", sort=False)]
    figure, grid = panels(2, -(-len(groups) // 2), (1.6, 1.9))
    found = [
        (axes, mazes[own["id"].iloc[0]], own) for axes, own in zip(grid.flat, groups, strict=False)
    ]
    return figure, found


@styled
def _draw_paths(title: str, marks: pd.DataFrame, mazes: Mapping[str, Maze]) -> Figure:
    figure, found = _by_maze(marks, mazes)
    for axes, maze, own in found:
        mark = own.iloc[0]
        show_maze(axes, maze, f"{maze.name}: {'solved' if mark['correct'] else mark['cause']}")
        show_cells(axes, maze.path, shift=-0.12, color=TRUE)
        answered = mark["points"] if isinstance(mark.get("points"), list) else mark["path"]
        show_cells(axes, answered, shift=0.12, color=ANSWERED)
    figure.suptitle(f"{title}: the true path in blue, the answer in orange")
    return figure


@styled
def _draw_cells(name: str, marks: pd.DataFrame, mazes: Mapping[str, Maze]) -> Figure:
    figure, found = _by_maze(marks, mazes)
    for axes, maze, own in found:
        show_maze(axes, maze, f"{maze.name}: {own['correct'].sum()}/{len(own)}")
        for mark in own.itertuples():
            if name == "lookup":
                sign, colour = ("o", TRUE) if mark.correct else ("x", ANSWERED)
                show_cells(
                    axes, [mark.asked], marker=sign, color=colour, markersize=9, mfc="none", mew=1.5
                )
                continue
            show_cells(
                axes, [mark.asked], marker="s", color=TRUE, markersize=9, mfc="none", mew=1.5
            )
            if isinstance(mark.said, tuple):
                show_cells(
                    axes,
                    [mark.asked, mark.said],
                    marker="o",
                    markevery=[1],
                    color=ANSWERED,
                    lw=0.7,
                    markersize=4,
                )
    legend = (
        "circles are hits, crosses misses"
        if name == "lookup"
        else "squares were asked for, dots pointed at"
    )
    figure.suptitle(f"{name}: {legend}")
    return figure
