"""Values that no module of a model takes or returns. In a copy, each passes through one of ours."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

INNER_ATTENTION = "interp"
"""Our name in transformers' registry of attention functions."""
HeadsFirst = Float[Tensor, "batch head token d"]
TokensFirst = Float[Tensor, "batch token head d"]
AttentionFunction = Callable[..., tuple[TokensFirst, Tensor | None]]
"""As in that registry: from a module, queries, keys, values and a mask, the output and weights."""


class InsideAttention(nn.Module):
    """What an attention function is given, after any rotary embedding, and the pattern."""

    def __init__(self, stock: AttentionFunction, eager: AttentionFunction) -> None:
        super().__init__()
        self.queries = nn.Identity()
        self.keys = nn.Identity()
        self.values = nn.Identity()
        self.pattern = nn.Identity()
        self.stock = stock
        """The function that the model would call."""
        self.eager = eager
        """Its own plain version of that, which also gives the weights."""
        self.attend = stock
        """The function that is called."""


def expose_inner_values(blocks: nn.ModuleList) -> None:
    from transformers import AttentionInterface

    AttentionInterface.register(INNER_ATTENTION, _attention)
    for block in blocks:
        for part in list(block.modules()):
            _expose_attention(part, AttentionInterface())
        router = router_path(block)
        if router and type(block.get_submodule(router)) is not nn.Linear:
            _expose_logits(block.get_submodule(router))


def router_path(block: nn.Module) -> str | None:
    for path, part in block.named_modules():
        for name in ("gate", "router") if hasattr(part, "experts") else ():
            if isinstance(getattr(part, name, None), nn.Module):
                return f"{path}.{name}".removeprefix(".")
    return None


def _expose_attention(module: Any, registry: Any) -> None:
    """Only where the module takes its function from the registry. The decoder's masks stay."""
    forward = inspect.unwrap(type(module).forward)
    eager = getattr(forward, "__globals__", {}).get("eager_attention_forward")
    if not eager or "ALL_ATTENTION_FUNCTIONS" not in forward.__code__.co_names:
        return
    if ("eager", "sdpa") in forward.__code__.co_consts:
        return  # under any other name it would leave out a mask, as DeepSeek's indexer does
    name = module.config._attn_implementation
    if name in ("eager", "sdpa", INNER_ATTENTION):
        module.inside = InsideAttention(registry["sdpa"] if name == "sdpa" else eager, eager)
        module.config = copy.copy(module.config)
        module.config._attn_implementation_internal = INNER_ATTENTION


def _attention(
    module: Any, q: HeadsFirst, k: HeadsFirst, v: HeadsFirst, *arguments: Any, **options: Any
) -> tuple[TokensFirst, None]:
    inside: InsideAttention = module.inside
    q = inside.queries(q.transpose(1, 2)).transpose(1, 2)
    k = inside.keys(k.transpose(1, 2)).transpose(1, 2)
    v = inside.values(v.transpose(1, 2)).transpose(1, 2)
    output, pattern = inside.attend(module, q, k, v, *arguments, **options)
    inside.pattern(pattern)
    return output, None


def _expose_logits(router: nn.Module) -> None:
    """A router chooses its experts before it returns, so editing its output would do nothing."""
    stock = type(router)

    def forward(self: nn.Module, *arguments: object, **options: object) -> object:
        with _AfterLinear(self.get_submodule("logits")):
            return stock.forward(self, *arguments, **options)

    if "weight" in router._parameters:
        router.add_module("logits", nn.Identity())
        router.__class__ = type(stock.__name__, (stock,), {"forward": forward})


class _AfterLinear(TorchFunctionMode):
    """Passes the result of `F.linear` through a module."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._module = module

    def __torch_function__(
        self, function: Any, types: object, arguments: Any = (), options: Any = None
    ) -> Any:
        result = function(*arguments, **(options or {}))
        return self._module(result) if function is F.linear else result
