"""What a figure says about itself: a caption, its model and data, and the values of its curves."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float
from numpy.typing import ArrayLike

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

SUBJECT = "subject"
"""The key in a table's `attrs` of the model and data that it is about."""
PLACE_COLUMNS = ["x", "top", "bottom"]
"""Of a point in its figure, and of the edges of its panel, as shares of the width and height."""
_SUBJECT_CHARACTERS_PER_INCH = 17


class _Curve(NamedTuple):
    axes: Axes
    name: str
    steps: list[str]
    numbers: Float[np.ndarray, "point 4"]
    """x, the value, and the ends of its interval."""


def set_caption(figure: Figure, caption: str) -> None:
    """How to read it. The caption is not drawn, but is saved with it and shown in a report."""
    vars(figure)["caption"] = caption


def caption_of(figure: Figure) -> str:
    return str(vars(figure).get("caption", ""))


def name_subject(figure: Figure, subject: str) -> None:
    """Write the model and the data under it."""
    lines = textwrap.fill(subject, round(_SUBJECT_CHARACTERS_PER_INCH * figure.get_figwidth()))
    if lines:
        figure.supxlabel(lines, x=0.01, ha="left", fontsize=7.5, color="0.35", parse_math=False)


def subject_of(tables: Iterable[pd.DataFrame]) -> str:
    return "; ".join(dict.fromkeys(t.attrs[SUBJECT] for t in tables if SUBJECT in t.attrs))


def record_curve(
    axes: Axes,
    name: str,
    x: ArrayLike,
    value: ArrayLike,
    low: ArrayLike = np.nan,
    high: ArrayLike = np.nan,
    *,
    steps: Iterable[str] | None = None,
) -> None:
    """Keep the values of a curve that is drawn. `steps` names each x, if it is not that number."""
    numbers = np.stack(np.broadcast_arrays(x, value, low, high), axis=1).astype(float)
    names = [f"{step:g}" for step in numbers[:, 0]] if steps is None else list(steps)
    vars(axes.figure).setdefault("curves", []).append(_Curve(axes, name, names, numbers))


def curve_points(figure: Figure) -> pd.DataFrame:
    """A line for each recorded point of a figure that has been laid out, from left to right."""
    along = next(filter(None, (axes.get_xlabel() for axes in figure.axes)), "")
    lines = []
    for axes, name, steps, numbers in vars(figure).get("curves", []):
        to_figure = axes.transData + figure.transFigure.inverted()
        shares = to_figure.transform(numbers[:, :2])[:, 0]
        panel = axes.get_label() or axes.get_title() or axes.get_ylabel()
        frame = axes.get_position()
        for step, (x, *values), share in zip(steps, numbers.tolist(), shares, strict=True):
            place = np.round([share, 1 - frame.y1, 1 - frame.y0], 4).tolist()
            lines.append([x, along, panel, name, step, *values, *place])
    columns = ["order", "along", "panel", "curve", "step", "value", "low", "high", *PLACE_COLUMNS]
    table = pd.DataFrame(lines, columns=columns).dropna(subset="value")
    return table.sort_values("order", kind="stable").drop(columns="order")
