"""Tables of numbers as heatmaps."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from interp.arguments import SWITCH, TABLE, TEXT, checked
from interp.figures.style import panels, styled
from interp.layers import Layer

_MAX_TICKS = 24
"""A side of a matrix with more names than this shows only _N_SPARSE_TICKS of them."""
_N_SPARSE_TICKS = 9
_MAX_PRINTED_VALUES = 64
_MAX_PRINTED_COLUMNS = 8


@styled
@checked(table=TABLE, x=TEXT, y=TEXT, legend=TEXT, signed=SWITCH)
def matrix(table: pd.DataFrame, *, x: str, y: str, legend: str, signed: bool = False) -> Figure:
    """A table of numbers as a heatmap."""
    return matrices({"": table}, x=x, y=y, legend=legend, signed=signed)


@styled
@checked(table=TABLE, column=TEXT, legend=TEXT)
def by_head(table: pd.DataFrame, column: str, *, legend: str) -> Figure:
    """A column of a table with `layer` and `head`, with a panel for each `condition`."""
    conditions = table.groupby("condition", sort=False) if "condition" in table else [("", table)]
    tables = {
        str(name): lines.pivot_table(column, "layer", "head", dropna=False)
        for name, lines in conditions
    }
    return matrices(tables, x="Head", y="Layer", legend=legend, signed=column == "excess")


def matrices(
    tables: Mapping[str, pd.DataFrame], *, x: str, y: str, legend: str, signed: bool = False
) -> Figure:
    """Side by side under their titles, on one scale."""
    figure, (all_axes,) = panels(1, len(tables), (4.6 if len(tables) == 1 else 3.8, 4.2))
    all_values = np.concatenate([table.to_numpy(float).ravel() for table in tables.values()])
    for axes, (title, table) in zip(all_axes, tables.items(), strict=True):
        values = table.to_numpy(float)
        heatmap = axes.imshow(values, aspect="auto")
        set_colour_scale(heatmap, all_values, signed=signed)
        has_room = values.size <= _MAX_PRINTED_VALUES and values.shape[1] <= _MAX_PRINTED_COLUMNS
        if has_room and np.isfinite(values).any():
            _print_values(axes, heatmap, values)
        _name_ticks(axes.xaxis, table.columns)
        _name_ticks(axes.yaxis, table.index)
        axes.tick_params(
            "x", rotation=90 if max(len(str(name)) for name in table.columns) > 3 else 0
        )
        axes.set(xlabel=x, ylabel=y, title=title if len(tables) > 1 else "")
    figure.colorbar(heatmap, ax=all_axes, label=legend)
    return figure


def five_layers(layers: Sequence[Layer]) -> list[Layer]:
    """From first to last. The normed state stands in for the last raw one."""
    candidates = list(layers)
    if "final" in candidates and len(candidates) > 5:
        raw = [layer for layer in candidates if layer != "final"]
        candidates = [*raw[:-1], "final"]
    return [candidates[index] for index in _evenly_spaced(len(candidates), at_most=5)]


def _evenly_spaced(length: int, *, at_most: int) -> list[int]:
    """Distinct indices into a sequence, from its first to its last."""
    indices = np.linspace(0, length - 1, at_most).round().astype(int)
    return sorted(set(indices.tolist()))


def _print_values(axes: Axes, heatmap: AxesImage, values: Float[np.ndarray, "y x"]) -> None:
    is_light = np.asarray(heatmap.to_rgba(values))[..., :3] @ [0.3, 0.6, 0.1] > 0.5
    spread = np.nanmax(values) - np.nanmin(values)
    n_digits = int(np.clip(1 - np.floor(np.log10(spread or 1)), 2, 4))
    for y, x in np.argwhere(np.isfinite(values)):
        colour = "black" if is_light[y, x] else "white"
        axes.text(x, y, f"{values[y, x]:z.{n_digits}f}", color=colour, ha="center", va="center")


def _name_ticks(axis: Axis, names: pd.Index) -> None:
    n_ticks = _MAX_TICKS if len(names) <= _MAX_TICKS else _N_SPARSE_TICKS
    ticks = _evenly_spaced(len(names), at_most=n_ticks)
    axis.set_ticks(ticks, [str(names[tick]) for tick in ticks])


def set_colour_scale(drawn: AxesImage, values: Float[np.ndarray, "..."], *, signed: bool) -> None:
    """Cover the range of `values`. A signed scale is white at 0."""
    if signed:
        limit = np.nanmax(abs(values)) or 1
        drawn.set(cmap="RdBu", clim=(-limit, limit))
    else:
        drawn.set(cmap="viridis", clim=(np.nanmin(values), np.nanmax(values)))
