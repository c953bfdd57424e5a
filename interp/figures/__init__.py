"""Figures, as matplotlib objects that need no display."""

from interp.figures.curves import cosines, probe, similarity
from interp.figures.maps import effects, five_layers, heatmaps, matrix, token_grid
from interp.figures.style import save

__all__ = [
    "cosines",
    "effects",
    "five_layers",
    "heatmaps",
    "matrix",
    "probe",
    "save",
    "similarity",
    "token_grid",
]
