"""Where each family's visual tokens, and its tower's patches, lie on the image."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import sqrt
from typing import TYPE_CHECKING

import torch
from einops import rearrange
from PIL import Image
from torch import Tensor

from interp.errors import InputError
from interp.geometry import Boxes, grid_boxes

if TYPE_CHECKING:
    from transformers import BatchFeature, PreTrainedConfig, ProcessorMixin

Box = tuple[float, float, float, float]
_WITH_CLASS_TOKEN = ("clip_vision_model", "internvl_vision")


@dataclass(frozen=True)
class View:
    """A part of an image that becomes one row-major grid of tokens."""

    box: Box
    n_rows: int
    n_columns: int
    thumbnail: bool = False
    """A second, coarser look at what the other views show."""
    row_ends: bool = False
    """Each row is followed by a token that has the image's id, but shows none of it."""
    tiles: tuple[Box, ...] = ()
    """If the tower sees it in pieces."""
    seen: float = 1
    """The share of a tile's side that whole patches cover. The rest reaches no token."""
    n_padding: int = 0
    """Patches that fill up the tower's sequence."""

    @property
    def n_tokens(self) -> int:
        return self.n_rows * self.n_columns

    @property
    def token_boxes(self) -> Boxes:
        return self.as_seen(grid_boxes(self.n_rows, self.n_columns, box=self.box))

    def as_seen(self, boxes: Boxes) -> Boxes:
        """From boxes that are spread evenly over its tiles."""
        if self.seen == 1:
            return boxes
        tiles = torch.tensor(self.tiles or [self.box]).to(boxes)
        nearest = torch.cdist(boxes[:, :2] + boxes[:, 2:], tiles[:, :2] + tiles[:, 2:]).argmin(1)
        corners = tiles[nearest, :2].repeat(1, 2)
        return corners + (boxes - corners) * self.seen

    @property
    def shows_image(self) -> list[bool]:
        """For each of its tokens with the image's id."""
        row = [True] * self.n_columns
        return ([*row, False] if self.row_ends else row) * self.n_rows


def qwen_views(processor: ProcessorMixin, pixels: BatchFeature, image: Image.Image) -> list[View]:
    n_rows, n_columns = pixels["image_grid_thw"][0, 1:] // processor.image_processor.merge_size
    return [View((0, 0, *image.size), int(n_rows), int(n_columns))]


def idefics_views(
    processor: ProcessorMixin, pixels: BatchFeature, image: Image.Image
) -> list[View]:
    n_rows = int(pixels["rows"][0][0])
    n_columns = int(pixels["cols"][0][0])
    return _tiles_then_thumbnail(image, n_rows, n_columns, processor.image_seq_len)


def internvl_views(
    processor: ProcessorMixin, pixels: BatchFeature, image: Image.Image
) -> list[View]:
    from transformers.models.got_ocr2.image_processing_pil_got_ocr2 import get_optimal_tiled_canvas

    resizer = processor.image_processor
    n_columns = n_rows = 0
    if len(pixels["pixel_values"]) > 1:
        tile = (resizer.size.height, resizer.size.width)
        limits = (resizer.min_patches, resizer.max_patches)
        n_columns, n_rows = get_optimal_tiled_canvas((image.height, image.width), tile, *limits)
    return _tiles_then_thumbnail(image, n_rows, n_columns, processor.image_seq_length)


def _tiles_then_thumbnail(
    image: Image.Image, n_rows: int, n_columns: int, n_tokens: int
) -> list[View]:
    """With no rows of tiles, there is one view of the whole."""
    side = round(sqrt(n_tokens))
    whole = (0, 0, *image.size)
    if not n_rows:
        return [View(whole, side, side)]
    views = [View(tile, side, side) for tile in _tile_boxes(n_rows, n_columns, whole)]
    return [*views, View(whole, side, side, thumbnail=True)]


def _tile_boxes(n_rows: int, n_columns: int, box: Box) -> tuple[Box, ...]:
    return tuple(map(tuple, grid_boxes(n_rows, n_columns, box=box).tolist()))


def cropped_views(
    processor: ProcessorMixin, pixels: BatchFeature, image: Image.Image
) -> list[View]:
    """Optional padding to a square, a resize, then a centre crop. Sizes are (width, height)."""
    resizer = processor.image_processor
    size = torch.tensor(image.size)
    pads = getattr(resizer, "do_pad", False) and hasattr(resizer, "pad_to_square")
    padded = size.max().expand(2) if pads else size
    resized = _size_of(resizer(image, do_center_crop=False, return_tensors="pt"))
    cropped = _size_of(pixels)
    scale = padded / resized
    n_tokens = cropped // processor.patch_size
    corner = (resized - cropped) // 2 * scale - (padded - size) // 2
    box = torch.cat([corner, corner + n_tokens * processor.patch_size * scale])
    n_columns, n_rows = n_tokens.tolist()
    return [View(tuple(box.tolist()), n_rows, n_columns)]


def _size_of(pixels: BatchFeature) -> Tensor:
    height, width = pixels["pixel_values"].shape[-2:]
    return torch.tensor([width, height])


def anyres_views(processor: ProcessorMixin, pixels: BatchFeature, image: Image.Image) -> list[View]:
    """A thumbnail, then one grid over a padded canvas of tiles, less the tokens on the padding.

    Sizes are (width, height). OneVision shrinks a grid that has too many tokens.
    """
    from transformers.image_processing_utils import select_best_resolution
    from transformers.models.llava_next.modeling_llava_next import unpad_image

    size = torch.tensor(image.size)
    resolutions = processor.image_processor.image_grid_pinpoints
    canvas = torch.tensor(select_best_resolution((image.height, image.width), resolutions)[::-1])
    tile = _size_of(pixels)
    patch = getattr(processor, "patch_size", None)
    side = int(tile[0]) // patch if patch else round(sqrt(processor.num_image_tokens))
    resized = (size * (canvas.double() / size).min()).ceil().minimum(canvas)
    scale = size / resized
    corner = -((canvas - resized) // 2) * scale
    n_tiles = canvas // tile
    n_tile_columns, n_tile_rows = n_tiles.tolist()
    on_canvas = tuple(torch.cat([corner, corner + canvas * scale]).tolist())

    grid = torch.empty(1, side * n_tile_rows, side * n_tile_columns)
    _, n_rows, n_columns = unpad_image(grid, (image.height, image.width)).shape
    kept = torch.tensor([n_columns, n_rows])
    token = tile / side * scale
    start = corner + (side * n_tiles - kept) / 2 * token
    box = tuple(torch.cat([start, start + kept * token]).tolist())
    most_tiles = getattr(processor, "vision_aspect_ratio", "inf").removeprefix("anyres_max_")
    if (excess := sqrt(n_rows * n_columns / (float(most_tiles) * side**2))) > 1.1:
        n_rows, n_columns = int(n_rows // excess), int(n_columns // excess)
    tiles = _tile_boxes(n_tile_rows, n_tile_columns, on_canvas)
    seen = 1 - int(tile[0]) % side / int(tile[0])
    return [
        View((0, 0, *image.size), side, side, thumbnail=True, seen=seen),
        View(box, n_rows, n_columns, row_ends=True, tiles=tiles, seen=seen),
    ]


def pixtral_views(
    processor: ProcessorMixin, pixels: BatchFeature, image: Image.Image
) -> list[View]:
    token = processor.patch_size * processor.spatial_merge_size
    n_columns, n_rows = (_size_of(pixels) // token).tolist()
    return [View((0, 0, *image.size), n_rows, n_columns)]


def square_views(processor: ProcessorMixin, pixels: BatchFeature, image: Image.Image) -> list[View]:
    if len(pixels["pixel_values"]) > 1:
        raise InputError("The geometry of Gemma's pan-and-scan crops is unknown. Turn them off.")
    side = round(sqrt(processor.image_seq_length))
    return [View((0, 0, *image.size), side, side)]


def gemma4_views(processor: ProcessorMixin, pixels: BatchFeature, image: Image.Image) -> list[View]:
    (places,) = pixels["image_position_ids"]
    pooled = processor.image_processor.pooling_kernel_size
    n_columns, n_rows = ((places.amax(0) + 1) // pooled).tolist()
    n_padding = int((places[:, 0] < 0).sum())
    return [View((0, 0, *image.size), n_rows, n_columns, n_padding=n_padding)]


def qwen_patches(config: PreTrainedConfig, view: View) -> Boxes:
    """The patches that merge into one token are neighbours in the tower's sequence."""
    merge = config.vision_config.spatial_merge_size
    boxes = grid_boxes(view.n_rows * merge, view.n_columns * merge, box=view.box)
    return rearrange(boxes, "(r i c j) xy -> (r c i j) xy", r=view.n_rows, i=merge, j=merge)


def windowed_patches(config: PreTrainedConfig, view: View) -> Boxes:
    """Qwen2.5-VL's tower sorts its tokens by the window of attention that they lie in."""
    tower = config.vision_config
    side = tower.window_size // (tower.patch_size * tower.spatial_merge_size)
    rows = torch.arange(view.n_rows)[:, None] // side
    windows = rows * view.n_columns + torch.arange(view.n_columns) // side
    by_token = qwen_patches(config, view).unflatten(0, (view.n_tokens, -1))
    return by_token[windows.flatten().argsort(stable=True)].flatten(0, 1)


def fixed_patches(config: PreTrainedConfig, view: View) -> Boxes:
    """Of a tower that takes squares of one size, and may begin each with a class token."""
    tower = config.vision_config
    side = _length(tower.image_size) // _length(tower.patch_size)
    class_token = _no_boxes(1 if tower.model_type in _WITH_CLASS_TOKEN else 0)
    grids = [view.as_seen(grid_boxes(side, side, box=box)) for box in view.tiles or [view.box]]
    return torch.cat([part for grid in grids for part in (class_token, grid)])


def check_fixed_size(config: PreTrainedConfig, pixels: BatchFeature) -> None:
    edge = _length(config.vision_config.image_size)
    patch = _length(config.vision_config.patch_size)
    width, height = _size_of(pixels).tolist()
    if {width // patch, height // patch} != {edge // patch}:
        raise InputError(
            f"The processor makes {width}x{height} pixels of its image, but the model's tower "
            "takes "
            f"only {edge}x{edge}. Change the processor's options."
        )


def _length(side_or_sides: int | Sequence[int]) -> int:
    return side_or_sides if isinstance(side_or_sides, int) else side_or_sides[0]


def finer_patches(config: PreTrainedConfig, view: View) -> Boxes:
    """Of a tower that takes any size, row by row. A square of them merges into each token."""
    merge = getattr(config.vision_config, "pooling_kernel_size", None)
    merge = merge or getattr(config, "spatial_merge_size", 1)
    grid = grid_boxes(view.n_rows * merge, view.n_columns * merge, box=view.box)
    return torch.cat([grid, _no_boxes(view.n_padding)])


def _no_boxes(n_patches: int) -> Boxes:
    return torch.full((n_patches, 4), torch.nan)
