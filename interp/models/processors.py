"""Loading a model's tokenizer and image processor, the same with or without torchvision."""

from __future__ import annotations

import copy
import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, TypeAlias, Unpack

from transformers import PROCESSOR_MAPPING, AutoImageProcessor, AutoProcessor, AutoTokenizer

from interp.errors import InputError, listed
from interp.models.loading import HubOptions
from interp.text import Json

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase, ProcessorMixin

Processor: TypeAlias = "PreTrainedTokenizerBase | ProcessorMixin"


def load_processor(
    name: str, config: PreTrainedConfig, *, sees: bool, **hub: Unpack[HubOptions]
) -> Processor:
    """A tokenizer for a text model; a processor on Pillow, without video, for one that sees."""
    if not sees:
        return AutoTokenizer.from_pretrained(name, **hub)
    if type(config) not in PROCESSOR_MAPPING:
        return AutoProcessor.from_pretrained(name, **hub)
    stock = PROCESSOR_MAPPING[type(config)]
    parts = [part for part in stock.get_attributes() if part != "video_processor"]
    without_video: ProcessorMixin = type(
        stock.__name__, (stock,), {"get_attributes": classmethod(lambda _: parts)}
    )
    processor = without_video.from_pretrained(name, **hub)
    processor.image_processor = AutoImageProcessor.from_pretrained(name, backend="pil", **hub)
    return processor


def with_options(processor: Processor, options: Mapping[str, Json]) -> Processor:
    """A copy of the processor whose image processor has these settings."""
    if not options:
        return processor
    stock = getattr(processor, "image_processor", None)
    if stock is None:
        raise InputError("Processor options set how images are prepared, but this model has none.")
    known = stock.valid_kwargs.__annotations__
    if unknown := options.keys() - known.keys():
        raise InputError(
            f"{type(stock).__name__} has no option {listed(unknown)}. "
            f"It has {listed(sorted(known), 40)}."
        )
    settings = json.loads(stock.to_json_string())
    for name, value in options.items():
        before = settings.get(name)
        # Given one bound of a size, the other stays as it was.
        if isinstance(value, dict) and isinstance(before, dict) and value.keys() < before.keys():
            settings[name] = before | value
        else:
            settings[name] = value
    processor = copy.copy(processor)
    processor.image_processor = type(stock).from_dict(settings)
    return processor


def preprocessing(processor: Processor) -> dict[str, Json]:
    """The settings that turn an image into the model's input."""
    if not hasattr(processor, "image_processor"):
        return {}
    settings = json.loads(processor.image_processor.to_json_string())
    settings.pop("processor_class", None)
    return {**settings, "image_processor_type": type(processor.image_processor).__name__}
