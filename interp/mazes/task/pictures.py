"""Mazes as images."""

from PIL import Image, ImageDraw, ImageFont

from interp.geometry import Boxes, grid_boxes
from interp.mazes.task.maze import Maze

CELL = 40
MARGIN = 32
_COLOURS = {"wall": "black", "floor": "white", "start": "#00aa00", "goal": "#dc0000"}


def cell_boxes(maze: Maze, *, axes: bool) -> Boxes:
    """Where `draw` puts each cell, row by row."""
    edge = MARGIN * axes
    box = (edge, edge, edge + CELL * maze.n_columns, edge + CELL * maze.n_rows)
    return grid_boxes(maze.n_rows, maze.n_columns, box=box)


def draw(maze: Maze, *, axes: bool = False) -> Image.Image:
    """40 pixels a cell. With `axes`, numbers fill a 32-pixel margin above and to the left."""
    boxes = cell_boxes(maze, axes=axes).int().tolist()
    image = Image.new("RGB", tuple(boxes[-1][2:]), "white")
    pen, large, small = (
        ImageDraw.Draw(image),
        ImageFont.load_default(26),
        ImageFont.load_default(16),
    )
    for cell, (x0, y0, x1, y1) in zip(maze.cells, boxes, strict=True):
        x, y = (x0 + x1) // 2, (y0 + y1) // 2
        pen.rectangle((x0, y0, x1 - 1, y1 - 1), fill=_COLOURS[maze.type(cell)])
        if cell in (maze.start, maze.goal):
            pen.text((x, y), "S" if cell == maze.start else "E", "white", large, anchor="mm")
        if axes and cell[0] == 0:
            pen.text((x, MARGIN // 2), str(cell[1]), "black", small, anchor="mm")
        if axes and cell[1] == 0:
            pen.text((MARGIN // 2, y), str(cell[0]), "black", small, anchor="mm")
    return image
