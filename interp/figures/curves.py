"""Curves over layers."""

import textwrap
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
from interp.figures.annotations import name_subject, record_curve, set_caption, subject_of
from interp.figures.style import COLOURS, one_panel, panels, styled


class _Columns(NamedTuple):
    """Where a table of curves has an estimate, its interval and its null."""

    value: str
    low: str = "low"
    high: str = "high"
    null: str = "null"


class _Places(NamedTuple):
    """Of a curve's lines, along the axis of layers."""

    x: np.ndarray
    is_final: np.ndarray
    names: list[str]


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
_CAPTIONS = {
    "within": "The mean cosine similarity of two regions in one image, for each two classes.",
    "across": "The mean cosine similarity of rows from different examples, for each two classes.",
    "classes": "The mean cosine similarity of rows of one class, and of rows of different classes.",
    "coordinate": (
        "The mean cosine similarity of two regions of one class in different images, at the same "
        "place or at another."
    ),
    "distance": "The mean cosine similarity of two regions of one class, by their distance.",
    "gap": "How much more alike one kind of pair is than another, in cosine similarity.",
    "slope": "How cosine similarity changes with each further step between two regions.",
}
_BANDS = "Bands are 95% intervals over groups."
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
_LEGEND_CHARACTERS = 28
_REACH = 3
"""A baseline is on the axis if it lies within so many times the signal's own range of it."""


@styled
@checked(curves=TABLE, kind=TEXT, beside=dict_of(TABLE, "a dict of tables by name"))
def similarity(
    curves: pd.DataFrame, kind: str = "gap", *, beside: Mapping[str, pd.DataFrame] | None = None
) -> Figure:
    """One `kind` of measure from the `curves` of `similarity_curves`, in raw and centred cosine.

    It has a row of panels for each condition, and for each table in the dict `beside`.
    """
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
    set_caption(figure, f"{_CAPTIONS[kind]} {_BANDS}{_about_nulls(curves, kind)}")
    name_subject(figure, subject_of(tables.values()))
    return figure


@styled
@checked(curves=TABLE)
def cosines(curves: pd.DataFrame) -> Figure:
    """Each gap in the `curves` of `similarity_curves`, in raw, centred and standardised cosine."""
    gaps = curves[curves["kind"] == "gap"]
    conditions = list(gaps["condition"].unique())
    measures = list(gaps["measure"].unique())
    colours = _colours(list(_COSINES))
    figure, grid = panels(len(conditions), len(measures), (2.9, 2.4))
    for (condition, measure), curve in gaps.groupby(["condition", "measure"]):
        axes = grid[conditions.index(condition), measures.index(measure)]
        for name, columns in _COSINES.items():
            _draw_estimate(axes, name, curve, columns, colours[name])
            _draw_null(axes, name, curve, columns, colours[name])
        axes.set_title(f"{measure}, {condition}")
        _layer_axis(axes, curve)
    figure.supylabel("Difference in cosine", fontsize=9)
    _similarity_legend(figure, colours, curves)
    set_caption(
        figure,
        "Each gap in raw, centred and standardised cosine. Where their trends differ, a few large "
        f"dimensions drive the raw one. {_BANDS}{_about_nulls(curves, 'gap')}",
    )
    name_subject(figure, subject_of([curves]))
    return figure


@styled
@checked(curve=TABLE, beside=dict_of(TABLE, "a dict of tables by name"))
def probe(curve: pd.DataFrame, *, beside: Mapping[str, pd.DataFrame] | None = None) -> Figure:
    """A probe's `curve` with its baselines, and the curves in the dict `beside`."""
    tables = {"probe": curve, **_check_beside(beside)}
    baselines = [name for name in curve.attrs.get("baselines", _BASELINES) if name in curve]
    colours = _colours([*tables, *baselines])
    figure, axes = one_panel((5.2, 3.2))
    legend = {}
    for name, table in tables.items():
        legend[name] = _Line(colours[name])
        _draw_estimate(axes, name, table, _Columns("score"), colours[name])
    for name in baselines:
        _record(axes, name, curve, name)
    near = _near_the_signal(pd.concat(tables.values()), curve[baselines])
    for name, dashes in zip(baselines, cycle(_BASELINE_DASHES), strict=False):
        if name in near:
            legend[name] = _Line(colours[name], dashes, width=1.2)
            _draw_line(axes, curve, name, legend[name], final_marker="_")
        else:
            legend[f"{name}: {curve[name].max():z.2f}, off the axis"] = _Line("none")
    if "beats_baselines" in curve and curve["beats_baselines"].any():
        beats = curve["beats_baselines"].to_numpy(bool)
        axes.plot(_places(curve).x[beats], curve["score"][beats], "*", color="black", markersize=6)
    # R² has no floor, and one bad layer must not flatten the rest.
    axes.set_ylim(bottom=max(axes.get_ylim()[0], min(-0.5, curve["score"].max() - 0.5)))
    deepest_table = max(tables.values(), key=lambda table: table["layer"].max())
    _layer_axis(axes, deepest_table)
    axes.set_ylabel(f"Test {curve['metric'].iloc[0]}")
    stars = "; stars beat every baseline" if np.any(curve.get("beats_baselines", False)) else ""
    axes.set_title(f"Probe for {curve['target'].iloc[0]} (95% intervals{stars})")
    _legend(figure, legend)
    caption = f"The probe's {curve['metric'].iloc[0]} on held-out groups, at each layer. {_BANDS}"
    if baselines:
        caption += (
            " Broken lines are baselines, but for shuffled and control, which are the same probe "
            "on meaningless labels. A star marks a layer that beats every baseline."
        )
    set_caption(figure, caption)
    name_subject(figure, subject_of(tables.values()))
    return figure


def _near_the_signal(curves: pd.DataFrame, baselines: pd.DataFrame) -> list[str]:
    """The baselines that can be drawn without flattening the curves."""
    least = curves[["score", "low"]].min(axis=None)
    most = curves[["score", "high"]].max(axis=None)
    reach = _REACH * max(most - least, 0.02)
    is_near = (baselines.max() >= least - reach) & (baselines.min() <= most + reach)
    return list(baselines.columns[is_near])


def _about_nulls(curves: pd.DataFrame, kind: str) -> str:
    has_nulls = "null" in curves and curves.loc[curves["kind"] == kind, "null"].notna().any()
    return " A dashed line is the null of the curve in its colour." if has_nulls else ""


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
        _draw_estimate(axes, measure, curve, columns, colour)
        if columns.null in curve:
            _draw_null(axes, measure, curve, columns, colour)


def _draw_estimate(
    axes: Axes, name: str, curve: pd.DataFrame, columns: _Columns, colour: ColorType
) -> None:
    """A solid line in the band of its interval."""
    x, is_final, steps = _places(curve)
    value, low, high = (
        curve[c].to_numpy(float) for c in (columns.value, columns.low, columns.high)
    )
    record_curve(axes, name, x, value, low, high, steps=steps)
    _draw_line(axes, curve, columns.value, _Line(colour), final_marker="o")
    axes.fill_between(x[~is_final], low[~is_final], high[~is_final], color=colour, alpha=0.18, lw=0)
    axes.vlines(x[is_final], low[is_final], high[is_final], color=colour, lw=1)


def _draw_null(
    axes: Axes, name: str, curve: pd.DataFrame, columns: _Columns, colour: ColorType
) -> None:
    if curve[columns.null].notna().any():
        _record(axes, f"{name}, null", curve, columns.null)
        _draw_line(axes, curve, columns.null, _Line(colour, "--", width=0.9), final_marker="_")


def _record(axes: Axes, name: str, curve: pd.DataFrame, column: str) -> None:
    x, _, steps = _places(curve)
    record_curve(axes, name, x, curve[column], steps=steps)


def _draw_line(
    axes: Axes, curve: pd.DataFrame, column: str, line: _Line, *, final_marker: str
) -> None:
    x, is_final, _ = _places(curve)
    y = curve[column].to_numpy(float)
    is_marked = line.dashes is None and (~is_final).sum() <= _MAX_MARKED_LAYERS
    axes.plot(
        x[~is_final],
        y[~is_final],
        marker="o" if is_marked else "",
        markersize=3,
        color=line.colour,
        linestyle=line.dashes,
        linewidth=line.width,
    )
    axes.plot(x[is_final], y[is_final], final_marker, markersize=5, color=line.colour)


def _places(curve: pd.DataFrame) -> _Places:
    """The layer "final" is the last one normed, so it stands apart as a point."""
    layers = curve["layer"].to_numpy()
    is_final = curve["normed"].to_numpy(bool)
    x = np.where(is_final, layers + _gap_before_final(curve), layers)
    return _Places(x, is_final, np.where(is_final, "final", layers.astype(str)).tolist())


def _gap_before_final(curves: pd.DataFrame) -> int:
    return max(1, round(curves["layer"].max() / 8))


def _layer_axis(axes: Axes, curves: pd.DataFrame) -> None:
    first = curves["layer"].min()
    last = curves["layer"].max()
    last_raw = curves.loc[~curves["normed"], "layer"].max()
    candidates = MaxNLocator(6, integer=True, min_n_ticks=1).tick_values(first, last + 0.1)
    ticks = [tick for tick in candidates if first <= tick <= last_raw]
    raw_layers = curves.loc[~curves["normed"], "layer"].unique()
    is_roomy = np.diff(np.sort(raw_layers)).min(initial=last) >= last / 12
    if len(raw_layers) <= _MAX_MARKED_LAYERS and is_roomy:
        ticks = list(raw_layers)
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
    names = [" " + "\n ".join(textwrap.wrap(name, _LEGEND_CHARACTERS)) for name in entries]
    figure.legend(handles, names, loc="outside right center")
