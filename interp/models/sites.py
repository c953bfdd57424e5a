"""Sites: the places in a block where activations are read and edited."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Literal, get_args

from torch import nn

from interp.errors import InputError
from interp.layers import PATTERN, StackName
from interp.models.inner_values import InsideAttention, router_path

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

Side = Literal["input", "output"]
_ATTENTION_NAMES = ("self_attn", "attn", "attention", "linear_attn", "self_attention")
_MLP_NAMES = ("mlp", "feed_forward")
_ADD_THE_STREAM_INSIDE = ("BloomBlock", "MptBlock")
"""Blocks whose attention and MLP modules return the stream with their part already added."""


@dataclass(frozen=True)
class Site:
    """The input or output of one module in the blocks that have it, or the stream between blocks.

    A stream has a layer before each block and one after the last. Elsewhere layer k is block k.
    Where a module takes or returns several values, the site is the first.
    """

    name: str
    path: str | Callable[[nn.Module], str | None] | None
    """The module's path in a block, as "mlp.down_proj", or a function from a block to that path
    or to None. None is the stream."""
    side: Side = "output"
    n_heads: Callable[[nn.Module, PreTrainedConfig], int] | None = None
    """From a block and the configuration: how many heads a row is to be split into."""
    stack: StackName = "decoder"
    joins_stream: bool = False
    """Whether every block adds it to the stream, so that its shape is known without the weights."""
    lacking: str = "no such module, or none with a row of numbers for each token"
    """What a block that is without it has."""

    def __post_init__(self) -> None:
        if self.side not in get_args(Side):
            raise InputError(f"A site's side is 'input' or 'output', not {self.side!r}.")

    @property
    def description(self) -> str:
        return f"{self.side} of {getattr(self.path, '__qualname__', self.path)}"

    @property
    def is_stream(self) -> bool:
        return self.path is None

    def path_in(self, block: nn.Module) -> str | None:
        return self.path(block) if callable(self.path) else self.path


def _attention_path(block: nn.Module) -> str:
    if hasattr(block, "layer_scale1"):  # DINOv2
        return "layer_scale1"
    if hasattr(block, "post_self_attn_layernorm"):  # GLM-4
        return "post_self_attn_layernorm"
    if _norms_its_outputs(block):
        return "post_attention_layernorm"
    return _first_child(block, _ATTENTION_NAMES, "attention")


def _mlp_path(block: nn.Module) -> str:
    if hasattr(block, "layer_scale2"):
        return "layer_scale2"
    if hasattr(block, "post_mlp_layernorm"):  # GLM-4
        return "post_mlp_layernorm"
    if _norms_its_outputs(block):
        return "post_feedforward_layernorm"
    return _first_child(block, _MLP_NAMES, "mlp")


def _norms_its_outputs(block: nn.Module) -> bool:
    """As in Gemma 2 and OLMo 2, where what joins the stream is the output of a norm."""
    return hasattr(block, "post_feedforward_layernorm")


def _first_child(block: nn.Module, names: tuple[str, ...], site: str) -> str:
    present = [name for name in names if getattr(block, name, None) is not None]
    if not present or type(block).__name__ in _ADD_THE_STREAM_INSIDE:
        raise InputError(
            f"{type(block).__name__} has no {site} output that can be read on its own."
        )
    return present[0]


def _last_projection(
    block: nn.Module, parents: tuple[str, ...], names: tuple[str, ...]
) -> str | None:
    """The path of a module of one of these names, under one of these parents."""
    paths = dict(block.named_modules())
    candidates = (f"{parent}.{name}".removeprefix(".") for parent in parents for name in names)
    return next((path for path in candidates if path in paths), None)


def _heads_path(block: nn.Module) -> str | None:
    names = ("o_proj", "out_proj", "c_proj", "dense", "output.dense", "out_lin", "attn.o", "Wo")
    return _last_projection(block, _ATTENTION_NAMES, names)


def _n_heads(block: nn.Module, config: PreTrainedConfig) -> int:
    recurrence = getattr(block, "linear_attn", None)
    return int(recurrence.num_v_heads if recurrence else config.num_attention_heads)


def _neurons_path(block: nn.Module) -> str | None:
    names = (
        "down_proj",
        "c_proj",
        "dense_4h_to_h",
        "fc2",
        "fc_out",
        "w2",
        "output.dense",
        "lin2",
        "Wo",
    )
    return _last_projection(block, (*_MLP_NAMES, "ffn", ""), names)


def _router_logits_path(block: nn.Module) -> str | None:
    path = router_path(block)
    if path is None:
        return None
    inner = dict(block.get_submodule(path).named_modules(prefix=path))
    if f"{path}.logits" in inner:
        return f"{path}.logits"
    linear = [name for name, part in inner.items() if isinstance(part, nn.Linear)]
    return linear[0] if len(linear) == 1 else None


def _inside_attention(name: str, block: nn.Module) -> str | None:
    paths = [path for path, part in block.named_modules() if isinstance(part, InsideAttention)]
    return f"{paths[0]}.{name}" if len(paths) == 1 else None


ATTENTION_INPUTS = ("queries", "keys", "values")
_NO_SOFTMAX = "no softmax attention, or none that goes through transformers' eager or sdpa function"
SITES = {
    "residual": Site("residual", None),
    "attention": Site("attention", _attention_path, joins_stream=True),
    "mlp": Site("mlp", _mlp_path, joins_stream=True),
    "heads": Site("heads", _heads_path, "input", _n_heads, lacking="no known output projection"),
    "neurons": Site("neurons", _neurons_path, "input", lacking="no single, dense MLP"),
    "router": Site(
        "router", _router_logits_path, lacking="no mixture of experts with a linear router"
    ),
    **{
        name: Site(name, partial(_inside_attention, name), lacking=_NO_SOFTMAX)
        for name in (*ATTENTION_INPUTS, PATTERN)
    },
    "vision": Site("vision", None, stack="tower"),
}
BUILT_IN = frozenset(SITES)


def find_site(name: str) -> Site:
    """One of SITES, or a module's path in a block followed by ".input" or ".output"."""
    path, _, side = name.rpartition(".")
    if name in SITES:
        return SITES[name]
    if path and side in get_args(Side):
        return Site(name, path, "input" if side == "input" else "output")
    raise InputError(
        f"There is no site {name!r}. Use one of {', '.join(SITES)}, or a module's path in a block "
        "and its side, such as 'mlp.up_proj.output'."
    )


def register_site(site: Site) -> None:
    """Let the site's name be used wherever a site is asked for."""
    if site.name in BUILT_IN:
        raise InputError(f"{site.name!r} is a built-in site. Give yours another name.")
    SITES[site.name] = site
