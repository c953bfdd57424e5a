"""What can be told of a maze's cell without finding any way through the maze."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from interp.mazes.task.maze import Maze

_REACH = 2


def local_features(
    mazes: Sequence[str], rows: Sequence[int], columns: Sequence[int]
) -> Float[np.ndarray, "cell feature"]:
    """For cells of mazes given as text: the place, the nearby walls, and the way to S and to E."""
    parsed = {text: Maze.from_text(text) for text in set(mazes)}
    offsets = range(-_REACH, _REACH + 1)
    features = []
    for text, row, column in zip(mazes, rows, columns, strict=True):
        maze = parsed[text]
        of_cell: list[float] = [row, column]
        of_cell += [
            maze.is_open((row + down, column + right)) for down in offsets for right in offsets
        ]
        for end_row, end_column in (maze.start, maze.goal):
            down = end_row - row
            right = end_column - column
            of_cell += [down, right, abs(down) + abs(right), np.hypot(down, right)]
        features.append(of_cell)
    return np.array(features, np.float32)
