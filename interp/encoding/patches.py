"""The vision tower's patches. They are numbered through all of a prompt's views, in order."""

from dataclasses import replace

import numpy as np

from interp.encoding.prompts import Positions, Prompt
from interp.encoding.regions import touched_rows
from interp.errors import InputError
from interp.geometry import Boxes
from interp.layers import Regions, Tokens
from interp.models.model import Model
from interp.rows.info import RowInfo


def _boxes_by_view(model: Model, prompt: Prompt) -> dict[tuple[int, int], Boxes]:
    family = model.architecture.vision
    assert family and family.tower
    if not prompt.pictures:
        raise InputError("It has no image, so nothing of it is in the vision tower.")
    return {
        (image, index): family.tower.patch_boxes(model.config, view)
        for image, layout in enumerate(prompt.layouts)
        for index, view in enumerate(layout.views)
    }


def patches_by_view(model: Model, prompt: Prompt) -> dict[tuple[int, int], range]:
    """By the numbers of the image and of its view."""
    patches = {}
    n_patches = 0
    for view, boxes in _boxes_by_view(model, prompt).items():
        patches[view] = range(n_patches, n_patches + len(boxes))
        n_patches += len(boxes)
    return patches


def all_patches(model: Model, prompt: Prompt) -> RowInfo:
    """A row for each patch, a thumbnail's too. Class tokens and padding count as a thumbnail's."""
    by_view = _boxes_by_view(model, prompt)
    counts = [len(boxes) for boxes in by_view.values()]
    boxes = np.concatenate([boxes.numpy() for boxes in by_view.values()])
    has_no_box = np.isnan(boxes[:, 0])
    in_thumbnail = np.repeat([prompt.layouts[i].views[n].thumbnail for i, n in by_view], counts)
    return replace(
        RowInfo.blank(sum(counts)),
        position=np.arange(sum(counts)),
        image=np.where(has_no_box, -1, np.repeat([image for image, _ in by_view], counts)),
        box=boxes,
        thumbnail=in_thumbnail | has_no_box,
    )


def patch_rows(model: Model, prompt: Prompt) -> RowInfo:
    """The rows that a cache stores: one for each patch, without a thumbnail's."""
    patches = all_patches(model, prompt)
    rows = RowInfo(*(values[~patches.thumbnail] for values in vars(patches).values()))
    return replace(rows, position=np.arange(len(rows)))


def select_patches(model: Model, prompt: Prompt, tokens: Tokens, regions: Regions) -> Positions:
    patches = all_patches(model, prompt)
    if regions is not None:
        return touched_rows(prompt, regions, patches.image, patches.box)
    if tokens not in ("all", "image"):
        raise InputError("In the vision tower, choose regions, or the tokens 'all' or 'image'.")
    return patches.position if tokens == "all" else patches.position[~patches.thumbnail]
