"""Values over pictures, and as matrices."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from PIL import Image

from interp.cache.reading import Cache
from interp.cache.regions import region_similarity
from interp.examples import Example
from interp.figures.style import COLOURS, panels, styled
from interp.geometry import as_regions, bounding_boxes
from interp.images import open_image
from interp.layers import Layer


def _boxes(boxes: Any, **style: Any) -> PolyCollection:
    corners = np.asarray(boxes, float).reshape(-1, 4)[:, [0, 1, 2, 1, 2, 3, 0, 3]]
    return PolyCollection(list(corners.reshape(-1, 4, 2)), **style)


def _scale(values: np.ndarray, signed: bool) -> dict[str, Any]:
    reach = np.nanmax(abs(values)) or 1
    if signed:
        return {"cmap": "RdBu", "clim": (-reach, reach)}
    return {"cmap": "viridis", "clim": (np.nanmin(values), np.nanmax(values))}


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
    signed: bool = False,
) -> Figure:
    """The image, then a value for each region in a panel each. Dashed lines are tile seams."""
    figure, ((first, *rest),) = panels(1, len(values) + 1, (2.1, 2.2))
    every = np.concatenate([np.asarray(own) for own in values.values()])
    boxes = np.asarray(boxes)
    order = np.argsort(-(boxes[:, 2:] - boxes[:, :2]).prod(1))  # small regions on top
    for axes in (first, *rest):
        show_image(axes, image, size)
    for axes, (title, own) in zip(rest, values.items(), strict=True):
        cells = _boxes(boxes[order], array=np.asarray(own)[order], edgecolors="face", lw=0.2)
        cells.set(**_scale(every, signed))
        axes.add_collection(cells)
        axes.set_title(title)
    for axes in (first, *rest):
        if len(tiles) > 1:
            axes.add_collection(
                _boxes(tiles, facecolors="none", edgecolors=COLOURS[4], linestyles="--")
            )
        if marked is not None:
            axes.add_collection(
                _boxes(boxes[marked], facecolors="none", edgecolors=COLOURS[1], lw=2)
            )
    figure.colorbar(cells, ax=rest, label=legend, shrink=0.85, pad=0.01)
    return figure


def five_layers(layers: Sequence[Any]) -> list[Layer]:
    """From first to last. The normed state stands in for the last raw one."""
    raw = [layer for layer in layers if layer != "final"]
    usable: list[Any] = (
        [*raw[:-1], "final"] if "final" in layers and len(layers) > 5 else list(layers)
    )
    return [usable[int(at)] for at in np.unique(np.linspace(0, len(usable) - 1, 5).round())]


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
def matrix(table: pd.DataFrame, *, x: str, y: str, legend: str, signed: bool = False) -> Figure:
    """A table of numbers as a heatmap."""
    figure, ((axes,),) = panels(1, 1, (4.6, 4.2))
    drawn = axes.imshow(values := table.to_numpy(float), aspect="auto")
    drawn.set(**_scale(values, signed))
    figure.colorbar(drawn, label=legend)
    for axis, names in ((axes.xaxis, table.columns), (axes.yaxis, table.index)):
        at = np.unique(
            np.linspace(0, len(names) - 1, 24 if len(names) <= 24 else 9).round()
        ).astype(int)
        axis.set_ticks(at, [str(names[index]) for index in at])
    axes.tick_params("x", rotation=90)
    axes.set(xlabel=x, ylabel=y)
    return figure


@styled
def effects(
    table: pd.DataFrame, example: Example, column: str = "effect", *, title: str = ""
) -> Figure:
    """A sweep's effects: over the picture for regions of one image, and else as a matrix."""
    wide = table.pivot_table(column, "layer", "place", sort=False)
    legend = "Change in logit difference" + " (random edit)" * (column != "effect")
    if "token" in table:
        wide.columns = [
            f"{at} {token!r}" for at, token in enumerate(table["token"][: wide.shape[1]])
        ]
    if len(example.images) != 1 or any(isinstance(place, str) for place in wide):
        figure = matrix(wide, x="Place", y="Layer", legend=legend, signed=True)
        return _titled(figure, title or f"Edits to {example.id}")
    boxes = bounding_boxes(as_regions(example.regions))[wide.columns.tolist()]
    values = {f"Layer {layer}": wide.loc[layer] for layer in five_layers(wide.index)}
    figure = region_maps(open_image(example.images[0]), boxes, values, legend=legend, signed=True)
    return _titled(figure, title or f"Edits to {example.id}")


def _titled(figure: Figure, title: str) -> Figure:
    figure.suptitle(textwrap.fill(title, round(11 * figure.get_figwidth())), fontsize=9)
    return figure
