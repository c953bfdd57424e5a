"""Boxes, masks, and the share of a region that each visual token covers.

A box is (x0, y0, x1, y1) in pixels of the user's image, after EXIF rotation and before resizing.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from interp.errors import InputError, listed

Boxes = Float[Tensor, "n 4"]


@dataclass(frozen=True)
class LazyMasks:
    """Masks that are drawn when needed, since those of a whole data set may not fit in memory."""

    n_masks: int
    draw: Callable[[], Any]

    def __len__(self) -> int:
        return self.n_masks


def grid_boxes(n_rows: int, n_columns: int, *, box: Sequence[float]) -> Boxes:
    """The cells of an even grid over `box`, row by row."""
    if n_rows < 1 or n_columns < 1:
        raise InputError(f"A grid needs at least one row and column, not {n_rows}x{n_columns}.")
    x0, y0, x1, y1 = as_boxes([box])[0].tolist()
    x, y = np.meshgrid(np.linspace(x0, x1, n_columns + 1), np.linspace(y0, y1, n_rows + 1))
    corners = np.stack([x[:-1, :-1], y[:-1, :-1], x[1:, 1:], y[1:, 1:]])
    return torch.tensor(rearrange(corners, "xy row column -> (row column) xy"), dtype=torch.float32)


def area_weights(regions: Any, token_boxes: Any) -> Float[Tensor, "region token"]:
    """The share of each region that each token covers. Each row sums to 1.

    `regions` is boxes [region, 4], or masks [region, height, width] over the whole image.
    """
    areas = overlaps(as_regions(regions), as_boxes(token_boxes))
    totals = areas.sum(1, keepdim=True)
    if unseen := (totals[:, 0] <= 0).nonzero()[:, 0].tolist():
        raise InputError(
            f"No visual token covers region {listed(unseen)}: it is outside the image, or in a "
            "part that the processor crops away. Remove it, or turn cropping off in the "
            "processor options."
        )
    return (areas / totals).float()


def overlaps(regions: Tensor, tokens: Boxes) -> Float[Tensor, "region token"]:
    """The area, in square pixels, that each region shares with each token."""
    tokens = tokens.double()
    if regions.ndim == 2:
        regions = regions.double()
        return _shared(regions[:, ::2], tokens[:, ::2]) * _shared(regions[:, 1::2], tokens[:, 1::2])
    # Tokens lie on a grid, so few distinct column and row intervals stand for them all.
    xs, column = tokens[:, ::2].unique(dim=0, return_inverse=True)
    ys, row = tokens[:, 1::2].unique(dim=0, return_inverse=True)
    height, width = regions.shape[1:]
    across, down = _shared(_pixels(width), xs), _shared(ys, _pixels(height))
    return torch.stack([(down @ mask.double() @ across)[row, column] for mask in regions])


def _shared(a: Tensor, b: Tensor) -> Tensor:
    """The length that each interval of `a` shares with each of `b`."""
    return (a[:, 1:].minimum(b[:, 1]) - a[:, :1].maximum(b[:, 0])).clamp(min=0)


def _pixels(n: int) -> Tensor:
    return torch.arange(n + 1, dtype=torch.float64).unfold(0, 2, 1)


def bounding_boxes(regions: Tensor) -> Boxes:
    """Boxes as they are, and for masks the smallest box around each."""
    if regions.ndim == 2:
        return regions
    spans = [(mask.any(0).nonzero(), mask.any(1).nonzero()) for mask in regions]
    return torch.tensor([[x.min(), y.min(), x.max() + 1, y.max() + 1] for x, y in spans]).float()


def as_regions(regions: Any) -> Tensor:
    """Checked boxes [region, 4] or masks [region, height, width]."""
    array = _as_tensor(regions.draw() if isinstance(regions, LazyMasks) else regions)
    if array.ndim != 3:
        return as_boxes(array)
    if empty := (~array.flatten(1).any(1)).nonzero()[:, 0].tolist():
        raise InputError(f"Mask {listed(empty)} is empty. Remove it, with its labels.")
    if not (array >= 0).all():
        raise InputError("Masks must be true, or a positive weight, on the pixels of the region.")
    return array


def as_boxes(boxes: Any) -> Boxes:
    array = _as_tensor(boxes)
    if array.ndim != 2 or array.shape[1] != 4:
        raise InputError(
            f"Got regions of shape {list(array.shape)}. Give a list of boxes (x0, y0, x1, y1), "
            "or of masks as large as the image."
        )
    array = array.float()
    valid = (array[:, 2:] > array[:, :2]).all(1) & array.isfinite().all(1)
    if not valid.all():
        index = int((~valid).nonzero()[0])
        raise InputError(
            f"Box {index}, {array[index].tolist()}, has no area. Boxes are (x0, y0, x1, y1) "
            "with x0 < x1 and y0 < y1, not (x, y, width, height)."
        )
    return array


def _as_tensor(values: Any) -> Tensor:
    try:
        return values if isinstance(values, Tensor) else torch.tensor(np.array(values))
    except (TypeError, ValueError):
        raise InputError(
            "Regions must be all boxes of four numbers, or all masks of one size."
        ) from None


def check_inside(regions: Tensor, size: tuple[int, int]) -> None:
    """Refuse regions that do not fit an image of (width, height)."""
    width, height = size
    if regions.ndim == 3:
        if regions.shape[1:] != (height, width):
            raise InputError(
                f"The masks are {regions.shape[2]}x{regions.shape[1]}, but the image is "
                f"{width}x{height} after EXIF rotation. Give masks of the image's size."
            )
        return
    # Annotation tools round, so a box may stick out by up to a pixel.
    outside = (regions[:, :2] < -1).any(1) | (regions[:, 2:] > torch.tensor(size) + 1).any(1)
    if outside.any():
        index = int(outside.nonzero()[0])
        raise InputError(
            f"Region {index}, {regions[index].tolist()}, reaches outside the {width}x{height} "
            "image. Boxes are (x0, y0, x1, y1) in pixels, after EXIF rotation."
        )
    if regions.max() <= 1 and min(size) > 16:
        raise InputError(
            f"All boxes lie within one pixel, so they look like fractions. Multiply them by the "
            f"image's size, {width}x{height}."
        )
