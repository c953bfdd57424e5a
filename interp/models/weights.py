"""Identifying the weights of a model in memory, which its user may have changed."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from accelerate.utils.modeling import get_state_dict_offloaded_model
from safetensors import safe_open
from torch import Tensor

from caches import digest
from interp.models.checkpoint import behaviour
from interp.text import Json

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def tensors_id(module: PreTrainedModel) -> str:
    """A hash of every tensor and switch."""
    tensors = _tensors(module)
    return digest(list(tensors), *tensors.values(), switches(module))


def structure_id(module: PreTrainedModel) -> str:
    """A hash of what `tensors_id` leaves out: its modules, and buffers that are never saved."""
    saved = module.state_dict().keys()
    unsaved = [buffer for name, buffer in module.named_buffers() if name not in saved]
    return digest(list(saved), switches(module), parts(module), *unsaved)


def parts(module: PreTrainedModel) -> list[Json]:
    """Each module's class and plain settings, and any `forward` put in place of its own."""
    described: list[Json] = []
    for part in module.modules():
        attributes = vars(part)
        settings = [
            f"{name}={value}"
            for name, value in attributes.items()
            if type(value) in (int, float, bool, str) and name[0] != "_" and name != "training"
        ]
        is_wrapped = "__nnsight__" in attributes or "_hf_hook" in attributes
        if "forward" in attributes and not is_wrapped:
            code = getattr(attributes["forward"], "__code__", None)
            settings.append(repr((code.co_code, code.co_consts) if code else attributes["forward"]))
        described.append([type(part).__qualname__, *settings])
    return described


def switches(module: PreTrainedModel) -> list[Json]:
    """What changes a model's outputs without a tensor changing: its configuration and adapters."""
    adapters = [
        repr((part.active_adapters, part.disable_adapters, getattr(part, "scaling", None)))
        for part in module.modules()
        if hasattr(part, "adapter_layer_names")
    ]
    return [behaviour(json.loads(module.config.to_json_string())), adapters]


def equals_files(module: PreTrainedModel, files: Sequence[Path]) -> bool:
    """Whether every tensor has the values in these files. One that is not found there has not."""
    from transformers.core_model_loading import revert_weight_conversion  # slow to import

    tensors = _tensors(module)
    for tied, original in module.all_tied_weights_keys.items():
        if tied in tensors and not torch.equal(tensors.pop(tied), tensors[original]):
            return False
    unchecked = dict(revert_weight_conversion(module, tensors))
    for file in files:
        with safe_open(file, "pt") as saved:
            for name in saved.keys():  # noqa: SIM118
                # A checkpoint of the base model alone lacks the prefix that the whole model adds.
                key = name if name in unchecked else f"{module.base_model_prefix}.{name}"
                tensor = unchecked.pop(key, None)
                if tensor is not None and not tensor.equal(saved.get_tensor(name).to(tensor)):
                    return False
    return not unchecked


def _tensors(module: PreTrainedModel) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = module.state_dict()
    if any(tensor.is_meta for tensor in tensors.values()):
        return dict(get_state_dict_offloaded_model(module))
    return dict(part for named in tensors.items() for part in _plain_parts(*named))


def _plain_parts(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """A quantised tensor of torchao's holds its integers and its scales."""
    if not hasattr(tensor, "__tensor_flatten__"):
        yield name, tensor
        return
    for inner in tensor.__tensor_flatten__()[0]:
        yield from _plain_parts(f"{name}.{inner}", getattr(tensor, inner))
