"""Boxes, masks, and the share of a region that each visual token covers.

A box is (x0, y0, x1, y1) in pixels of the user's image, after EXIF rotation and before resizing.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Bool, Float, Shaped
from numpy.typing import ArrayLike
from torch import Tensor

from interp.arguments import ARRAY, COUNT, NUMBER, checked, list_of, of_class
from interp.errors import InputError, listed

Boxes = Float[Tensor, "n 4"]
Masks = Shaped[Tensor, "n height width"]
"""True, or a positive weight, on each region's pixels. They are as large as the image."""
Mask = Bool[np.ndarray, "height width"]
TensorLike: TypeAlias = Tensor | np.ndarray | Sequence[ArrayLike]


@dataclass(frozen=True)
class LazyMasks:
    """Masks that are drawn when needed, since those of a whole data set may not fit in memory."""

    n_masks: int
    draw: Callable[[], Sequence[Mask]]

    def __len__(self) -> int:
        return self.n_masks


RegionsLike: TypeAlias = TensorLike | LazyMasks
"""Boxes [region, 4] or masks [region, height, width], as a user may give them."""


@checked(n_rows=COUNT, n_columns=COUNT, box=list_of(NUMBER, "(x0, y0, x1, y1)", n=4))
def grid_boxes(n_rows: int, n_columns: int, *, box: Sequence[float]) -> Boxes:
    """The cells of an even grid of `n_rows` and `n_columns` over `box`, row by row."""
    if n_rows < 1 or n_columns < 1:
        raise InputError(f"A grid needs at least one row and column, not {n_rows}x{n_columns}.")
    x0, y0, x1, y1 = as_boxes([box])[0].tolist()
    x, y = np.meshgrid(np.linspace(x0, x1, n_columns + 1), np.linspace(y0, y1, n_rows + 1))
    corners = np.stack([x[:-1, :-1], y[:-1, :-1], x[1:, 1:], y[1:, 1:]])
    return torch.tensor(rearrange(corners, "xy row column -> (row column) xy"), dtype=torch.float32)


@checked(regions=ARRAY | of_class("LazyMasks", "masks"), token_boxes=ARRAY)
def area_weights(regions: RegionsLike, token_boxes: TensorLike) -> Float[Tensor, "region token"]:
    """The share of each region that each of `token_boxes` covers. Each row sums to 1."""
    areas = overlaps(as_regions(regions), as_boxes(token_boxes))
    totals = areas.sum(1, keepdim=True)
    if unseen := _indices(totals[:, 0] <= 0):
        raise InputError(
            f"No visual token covers region {listed(unseen)}: it is outside the image, or in a "
            "part that the processor crops away. Remove it, or turn cropping off in the "
            "processor options."
        )
    return (areas / totals).float()


def overlaps(regions: Boxes | Masks, tokens: Boxes) -> Float[Tensor, "region token"]:
    """The area, in square pixels, that each region shares with each token."""
    if _are_masks(regions):
        return _mask_overlaps(regions, tokens.double())
    return _box_overlaps(regions.double(), tokens.double())


def _box_overlaps(boxes: Boxes, tokens: Boxes) -> Float[Tensor, "region token"]:
    widths = _shared_lengths(_x_ranges(boxes), _x_ranges(tokens))
    heights = _shared_lengths(_y_ranges(boxes), _y_ranges(tokens))
    return widths * heights


def _mask_overlaps(masks: Masks, tokens: Boxes) -> Float[Tensor, "region token"]:
    # Tokens lie on a grid, so few distinct column and row ranges stand for them all.
    columns, column_of_token = _x_ranges(tokens).unique(dim=0, return_inverse=True)
    rows, row_of_token = _y_ranges(tokens).unique(dim=0, return_inverse=True)
    _, height, width = masks.shape
    across: Float[Tensor, "width column"] = _shared_lengths(_pixel_ranges(width), columns)
    down: Float[Tensor, "row height"] = _shared_lengths(rows, _pixel_ranges(height))
    cell_areas = (down @ mask.double() @ across for mask in masks)
    return torch.stack([areas[row_of_token, column_of_token] for areas in cell_areas])


def _x_ranges(boxes: Boxes) -> Float[Tensor, "n 2"]:
    return boxes[:, ::2]


def _y_ranges(boxes: Boxes) -> Float[Tensor, "n 2"]:
    return boxes[:, 1::2]


def _pixel_ranges(n_pixels: int) -> Float[Tensor, "pixel 2"]:
    """(0, 1), (1, 2), and so on."""
    return torch.arange(n_pixels + 1, dtype=torch.float64).unfold(0, 2, 1)


def _shared_lengths(a: Float[Tensor, "a 2"], b: Float[Tensor, "b 2"]) -> Float[Tensor, "a b"]:
    """The length that each (start, stop) of `a` shares with each of `b`."""
    starts = torch.maximum(a[:, :1], b[:, 0])
    stops = torch.minimum(a[:, 1:], b[:, 1])
    return (stops - starts).clamp(min=0)


def bounding_boxes(regions: Boxes | Masks) -> Boxes:
    """Boxes as they are, and for masks the smallest box around each."""
    if not _are_masks(regions):
        return regions
    boxes = []
    for mask in regions:
        x = mask.any(0).nonzero()
        y = mask.any(1).nonzero()
        boxes.append([x.min(), y.min(), x.max() + 1, y.max() + 1])
    return torch.tensor(boxes).float()


def as_regions(regions: RegionsLike) -> Boxes | Masks:
    """Checked boxes or masks. Lazy masks are drawn."""
    array = _as_tensor(regions.draw() if isinstance(regions, LazyMasks) else regions)
    if not _are_masks(array):
        return as_boxes(array)
    if empty := _indices(~array.flatten(1).any(1)):
        raise InputError(f"Mask {listed(empty)} is empty. Remove it, with its labels.")
    if not (array >= 0).all():
        raise InputError("Masks must be true, or a positive weight, on the pixels of the region.")
    return array


def as_boxes(boxes: TensorLike) -> Boxes:
    """Checked boxes, in float32."""
    array = _as_tensor(boxes)
    if array.ndim != 2 or array.shape[1] != 4:
        raise InputError(
            f"Got regions of shape {list(array.shape)}. Give a list of boxes (x0, y0, x1, y1), "
            "or of masks as large as the image."
        )
    array = array.float()
    has_area = (array[:, 2:] > array[:, :2]).all(1)
    valid = has_area & array.isfinite().all(1)
    if not valid.all():
        index = _indices(~valid)[0]
        raise InputError(
            f"Box {index}, {array[index].tolist()}, has no area. Boxes are (x0, y0, x1, y1) "
            "with x0 < x1 and y0 < y1, not (x, y, width, height)."
        )
    return array


def _as_tensor(values: TensorLike) -> Tensor:
    try:
        return values if isinstance(values, Tensor) else torch.tensor(np.array(values))
    except (TypeError, ValueError):
        raise InputError(
            "Regions must be all boxes of four numbers, or all masks of one size."
        ) from None


def _are_masks(regions: Boxes | Masks) -> bool:
    return regions.ndim == 3


def _indices(condition: Bool[Tensor, " n"]) -> list[int]:
    return condition.nonzero()[:, 0].tolist()


def check_inside(regions: Boxes | Masks, size: tuple[int, int]) -> None:
    """Refuse regions that do not fit an image of (width, height)."""
    width, height = size
    if _are_masks(regions):
        _, mask_height, mask_width = regions.shape
        if (mask_width, mask_height) != (width, height):
            raise InputError(
                f"The masks are {mask_width}x{mask_height}, but the image is "
                f"{width}x{height} after EXIF rotation. Give masks of the image's size."
            )
        return
    # Annotation tools round, so a box may stick out by up to a pixel.
    starts_outside = (regions[:, :2] < -1).any(1)
    ends_outside = (regions[:, 2:] > torch.tensor(size) + 1).any(1)
    outside = starts_outside | ends_outside
    if outside.any():
        index = _indices(outside)[0]
        raise InputError(
            f"Region {index}, {regions[index].tolist()}, reaches outside the {width}x{height} "
            "image. Boxes are (x0, y0, x1, y1) in pixels, after EXIF rotation."
        )
    if regions.max() <= 1 and min(size) > 16:
        raise InputError(
            f"All boxes lie within one pixel, so they look like fractions. Multiply them by the "
            f"image's size, {width}x{height}."
        )
