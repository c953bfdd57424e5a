"""Figures of what a policy or a model did in a maze."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from interp.figures import COLOURS, panels, styled
from interp.mazes.actions import Episode
from interp.mazes.maze import Cell, Maze

TRUE, ANSWERED = COLOURS[0], COLOURS[1]


def show_maze(axes: Any, maze: Maze, title: str = "") -> None:
    walls = np.array([cell in maze.walls for cell in maze.cells]).reshape(maze.n_rows, -1)
    axes.imshow(walls, cmap="Greys", vmin=0, vmax=1.5)
    for letter, (row, column) in (("S", maze.start), ("E", maze.goal)):
        axes.text(column, row, letter, ha="center", va="center", weight="bold", zorder=5)
    axes.set(xticks=[], yticks=[], xlim=(-0.5, maze.n_columns - 0.5), ylim=(maze.n_rows - 0.5, -0.5))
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
            show_cells(axes, episode.cells, color=TRUE if episode.reached else ANSWERED, lw=2.5, alpha=0.7)
            stuck = [a for a, b in zip(episode.cells, episode.cells[1:], strict=False) if a == b]
            show_cells(axes, stuck, shift=0.25, color=ANSWERED, marker="x", linestyle="")
        row[0].set_ylabel(name)
    figure.suptitle("Episodes from S to E; a cross marks an illegal move")
    return figure
