"""The built-in task: mazes, their pictures and prompts, and the scoring of answers."""

from interp.mazes.image_study import examples, pair, processor_options
from interp.mazes.task.generator import fixed_set, generate, graded
from interp.mazes.task.maze import Maze, looks_like_mazes, read_mazes
from interp.mazes.task.pictures import cell_boxes, draw, point_cell
from interp.mazes.task.scoring import score

__all__ = [
    "Maze",
    "cell_boxes",
    "draw",
    "examples",
    "fixed_set",
    "generate",
    "graded",
    "looks_like_mazes",
    "pair",
    "point_cell",
    "processor_options",
    "read_mazes",
    "score",
]
