"""What cannot be read from a configuration: one entry for each family of vision models.

A model that is not listed here takes the plain path, and its visual tokens have no boxes.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import isqrt
from typing import TYPE_CHECKING

from PIL import Image
from torch import Tensor

from interp.geometry import Boxes
from interp.models import views
from interp.models.encoders import N_CLASS_TOKENS
from interp.models.views import View
from interp.text import Json

if TYPE_CHECKING:
    from transformers import BatchFeature, PreTrainedConfig, ProcessorMixin

TowerInputs = dict[str, Tensor]
"""The arguments of a tower's `entry`."""
_TOWER_INPUTS = ("pixel_values", "image_grid_thw", "image_sizes", "image_position_ids")


@dataclass(frozen=True)
class TowerLayout:
    """Paths are from the base model."""

    blocks: str
    patch_boxes: Callable[[PreTrainedConfig, View], Boxes]
    """From the model's configuration: the box of each patch of a view, in the tower's order.
    That of a class token or of padding is NaN."""
    norm: str | None = None
    """The one that all patches pass after the last block, if there is one."""
    entry: str = "get_image_features"


@dataclass(frozen=True)
class VisionFamily:
    views: Callable[[ProcessorMixin, BatchFeature, Image.Image], list[View]]
    """From the processor, its output for an image, and that image: the views in token order."""
    split: Callable[[BatchFeature], list[TowerInputs]]
    """From the processor's output: the tower's input for each view."""
    tower: TowerLayout | None = None
    limit: Callable[[ProcessorMixin, int], dict[str, Json]] | None = None
    """The image processor's options for at most so many tokens an image, if that can vary."""
    pixel_options: Callable[[ProcessorMixin], dict[str, Json]] | None = None
    """What the processor tells its image processor, beyond its `images_kwargs`."""
    mrope: bool = False
    """Positions have three axes, and come from `get_rope_index`."""
    looks_ahead: bool = False
    """The tokens of one image all see each other."""
    is_prefix_model: bool = False
    """The images and the question all see each other, and only the answer is causal."""
    takes_one_image: bool = False
    """Several in one prompt have another layout."""
    why_plain: str | None = None


def _whole(pixels: BatchFeature) -> list[TowerInputs]:
    return [{name: pixels[name] for name in _TOWER_INPUTS if name in pixels}]


def _idefics_tiles(pixels: BatchFeature) -> list[TowerInputs]:
    return [{"pixel_values": tile} for tile in pixels["pixel_values"].split(1, dim=1)]


def _tiles(pixels: BatchFeature) -> list[TowerInputs]:
    return [{"pixel_values": tile} for tile in pixels["pixel_values"].split(1)]


def _thumbnail_and_tiles(pixels: BatchFeature) -> list[TowerInputs]:
    return [{"pixel_values": part} for part in pixels["pixel_values"][0].tensor_split([1])]


def _qwen_limit(processor: ProcessorMixin, n_tokens: int) -> dict[str, Json]:
    """Both bounds of `size` are areas."""
    resizer = processor.image_processor
    largest = min(
        n_tokens * (resizer.patch_size * resizer.merge_size) ** 2, resizer.size.longest_edge
    )
    # Growing a small image rounds its sides up, so the least area leaves room for that.
    smallest = min(resizer.size.shortest_edge, largest // 4)
    return {"size": {"shortest_edge": smallest, "longest_edge": largest}}


def _idefics_limit(processor: ProcessorMixin, n_tokens: int) -> dict[str, Json]:
    """One view alone, or a square of tiles and their thumbnail."""
    resizer = processor.image_processor
    n_tiles_a_side = max(isqrt(max(n_tokens // processor.image_seq_len - 1, 0)), 1)
    edge = n_tiles_a_side * resizer.max_image_size["longest_edge"]
    return {"size": {"longest_edge": min(edge, resizer.size.longest_edge)}}


def _internvl_limit(processor: ProcessorMixin, n_tokens: int) -> dict[str, Json]:
    n_tiles = max(n_tokens // processor.image_seq_length - 1, 1)
    return {"max_patches": min(n_tiles, processor.image_processor.max_patches)}


def _pixtral_token(processor: ProcessorMixin) -> dict[str, Json]:
    return {"patch_size": processor.patch_size * processor.spatial_merge_size}


def _pixtral_limit(processor: ProcessorMixin, n_tokens: int) -> dict[str, Json]:
    edge = isqrt(n_tokens) * processor.patch_size * processor.spatial_merge_size
    return {"size": {"longest_edge": min(edge, processor.image_processor.size.longest_edge)}}


def _gemma4_limit(processor: ProcessorMixin, n_tokens: int) -> dict[str, Json]:
    """It has only a few budgets."""
    most = min(n_tokens, processor.image_processor.max_soft_tokens)
    return {"max_soft_tokens": max((n for n in (140, 280, 560, 1120) if n <= most), default=70)}


_CLIP = TowerLayout("vision_tower.encoder.layers", views.fixed_patches)
_SIGLIP = replace(_CLIP, norm="vision_tower.post_layernorm")
_LLAVA_TOWERS = {"clip_vision_model": _CLIP, "siglip_vision_model": _SIGLIP}
_QWEN_2_TOWER = TowerLayout("visual.blocks", views.qwen_patches, "visual.merger.ln_q")
_QWEN_2 = VisionFamily(views.qwen_views, _whole, _QWEN_2_TOWER, _qwen_limit, mrope=True)
_QWEN_3 = replace(_QWEN_2, tower=replace(_QWEN_2_TOWER, norm="visual.merger.norm"))
_IDEFICS = VisionFamily(
    views.idefics_views,
    _idefics_tiles,
    TowerLayout("vision_model.encoder.layers", views.fixed_patches, "vision_model.post_layernorm"),
    _idefics_limit,
)
_PIXTRAL = VisionFamily(
    views.pixtral_views,
    _whole,
    TowerLayout("vision_tower.transformer.layers", views.finer_patches),
    _pixtral_limit,
    _pixtral_token,
)
_ANYRES = VisionFamily(
    views.anyres_views, _thumbnail_and_tiles, why_plain="its tiles are joined after the tower"
)

VISION_FAMILIES = {
    "qwen2_vl": _QWEN_2,
    "qwen2_5_vl": replace(
        _QWEN_2, tower=replace(_QWEN_2_TOWER, patch_boxes=views.windowed_patches)
    ),
    "qwen3_vl": _QWEN_3,
    "qwen3_vl_moe": _QWEN_3,
    "qwen3_5": _QWEN_3,
    "qwen3_5_moe": _QWEN_3,
    "idefics3": _IDEFICS,
    "smolvlm": _IDEFICS,
    "llava": VisionFamily(views.cropped_views, _whole),
    "llava_next": _ANYRES,
    "llava_onevision": replace(_ANYRES, takes_one_image=True),
    "internvl": VisionFamily(
        views.internvl_views,
        _tiles,
        TowerLayout("vision_tower.encoder.layer", views.fixed_patches, "vision_tower.layernorm"),
        _internvl_limit,
    ),
    "mistral3": _PIXTRAL,
    "gemma3": VisionFamily(views.square_views, _whole, _SIGLIP, looks_ahead=True),
    "paligemma": VisionFamily(
        views.square_views,
        _whole,
        _SIGLIP,
        is_prefix_model=True,
        why_plain="the tokens of its prompt all see each other",
    ),
    "gemma4": VisionFamily(
        views.gemma4_views,
        _whole,
        TowerLayout("vision_tower.encoder.layers", views.finer_patches),
        _gemma4_limit,
        looks_ahead=True,
        why_plain="each of its blocks has embeddings of its own",
    ),
    **dict.fromkeys(N_CLASS_TOKENS, VisionFamily(views.cropped_views, _whole)),
}


def vision_family(config: PreTrainedConfig) -> VisionFamily | None:
    """LLaVA's types come with several towers. Pixtral is one of them."""
    family = VISION_FAMILIES.get(config.model_type)
    if family is None or not config.model_type.startswith("llava"):
        return family
    kind = config.vision_config.model_type
    if kind not in _LLAVA_TOWERS:
        return _PIXTRAL if (config.model_type, kind) == ("llava", "pixtral") else None
    return replace(family, tower=replace(_LLAVA_TOWERS[kind], entry="vision_tower.forward"))
