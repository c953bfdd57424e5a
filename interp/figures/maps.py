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
from interp.figures.annotations import set_caption
from interp.figures.style import panels, styled
from interp.layers import Layer

_MAX_TICKS = 24
"""A side of a matrix with more names than this shows only _N_SPARSE_TICKS of them."""
_N_SPARSE_TICKS = 9
_MAX_LEVEL_CHARACTERS = 48
_MAX_PRINTED = (16, 13)
"""Rows and columns."""
_MAX_AS_TABLE = 8
"""A matrix with no more layers than this is read as a table, and they stand side by side."""


@styled
@checked(table=TABLE, x=TEXT, y=TEXT, legend=TEXT, signed=SWITCH)
def matrix(table: pd.DataFrame, *, x: str, y: str, legend: str, signed: bool = False) -> Figure:
    """A table of numbers as a heatmap, with `x`, `y` and `legend` as the names of its axes.

    If `signed`, its colours are white at 0. Small tables have their values printed.
    """
    return matrices({"": table}, x=x, y=y, legend=legend, signed=signed)


@styled
@checked(table=TABLE, column=TEXT, legend=TEXT)
def by_head(table: pd.DataFrame, column: str, *, legend: str) -> Figure:
    """One `column` of a table with `layer` and `head`, with a panel for each `condition`."""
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
    for axes, (title, given) in zip(all_axes, tables.items(), strict=True):
        table = _truly_spaced(_truly_spaced(given, y).T, x).T
        values = table.to_numpy(float)
        heatmap = axes.imshow(values, aspect="auto", interpolation="nearest")
        set_colour_scale(heatmap, all_values, signed=signed)
        if np.less_equal(values.shape, _MAX_PRINTED).all() and np.isfinite(values).any():
            _print_values(axes, heatmap, values)
        _name_ticks(axes.xaxis, table.columns, given.columns)
        _name_ticks(axes.yaxis, table.index, given.index)
        names = [label.get_text() for label in axes.get_xticklabels()]
        is_crowded = len(names) * max(map(len, names)) > _MAX_LEVEL_CHARACTERS
        axes.tick_params("x", rotation=90 if is_crowded else 0)
        axes.set(xlabel=x, ylabel=y, title=title if len(tables) > 1 else "")
    figure.colorbar(heatmap, ax=all_axes, label=legend)
    across = x.splitlines()[0]
    set_caption(figure, f"{legend}. Down: {_in_sentence(y)}. Across: {_in_sentence(across)}.")
    return figure


def _in_sentence(name: str) -> str:
    return name[:1].lower() + name[1:]


def _truly_spaced(table: pd.DataFrame, axis_name: str) -> pd.DataFrame:
    """If its rows are layers at uneven steps, it gets empty rows for those that it skips."""
    is_raw = table.index.map(str).str.isdecimal()
    if not axis_name.startswith("Layer") or is_raw.sum() <= _MAX_AS_TABLE:
        return table
    names = {int(name): name for name in table.index[is_raw]}
    layers = np.sort(list(names))
    every_step = range(layers[0], layers[-1] + 1, np.gcd.reduce(np.diff(layers)))
    return table.reindex([*(names.get(k, k) for k in every_step), *table.index[~is_raw]])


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
    is_wide = values.shape[1] > _MAX_AS_TABLE
    n_digits = int(np.clip(1 - np.floor(np.log10(spread or 1)), 2, 3 if is_wide else 4))
    size = 5.5 if is_wide else None
    for y, x in np.argwhere(np.isfinite(values)):
        colour = "black" if is_light[y, x] else "white"
        text = f"{values[y, x]:z.{n_digits}f}"
        axes.text(x, y, text, color=colour, size=size, ha="center", va="center", in_layout=False)


def _name_ticks(axis: Axis, names: pd.Index, with_values: pd.Index) -> None:
    places = np.flatnonzero(names.isin(with_values))
    ticks = places
    if len(names) > _MAX_TICKS:
        step = -(-len(places) // _N_SPARSE_TICKS)
        ticks = np.append(places[: len(places) - step // 2 - 1 : step], places[-1])
    axis.set_ticks(ticks, [str(names[tick]) for tick in ticks])


def set_colour_scale(drawn: AxesImage, values: Float[np.ndarray, "..."], *, signed: bool) -> None:
    """Cover the range of `values`. A signed scale is white at 0."""
    if signed:
        limit = np.nanmax(abs(values)) or 1
        drawn.set(cmap="RdBu", clim=(-limit, limit))
    else:
        drawn.set(cmap="viridis", clim=(np.nanmin(values), np.nanmax(values)))
