"""An example: what the model is shown, and what is known about it."""

import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

from PIL import Image

from interp.errors import InputError, about, listed
from interp.geometry import LazyMasks, as_regions
from interp.images import ImageSource

Part = str | tuple[int, int] | None
Turn = dict[str, Any]
SELECTIONS = ("image", "last", "all", "response")


@dataclass(frozen=True)
class Reply:
    text: str
    token_ids: tuple[int, ...]
    """Exactly what was generated, the stop token included."""
    finished: bool
    """False if the token limit cut it off."""


@dataclass(frozen=True, eq=False)
class Example:
    """One input. `prompt`, `system` and `image` are shorthand for one user turn, image first."""

    id: str
    prompt: str | None = None
    _: KW_ONLY
    system: str | None = None
    image: ImageSource | None = None
    messages: Sequence[Mapping[str, Any]] | None = None
    """Chat turns in transformers' form, with text and any number of images in any order."""
    regions: Any = field(default=None, repr=False)
    """Boxes [region, 4] or masks [region, height, width]."""
    region_labels: Mapping[str, Sequence[Any]] = field(default_factory=dict, repr=False)
    region_images: Sequence[int] | None = field(default=None, repr=False)
    """With several images, the one that each region lies on."""
    labels: Mapping[str, Any] = field(default_factory=dict)
    group: str | None = None
    """The unit of independence. Without one, examples that show the same images share a group."""
    spans: Mapping[str, Part | Sequence[Part]] = field(default_factory=dict)
    """Named text: a phrase that occurs once, a (start, end) in the last text, or a list of them."""
    chat: bool = True
    """False gives the model the bare text, without its chat template."""
    thinking: bool = False
    reply: Reply | None = None
    """Set by `generate`, and replayed token for token by `capture`."""
    origin: str | None = field(default=None, repr=False)
    """The file and row that it was read from, for error messages."""

    def __post_init__(self) -> None:
        with about(self.title):
            if self.id is None or self.id == "":
                raise InputError("It needs an id.")
            for name, value in _normalised(self).items():
                object.__setattr__(self, name, value)
            self._check_regions()
            if taken := set(self.spans) & set(SELECTIONS):
                raise InputError(f"The span name {listed(taken)} is a built-in one. Rename it.")

    @property
    def title(self) -> str:
        return f"Example {self.id!r}" + (f" ({self.origin})" if self.origin else "")

    @property
    def turns(self) -> list[Turn]:
        """The conversation, with every turn's content a list of text and image parts."""
        if self.messages is not None:
            if not isinstance(self.messages, list | tuple) or not self.messages:
                raise InputError('messages must be a list of {"role": ..., "content": ...}.')
            return [_turn(message) for message in self.messages]
        content: list[Turn] = [] if self.image is None else [{"type": "image", "image": self.image}]
        if self.prompt:
            content.append({"type": "text", "text": self.prompt})
        system = [_turn({"role": "system", "content": self.system})] if self.system else []
        return [*system, {"role": "user", "content": [_part(part) for part in content]}]

    @property
    def images(self) -> list[ImageSource]:
        return [part["image"] for turn in self.turns for part in turn["content"] if "image" in part]

    def with_images(self, convert: Callable[[ImageSource], ImageSource]) -> "Example":
        """The same example with `convert` applied to each of its images."""
        if not self.images:
            return self
        if self.image is not None:
            return replace(self, image=convert(self.image))
        turns = self.turns
        for part in (part for turn in turns for part in turn["content"] if "image" in part):
            part["image"] = convert(part["image"])
        return replace(self, messages=turns)

    def _check_regions(self) -> None:
        n_regions, n_images = 0 if self.regions is None else len(self.regions), len(self.images)
        if n_regions and not n_images:
            raise InputError("It has regions but no image.")
        for name, values in self.region_labels.items():
            if not isinstance(values, list) or len(values) != n_regions:
                raise InputError(f"Region label {name!r} must list {n_regions}, one a region.")
        owners = self.region_images
        if n_regions and owners is None and n_images > 1:
            raise InputError(f"It has {n_images} images: give each region's in region_images.")
        if owners is not None and (len(owners) != n_regions or set(owners) - {*range(n_images)}):
            raise InputError(f"region_images must list {n_regions} numbers below {n_images}.")


def _normalised(example: Example) -> dict[str, Any]:
    shorthand = any(v is not None for v in (example.prompt, example.system, example.image))
    if example.messages is not None and shorthand:
        raise InputError("Give either messages, or prompt, system and image, not both.")
    if example.messages is None and not example.prompt and example.image is None:
        raise InputError("It is empty. Give it a prompt, an image or messages.")
    regions = None if example.regions is None or len(example.regions) == 0 else example.regions
    return {
        "id": str(example.id),
        "group": None if example.group is None else str(example.group),
        "regions": regions if isinstance(regions, LazyMasks | None) else as_regions(regions),
        "region_images": _plain(example.region_images),
        "labels": _plain(dict(example.labels)),
        "region_labels": _plain(dict(example.region_labels)),
    }


def _plain(value: Any) -> Any:
    """Labels as JSON will give them back, so that nothing changes on the way through a cache."""
    if isinstance(value, float):
        return None if math.isnan(value) else float(value)
    if value is None or type(value) in (str, int, bool):
        return value
    if isinstance(value, dict):
        return {str(name): _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(item) for item in value]
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    if hasattr(value, "isoformat"):
        return value.isoformat()
    try:
        return json.loads(json.dumps(value))
    except TypeError:
        raise InputError(f"The label {value!r} is not text, a number or a list of them.") from None


def _turn(message: Any) -> Turn:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InputError(f'Each message needs a "role" and a "content", unlike {message!r:.80}.')
    content = message.get("content")
    parts = content if isinstance(content, list | tuple) else [{"type": "text", "text": content}]
    return {**message, "content": [_part(part) for part in parts]}


def _part(part: Any) -> Turn:
    kind = part.get("type") if isinstance(part, Mapping) else None
    if kind == "text" and isinstance(part.get("text"), str):
        return {"type": "text", "text": part["text"]}
    if kind == "image":
        source = part.get("image", part.get("path", part.get("url")))
        if isinstance(source, str) and source.startswith(("http://", "https://", "data:")):
            raise InputError(f"Images are not fetched: save {source:.80} and give its path.")
        if isinstance(source, str | os.PathLike | Image.Image):
            return {"type": "image", "image": source}
    raise InputError(f"Content must be text, or an image as a path or PIL image, not {part!r:.80}.")
