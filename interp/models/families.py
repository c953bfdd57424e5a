"""What cannot be read from a configuration: one entry for each family of models.

A model that is not listed here takes the plain path, and its visual tokens have no boxes.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from math import isqrt
from typing import TYPE_CHECKING

import torch
from einops import rearrange
from PIL import Image
from torch import Tensor

from interp.errors import InputError
from interp.geometry import Boxes, grid_boxes
from interp.text import Json

if TYPE_CHECKING:
    from transformers import BatchFeature, PreTrainedConfig, ProcessorMixin

TREE_DECODERS = frozenset(
    {"gemma", "gemma3_text", "gpt2", "gpt_neox", "llama", "mistral", "olmo2", "qwen2", "qwen3"}
    | {"qwen2_5_vl_text", "qwen3_5_text", "qwen3_vl_text", "smollm3"}
)
"""Decoders that take explicit positions and mix tokens only in ways that `tracing` can branch."""
DELTA_NETS = ("qwen3_5_text", "qwen3_5_moe_text")
"""Those whose recurrence can branch too."""
_LLAVA_TOWERS = ("clip_vision_model", "siglip_vision_model")

TowerInputs = dict[str, Tensor]
"""The arguments of a model's `get_image_features`."""


@dataclass(frozen=True)
class View:
    """A part of an image that the vision tower encodes alone, into a row-major token grid."""

    box: tuple[float, float, float, float]
    n_rows: int
    n_columns: int
    thumbnail: bool = False
    """A second, coarser look at what the other views show."""

    @property
    def n_tokens(self) -> int:
        return self.n_rows * self.n_columns

    @property
    def token_boxes(self) -> Boxes:
        return grid_boxes(self.n_rows, self.n_columns, box=self.box)


@dataclass(frozen=True)
class TowerLayout:
    blocks: str
    """The path from the base model to the tower's blocks."""
    patch_boxes: Callable[[PreTrainedConfig, View], Boxes]
    """From the model's configuration: the box of each patch of a view, in the tower's order."""


@dataclass(frozen=True)
class VisionFamily:
    views: Callable[[ProcessorMixin, BatchFeature, Image.Image], list[View]]
    """From the processor, its output for an image, and that image: the views in token order."""
    split: Callable[[BatchFeature], list[TowerInputs]]
    """From the processor's output: the tower's input for each view."""
    tower: TowerLayout | None = None
    limit: Callable[[ProcessorMixin, int], dict[str, Json]] | None = None
    """The image processor's options for at most so many tokens an image, if that can vary."""
    mrope: bool = False
    """Positions have three axes, and come from `get_rope_index`."""
    looks_ahead: bool = False
    """The tokens of one image all see each other."""


def _whole(pixels: BatchFeature) -> list[TowerInputs]:
    return [{name: pixels[name] for name in ("pixel_values", "image_grid_thw") if name in pixels}]


def _qwen_views(processor: ProcessorMixin, pixels: BatchFeature, image: Image.Image) -> list[View]:
    n_rows, n_columns = pixels["image_grid_thw"][0, 1:] // processor.image_processor.merge_size
    return [View((0, 0, *image.size), int(n_rows), int(n_columns))]


def _qwen_limit(processor: ProcessorMixin, n_tokens: int) -> dict[str, Json]:
    """Both bounds of `size` are areas."""
    resizer = processor.image_processor
    largest = min(
        n_tokens * (resizer.patch_size * resizer.merge_size) ** 2, resizer.size.longest_edge
    )
    # Growing a small image rounds its sides up, so the least area leaves room for that.
    smallest = min(resizer.size.shortest_edge, largest // 4)
    return {"size": {"shortest_edge": smallest, "longest_edge": largest}}


def _tiled_limit(processor: ProcessorMixin, n_tokens: int) -> dict[str, Json]:
    """One view alone, or a square of tiles and their thumbnail."""
    resizer = processor.image_processor
    n_tiles_a_side = max(isqrt(max(n_tokens // processor.image_seq_len - 1, 0)), 1)
    edge = n_tiles_a_side * resizer.max_image_size["longest_edge"]
    return {"size": {"longest_edge": min(edge, resizer.size.longest_edge)}}


def _qwen_patches(config: PreTrainedConfig, view: View) -> Boxes:
    """The patches that merge into one token are neighbours in the tower's sequence."""
    merge = config.vision_config.spatial_merge_size
    boxes = grid_boxes(view.n_rows * merge, view.n_columns * merge, box=view.box)
    return rearrange(boxes, "(r i c j) xy -> (r c i j) xy", r=view.n_rows, i=merge, j=merge)


def _tiled_views(processor: ProcessorMixin, pixels: BatchFeature, image: Image.Image) -> list[View]:
    side = round(processor.image_seq_len**0.5)
    whole = (0, 0, *image.size)
    n_rows = int(pixels["rows"][0][0])
    n_columns = int(pixels["cols"][0][0])
    if not n_rows:
        return [View(whole, side, side)]
    tiles = grid_boxes(n_rows, n_columns, box=whole).tolist()
    views = [View(tuple(tile), side, side) for tile in tiles]
    return [*views, View(whole, side, side, thumbnail=True)]


def _tiles(pixels: BatchFeature) -> list[TowerInputs]:
    return [{"pixel_values": tile} for tile in pixels["pixel_values"].split(1, dim=1)]


def _tile_patches(config: PreTrainedConfig, view: View) -> Boxes:
    side = view.n_rows * config.scale_factor
    return grid_boxes(side, side, box=view.box)


def _llava_views(processor: ProcessorMixin, pixels: BatchFeature, image: Image.Image) -> list[View]:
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


def _gemma_views(processor: ProcessorMixin, pixels: BatchFeature, image: Image.Image) -> list[View]:
    if len(pixels["pixel_values"]) > 1:
        raise InputError("The geometry of Gemma's pan-and-scan crops is unknown. Turn them off.")
    side = round(processor.image_seq_length**0.5)
    return [View((0, 0, *image.size), side, side)]


_QWEN = VisionFamily(
    _qwen_views, _whole, TowerLayout("visual.blocks", _qwen_patches), _qwen_limit, mrope=True
)

VISION_FAMILIES = {
    "qwen3_5": _QWEN,
    "qwen3_vl": _QWEN,
    "qwen2_5_vl": VisionFamily(_qwen_views, _whole, limit=_qwen_limit, mrope=True),
    "idefics3": VisionFamily(
        _tiled_views,
        _tiles,
        TowerLayout("vision_model.encoder.layers", _tile_patches),
        _tiled_limit,
    ),
    "llava": VisionFamily(_llava_views, _whole),
    "gemma3": VisionFamily(_gemma_views, _whole, looks_ahead=True),
}


def vision_family(config: PreTrainedConfig) -> VisionFamily | None:
    """Pixtral also has the type "llava", but another tower and another geometry."""
    if config.model_type == "llava" and config.vision_config.model_type not in _LLAVA_TOWERS:
        return None
    return VISION_FAMILIES.get(config.model_type)
