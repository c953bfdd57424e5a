"""Values over pictures. Masks are drawn as masks, and the picture shows through in faint grey."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
from jaxtyping import Bool, Float, Shaped
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from numpy.typing import ArrayLike
from PIL import Image
from torch import Tensor

from interp.arguments import ARRAY, INDEX, checked, of_class
from interp.cache.naming import model_and_data
from interp.cache.reading import Cache
from interp.cache.regions import region_similarity
from interp.figures.annotations import name_subject, set_caption
from interp.figures.maps import five_layers, set_colour_scale
from interp.figures.style import ORANGE, SKY_BLUE, VERMILION, one_panel, panels, styled
from interp.layers import Layer

_Boxes: TypeAlias = Float[Tensor, "n 4"] | Float[np.ndarray, "n 4"] | Sequence[Sequence[float]]
Shapes: TypeAlias = _Boxes | Shaped[Tensor, "n height width"]
"""Boxes, or masks at any resolution."""
_SIDE = 480
"""Of the grid that values are painted on."""
_OPACITY = 0.78


@styled
@checked(region=INDEX)
def heatmaps(cache: Cache, id: str, region: int, layers: Sequence[Layer] | None = None) -> Figure:
    """One `region`'s similarity to all others on its image, by default at five layers."""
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
        cache.region_shapes(id)[on_image],
        [cosines],
        legend="Cosine",
        size=image["size"],
        tiles=image["tiles"],
        marked=int(on_image[:region].sum()),
    )
    title = f"{id}: similarity to the outlined region"
    if len(image["tiles"]) > 1:
        title += "; dashed lines are tile seams"
    figure.suptitle(title)
    set_caption(
        figure, f"The cosine similarity of every region to the outlined one, in the example {id}."
    )
    name_subject(figure, model_and_data(cache.select([id])))
    return figure


@styled
@checked(image=of_class("Image", "a PIL image"), token_boxes=ARRAY, region_boxes=ARRAY)
def token_grid(image: Image.Image, token_boxes: _Boxes, region_boxes: _Boxes = ()) -> Figure:
    """`token_boxes` over an `image` in blue, and `region_boxes` in orange."""
    figure, axes = one_panel((5, 5.6))
    show_image(axes, image)
    _outline(axes, region_boxes, ORANGE, width=0.7)
    _outline(axes, token_boxes, SKY_BLUE, width=1.1)
    axes.set_title(f"{len(token_boxes)} visual tokens (blue), {len(region_boxes)} regions (orange)")
    return figure


@styled
def region_maps(
    image: Image.Image,
    shapes: Shapes,
    values: Sequence[Mapping[str, ArrayLike]],
    *,
    legend: str,
    size: Sequence[int] | None = None,
    tiles: _Boxes = (),
    marked: int | None = None,
    signed: bool = False,
    panel_width: float = 2.1,
) -> Figure:
    """Rows of panels on one scale: the image, then for each title a number for each shape.

    `size` is the width and height that boxes refer to, if the image is a smaller preview.
    Dashed lines are the seams of `tiles`, and the shape with the index `marked` is outlined.
    """
    width, height = size or image.size
    n_title_lines = max(len(title.splitlines()) for title in values[0])
    panel_height = panel_width * np.clip(height / width, 0.5, 1.5) + 0.25 * n_title_lines
    figure, grid = panels(len(values), len(values[0]) + 1, (panel_width, panel_height))
    all_values = np.concatenate([np.asarray(x, float) for row in values for x in row.values()])
    for (first, *map_axes), row in zip(grid, values, strict=True):
        show_image(first, image, size)
        for axes, (title, of_panel) in zip(map_axes, row.items(), strict=True):
            painted = paint(axes, image, shapes, of_panel, size)
            set_colour_scale(painted, all_values, signed=signed)
            axes.set_title(title)
    for axes in grid.flat:
        if len(tiles) > 1:
            _outline(axes, tiles, ORANGE, dashed=True)
        if marked is not None:
            mask = np.pad(_on_grid(np.asarray(shapes[marked]), (width, height)), 1)
            axes.contour(mask, [0.5], colors=VERMILION, extent=(0, width, 0, height))
    figure.colorbar(painted, ax=grid[:, 1:], label=legend, shrink=0.85, pad=0.01)
    return figure


def show_image(axes: Axes, image: Image.Image, size: Sequence[int] | None = None) -> None:
    width, height = size or image.size
    axes.imshow(image, extent=(0, width, height, 0))
    axes.set(xlim=(0, width), ylim=(height, 0))
    axes.set_axis_off()


def paint(
    axes: Axes,
    image: Image.Image,
    shapes: Shapes,
    values: ArrayLike,
    size: Sequence[int] | None = None,
) -> AxesImage:
    """A value on each shape, with small shapes on top. The caller sets the colour scale."""
    width, height = size or image.size
    # At full contrast, a dark object would read as a lower value.
    faint = image.convert("L").point(lambda level: 96 + level // 2)
    show_image(axes, faint.convert("RGB"), size)
    array = np.asarray(shapes)
    is_mask = array.ndim == 3
    areas = (array > 0).sum((1, 2)) if is_mask else (array[:, 2:] - array[:, :2]).prod(1)
    canvas = np.full((_SIDE, _SIDE), np.nan)
    for index in np.argsort(-areas):
        canvas[_on_grid(array[index], (width, height))] = np.asarray(values, float)[index]
    return axes.imshow(
        canvas, extent=(0, width, height, 0), alpha=_OPACITY, interpolation="nearest"
    )


def _on_grid(shape: np.ndarray, size: Sequence[int]) -> Bool[np.ndarray, "y x"]:
    if shape.ndim == 2:
        return np.asarray(Image.fromarray(shape > 0).resize((_SIDE, _SIDE)))
    x0, y0, x1, y1 = np.round(shape / np.tile(size, 2) * _SIDE).astype(int).clip(0)
    inside = np.zeros((_SIDE, _SIDE), bool)
    inside[y0 : max(y1, y0 + 1), x0 : max(x1, x0 + 1)] = True
    return inside


def _outline(
    axes: Axes, boxes: _Boxes, colour: str, *, width: float | None = None, dashed: bool = False
) -> None:
    corners = [
        np.array([(x0, y0), (x1, y0), (x1, y1), (x0, y1)])
        for x0, y0, x1, y1 in np.asarray(boxes, float).reshape(-1, 4)
    ]
    style = "--" if dashed else "solid"
    axes.add_collection(
        PolyCollection(
            corners, facecolors="none", edgecolors=colour, linewidths=width, linestyles=style
        )
    )
