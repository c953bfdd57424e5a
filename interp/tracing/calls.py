"""What a model's modules do in a forward pass, watched once on a single token."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import nn

from interp.models.architecture import Architecture
from interp.models.sites import Side
from interp.tracing.twin import make_twin

if TYPE_CHECKING:
    from transformers import PreTrainedModel


@dataclass(frozen=True)
class Calls:
    order: dict[tuple[int, str, Side], int]
    """By block, path within it and side: how many values a pass reaches before that one."""
    n_block_outputs: dict[int, int]
    """For the blocks that return a tuple, its length."""


@torch.no_grad()
def watch_calls(module: PreTrainedModel, architecture: Architecture) -> Calls:
    twin = make_twin(module, on_tree=False, with_hooks=False)
    calls = Calls({}, {})

    def reached(value: tuple[int, str, Side], *_: object) -> None:
        calls.order.setdefault(value, len(calls.order))

    def returned(index: int, block: nn.Module, inputs: object, output: object) -> None:
        if isinstance(output, tuple | list):
            calls.n_block_outputs[index] = len(output)

    for index, block in enumerate(architecture.blocks(twin)):
        block.register_forward_hook(partial(returned, index))
        for path, part in block.named_modules():
            part.register_forward_pre_hook(partial(reached, (index, path, "input")))
            part.register_forward_hook(partial(reached, (index, path, "output")))
    token = torch.ones(1, 1, dtype=torch.int64, device=twin.device)
    twin.base_model(input_ids=token, use_cache=False)
    return calls
