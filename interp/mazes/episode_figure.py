"""Episodes drawn on their grids, with the depth and the repeats of each move."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from interp.figures.annotations import set_caption
from interp.figures.style import panels, styled
from interp.mazes.actions import Episode
from interp.mazes.drawings import show_maze
from interp.mazes.task.maze import MOVES
from interp.mazes.trials import Trial

_SIDE_STEP = 0.16
"""Arrows keep to their right, so that a move and its reverse can both be seen."""


@styled
def draw_episodes(trials: Mapping[str, Trial], n_episodes: int) -> Figure:
    """A row for each policy."""
    n_episodes = min(n_episodes, len(trials["full"].episodes))
    figure, grid = panels(len(trials), n_episodes, (1.3, 1.6))
    most_blocks = max(len(trace["blocks"]) for trace in trials["full"].traces)
    scale = ScalarMappable(Normalize(0, 1.15 * most_blocks), colormaps["viridis"])
    for row, (policy, trial) in zip(grid, trials.items(), strict=True):
        for axes, episode, depths in zip(row, trial.episodes, trial.episode_depths, strict=False):
            _show_episode(axes, episode, depths, scale)
        row[0].set_ylabel(policy)
    bar = figure.colorbar(scale, ax=grid, label="Blocks run for the move", pad=0.01)
    bar.ax.set_ylim(0, most_blocks)
    figure.suptitle("Episodes from A to G. A number counts repeats; a bar marks an illegal move")
    set_caption(figure, "The moves of each policy, coloured by the number of blocks that ran.")
    return figure


def _show_episode(
    axes: Axes, episode: Episode, depths: Sequence[int], scale: ScalarMappable
) -> None:
    ending = f"goal in {len(episode.actions)}" if episode.reached else "no goal"
    show_maze(axes, episode.maze, ending, letters="AG")
    moves = list(zip(episode.cells, episode.actions, episode.cells[1:], strict=False))
    depth_of = dict(zip(moves, depths, strict=False))
    for move, n_times in Counter(moves).items():
        (row, column), action, after = move
        down, right = MOVES[action[0]]
        is_legal = after != (row, column)
        x = column - _SIDE_STEP * down
        y = row + _SIDE_STEP * right
        length = 0.85 if is_legal else 0.45
        colour = scale.to_rgba(np.array(depth_of[move])) if depths else "black"
        style = "-|>" if is_legal else "|-|,widthA=0,widthB=0.35"
        axes.annotate(
            "",
            (x + length * right, y + length * down),
            (x + 0.15 * right, y + 0.15 * down),
            arrowprops={
                "arrowstyle": style,
                "color": colour,
                "lw": 1.5,
                "shrinkA": 0,
                "shrinkB": 0,
            },
        )
        if n_times > 1:
            label_x = x + length / 2 * right - 1.3 * _SIDE_STEP * down
            label_y = y + length / 2 * down + 1.3 * _SIDE_STEP * right
            axes.text(label_x, label_y, str(n_times), fontsize=6, ha="center", va="center")
