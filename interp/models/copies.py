"""A copy of a model that shares its weights and can be changed, leaving the model as it is."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from caches import digest
from interp.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def shared_tensors(module: nn.Module) -> list[object]:
    """Those that a copy has in common with its model."""
    parts = list(module.modules())
    return [x for part in parts for x in (*part._parameters.values(), *part._buffers.values())]


def shared_hooks(module: nn.Module) -> list[object]:
    """The user's own."""
    by_kind = [
        hooks for p in module.modules() for hooks in (p._forward_hooks, p._forward_pre_hooks)
    ]
    return [hook for hooks in by_kind for hook in hooks.values() if _is_the_users(hook)]


def _is_the_users(hook: object) -> bool:
    """transformers leaves hooks behind once it has given hidden states, and goes on using them."""
    return getattr(hook, "__module__", None) != "transformers.utils.output_capturing"


def device_hooks(module: nn.Module) -> list[object]:
    """Those by which accelerate moves weights and values between devices."""
    return [part._hf_hook for part in module.modules() if hasattr(part, "_hf_hook")]


def copy_of(module: PreTrainedModel, *, with_hooks: bool) -> PreTrainedModel:
    """`with_hooks`, the user's hooks watch it too."""
    shared = [*shared_tensors(module), *shared_hooks(module), *device_hooks(module)]
    # bitsandbytes moves a part of each 8-bit weight into this state on its first pass.
    shared += [part.state for part in module.modules() if type(part).__name__ == "Linear8bitLt"]
    not_copied = {id(item): item for item in shared}
    twin = copy.deepcopy(module, not_copied).eval()
    for part in twin.modules():
        _remove_tracing(part)
        for hooks in (part._forward_hooks, part._forward_pre_hooks):
            for key in [key for key, hook in hooks.items() if _is_the_users(hook)]:
                if with_hooks:
                    hooks[key] = partial(_only_watching, hooks[key])
                else:
                    del hooks[key]
    return twin


def _remove_tracing(part: nn.Module) -> None:
    """If the user has traced the model, its copy starts free of nnsight's instruments."""
    if vars(part).pop("__nnsight__", None) and not hasattr(part, "_hf_hook"):
        vars(part).pop("forward", None)


def _only_watching(hook: Callable[..., object], module: nn.Module, *values: object) -> None:
    """Refuse a hook that edits: it would see packed tokens, and no cache would record it."""
    tensors = [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]
    versions = [*map(_version, tensors)]
    result = hook(module, *values)
    replaces = result is not None and all(result is not value for value in values)
    changes_in_place = versions != [*map(_version, tensors)]
    if replaces or changes_in_place:
        raise InputError(
            f"A forward hook on {type(module).__name__} changes activations. Remove it, and pass "
            "the change as edits= instead."
        )


def _version(tensor: Tensor) -> int | str:
    """Under `torch.inference_mode` changes are not counted."""
    return digest(tensor) if tensor.is_inference() else tensor._version
