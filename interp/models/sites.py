"""Sites: the places in a block where activations are read and edited."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, get_args

from torch import nn

from interp.errors import InputError
from interp.layers import StackName

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

Side = Literal["input", "output"]
_ATTENTION_NAMES = ("self_attn", "attn", "attention", "linear_attn", "self_attention")
_MLP_NAMES = ("mlp", "feed_forward")
_ADD_THE_STREAM_INSIDE = ("BloomBlock", "MptBlock")
"""Blocks whose attention and MLP modules return the stream with their part already added."""


def stream_shape(config: PreTrainedConfig) -> tuple[int, ...]:
    return (config.hidden_size,)


@dataclass(frozen=True)
class Site:
    """The input or output of one module in every block, or the stream between the blocks.

    A stream has a layer before each block and one after the last. Elsewhere layer k is block k.
    `path` leads from a block to the module, as "mlp.down_proj" does, and `side` is "input" or
    "output". Where a module takes or returns several values, the site is the first. `row_shape`
    gives, from the stack's configuration, the shape of one token's values.
    """

    name: str
    path: str | Callable[[nn.Module], str] | None
    """The module's path in a block, or a function from the block to it. None is the stream."""
    side: Side = "output"
    row_shape: Callable[[PreTrainedConfig], tuple[int, ...]] = stream_shape
    """From the configuration of its stack: the shape that one token's values are given."""
    stack: StackName = "decoder"

    def __post_init__(self) -> None:
        if self.side not in get_args(Side):
            raise InputError(f"A site's side is 'input' or 'output', not {self.side!r}.")

    @property
    def description(self) -> str:
        return f"{self.side} of {getattr(self.path, '__qualname__', self.path)}"

    @property
    def is_stream(self) -> bool:
        return self.path is None

    def path_in(self, block: nn.Module) -> str:
        assert self.path is not None
        path = self.path if isinstance(self.path, str) else self.path(block)
        try:
            block.get_submodule(path)
        except AttributeError:
            raise InputError(
                f"{type(block).__name__} has no module {path!r}, so no site {self.name!r}."
            ) from None
        return path


def _attention_path(block: nn.Module) -> str:
    if hasattr(block, "post_self_attn_layernorm"):  # GLM-4
        return "post_self_attn_layernorm"
    if _norms_its_outputs(block):
        return "post_attention_layernorm"
    return _first_child(block, _ATTENTION_NAMES, "attention")


def _mlp_path(block: nn.Module) -> str:
    if hasattr(block, "post_mlp_layernorm"):  # GLM-4
        return "post_mlp_layernorm"
    if _norms_its_outputs(block):
        return "post_feedforward_layernorm"
    return _first_child(block, _MLP_NAMES, "mlp")


def _norms_its_outputs(block: nn.Module) -> bool:
    """As in Gemma 2 and OLMo 2, where what joins the stream is the output of a norm."""
    return hasattr(block, "post_feedforward_layernorm")


def _first_child(block: nn.Module, names: tuple[str, ...], site: str) -> str:
    present = [name for name in names if hasattr(block, name)]
    if not present or type(block).__name__ in _ADD_THE_STREAM_INSIDE:
        raise InputError(
            f"{type(block).__name__} has no {site} output that can be read on its own."
        )
    return present[0]


SITES = {
    "residual": Site("residual", None),
    "attention": Site("attention", _attention_path),
    "mlp": Site("mlp", _mlp_path),
    "vision": Site("vision", None, stack="tower"),
}
BUILT_IN = frozenset(SITES)


def register_site(site: Site) -> None:
    """Let the site's name be used wherever a site is asked for."""
    if site.name in BUILT_IN:
        raise InputError(f"{site.name!r} is a built-in site. Give yours another name.")
    SITES[site.name] = site
