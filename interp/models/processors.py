"""Loading a model's tokenizer and image processor, the same with or without torchvision."""

from __future__ import annotations

import copy
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias, Unpack

from transformers import PROCESSOR_MAPPING, AutoImageProcessor, AutoProcessor, AutoTokenizer
from transformers.models.auto.processing_auto import processor_class_from_name
from transformers.utils import cached_file

from interp.errors import InputError, listed
from interp.models.architecture import Architecture
from interp.models.encoders import ImageOnlyProcessor
from interp.models.families import VisionFamily
from interp.models.loading import HubOptions
from interp.text import Json

if TYPE_CHECKING:
    from transformers import (
        BaseImageProcessor,
        PreTrainedConfig,
        PreTrainedTokenizerBase,
        ProcessorMixin,
    )

_VIDEO = "video_processor"
_MIN_IMAGE_TOKENS = 9
Processor: TypeAlias = "PreTrainedTokenizerBase | ProcessorMixin"


def load_processor(
    name: str, config: PreTrainedConfig, architecture: Architecture, **hub: Unpack[HubOptions]
) -> Processor:
    """A tokenizer for a text model; a processor on Pillow, without video, for one that sees."""
    if not architecture.sees:
        return AutoTokenizer.from_pretrained(name, **hub)
    if not architecture.reads_text:
        return _on_pillow(name, **hub)
    stock = _named_class(name, hub.get("revision")) or PROCESSOR_MAPPING.get(type(config), None)
    if stock is None:
        return AutoProcessor.from_pretrained(name, **hub)
    ready_parts = {_VIDEO: _NoVideo()} if _VIDEO in stock.get_attributes() else {}
    processor = _without_video(stock).from_pretrained(name, **ready_parts, **hub)
    processor.image_processor = _on_pillow(name, **hub)
    return processor


def as_processor(given: Processor, architecture: Architecture) -> Processor:
    """An encoder needs only half of a processor that takes both text and images."""
    if not architecture.is_encoder or isinstance(given, ImageOnlyProcessor):
        return given
    if architecture.reads_text:
        return getattr(given, "tokenizer", given)
    return ImageOnlyProcessor(getattr(given, "image_processor", given), architecture.decoder.config)


def _on_pillow(name: str, **hub: Unpack[HubOptions]) -> BaseImageProcessor:
    return AutoImageProcessor.from_pretrained(name, backend="pil", **hub)


def _without_video(stock: type[ProcessorMixin]) -> type[ProcessorMixin]:
    """Every video processor needs torchvision, so an empty one stands in.

    Newer transformers take it as an argument. Older ones load every part regardless, by the method
    that `load_parts` replaces.
    """

    def load_parts(_: type, *arguments: object, **options: object) -> list[object]:
        kept = [part for part in stock.get_attributes() if part != _VIDEO]
        only_kept = type(stock.__name__, (stock,), {"get_attributes": classmethod(lambda _: kept)})
        loaded = only_kept._get_arguments_from_pretrained(*arguments, **options)  # type: ignore[attr-defined]
        by_name = dict(zip(kept, loaded, strict=True))
        return [by_name.get(part, _NoVideo()) for part in stock.get_attributes()]

    def check_part(self: ProcessorMixin, name: str, part: object) -> object:
        return None if name == _VIDEO else stock.check_argument_for_proper_class(self, name, part)

    methods = {
        "_get_arguments_from_pretrained": classmethod(load_parts),
        "check_argument_for_proper_class": check_part,
        "get_attributes": classmethod(lambda _: stock.get_attributes()),
    }
    return type(stock.__name__, (stock,), methods)


class _NoVideo(dict[str, Json]):
    """With what processors ask of it while they prepare text and images."""

    num_frames = None
    fps = None
    model_input_names = ()


def _named_class(name: str, revision: str | None) -> type[ProcessorMixin] | None:
    """The processor that the checkpoint names. Several may serve one type of model."""
    for file in ("processor_config.json", "preprocessor_config.json", "tokenizer_config.json"):
        path = cached_file(
            name, file, revision=revision, _raise_exceptions_for_missing_entries=False
        )
        if path and (named := json.loads(Path(path).read_bytes()).get("processor_class")):
            stock = processor_class_from_name(named)
            return stock if hasattr(stock, "get_attributes") else None
    return None


def with_image_limit(
    processor: Processor, family: VisionFamily | None, max_image_tokens: int | None
) -> Processor:
    """The encoder checks each image too, so a family with no such setting is refused there."""
    if max_image_tokens is None:
        return processor
    if not hasattr(processor, "image_processor"):
        raise InputError("max_image_tokens limits an image's tokens, but this model reads none.")
    if family is None or family.limit is None:
        return processor
    return with_options(processor, family.limit(processor, max_image_tokens))


def check_areas(processor: Processor, options: Mapping[str, Json]) -> None:
    """Refuse a length where a Qwen-like processor takes an area, and would leave a token or two."""
    resizer = getattr(processor, "image_processor", None)
    if not options or not hasattr(resizer, "merge_size") or resizer is None:
        return
    token_area = (resizer.patch_size * resizer.merge_size) ** 2
    largest = resizer.size.longest_edge or math.inf
    if largest < max(resizer.size.shortest_edge or 0, _MIN_IMAGE_TOKENS * token_area):
        raise InputError(
            f"In the processor_options of this model, size.longest_edge is an area, and "
            f"{largest:,} pixels are {largest // token_area} tokens, or less than its least area. "
            "To limit the tokens of an image, use max_image_tokens (--max-image-tokens)."
        )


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
    if defaults := getattr(processor, "images_kwargs", None):  # they would override the settings
        processor.images_kwargs = {name: options.get(name, old) for name, old in defaults.items()}
    return processor


def preprocessing(processor: Processor) -> dict[str, Json]:
    """The settings that turn an image into the model's input."""
    if not hasattr(processor, "image_processor"):
        return {}
    settings = json.loads(processor.image_processor.to_json_string())
    settings.pop("processor_class", None)
    return {**settings, "image_processor_type": type(processor.image_processor).__name__}
