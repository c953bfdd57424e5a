"""An example's regions on its visual tokens: which tokens they touch, and by how much area."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
import torch
from jaxtyping import Int64, Shaped
from torch import Tensor

from caches import digest
from interp.encoding.prompts import Positions, Prompt
from interp.errors import InputError
from interp.geometry import area_weights, as_regions, bounding_boxes, check_inside, overlaps
from interp.layers import Regions
from interp.rows.info import RowInfo
from interp.rows.pooling import Pooling

_TOUCHING_SHARE = 1e-4
"""Of a region's largest overlap. Edges that coincide up to rounding do not touch."""


@dataclass(frozen=True, eq=False)
class PlacedRegions:
    """Regions that have been checked against the images they lie on."""

    shapes: Shaped[Tensor, "region ..."]
    """Boxes [region, 4] or masks [region, height, width]."""
    image: Int64[Tensor, " region"]

    def __len__(self) -> int:
        return len(self.image)

    @cached_property
    def digest(self) -> str:
        return digest(self.shapes, self.image)

    @cached_property
    def info(self) -> RowInfo:
        """A row for each region, with the smallest box around it."""
        boxes = bounding_boxes(self.shapes).numpy()
        return replace(RowInfo.blank(len(self)), image=self.image.numpy(), box=boxes)


@lru_cache(1)  # masks are large, and each prompt is finished with before the next is begun
def regions_of(prompt: Prompt) -> PlacedRegions:
    example = prompt.example
    if example.regions is None:
        raise InputError("It has no regions. Give it some, such as grid_boxes(...).")
    shapes = as_regions(example.regions)
    image = torch.tensor(example.region_images or [0] * len(shapes))
    for index in image.unique().tolist():
        check_inside(shapes[image == index], prompt.pictures[index].size)
    return PlacedRegions(shapes, image)


class AreaWeights:
    """Area weights, computed once for each distinct set of regions and token boxes."""

    def __init__(self) -> None:
        self._poolings: dict[str, Pooling] = {}

    def pooling(self, prompt: Prompt, rows: RowInfo) -> Pooling | None:
        """From these rows onto the regions, or None unless they cover each region's image."""
        regions = regions_of(prompt)
        if not _covers_images(prompt, rows, regions):
            return None
        key = digest(regions.digest, rows.image, rows.box, rows.thumbnail)
        if key not in self._poolings:
            self._poolings[key] = _area_pooling(regions, rows)
        return self._poolings[key]


def _covers_images(prompt: Prompt, rows: RowInfo, regions: PlacedRegions) -> bool:
    if not prompt.layouts:
        return False
    return all(
        _on_tiles(rows, image).sum() >= (~prompt.layouts[image].in_thumbnail).sum()
        for image in regions.image.unique().tolist()
    )


def _on_tiles(rows: RowInfo, image: int) -> np.ndarray:
    return np.asarray((rows.image == image) & ~rows.thumbnail)


def _area_pooling(regions: PlacedRegions, rows: RowInfo) -> Pooling:
    weights = torch.zeros(len(regions), len(rows))
    for image in regions.image.unique().tolist():
        on_image = (regions.image == image).nonzero()
        tokens = np.flatnonzero(_on_tiles(rows, image))
        shares = area_weights(regions.shapes[on_image[:, 0]], rows.box[tokens])
        weights[on_image, torch.from_numpy(tokens)] = shares
    return Pooling.from_matrix(weights)


def region_positions(prompt: Prompt, numbers: Regions) -> Positions:
    """Every visual token that touches one of these regions, in any view."""
    need_geometry(prompt)
    regions = regions_of(prompt)
    touched = [np.empty(0, np.int64)]
    for number in np.array(numbers, dtype=np.int64).reshape(-1).tolist():
        if not 0 <= number < len(regions):
            raise InputError(f"It has {len(regions)} regions, so no region {number}.")
        image = int(regions.image[number])
        (areas,) = overlaps(regions.shapes[number : number + 1], prompt.layouts[image].boxes)
        touches = areas > _TOUCHING_SHARE * areas.max()
        touched.append(prompt.visual[image][touches.numpy()])
    positions = np.unique(np.concatenate(touched))
    if not len(positions):
        raise InputError(f"No visual token touches the regions {numbers}.")
    return positions


def need_geometry(prompt: Prompt) -> None:
    if prompt.lacks_geometry:
        raise InputError("This model's token geometry is unknown, so regions cannot be placed.")
