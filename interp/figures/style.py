"""What all figures share."""

import functools
import io
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, ParamSpec

import matplotlib
import numpy as np
from jaxtyping import Shaped
from matplotlib.axes import Axes
from matplotlib.figure import Figure

if TYPE_CHECKING:
    from matplotlib.typing import RcKeyType

VERMILION = "#D55E00"
ORANGE = "#E69F00"
SKY_BLUE = "#56B4E9"
COLOURS = ["#0072B2", VERMILION, "#009E73", "#CC79A7", ORANGE, SKY_BLUE, "#000000", "#999999"]
"""Okabe and Ito's palette, which colour-blind readers can tell apart."""
_STYLE: "dict[RcKeyType, object]" = {
    "text.parse_math": False,  # users' labels stay text
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "pdf.fonttype": 42,
    "savefig.bbox": "standard",  # cropping would move the points that a report marks
}
_Options = ParamSpec("_Options")


class _Figure(Figure):
    """Keeps the style when it is saved, which is when matplotlib reads some of the settings."""

    def savefig(self, *args: Any, **options: Any) -> None:
        with matplotlib.rc_context(_STYLE):
            super().savefig(*args, **options)

    def _repr_png_(self) -> bytes:
        """Notebooks show it even if pyplot was never set up."""
        with io.BytesIO() as buffer:
            self.savefig(buffer, format="png")
            return buffer.getvalue()


def styled(draw: Callable[_Options, Figure]) -> Callable[_Options, Figure]:
    """Makes a function draw in this style, leaving the user's matplotlib settings as they were."""

    @functools.wraps(draw)
    def draw_in_style(*args: _Options.args, **options: _Options.kwargs) -> Figure:
        with matplotlib.rc_context(_STYLE):
            return draw(*args, **options)

    return draw_in_style


def blank_figure(size: tuple[float, float]) -> Figure:
    return _Figure(size, layout="constrained")


def panels(
    n_rows: int, n_columns: int, size: tuple[float, float], *, sharey: bool | Literal["col"] = False
) -> tuple[Figure, Shaped[np.ndarray, "row column"]]:
    """A figure and its grid of Axes. `size` is the width and height of one panel, in inches."""
    width, height = size
    figure = blank_figure((width * n_columns + 1.4, height * n_rows + 0.6))
    return figure, figure.subplots(n_rows, n_columns, squeeze=False, sharey=sharey)


def one_panel(size: tuple[float, float]) -> tuple[Figure, Axes]:
    figure, grid = panels(1, 1, size)
    return figure, grid.item()
