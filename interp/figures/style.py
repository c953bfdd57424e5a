"""What all figures share."""

import functools
import io
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec

import matplotlib
from matplotlib.figure import Figure

if TYPE_CHECKING:
    from matplotlib.typing import RcKeyType

COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999"]
"""Okabe and Ito's palette, which colour-blind readers can tell apart."""
_STYLE: "dict[RcKeyType, int]" = {
    "text.parse_math": False,  # users' labels stay text
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "pdf.fonttype": 42,
}
_Options = ParamSpec("_Options")


class _Figure(Figure):
    def savefig(self, *args: Any, **options: Any) -> None:
        with matplotlib.rc_context(_STYLE):
            super().savefig(*args, **options)

    def _repr_png_(self) -> bytes:
        """Notebooks show it even if pyplot was never set up."""
        with io.BytesIO() as buffer:
            self.savefig(buffer, format="png")
            return buffer.getvalue()


def styled(draw: Callable[_Options, Figure]) -> Callable[_Options, Figure]:
    @functools.wraps(draw)
    def inside(*args: _Options.args, **options: _Options.kwargs) -> Figure:
        with matplotlib.rc_context(_STYLE):
            return draw(*args, **options)

    return inside


def panels(
    n_rows: int, n_columns: int, size: tuple[float, float], **shared: Any
) -> tuple[Figure, Any]:
    figure = _Figure((size[0] * n_columns + 1.4, size[1] * n_rows + 0.4), layout="constrained")
    return figure, figure.subplots(n_rows, n_columns, squeeze=False, **shared)
