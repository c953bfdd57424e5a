"""Figures, as matplotlib objects that need no display."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ParamSpec

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator
from PIL import Image

from interp.cache import Cache
from interp.layers import Layer
from interp.similarity import region_similarity

COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999"]
"""Okabe and Ito's palette, which colour-blind readers can tell apart."""
_STYLE = {
    "text.parse_math": False,  # users' labels stay text
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "pdf.fonttype": 42,
}
_TITLES = {
    "within": "Pairs of regions in one image, by class",
    "across": "Pairs across examples, class by class",
    "classes": "Within and between classes, across groups",
    "coordinate": "Same class across images, at the same or another place",
    "distance": "Same class in one image, by distance in regions",
    "gap": "Differences between kinds of pair",
    "slope": "Change in similarity for each further step",
}
_Options = ParamSpec("_Options")


def styled(draw: Callable[_Options, Figure]) -> Callable[_Options, Figure]:
    @functools.wraps(draw)
    def inside(*args: _Options.args, **options: _Options.kwargs) -> Figure:
        with matplotlib.rc_context(_STYLE):
            return draw(*args, **options)

    return inside


def panels(n_rows: int, n_columns: int, size: tuple[float, float], **shared: Any) -> tuple[Figure, Any]:
    figure = Figure((size[0] * n_columns + 1.4, size[1] * n_rows + 0.4), layout="constrained")
    return figure, figure.subplots(n_rows, n_columns, squeeze=False, **shared)


def save(figure: Figure, stem: str | os.PathLike[str]) -> None:
    """Write stem.png and stem.pdf."""
    Path(stem).parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context(_STYLE):
        figure.savefig(f"{stem}.png", dpi=150)
        figure.set_layout_engine("none")
        figure.savefig(f"{stem}.pdf")


def _curve(axes: Any, rows: pd.DataFrame, column: str, band: Sequence[str] = (), **style: Any) -> None:
    """A line over layers. "final" is the last layer normed, so it stands apart as a point."""
    x, final = rows["layer"] + _final_gap(rows) * rows["normed"], rows["normed"]
    dotted = (~final).sum() < 8 and "linestyle" not in style
    axes.plot(x[~final], rows[column][~final], marker="o" * dotted, markersize=3, **style)
    axes.plot(x[final], rows[column][final], "o" if band else "_", markersize=5, color=style["color"])
    if band:
        low, high = (rows[name] for name in band)
        axes.fill_between(x[~final], low[~final], high[~final], color=style["color"], alpha=0.18, lw=0)
        axes.vlines(x[final], low[final], high[final], color=style["color"], lw=1)


def _final_gap(rows: pd.DataFrame) -> int:
    return max(1, round(rows["layer"].max() / 8))


def _layer_axis(axes: Any, rows: pd.DataFrame) -> None:
    last = rows["layer"].max()
    ticks = MaxNLocator(6, integer=True, min_n_ticks=1).tick_values(rows["layer"].min(), last + 0.1)
    ticks = [tick for tick in ticks if rows["layer"].min() <= tick <= last]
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
    """One kind of measure: a panel for each condition, and a row for each of `beside`."""
    tables = {"": curves, **(beside or {})}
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
    entries: dict[str, dict[str, Any]] = {name: {"color": colour} for name, colour in colours.items()}
    _legend(figure, entries | _null_entry(curves))
    figure.suptitle(f"{_TITLES[kind]} (95% intervals)")
    return figure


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
            _curve(axes, rows, name if prefix else "value", (f"{prefix}low", f"{prefix}high"), color=colour)
            _curve(axes, rows, f"{prefix}null", color=colour, linestyle="--", lw=0.9)
        axes.set_title(f"{measure}, {condition}")
        _layer_axis(axes, rows)
    figure.supylabel("Difference in cosine", fontsize=9)
    _legend(figure, {n: {"color": c} for n, c in _colours([*variants]).items()} | _null_entry(curves))
    return figure


@styled
def probe(curve: pd.DataFrame, *, beside: Mapping[str, pd.DataFrame] | None = None) -> Figure:
    """A probe's test score by layer, with its baselines."""
    figure, ((axes,),) = panels(1, 1, (5.2, 3.2))
    tables, entries = {"probe": curve, **(beside or {})}, {}
    baselines = curve.filter(["majority", "shuffled", "control", "position", "pixels"])
    colours = _colours([*tables, *baselines])
    for name, table in tables.items():
        entries[name] = {"color": colours[name]}
        _curve(axes, table, "score", ("low", "high"), **entries[name])
    for name, dashes in zip(baselines, ("--", ":", "-.", (0, (6, 3)), (0, (1, 3))), strict=False):
        entries[name] = {"color": colours[name], "linestyle": dashes, "lw": 1.2}
        _curve(axes, curve, name, **entries[name])
    _layer_axis(axes, max(tables.values(), key=lambda table: table["layer"].max()))
    axes.set(ylabel=f"Test {curve['metric'].iloc[0]}", title=f"{curve['target'].iloc[0]} (95% intervals)")
    _legend(figure, entries)
    return figure


def _boxes(boxes: Any, **style: Any) -> PolyCollection:
    corners = np.asarray(boxes, float).reshape(-1, 4)[:, [0, 1, 2, 1, 2, 3, 0, 3]]
    return PolyCollection(corners.reshape(-1, 4, 2), **style)


def show_image(axes: Any, image: Image.Image, size: Sequence[int] | None = None) -> None:
    width, height = size or image.size
    axes.imshow(image, extent=(0, width, height, 0))
    axes.set(xlim=(0, width), ylim=(height, 0))
    axes.set_axis_off()


@styled
def region_maps(
    image: Image.Image,
    boxes: Any,
    values: Mapping[str, Any],
    *,
    legend: str,
    size: Sequence[int] | None = None,
    tiles: Sequence[Any] = (),
    marked: int | None = None,
) -> Figure:
    """The image, then a value for each region in a panel each. Dashed lines are tile seams."""
    figure, ((first, *rest),) = panels(1, len(values) + 1, (2.1, 2.2))
    every = np.concatenate([np.asarray(own) for own in values.values()])
    for axes in (first, *rest):
        show_image(axes, image, size)
    for axes, (title, own) in zip(rest, values.items(), strict=True):
        cells = _boxes(boxes, array=np.asarray(own), cmap="viridis", edgecolors="face", lw=0.2)
        cells.set_clim(np.nanmin(every), np.nanmax(every))
        axes.add_collection(cells)
        axes.set_title(title)
    for axes in (first, *rest):
        if len(tiles) > 1:
            axes.add_collection(_boxes(tiles, facecolors="none", edgecolors=COLOURS[4], linestyles="--"))
        if marked is not None:
            axes.add_collection(_boxes(boxes[marked], facecolors="none", edgecolors=COLOURS[1], lw=2))
    figure.colorbar(cells, ax=rest, label=legend, shrink=0.85, pad=0.01)
    return figure


def five_layers(layers: Sequence[Layer]) -> list[Layer]:
    """From first to last. The normed state stands in for the last raw one."""
    raw = [layer for layer in layers if layer != "final"]
    usable = [*raw[:-1], "final"] if "final" in layers and len(layers) > 5 else list(layers)
    return [usable[int(at)] for at in np.unique(np.linspace(0, len(usable) - 1, 5).round())]  # type: ignore[misc]


@styled
def heatmaps(cache: Cache, id: str, region: int, layers: Sequence[Layer] | None = None) -> Figure:
    """One region's similarity to all others on its image, at five layers from first to last."""
    owners = cache.select([id]).table(pool="regions")["image"].to_numpy()
    own, picture = owners == owners[region], cache.example(id).images[owners[region]]
    chosen = layers or five_layers(cache.layers)
    figure = region_maps(
        cache.image(id, owners[region]),
        cache.region_boxes(id)[own],
        {f"Layer {layer}": region_similarity(cache, id, layer)[region, own] for layer in chosen},
        legend="Cosine",
        size=picture["size"],
        tiles=picture["tiles"],
        marked=int(own[:region].sum()),
    )
    seams = "; dashed lines are tile seams" * (len(picture["tiles"]) > 1)
    figure.suptitle(f"{id}: similarity to the outlined region{seams}")
    return figure


@styled
def token_grid(image: Image.Image, token_boxes: Any, region_boxes: Any = ()) -> Figure:
    """Visual tokens over the image in blue, and regions in orange."""
    figure, ((axes,),) = panels(1, 1, (5, 5.6))
    show_image(axes, image)
    axes.add_collection(_boxes(region_boxes, facecolors="none", edgecolors=COLOURS[4], lw=0.7))
    axes.add_collection(_boxes(token_boxes, facecolors="none", edgecolors=COLOURS[5], lw=1.1))
    axes.set_title(f"{len(token_boxes)} visual tokens (blue), {len(region_boxes)} regions (orange)")
    return figure


@styled
def matrix(table: pd.DataFrame, *, x: str, y: str, legend: str) -> Figure:
    """A table of numbers as a heatmap."""
    figure, ((axes,),) = panels(1, 1, (4.6, 4.2))
    figure.colorbar(axes.imshow(table.to_numpy(float), cmap="viridis", aspect="auto"), label=legend)
    for axis, names in ((axes.xaxis, table.columns), (axes.yaxis, table.index)):
        at = np.unique(np.linspace(0, len(names) - 1, 24 if len(names) <= 24 else 9).round()).astype(int)
        axis.set_ticks(at, [str(names[index]) for index in at])
    axes.tick_params("x", rotation=90)
    axes.set(xlabel=x, ylabel=y)
    return figure
