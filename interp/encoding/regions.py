"""An example's regions on its visual tokens: which tokens they touch, and by how much area."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
import torch
from jaxtyping import Float, Int64, Shaped
from torch import Tensor

from caches import digest
from interp.encoding.prompts import Positions, Prompt
from interp.errors import InputError, listed
from interp.geometry import area_weights, as_regions, bounding_boxes, check_inside, overlaps
from interp.layers import Regions
from interp.rows.info import RowInfo
from interp.rows.pooling import Pooling
from interp.rows.regions import region_numbers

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


def region_positions(prompt: Prompt, regions: Regions) -> Positions:
    """Every visual token that touches one of these regions, in any view."""
    need_geometry(prompt)
    regions_of(prompt)  # which refuses an example that has none
    images = np.repeat(np.arange(len(prompt.visual)), [len(tokens) for tokens in prompt.visual])
    boxes = np.concatenate([layout.boxes for layout in prompt.layouts])
    return np.concatenate(prompt.visual)[touched_rows(prompt, regions, images, boxes)]


def touched_rows(
    prompt: Prompt,
    regions: Regions,
    images: Int64[np.ndarray, " row"],
    boxes: Float[np.ndarray, "row 4"],
) -> Int64[np.ndarray, " touched"]:
    """Which of these boxes, each on one of the prompt's images, touch one of the regions."""
    placed = regions_of(prompt)
    numbers = region_numbers(prompt.example.region_labels, regions)
    if not numbers and regions:
        labels = prompt.example.region_labels
        values = dict.fromkeys(str(value) for values in labels.values() for value in values)
        raise InputError(
            f"None of its regions is labelled {regions!r}. They have {listed(values)}."
        )
    is_touched = np.zeros(len(boxes), bool)
    for number in numbers:
        if not 0 <= number < len(placed):
            raise InputError(f"It has {len(placed)} regions, so no region {number}.")
        on_image = images == int(placed.image[number])
        (areas,) = overlaps(placed.shapes[number : number + 1], torch.from_numpy(boxes[on_image]))
        is_touched[on_image] |= (areas > _TOUCHING_SHARE * areas.max()).numpy()
    if not is_touched.any():
        raise InputError(f"No visual token touches the regions {regions}.")
    return np.flatnonzero(is_touched)


def need_geometry(prompt: Prompt) -> None:
    if prompt.lacks_geometry:
        raise InputError("This model's token geometry is unknown, so regions cannot be placed.")
