"""Values over pictures, and as matrices."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from numpy.typing import ArrayLike
from PIL import Image
from torch import Tensor

from interp.arguments import ARRAY, INDEX, SWITCH, TABLE, TEXT, checked, of_class
from interp.cache.reading import Cache
from interp.cache.regions import region_similarity
from interp.examples import Example
from interp.figures.style import ORANGE, SKY_BLUE, VERMILION, one_panel, panels, styled
from interp.geometry import as_regions, bounding_boxes
from interp.images import open_image
from interp.layers import Layer

_EFFECT_LEGENDS = {
    "effect": "Change in logit difference",
    "random_effect": "Change in logit difference (random edit)",
    "recovered": "Share of the gap recovered",
    "logit_difference": "Logit difference",
}

_Boxes: TypeAlias = Float[Tensor, "n 4"] | Float[np.ndarray, "n 4"] | Sequence[Sequence[float]]
_MAX_TICKS = 24
"""A side of a matrix with more names than this shows only _N_SPARSE_TICKS of them."""
_N_SPARSE_TICKS = 9
_MAX_PRINTED_VALUES = 64


@styled
@checked(region=INDEX)
def heatmaps(cache: Cache, id: str, region: int, layers: Sequence[Layer] | None = None) -> Figure:
    """One region's similarity to all others on its image, at five layers from first to last."""
    image_of_region = cache.select([id]).table(pool="regions")["image"].to_numpy()
    image_index = image_of_region[region]
    on_image = image_of_region == image_index
    image = cache.example(id).images[image_index]
    cosines = {
        f"Layer {layer}": region_similarity(cache, id, layer)[region, on_image]
        for layer in layers or five_layers(cache.layers)
    }
    figure = region_maps(
        cache.image(id, image_index),
        cache.region_boxes(id)[on_image],
        cosines,
        legend="Cosine",
        size=image["size"],
        tiles=image["tiles"],
        marked=int(on_image[:region].sum()),
    )
    title = f"{id}: similarity to the outlined region"
    if len(image["tiles"]) > 1:
        title += "; dashed lines are tile seams"
    figure.suptitle(title)
    return figure


@styled
@checked(table=TABLE, column=TEXT, title=TEXT)
def effects(
    table: pd.DataFrame, example: Example, column: str = "effect", *, title: str = ""
) -> Figure:
    """A sweep's effects: over the picture for regions of one image, and else as a matrix."""
    by_layer = table.pivot_table(column, index="layer", columns="place", sort=False)
    if "token" in table:
        tokens = table["token"].iloc[: len(by_layer.columns)]
        by_layer.columns = [f"{position} {token!r}" for position, token in enumerate(tokens)]
    legend = _EFFECT_LEGENDS.get(column, column)

    places = by_layer.columns.tolist()
    places_are_regions = not any(isinstance(place, str) for place in places)
    if places_are_regions and example.regions is not None and len(example.images) == 1:
        image = open_image(example.images[0])
        boxes = bounding_boxes(as_regions(example.regions))[places]
        values = {f"Layer {layer}": by_layer.loc[layer] for layer in five_layers(by_layer.index)}
        figure = region_maps(image, boxes, values, legend=legend, signed=True)
    else:
        figure = matrix(by_layer, x="Place", y="Layer", legend=legend, signed=True)
    line_length = round(11 * figure.get_figwidth())
    figure.suptitle(textwrap.fill(title or f"Edits to {example.id}", line_length), fontsize=9)
    return figure


@styled
@checked(image=of_class("Image", "a PIL image"), token_boxes=ARRAY, region_boxes=ARRAY)
def token_grid(image: Image.Image, token_boxes: _Boxes, region_boxes: _Boxes = ()) -> Figure:
    """Visual tokens over the image in blue, and regions in orange."""
    figure, axes = one_panel((5, 5.6))
    _show_image(axes, image)
    _outline(axes, region_boxes, ORANGE, width=0.7)
    _outline(axes, token_boxes, SKY_BLUE, width=1.1)
    axes.set_title(f"{len(token_boxes)} visual tokens (blue), {len(region_boxes)} regions (orange)")
    return figure


@styled
@checked(table=TABLE, x=TEXT, y=TEXT, legend=TEXT, signed=SWITCH)
def matrix(table: pd.DataFrame, *, x: str, y: str, legend: str, signed: bool = False) -> Figure:
    """A table of numbers as a heatmap."""
    figure, axes = one_panel((4.6, 4.2))
    values = table.to_numpy(float)
    heatmap = axes.imshow(values, aspect="auto")
    _set_colour_scale(heatmap, values, signed=signed)
    figure.colorbar(heatmap, label=legend)
    if values.size <= _MAX_PRINTED_VALUES:
        _print_values(axes, heatmap, values)
    _name_ticks(axes.xaxis, table.columns)
    _name_ticks(axes.yaxis, table.index)
    axes.tick_params("x", rotation=90)
    axes.set(xlabel=x, ylabel=y)
    return figure


@styled
def region_maps(
    image: Image.Image,
    boxes: _Boxes,
    values: Mapping[str, ArrayLike],
    *,
    legend: str,
    size: Sequence[int] | None = None,
    tiles: _Boxes = (),
    marked: int | None = None,
    signed: bool = False,
) -> Figure:
    """The image, then a panel for each title in `values`, which has a number for each box.

    `size` is the width and height that the boxes refer to, if the image is a smaller preview.
    Dashed lines are the seams of `tiles`, and the box with the index `marked` is outlined.
    """
    figure, (all_axes,) = panels(1, len(values) + 1, (2.1, 2.2))
    _, *map_axes = all_axes
    for axes in all_axes:
        _show_image(axes, image, size)

    boxes = np.asarray(boxes)
    all_values = np.concatenate([np.asarray(panel_values) for panel_values in values.values()])
    for axes, (title, panel_values) in zip(map_axes, values.items(), strict=True):
        filled = _filled_boxes(boxes, np.asarray(panel_values))
        _set_colour_scale(filled, all_values, signed=signed)
        axes.add_collection(filled)
        axes.set_title(title)

    for axes in all_axes:
        if len(tiles) > 1:
            _outline(axes, tiles, ORANGE, dashed=True)
        if marked is not None:
            _outline(axes, boxes[[marked]], VERMILION, width=2)
    figure.colorbar(filled, ax=map_axes, label=legend, shrink=0.85, pad=0.01)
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


def _set_colour_scale(
    drawn: AxesImage | PolyCollection, values: Float[np.ndarray, "..."], *, signed: bool
) -> None:
    """Cover the range of `values`. A signed scale is white at 0."""
    if signed:
        limit = np.nanmax(abs(values)) or 1
        drawn.set(cmap="RdBu", clim=(-limit, limit))
    else:
        drawn.set(cmap="viridis", clim=(np.nanmin(values), np.nanmax(values)))


def _show_image(axes: Axes, image: Image.Image, size: Sequence[int] | None = None) -> None:
    width, height = size or image.size
    axes.imshow(image, extent=(0, width, height, 0))
    axes.set(xlim=(0, width), ylim=(height, 0))
    axes.set_axis_off()


def _filled_boxes(
    boxes: Float[np.ndarray, "n 4"], values: Float[np.ndarray, " n"]
) -> PolyCollection:
    x0, y0, x1, y1 = boxes.T
    areas = (x1 - x0) * (y1 - y0)
    order = np.argsort(-areas)  # small regions on top
    return PolyCollection(_corners(boxes[order]), array=values[order], edgecolors="face", lw=0.2)


def _outline(
    axes: Axes, boxes: _Boxes, colour: str, *, width: float | None = None, dashed: bool = False
) -> None:
    outlines = PolyCollection(
        _corners(boxes),
        facecolors="none",
        edgecolors=colour,
        linewidths=width,
        linestyles="--" if dashed else "solid",
    )
    axes.add_collection(outlines)


def _corners(boxes: _Boxes) -> list[Float[np.ndarray, "corner xy"]]:
    return [
        np.array([(x0, y0), (x1, y0), (x1, y1), (x0, y1)])
        for x0, y0, x1, y1 in np.asarray(boxes, float).reshape(-1, 4)
    ]
