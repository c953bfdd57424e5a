"""Models that write no text: BERT and its relatives, vision transformers, and CLIP's towers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

import torch
import transformers
from jaxtyping import Float, Int64
from tokenizers import Tokenizer
from tokenizers.models import BPE
from torch import Tensor

from interp.errors import InputError

if TYPE_CHECKING:
    from transformers import BaseImageProcessor, BatchFeature, PreTrainedConfig, PreTrainedModel

TowerName = Literal["vision", "text"]
N_CLASS_TOKENS = {
    "vit": 1,
    "dinov2": 1,
    "dinov2_with_registers": 1,
    "clip_vision_model": 1,
    "siglip_vision_model": 0,
}
"""The image encoders. Their sequence is class tokens, any registers, and patches row by row."""
TWO_TOWERS = ("clip", "siglip")
CAUSAL_ENCODERS = ("clip_text_model",)
PADDED_ENCODERS = ("siglip_text_model",)
"""Trained on text that is padded to the full length, with no mask."""
COUNT_FROM_PADDING = (
    "roberta",
    "xlm-roberta",
    "xlm-roberta-xl",
    "camembert",
    "mpnet",
    "data2vec-text",
    "roberta-prelayernorm",
    "xmod",
    "longformer",
    "ibert",
    "luke",
)
"""Their positions begin after the id of the padding token."""
CLASS, REGISTER, PATCH = "<class>", "<register>", "<patch>"
"""The names of an image encoder's tokens, which it does not have ids for."""
TOKEN_IDS = {CLASS: 0, REGISTER: 1, PATCH: 2}


def is_encoder(config: PreTrainedConfig) -> bool:
    text = config.get_text_config()
    if getattr(config, "vision_config", None) is not None:
        return False
    if text.model_type in (*N_CLASS_TOKENS, *CAUSAL_ENCODERS, *PADDED_ENCODERS):
        return True
    if type(text) in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        return not getattr(text, "is_decoder", False)
    looks_both_ways = getattr(text, "use_bidirectional_attention", None) in (True, "all")
    return looks_both_ways or not getattr(text, "is_causal", True)


def tower_config(config: PreTrainedConfig, tower: TowerName | None) -> PreTrainedConfig:
    """That of the part of a model which is traced."""
    if config.model_type in TWO_TOWERS and tower is None:
        raise InputError(
            f"{config.model_type} has two towers. Choose tower='vision' or tower='text' (--tower)."
        )
    if config.model_type not in TWO_TOWERS and tower:
        raise InputError(
            "tower chooses half of CLIP or SigLIP. The tower of a vision-language model is its "
            "site 'vision'."
        )
    return getattr(config, f"{tower}_config") if tower else config


def leading_tokens(config: PreTrainedConfig) -> list[str]:
    """Those of an image encoder that come before its patches."""
    n_registers = getattr(config, "num_register_tokens", 0)
    return [CLASS] * N_CLASS_TOKENS[config.model_type] + [REGISTER] * n_registers


def pixel_inputs(
    config: PreTrainedConfig, pixels: Float[Tensor, "image channel height width"]
) -> dict[str, object]:
    """An image encoder's arguments. DINOv2 takes images of any size unasked."""
    if config.model_type.startswith("dinov2"):
        return {"pixel_values": pixels}
    return {"pixel_values": pixels, "interpolate_pos_encoding": True}


def sample_inputs(
    module: PreTrainedModel, ids: Int64[Tensor, "line token"]
) -> tuple[dict[str, object], int]:
    """Arguments to try any model on, and a line's length. Images get a patch for each id."""
    config = module.config
    ids = ids.to(module.device)
    if config.model_type not in N_CLASS_TOKENS:
        no_cache = {} if is_encoder(config) else {"use_cache": False}
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), **no_cache}, ids.shape[1]
    side = config.patch_size
    shades = ids.sin().repeat_interleave(side, dim=1).to(module.dtype)
    pixels = shades[:, None, None].repeat(1, config.num_channels, side, 1)
    return pixel_inputs(config, pixels), len(leading_tokens(config)) + ids.shape[1]


class ImageOnlyProcessor:
    """Gives an image encoder's sequence tokens, so that rows are chosen as in any other model."""

    image_token = "<image>"
    chat_template = None

    def __init__(self, image_processor: BaseImageProcessor, config: PreTrainedConfig) -> None:
        self.image_processor = image_processor
        self.patch_size = config.patch_size
        self._leading = "".join(leading_tokens(config))
        core = Tokenizer(BPE(TOKEN_IDS, []))
        core.add_tokens(list(TOKEN_IDS))
        self.tokenizer = transformers.TokenizersBackend(tokenizer_object=core)

    def replace_image_token(self, pixels: BatchFeature, image_idx: int) -> str:
        height, width = pixels["pixel_values"].shape[-2:]
        n_patches: int = (height // self.patch_size) * (width // self.patch_size)
        return self._leading + PATCH * n_patches
