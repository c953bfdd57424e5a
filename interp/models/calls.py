"""What a model's modules do in a forward pass, watched once on a few tokens."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from math import prod
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from interp.layers import Layer
from interp.models.copies import copy_of
from interp.models.encoders import sample_inputs
from interp.models.inner_values import expose_inner_values
from interp.models.sites import Side, Site

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_N_TOKENS = 13
"""No model has so many heads, so this tells which axis is that of the tokens."""


class Value(NamedTuple):
    """The input or output of a module in a block of the decoder."""

    block: int
    path: str
    side: Side


@dataclass(frozen=True)
class Calls:
    blocks: nn.ModuleList
    order: dict[Value, int] = field(default_factory=dict)
    """How many values a pass reaches before that one."""
    row_shapes: dict[Value, tuple[int, ...]] = field(default_factory=dict)
    """Of the values that have a row of numbers for each token."""
    n_block_outputs: dict[int, int] = field(default_factory=dict)
    """For the blocks that return a tuple, its length."""
    _by_site: dict[Site, dict[Layer, tuple[int, ...]]] = field(default_factory=dict)

    def site_shapes(self, site: Site, config: PreTrainedConfig) -> dict[Layer, tuple[int, ...]]:
        """For the blocks that have it."""
        if site not in self._by_site:
            shapes: dict[Layer, tuple[int, ...]] = {}
            for index, block in enumerate(self.blocks):
                path = site.path_in(block)
                shape = self.row_shapes.get(Value(index, path, site.side)) if path else None
                if shape and site.n_heads:
                    n_heads = site.n_heads(block, config)
                    shape = None if prod(shape) % n_heads else (n_heads, prod(shape) // n_heads)
                if shape:
                    shapes[index] = shape
            self._by_site[site] = shapes
        return self._by_site[site]


class Watcher:
    """Loads and watches a model only once something asks."""

    def __init__(self, load: Callable[[], PreTrainedModel]) -> None:
        self._load = load
        self._calls: Calls | None = None

    def calls(self, blocks_of: Callable[[PreTrainedModel], nn.ModuleList]) -> Calls:
        if self._calls is None:
            twin = copy_of(self._load(), with_hooks=False)
            self._calls = _watch(twin, blocks_of(twin))
        return self._calls

    def forget(self) -> None:
        self._calls = None


@torch.no_grad()
def _watch(twin: PreTrainedModel, blocks: nn.ModuleList) -> Calls:
    expose_inner_values(blocks)
    calls = Calls(blocks)
    inputs, n_tokens = sample_inputs(twin, torch.ones(1, _N_TOKENS, dtype=torch.int64))

    def reached(value: Value, tensor: object) -> None:
        if value not in calls.order:
            calls.order[value] = len(calls.order)
            if shape := _row_shape(tensor, n_tokens):
                calls.row_shapes[value] = shape

    def called(value: Value, _: nn.Module, inputs: tuple[object], named: dict[str, object]) -> None:
        reached(value, (*inputs, *named.values()))

    def returned(value: Value, _: nn.Module, inputs: object, output: object) -> None:
        reached(value, output)
        if not value.path and isinstance(output, tuple | list):
            calls.n_block_outputs[value.block] = len(output)

    for index, block in enumerate(blocks):
        for path, part in block.named_modules():
            before = partial(called, Value(index, path, "input"))
            part.register_forward_pre_hook(before, with_kwargs=True)
            part.register_forward_hook(partial(returned, Value(index, path, "output")))
    twin.base_model(**inputs)
    return calls


def _row_shape(value: object, n_tokens: int) -> tuple[int, ...] | None:
    """Of several values, the first counts."""
    if isinstance(value, tuple | list | Mapping) and len(value):
        value = next(iter(value.values() if isinstance(value, Mapping) else value))
    if not isinstance(value, Tensor) or not value.is_floating_point():
        return None
    for leading in ((1, n_tokens), (n_tokens,)):
        if value.shape[: len(leading)] == leading:
            return tuple(value.shape[len(leading) :])
    return None
