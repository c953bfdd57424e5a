"""A twin of the model that shares its weights and can run on a tree, leaving the model as it is."""

import copy
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import AttentionInterface

from interp.errors import InputError
from interp.tracing.deltanet import DeltaNet
from interp.tracing.kernels import Linear, PatchEmbedding, attention, is_patch_embedding


def shared_parts(module: Any) -> list[Any]:
    """The tensors and hooks that a twin has in common with its model."""
    parts = []
    for part in module.modules():
        for found in (
            part._parameters,
            part._buffers,
            part._forward_hooks,
            part._forward_pre_hooks,
        ):
            parts += found.values()
    return parts


def make_twin(module: Any, *, branches: bool, frozen: bool) -> Any:
    """With `branches`, the decoder takes `mixer=`, an object with `attend` and `recur`.

    `frozen` promises that the weights will not change.
    """
    small = module.num_parameters() < 10**9
    placers = [part._hf_hook for part in module.modules() if hasattr(part, "_hf_hook")]
    twin = copy.deepcopy(module, {id(item): item for item in [*shared_parts(module), *placers]})
    for part in twin.eval().modules():
        # If the user has traced the model, the copy starts free of nnsight's instruments.
        if vars(part).pop("__nnsight__", None) and not hasattr(part, "_hf_hook"):
            vars(part).pop("forward", None)
        for hooks in (part._forward_hooks, part._forward_pre_hooks):
            hooks.update({key: partial(_only_watching, hook) for key, hook in hooks.items()})
    if branches:
        AttentionInterface.register("interp_tree", _tree_attention)
        twin.get_decoder().config._attn_implementation = "interp_tree"
    for parent in list(twin.modules()):
        for name, child in parent.named_children():
            if branches and type(child).__name__ == "Qwen3_5GatedDeltaNet":
                setattr(parent, name, DeltaNet(child))
            elif branches and is_patch_embedding(child) and not placers:
                setattr(parent, name, PatchEmbedding(child))
            elif type(child) is nn.Linear and child.weight.is_cpu and not placers:
                child.__class__, vars(child)["may_pack"] = Linear, frozen and small
    if hasattr(twin.config, "vision_config") and branches and twin.device.type == "cpu":
        AttentionInterface.register("interp_vision", _vision_attention)
        for part in twin.modules():
            if type(getattr(part, "config", None)) is type(twin.config.vision_config):
                part.config._attn_implementation = "interp_vision"
    return twin


def _only_watching(hook: Any, module: Any, *values: Any) -> None:
    """Refuse a hook that edits: it would see packed tokens, and no cache would record it."""
    tensors = [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]
    versions = [tensor._version for tensor in tensors]
    result = hook(module, *values)
    if all(result is not same for same in (None, *values)) or versions != [
        tensor._version for tensor in tensors
    ]:
        raise InputError(
            f"A forward hook on {type(module).__name__} changes activations. Remove it, and pass "
            "the change as edits= instead."
        )


def _tree_attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, mixer: Any, **options: Any
) -> tuple[Tensor, None]:
    packed = (x[0].transpose(0, 1) for x in (q, k, v))
    scale, window = options.get("scaling"), options.get("sliding_window")
    return mixer.attend(module.layer_idx, *packed, scale, window)[None], None


def _vision_attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **options: Any
) -> tuple[Tensor, None]:
    output = attention(q, k, v, mask=None, scale=options.get("scaling"), causal=False)
    return output.transpose(1, 2), None
