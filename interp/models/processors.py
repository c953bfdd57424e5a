"""Loading a model's tokenizer and image processor, the same with or without torchvision."""

import copy
import json
from collections.abc import Mapping
from typing import Any

from transformers import PROCESSOR_MAPPING, AutoImageProcessor, AutoProcessor, AutoTokenizer

from interp.errors import InputError, listed


def load_processor(name: str, config: Any, *, sees: bool, **hub: Any) -> Any:
    """A tokenizer for a text model; a processor on Pillow, without video, for one that sees."""
    if not sees:
        return AutoTokenizer.from_pretrained(name, **hub)
    if type(config) not in PROCESSOR_MAPPING:
        return AutoProcessor.from_pretrained(name, **hub)
    stock = PROCESSOR_MAPPING[type(config)]
    parts = [part for part in stock.get_attributes() if part != "video_processor"]
    images_only = type(stock.__name__, (stock,), {"get_attributes": classmethod(lambda _: parts)})
    processor = images_only.from_pretrained(name, **hub)  # type: ignore[attr-defined]
    processor.image_processor = AutoImageProcessor.from_pretrained(name, backend="pil", **hub)
    return processor


def with_options(processor: Any, options: Mapping[str, Any]) -> Any:
    """A copy of the processor whose image processor has these settings."""
    if not options:
        return processor
    old = getattr(processor, "image_processor", None)
    if old is None:
        raise InputError("Processor options set how images are prepared, but this model has none.")
    known = old.valid_kwargs.__annotations__
    if unknown := options.keys() - known.keys():
        raise InputError(
            f"{type(old).__name__} has no option {listed(unknown)}. "
            f"It has {listed(sorted(known), 40)}."
        )
    processor, settings = copy.copy(processor), json.loads(old.to_json_string())
    for name, value in options.items():
        # Given one bound of a size, the other stays as it was.
        before = settings.get(name)
        refines = isinstance(value, dict) and isinstance(before, dict) and {*value} < {*before}
        settings[name] = {**before, **value} if refines else value
    processor.image_processor = type(old).from_dict(settings)
    return processor


def preprocessing(processor: Any) -> dict[str, Any]:
    """The settings that turn an image into the model's input."""
    if not hasattr(processor, "image_processor"):
        return {}
    settings = json.loads(processor.image_processor.to_json_string())
    settings.pop("processor_class", None)
    return {**settings, "image_processor_type": type(processor.image_processor).__name__}
