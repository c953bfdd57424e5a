"""Activations under TransformerLens' names."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import TYPE_CHECKING

from jaxtyping import Float
from torch import Tensor

from interp.errors import InputError
from interp.layers import Tap

if TYPE_CHECKING:
    from transformer_lens import ActivationCache

_BLOCK_HOOKS = {"attention": "hook_attn_out", "mlp": "hook_mlp_out"}


def activation_cache(
    activations: Mapping[Tap, Float[Tensor, "example row *shape"]], n_layers: int
) -> "ActivationCache":
    try:
        from transformer_lens import ActivationCache
    except ImportError:
        raise InputError(
            "This needs TransformerLens: in interp's clone, pip install '.[lens]'."
        ) from None
    tensors = {
        name: values for tap, values in activations.items() for name in _hook_names(tap, n_layers)
    }
    config = SimpleNamespace(n_layers=n_layers, attn_only=False)
    return ActivationCache(tensors, SimpleNamespace(cfg=config))


def _hook_names(tap: Tap, n_layers: int) -> list[str]:
    if tap.layer == "final":
        return ["ln_final.hook_out"]
    if tap.site != "residual":
        return [f"blocks.{tap.layer}.{_BLOCK_HOOKS.get(tap.site, f'hook_{tap.site}')}"]
    # Layer 0 has any position embedding in it already.
    names = ["hook_embed"] if tap.layer == 0 else []
    if tap.layer < n_layers:
        names.append(f"blocks.{tap.layer}.hook_resid_pre")
    if tap.layer > 0:
        names.append(f"blocks.{tap.layer - 1}.hook_resid_post")
    return names
