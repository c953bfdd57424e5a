"""Mazes as images, and where their cells lie in them."""

from collections.abc import Sequence
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

from interp.arguments import checked
from interp.geometry import Boxes, grid_boxes
from interp.mazes.task.maze import Cell, Maze

CELL_SIZE = 40
MARGIN = 32
_POINT_SCALE = 1000
"""Points run from 0 to this over the whole picture."""
_COLOURS = {"wall": "black", "floor": "white", "start": "#00aa00", "goal": "#dc0000"}


class _Frame(NamedTuple):
    """A picture's measures in pixels."""

    margin: int
    width: int
    height: int


def _frame(maze: Maze, axes: bool, cell_size: int = CELL_SIZE) -> _Frame:
    margin = MARGIN if axes else 0
    return _Frame(margin, margin + cell_size * maze.n_columns, margin + cell_size * maze.n_rows)


def cell_boxes(maze: Maze, *, axes: bool, cell_size: int = CELL_SIZE) -> Boxes:
    """Where `draw` puts each cell, row by row."""
    margin, width, height = _frame(maze, axes, cell_size)
    return grid_boxes(maze.n_rows, maze.n_columns, box=(margin, margin, width, height))


@checked()
def draw(maze: Maze, *, axes: bool = False, cell_size: int = CELL_SIZE) -> Image.Image:
    """A `maze` as a PIL image.

    `cell_size` is in pixels. With `axes`, numbers fill a 32-pixel margin above and left.
    """
    frame = _frame(maze, axes, cell_size)
    image = Image.new("RGB", (frame.width, frame.height), "white")
    pen = ImageDraw.Draw(image)
    letter_font = ImageFont.load_default(round(0.65 * cell_size))
    number_font = ImageFont.load_default(min(16, cell_size // 2))
    boxes = cell_boxes(maze, axes=axes, cell_size=cell_size).int().tolist()
    for cell, (x0, y0, x1, y1) in zip(maze.cells, boxes, strict=True):
        row, column = cell
        x = (x0 + x1) // 2
        y = (y0 + y1) // 2
        pen.rectangle((x0, y0, x1 - 1, y1 - 1), fill=_COLOURS[maze.type(cell)])
        if cell in (maze.start, maze.goal):
            pen.text((x, y), "S" if cell == maze.start else "E", "white", letter_font, anchor="mm")
        if axes and row == 0:
            pen.text((x, MARGIN // 2), str(column), "black", number_font, anchor="mm")
        if axes and column == 0:
            pen.text((MARGIN // 2, y), str(row), "black", number_font, anchor="mm")
    return image


def point_cell(maze: Maze, point: Sequence[float], *, axes: bool = True) -> Cell:
    """The cell under (x, y), from 0 to 1000 over the whole picture. It may be off the grid."""
    frame = _frame(maze, axes)
    x, y = point
    row = (y / _POINT_SCALE * frame.height - frame.margin) // CELL_SIZE
    column = (x / _POINT_SCALE * frame.width - frame.margin) // CELL_SIZE
    return int(row), int(column)


def cell_point(maze: Maze, cell: Cell, *, axes: bool = True) -> list[int]:
    """The middle of a cell as [x, y], from 0 to 1000 over the whole picture."""
    frame = _frame(maze, axes)
    row, column = cell
    x = frame.margin + CELL_SIZE * (column + 0.5)
    y = frame.margin + CELL_SIZE * (row + 0.5)
    return [round(_POINT_SCALE * x / frame.width), round(_POINT_SCALE * y / frame.height)]
