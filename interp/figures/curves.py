"""Curves over layers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, product
from typing import NamedTuple

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator
from matplotlib.typing import ColorType, LineStyleType

from interp.arguments import TABLE, TEXT, checked, dict_of
from interp.errors import InputError, listed
from interp.figures.style import COLOURS, one_panel, panels, styled


class _Columns(NamedTuple):
    """Where a table of curves has an estimate, its interval and its null."""

    value: str
    low: str = "low"
    high: str = "high"
    null: str = "null"


@dataclass(frozen=True)
class _Line:
    """How a curve looks, in its panel and in the legend. None is matplotlib's default."""

    colour: ColorType
    dashes: LineStyleType | None = None
    width: float | None = None


_TITLES = {
    "within": "Pairs of regions in one image, by class",
    "across": "Pairs across examples, class by class",
    "classes": "Within and between classes, across groups",
    "coordinate": "Same class across images, at the same or another place",
    "distance": "Same class in one image, by distance in regions",
    "gap": "Differences between kinds of pair",
    "slope": "Change in similarity for each further step",
}
_COSINES = {
    "raw": _Columns("value"),
    "centred": _Columns("centred", "centred_low", "centred_high", "centred_null"),
    "standardised": _Columns(
        "standardised", "standardised_low", "standardised_high", "standardised_null"
    ),
}
_BASELINES = (
    "majority",
    "shuffled",
    "control",
    "position",
    "pixels",
    "place_and_look",
    "maze",
    "words",
)
_BASELINE_DASHES: list[LineStyleType] = ["--", ":", "-.", (0, (6, 3)), (0, (1, 3))]
_MAX_MARKED_LAYERS = 7
"""A solid line over no more layers than this has a dot at each."""


@styled
@checked(curves=TABLE, kind=TEXT, beside=dict_of(TABLE, "a dict of tables by name"))
def similarity(
    curves: pd.DataFrame, kind: str = "gap", *, beside: Mapping[str, pd.DataFrame] | None = None
) -> Figure:
    """One kind of measure in raw and centred cosine, by condition, and for each table `beside`."""
    tables = {"": curves, **_check_beside(beside)}
    conditions = curves["condition"].unique()
    names = curves.loc[curves["kind"] == kind, "measure"].unique()
    if not len(names):
        raise InputError(f"kind must be one of {listed(curves['kind'].unique())}, not {kind!r}.")
    colours = _colours(names)
    cosines = ["raw", "centred"] if "centred" in curves else ["raw"]
    figure, grid = panels(len(tables) * len(conditions), len(cosines), (3.9, 2.7), sharey="col")
    for row, (name, condition) in zip(grid, product(tables, conditions), strict=True):
        table = tables[name]
        of_panel = table[(table["condition"] == condition) & (table["kind"] == kind)]
        for axes, cosine in zip(row, cosines, strict=True):
            if _COSINES[cosine].value in table:
                _draw_measures(axes, of_panel, _COSINES[cosine], colours)
            axes.set_title(
                ", ".join(part for part in (name, condition, f"{cosine} cosine") if part)
            )
            _layer_axis(axes, table)
        row[0].set_ylabel("Difference in cosine" if kind in ("gap", "slope") else "Mean cosine")
    _similarity_legend(figure, colours, curves[curves["kind"] == kind])
    figure.suptitle(f"{_TITLES[kind]} (95% intervals)")
    return figure


@styled
@checked(curves=TABLE)
def cosines(curves: pd.DataFrame) -> Figure:
    """Each gap in raw, centred and standardised cosine."""
    gaps = curves[curves["kind"] == "gap"]
    conditions = list(gaps["condition"].unique())
    measures = list(gaps["measure"].unique())
    colours = _colours(list(_COSINES))
    figure, grid = panels(len(conditions), len(measures), (2.9, 2.4))
    for (condition, measure), curve in gaps.groupby(["condition", "measure"]):
        axes = grid[conditions.index(condition), measures.index(measure)]
        for name, columns in _COSINES.items():
            _draw_estimate(axes, curve, columns, colours[name])
            _draw_null(axes, curve, columns, colours[name])
        axes.set_title(f"{measure}, {condition}")
        _layer_axis(axes, curve)
    figure.supylabel("Difference in cosine", fontsize=9)
    _similarity_legend(figure, colours, curves)
    return figure


@styled
@checked(curve=TABLE, beside=dict_of(TABLE, "a dict of tables by name"))
def probe(curve: pd.DataFrame, *, beside: Mapping[str, pd.DataFrame] | None = None) -> Figure:
    """A probe's test score by layer, with its baselines."""
    tables = {"probe": curve, **_check_beside(beside)}
    baselines = [name for name in curve.attrs.get("baselines", _BASELINES) if name in curve]
    colours = _colours([*tables, *baselines])
    figure, axes = one_panel((5.2, 3.2))
    legend = {}
    for name, table in tables.items():
        legend[name] = _Line(colours[name])
        _draw_estimate(axes, table, _Columns("score"), colours[name])
    for name, dashes in zip(baselines, cycle(_BASELINE_DASHES), strict=False):
        legend[name] = _Line(colours[name], dashes, width=1.2)
        _draw_line(axes, curve, name, legend[name], final_marker="_")
    if "beats_baselines" in curve and curve["beats_baselines"].any():
        beating = pd.concat(_split_final(curve)).query("beats_baselines")
        axes.plot(beating["layer"], beating["score"], "*", color="black", markersize=6)
    # R² has no floor, and one bad baseline must not flatten the rest.
    axes.set_ylim(bottom=max(axes.get_ylim()[0], min(-0.5, curve["score"].max() - 0.5)))
    deepest_table = max(tables.values(), key=lambda table: table["layer"].max())
    _layer_axis(axes, deepest_table)
    axes.set_ylabel(f"Test {curve['metric'].iloc[0]}")
    stars = "; stars beat every baseline" if "beats_baselines" in curve else ""
    axes.set_title(f"{curve['target'].iloc[0]} (95% intervals{stars})")
    _legend(figure, legend)
    return figure


def _check_beside(beside: object) -> Mapping[str, pd.DataFrame]:
    if beside is None:
        return {}
    if isinstance(beside, Mapping) and all(
        isinstance(table, pd.DataFrame) for table in beside.values()
    ):
        return beside
    raise InputError('beside takes tables by name, as in beside={"random weights": its_curves}.')


def _colours(names: Sequence[str]) -> dict[str, ColorType]:
    if len(names) <= len(COLOURS):
        return dict(zip(names, COLOURS, strict=False))
    gradient = matplotlib.colormaps["cividis"](np.linspace(0, 1, len(names)))
    return dict(zip(names, gradient, strict=True))


def _draw_measures(
    axes: Axes, curves: pd.DataFrame, columns: _Columns, colours: Mapping[str, ColorType]
) -> None:
    """Each measure that has a colour, from one condition's curves."""
    for measure, colour in colours.items():
        curve = curves[curves["measure"] == measure]
        if curve.empty:
            continue
        _draw_estimate(axes, curve, columns, colour)
        if columns.null in curve:
            _draw_null(axes, curve, columns, colour)


def _draw_estimate(axes: Axes, curve: pd.DataFrame, columns: _Columns, colour: ColorType) -> None:
    """A solid line in the band of its interval."""
    _draw_line(axes, curve, columns.value, _Line(colour), final_marker="o")
    raw, final = _split_final(curve)
    axes.fill_between(
        raw["layer"], raw[columns.low], raw[columns.high], color=colour, alpha=0.18, lw=0
    )
    axes.vlines(final["layer"], final[columns.low], final[columns.high], color=colour, lw=1)


def _draw_null(axes: Axes, curve: pd.DataFrame, columns: _Columns, colour: ColorType) -> None:
    _draw_line(axes, curve, columns.null, _Line(colour, "--", width=0.9), final_marker="_")


def _draw_line(
    axes: Axes, curve: pd.DataFrame, column: str, line: _Line, *, final_marker: str
) -> None:
    raw, final = _split_final(curve)
    is_marked = line.dashes is None and len(raw) <= _MAX_MARKED_LAYERS
    axes.plot(
        raw["layer"],
        raw[column],
        marker="o" if is_marked else "",
        markersize=3,
        color=line.colour,
        linestyle=line.dashes,
        linewidth=line.width,
    )
    axes.plot(final["layer"], final[column], final_marker, markersize=5, color=line.colour)


def _split_final(curve: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The raw layers, and "final". That is the last layer normed, so it stands apart as a point."""
    raw = curve[~curve["normed"]]
    final = curve[curve["normed"]]
    return raw, final.assign(layer=final["layer"] + _gap_before_final(curve))


def _gap_before_final(curves: pd.DataFrame) -> int:
    return max(1, round(curves["layer"].max() / 8))


def _layer_axis(axes: Axes, curves: pd.DataFrame) -> None:
    first = curves["layer"].min()
    last = curves["layer"].max()
    last_raw = curves.loc[~curves["normed"], "layer"].max()
    candidates = MaxNLocator(6, integer=True, min_n_ticks=1).tick_values(first, last + 0.1)
    ticks = [tick for tick in candidates if first <= tick <= last_raw]
    if curves["normed"].any():
        ticks.append(last + _gap_before_final(curves))
    axes.set_xticks(ticks)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: "final" if x > last else f"{x:.0f}"))
    axes.set_xlabel("Layer")


def _similarity_legend(
    figure: Figure, colours: Mapping[str, ColorType], curves: pd.DataFrame
) -> None:
    entries = {name: _Line(colour) for name, colour in colours.items()}
    if "null" in curves and curves["null"].notna().any():
        entries["its null"] = _Line("grey", "--")
    _legend(figure, entries)


def _legend(figure: Figure, entries: Mapping[str, _Line]) -> None:
    handles = [
        Line2D([], [], color=line.colour, linestyle=line.dashes, linewidth=line.width)
        for line in entries.values()
    ]
    figure.legend(handles, [f" {name}" for name in entries], loc="outside right center")
