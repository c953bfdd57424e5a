"""The twin of a model that is traced, with the inner sites, our kernels and perhaps a mixer."""

from __future__ import annotations

from typing import TYPE_CHECKING

from jaxtyping import Float
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.activations import GELUTanh, NewGELUActivation

from interp.models.architecture import Architecture
from interp.models.copies import copy_of, device_hooks, shared_hooks
from interp.models.inner_values import INNER_ATTENTION, expose_inner_values
from interp.tracing.deltanet import DeltaNet
from interp.tracing.fused import fuse_steps
from interp.tracing.kernels import (
    Linear,
    PatchEmbedding,
    Scoring,
    TanhGELU,
    attention,
    is_patch_embedding,
    is_plain_linear,
)

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_HeadsFirst = Float[Tensor, "batch head token d"]
_TokensFirst = Float[Tensor, "batch token head d"]


def make_twin(
    module: PreTrainedModel, architecture: Architecture, *, on_tree: bool, with_hooks: bool
) -> PreTrainedModel:
    """With `on_tree`, the decoder takes `mixer=`. `with_hooks`, the user's hooks watch it too."""
    twin = copy_of(module, with_hooks=with_hooks)
    if on_tree:
        _use_mixer(twin)
    expose_inner_values(architecture.blocks(twin))
    # A module that accelerate moves between devices has to keep its own forward.
    if not device_hooks(module):
        _use_fast_products(twin, patches=on_tree or not architecture.reads_text)
    if on_tree and not device_hooks(module) and not shared_hooks(twin):
        fuse_steps(architecture.blocks(twin))
    if on_tree and twin.device.type == "cpu" and hasattr(twin.config, "vision_config"):
        _use_fast_tower_attention(twin)
    return twin


def holder_of(part: nn.Module, twin: nn.Module) -> nn.Module:
    return next(parent for parent, _, child in _children(twin) if child is part)


def _children(twin: nn.Module) -> list[tuple[nn.Module, str, nn.Module]]:
    """Every (parent, name, child)."""
    return [(parent, *named) for parent in twin.modules() for named in parent.named_children()]


def _use_mixer(twin: PreTrainedModel) -> None:
    # Under a name that has no function for masks, the decoder makes none.
    getattr(twin.get_decoder(), "config", twin.config)._attn_implementation = INNER_ATTENTION
    for parent, name, child in _children(twin):
        if type(child).__name__ in ("Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet"):
            setattr(parent, name, DeltaNet(child))


def _use_fast_products(twin: nn.Module, *, patches: bool) -> None:
    for parent, name, child in _children(twin):
        if patches and is_patch_embedding(child):
            setattr(parent, name, PatchEmbedding(child))
        elif is_plain_linear(child) and child.weight.is_cpu:
            child.__class__ = Linear
        elif type(child) in (NewGELUActivation, GELUTanh) and not shared_hooks(child):
            setattr(parent, name, TanhGELU())


def _use_fast_tower_attention(twin: PreTrainedModel) -> None:
    AttentionInterface.register("interp_vision", _tower_attention)
    for part in twin.modules():
        if type(getattr(part, "config", None)) is type(twin.config.vision_config):
            part.config._attn_implementation = "interp_vision"


def _tower_attention(
    module: nn.Module,
    q: _HeadsFirst,
    k: _HeadsFirst,
    v: _HeadsFirst,
    *_: object,
    scaling: float | None = None,
    **__: object,
) -> tuple[_TokensFirst, None]:
    attended = attention(q, k, v, mask=None, scoring=Scoring(scaling), causal=False)
    return attended.output.transpose(1, 2), None
