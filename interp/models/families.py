"""What differs between architectures: one entry for each family.

A model that is not listed here still captures, through its own unshared forward pass.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from einops import rearrange
from PIL import Image
from torch import Tensor

from interp.errors import InputError
from interp.geometry import Boxes, grid_boxes

TREE_DECODERS = frozenset(
    {"gemma", "gemma3_text", "gpt2", "gpt_neox", "llama", "mistral", "olmo2", "qwen2", "qwen3"}
    | {"qwen2_5_vl_text", "qwen3_5_text", "qwen3_vl_text", "smollm3"}
)
"""Decoders that take explicit positions and mix tokens only in ways that `tracing` can branch."""

FINAL_NORMS = ("norm", "ln_f", "final_layer_norm", "final_layernorm", "norm_f", "embedding_norm")
_ATTENTION = ("self_attn", "attn", "attention", "linear_attn", "self_attention")


def site_name(block: Any, site: str) -> str:
    """The block's submodule whose output is what attention, or the MLP, adds to the stream."""
    normed_after = hasattr(block, "post_feedforward_layernorm")
    names = {
        "attention": ("post_attention_layernorm",) if normed_after else _ATTENTION,
        "mlp": ("post_feedforward_layernorm",) if normed_after else ("mlp", "feed_forward"),
    }[site]
    # These families add the residual inside the submodule, so its output is not the site.
    adds_inside = type(block).__name__ in ("BloomBlock", "MptBlock")
    for name in () if adds_inside else names:
        if hasattr(block, name):
            return name
    raise InputError(f"{type(block).__name__} has no {site} output that can be read on its own.")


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
class VisionFamily:
    views: Callable[[Any, Any, Image.Image], list[View]]
    """From the processor, its output for an image, and that image: the views in token order."""
    split: Callable[[Any], list[dict[str, Tensor]]]
    """From the processor's output: each view's arguments to `get_image_features`."""
    tower: str | None = None
    """The path to the vision tower's blocks, if `patch_boxes` knows their layout."""
    patch_boxes: Callable[[Any, View], Boxes] | None = None
    mrope: bool = False
    """Positions have three axes, and come from `get_rope_index`."""
    looks_ahead: bool = False
    """The tokens of one image all see each other."""


def _whole(pixels: Any) -> list[dict[str, Tensor]]:
    return [{name: pixels[name] for name in ("pixel_values", "image_grid_thw") if name in pixels}]


def _qwen_views(processor: Any, pixels: Any, image: Image.Image) -> list[View]:
    n_rows, n_columns = pixels["image_grid_thw"][0, 1:] // processor.image_processor.merge_size
    return [View((0, 0, *image.size), int(n_rows), int(n_columns))]


def _qwen_patches(config: Any, view: View) -> Boxes:
    """The patches that merge into one token are neighbours in the tower's sequence."""
    merge = config.vision_config.spatial_merge_size
    boxes = grid_boxes(view.n_rows * merge, view.n_columns * merge, box=view.box)
    return rearrange(boxes, "(r i c j) xy -> (r c i j) xy", r=view.n_rows, i=merge, j=merge)


def _tiled_views(processor: Any, pixels: Any, image: Image.Image) -> list[View]:
    side, whole = round(processor.image_seq_len**0.5), (0, 0, *image.size)
    n_rows, n_columns = int(pixels["rows"][0][0]), int(pixels["cols"][0][0])
    tiles = grid_boxes(n_rows, n_columns, box=whole).tolist() if n_rows else []
    views = [View(tuple(tile), side, side) for tile in tiles]
    return [*views, View(whole, side, side, thumbnail=bool(tiles))]


def _tiles(pixels: Any) -> list[dict[str, Tensor]]:
    return [{"pixel_values": tile} for tile in pixels["pixel_values"].split(1, dim=1)]


def _tile_patches(config: Any, view: View) -> Boxes:
    side = view.n_rows * config.scale_factor
    return grid_boxes(side, side, box=view.box)


def _llava_views(processor: Any, pixels: Any, image: Image.Image) -> list[View]:
    """Optional padding to a square, a resize, then a centre crop."""
    resizer = processor.image_processor
    uncropped = resizer(image, do_center_crop=False, return_tensors="pt")["pixel_values"]
    resized, cropped = (torch.tensor(p.shape[:1:-1]) for p in (uncropped, pixels["pixel_values"]))
    size = torch.tensor(image.size)
    pads = getattr(resizer, "do_pad", False) and hasattr(resizer, "pad_to_square")
    canvas = size.max().expand(2) if pads else size
    n_tokens, scale = cropped // processor.patch_size, canvas / resized
    corner = (resized - cropped) // 2 * scale - (canvas - size) // 2
    box = torch.cat([corner, corner + n_tokens * processor.patch_size * scale])
    return [View(tuple(box.tolist()), int(n_tokens[1]), int(n_tokens[0]))]


def _gemma_views(processor: Any, pixels: Any, image: Image.Image) -> list[View]:
    if len(pixels["pixel_values"]) > 1:
        raise InputError("The geometry of Gemma's pan-and-scan crops is unknown. Turn them off.")
    side = round(processor.image_seq_length**0.5)
    return [View((0, 0, *image.size), side, side)]


_QWEN = VisionFamily(_qwen_views, _whole, "visual.blocks", _qwen_patches, mrope=True)

VISION_FAMILIES = {
    "qwen3_5": _QWEN,
    "qwen3_vl": _QWEN,
    "qwen2_5_vl": VisionFamily(_qwen_views, _whole, mrope=True),
    "idefics3": VisionFamily(_tiled_views, _tiles, "vision_model.encoder.layers", _tile_patches),
    "llava": VisionFamily(_llava_views, _whole),
    "gemma3": VisionFamily(_gemma_views, _whole, looks_ahead=True),
}


def length_dependent(text_config: Any) -> bool:
    """Whether rotary frequencies change with the longest sequence in a pass."""
    rope = str(getattr(text_config, "rope_parameters", None))
    return "dynamic" in rope or "longrope" in rope
