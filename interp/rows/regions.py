"""Regions by their labels, and their masks as a cache keeps them."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from jaxtyping import Bool, UInt8
from PIL import Image
from torch import Tensor

from interp.geometry import Boxes, Masks
from interp.layers import Regions
from interp.text import plain_name

_Labels = Mapping[str, Sequence[object]]
_MASK_SIDE = 64


def region_numbers(labels: _Labels, regions: Regions) -> list[int]:
    """Numbers as they are. A name stands for every region that has it as a label's value."""
    if isinstance(regions, Mapping):
        by_label = [_with_value([labels.get(name, ())], value) for name, value in regions.items()]
        return sorted(set(by_label[0]).intersection(*by_label))
    numbers = []
    for region in [regions] if isinstance(regions, int | str) else regions or ():
        numbers += (
            _with_value(list(labels.values()), region) if isinstance(region, str) else [region]
        )
    return numbers


def _with_value(columns: Sequence[Sequence[object]], value: object) -> list[int]:
    """In any letter case, if none has it as it is written."""
    for form in (repr, lambda value: plain_name(str(value))):
        numbers = {n for values in columns for n, v in enumerate(values) if form(v) == form(value)}
        if numbers:
            return sorted(numbers)
    return []


def packed_masks(masks: Masks, boxes: Boxes) -> UInt8[Tensor, "region byte"]:
    """For drawing: what lies in each mask's bounding box, at 64x64 and one bit a pixel."""
    crops = [
        Image.fromarray((mask[y0:y1, x0:x1] > 0).numpy()).resize((_MASK_SIDE, _MASK_SIDE))
        for mask, (x0, y0, x1, y1) in zip(masks, boxes.long().tolist(), strict=True)
    ]
    return torch.from_numpy(np.packbits(np.array(crops).reshape(len(crops), -1), axis=1))


def unpacked_masks(
    packed: UInt8[Tensor, "region byte"], boxes: Boxes, size: tuple[int, int]
) -> Bool[Tensor, "region height width"]:
    """On an image of this width and height, in whose pixels the boxes are."""
    crops = np.unpackbits(packed.numpy(), axis=1).reshape(-1, _MASK_SIDE, _MASK_SIDE).astype(bool)
    masks = []
    for crop, (x0, y0, x1, y1) in zip(crops, boxes.round().long().tolist(), strict=True):
        masks.append(Image.new("1", size))
        masks[-1].paste(Image.fromarray(crop).resize((max(x1 - x0, 1), max(y1 - y0, 1))), (x0, y0))
    return torch.from_numpy(np.array(masks))
