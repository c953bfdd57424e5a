"""Curves over layers."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator

from interp.errors import InputError
from interp.figures.style import COLOURS, panels, styled

_TITLES = {
    "within": "Pairs of regions in one image, by class",
    "across": "Pairs across examples, class by class",
    "classes": "Within and between classes, across groups",
    "coordinate": "Same class across images, at the same or another place",
    "distance": "Same class in one image, by distance in regions",
    "gap": "Differences between kinds of pair",
    "slope": "Change in similarity for each further step",
}


def _curve(
    axes: Any, rows: pd.DataFrame, column: str, band: Sequence[str] = (), **style: Any
) -> None:
    """A line over layers. "final" is the last layer normed, so it stands apart as a point."""
    x, final = rows["layer"] + _final_gap(rows) * rows["normed"], rows["normed"]
    dotted = (~final).sum() < 8 and "linestyle" not in style
    axes.plot(x[~final], rows[column][~final], marker="o" if dotted else "", markersize=3, **style)
    axes.plot(
        x[final], rows[column][final], "o" if band else "_", markersize=5, color=style["color"]
    )
    if band:
        low, high = (rows[name] for name in band)
        axes.fill_between(
            x[~final], low[~final], high[~final], color=style["color"], alpha=0.18, lw=0
        )
        axes.vlines(x[final], low[final], high[final], color=style["color"], lw=1)


def _final_gap(rows: pd.DataFrame) -> int:
    return max(1, round(rows["layer"].max() / 8))


def _layer_axis(axes: Any, rows: pd.DataFrame) -> None:
    last = rows["layer"].max()
    ticks = MaxNLocator(6, integer=True, min_n_ticks=1).tick_values(rows["layer"].min(), last + 0.1)
    ticks = [
        tick
        for tick in ticks
        if rows["layer"].min() <= tick <= rows["layer"][~rows["normed"]].max()
    ]
    axes.set_xticks(ticks + [last + _final_gap(rows)] * bool(rows["normed"].any()))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: "final" if x > last else f"{x:.0f}"))
    axes.set_xlabel("Layer")


def _legend(figure: Figure, entries: Mapping[str, dict[str, Any]]) -> None:
    handles = [Line2D([], [], **style) for style in entries.values()]
    figure.legend(handles, [f" {name}" for name in entries], loc="outside right center")


@styled
def similarity(
    curves: pd.DataFrame, kind: str = "gap", *, beside: Mapping[str, pd.DataFrame] | None = None
) -> Figure:
    """One kind of measure: a panel for each condition, and a row for each named table `beside`."""
    tables = {"": curves, **_named(beside)}
    conditions = curves["condition"].unique()
    measures = curves.loc[curves["kind"] == kind, "measure"].unique()
    colours = _colours(measures)
    figure, grid = panels(len(tables), len(conditions), (3.9, 2.9), sharey=True)
    for row, (name, table) in zip(grid, tables.items(), strict=True):
        for axes, condition in zip(row, conditions, strict=True):
            for measure in measures:
                rows = table[(table["condition"] == condition) & (table["measure"] == measure)]
                if len(rows):
                    _curve(axes, rows, "value", ("low", "high"), color=colours[measure])
                if len(rows) and "null" in rows:
                    _curve(axes, rows, "null", color=colours[measure], linestyle="--", lw=0.9)
            axes.set_title(": ".join(filter(None, [name, condition])))
            _layer_axis(axes, table)
        row[0].set_ylabel("Difference in cosine" if kind in ("gap", "slope") else "Mean cosine")
    entries: dict[str, dict[str, Any]] = {
        name: {"color": colour} for name, colour in colours.items()
    }
    _legend(figure, entries | _null_entry(curves))
    figure.suptitle(f"{_TITLES[kind]} (95% intervals)")
    return figure


def _named(beside: Any) -> Mapping[str, pd.DataFrame]:
    if beside is None:
        return {}
    if isinstance(beside, Mapping) and all(isinstance(t, pd.DataFrame) for t in beside.values()):
        return beside
    raise InputError('beside takes tables by name, as in beside={"random weights": its_curves}.')


def _colours(names: Sequence[str]) -> dict[str, Any]:
    many = matplotlib.colormaps["cividis"](np.linspace(0, 1, len(names)))
    return dict(zip(names, COLOURS if len(names) <= len(COLOURS) else many, strict=False))


def _null_entry(curves: pd.DataFrame) -> dict[str, dict[str, Any]]:
    has_null = "null" in curves and curves["null"].notna().any()
    return {"tokens shuffled": {"color": "grey", "linestyle": "--"}} if has_null else {}


@styled
def cosines(curves: pd.DataFrame) -> Figure:
    """Each gap in raw, centred and standardised cosine."""
    gaps = curves[curves["kind"] == "gap"]
    conditions, measures = [*gaps["condition"].unique()], [*gaps["measure"].unique()]
    figure, grid = panels(len(conditions), len(measures), (2.9, 2.4))
    variants = {"raw": "", "centred": "centred_", "standardised": "standardised_"}
    for (condition, measure), rows in gaps.groupby(["condition", "measure"]):
        axes = grid[conditions.index(condition), measures.index(measure)]
        for (name, prefix), colour in zip(variants.items(), COLOURS, strict=False):
            _curve(
                axes,
                rows,
                name if prefix else "value",
                (f"{prefix}low", f"{prefix}high"),
                color=colour,
            )
            _curve(axes, rows, f"{prefix}null", color=colour, linestyle="--", lw=0.9)
        axes.set_title(f"{measure}, {condition}")
        _layer_axis(axes, rows)
    figure.supylabel("Difference in cosine", fontsize=9)
    _legend(
        figure, {n: {"color": c} for n, c in _colours([*variants]).items()} | _null_entry(curves)
    )
    return figure


@styled
def probe(curve: pd.DataFrame, *, beside: Mapping[str, pd.DataFrame] | None = None) -> Figure:
    """A probe's test score by layer, with its baselines."""
    figure, ((axes,),) = panels(1, 1, (5.2, 3.2))
    tables, entries = {"probe": curve, **_named(beside)}, {}
    baselines = curve.filter(["majority", "shuffled", "control", "position", "pixels"])
    colours = _colours([*tables, *baselines])
    for name, table in tables.items():
        entries[name] = {"color": colours[name]}
        _curve(axes, table, "score", ("low", "high"), **entries[name])
    for name, dashes in zip(baselines, ("--", ":", "-.", (0, (6, 3)), (0, (1, 3))), strict=False):
        entries[name] = {"color": colours[name], "linestyle": dashes, "lw": 1.2}
        _curve(axes, curve, name, **entries[name])
    _layer_axis(axes, max(tables.values(), key=lambda table: table["layer"].max()))
    axes.set(
        ylabel=f"Test {curve['metric'].iloc[0]}", title=f"{curve['target'].iloc[0]} (95% intervals)"
    )
    _legend(figure, entries)
    return figure
