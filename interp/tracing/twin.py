"""A twin of the model that shares its weights and can be changed, leaving the model as it is."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from jaxtyping import Float
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import AttentionInterface

from interp.errors import InputError
from interp.tracing.deltanet import DeltaNet
from interp.tracing.kernels import Linear, PatchEmbedding, attention, is_patch_embedding
from interp.tracing.mixers import Mixer

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_HeadsFirst = Float[Tensor, "batch head token d"]
_TokensFirst = Float[Tensor, "batch token head d"]


def shared_tensors(module: nn.Module) -> list[object]:
    """Those that a twin has in common with its model."""
    parts = list(module.modules())
    return [x for part in parts for x in (*part._parameters.values(), *part._buffers.values())]


def shared_hooks(module: nn.Module) -> list[object]:
    by_kind = [
        hooks for p in module.modules() for hooks in (p._forward_hooks, p._forward_pre_hooks)
    ]
    return [hook for hooks in by_kind for hook in hooks.values()]


def make_twin(module: PreTrainedModel, *, on_tree: bool, with_hooks: bool) -> PreTrainedModel:
    """With `on_tree`, the decoder takes `mixer=`. `with_hooks`, the user's hooks watch it too."""
    device_hooks = [part._hf_hook for part in module.modules() if hasattr(part, "_hf_hook")]
    shared = [*shared_tensors(module), *shared_hooks(module), *device_hooks]
    not_copied = {id(item): item for item in shared}
    twin = copy.deepcopy(module, not_copied).eval()
    for part in twin.modules():
        _remove_tracing(part)
        for hooks in (part._forward_hooks, part._forward_pre_hooks):
            if not with_hooks:
                hooks.clear()
            hooks.update({key: partial(_only_watching, hook) for key, hook in hooks.items()})
    if on_tree:
        _use_mixer(twin)
    # A module that accelerate moves between devices has to keep its own forward.
    if not device_hooks:
        _use_fast_products(twin, patches=on_tree)
    if on_tree and twin.device.type == "cpu" and hasattr(twin.config, "vision_config"):
        _use_fast_tower_attention(twin)
    return twin


def _remove_tracing(part: nn.Module) -> None:
    """If the user has traced the model, its copy starts free of nnsight's instruments."""
    if vars(part).pop("__nnsight__", None) and not hasattr(part, "_hf_hook"):
        vars(part).pop("forward", None)


def _children(twin: nn.Module) -> list[tuple[nn.Module, str, nn.Module]]:
    """Every (parent, name, child)."""
    return [(parent, *named) for parent in twin.modules() for named in parent.named_children()]


def _use_mixer(twin: PreTrainedModel) -> None:
    AttentionInterface.register("interp_tree", _mixer_attention)
    twin.get_decoder().config._attn_implementation = "interp_tree"
    for parent, name, child in _children(twin):
        if type(child).__name__ == "Qwen3_5GatedDeltaNet":
            setattr(parent, name, DeltaNet(child))


def _use_fast_products(twin: nn.Module, *, patches: bool) -> None:
    for parent, name, child in _children(twin):
        if patches and is_patch_embedding(child):
            setattr(parent, name, PatchEmbedding(child))
        elif type(child) is nn.Linear and child.weight.is_cpu:
            child.__class__ = Linear


def _use_fast_tower_attention(twin: PreTrainedModel) -> None:
    AttentionInterface.register("interp_vision", _tower_attention)
    for part in twin.modules():
        if type(getattr(part, "config", None)) is type(twin.config.vision_config):
            part.config._attn_implementation = "interp_vision"


def _only_watching(hook: Callable[..., object], module: nn.Module, *values: object) -> None:
    """Refuse a hook that edits: it would see packed tokens, and no cache would record it."""
    tensors = [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]
    versions = [tensor._version for tensor in tensors]
    result = hook(module, *values)
    replaces = result is not None and all(result is not value for value in values)
    changes_in_place = versions != [tensor._version for tensor in tensors]
    if replaces or changes_in_place:
        raise InputError(
            f"A forward hook on {type(module).__name__} changes activations. Remove it, and pass "
            "the change as edits= instead."
        )


def _mixer_attention(
    module: nn.Module,
    q: _HeadsFirst,
    k: _HeadsFirst,
    v: _HeadsFirst,
    *_: object,
    mixer: Mixer,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **__: object,
) -> tuple[_TokensFirst, None]:
    layer = vars(module)["layer_idx"]
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    return mixer.attend(layer, q, k, v, scaling, sliding_window)[None], None


def _tower_attention(
    module: nn.Module,
    q: _HeadsFirst,
    k: _HeadsFirst,
    v: _HeadsFirst,
    *_: object,
    scaling: float | None = None,
    **__: object,
) -> tuple[_TokensFirst, None]:
    return attention(q, k, v, mask=None, scale=scaling, causal=False).transpose(1, 2), None
