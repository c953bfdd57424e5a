"""An example: what the model is shown, and what is known about it."""

import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Literal, TypedDict, TypeGuard, final

from PIL import Image

from interp.errors import InputError, about, listed
from interp.geometry import Boxes, LazyMasks, Masks, RegionsLike, as_regions
from interp.images import ImageSource
from interp.text import Json

Part = str | tuple[int, int] | None
"""One piece of a span: a phrase, a (start, end) in characters, or None where it is absent."""
SELECTIONS = ("image", "last", "all", "response")
"""The built-in choices of tokens."""
_TEXT_FIELDS = ("prompt", "system", "image", "messages", "prefill", "tools")
_MAPPINGS = (dict, Mapping)
"""`isinstance` finds a dict several times faster by its own class than by `Mapping`."""


# `final` lets a type checker tell the two kinds of part apart by `"text" in part`.
@final
class TextPart(TypedDict):
    type: Literal["text"]
    text: str


@final
class ImagePart(TypedDict):
    type: Literal["image"]
    image: ImageSource


ContentPart = TextPart | ImagePart


class Turn(TypedDict):
    """A checked message. Any other keys of the message stay, for the chat template."""

    role: str
    content: list[ContentPart]


class _Message(TypedDict):
    role: str
    content: object


@dataclass(frozen=True)
class Reply:
    """What a model answered."""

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
    messages: Sequence[Mapping[str, object]] | None = None
    """Chat turns in transformers' form, with text and any number of images in any order."""
    regions: RegionsLike | None = field(default=None, repr=False)
    """Boxes [region, 4] or masks [region, height, width]."""
    region_labels: Mapping[str, Sequence[Json]] = field(default_factory=dict, repr=False)
    region_images: Sequence[int] | None = field(default=None, repr=False)
    """With several images, the one that each region lies on."""
    labels: Mapping[str, Json] = field(default_factory=dict)
    group: str | None = None
    """The unit of independence. Without one, examples that show the same images share a group."""
    spans: Mapping[str, Part | Sequence[Part]] = field(default_factory=dict)
    """Named text: a phrase that occurs once, a (start, end) in the last text, or a list of them."""
    chat: bool = True
    """False gives the model the bare text, without its chat template."""
    thinking: bool = False
    prefill: str | None = None
    """The beginning of the assistant's turn, which is left open for the model to continue."""
    tools: Sequence[Mapping[str, object]] | None = None
    """JSON schemas of the functions that the model may call, for its chat template."""
    bos: bool | None = None
    """Whether it begins with the BOS token. None leaves that to the template and the tokenizer."""
    date: str | None = None
    """As YYYY-MM-DD: today's date, for a template that asks for it. By default a fixed one."""
    token_ids: Sequence[int] | None = field(default=None, repr=False)
    """The exact tokens, in place of any text. No template is applied."""
    token_labels: Mapping[str, Sequence[Json]] = field(default_factory=dict, repr=False)
    """A value for each token, for each chosen token, or for each part of the chosen span."""
    reply: Reply | None = None
    """Set by `generate`, and replayed token for token by `capture`."""
    origin: str | None = field(default=None, repr=False)
    """The file and row that it was read from, for error messages."""

    def __post_init__(self) -> None:
        with about(self.title):
            if self.id is None or self.id == "":
                raise InputError("It needs an id.")
            self._check_content()
            self._normalise()
            self._check_regions()
            if taken := set(self.spans) & set(SELECTIONS):
                raise InputError(f"The span name {listed(taken)} is a built-in one. Rename it.")

    @property
    def title(self) -> str:
        if self.origin:
            return f"Example {self.id!r} ({self.origin})"
        return f"Example {self.id!r}"

    @property
    def turns(self) -> list[Turn]:
        """The conversation, with every turn's content a list of parts. It is a new copy."""
        if self.messages is not None:
            if not isinstance(self.messages, list | tuple) or not self.messages:
                raise InputError('messages must be a list of {"role": ..., "content": ...}.')
            return [_turn(message) for message in self.messages]
        turns = []
        if self.system:
            turns.append(_turn({"role": "system", "content": self.system}))
        content = []
        if self.image is not None:
            content.append(_content_part({"type": "image", "image": self.image}))
        if self.prompt:
            content.append(_content_part({"type": "text", "text": self.prompt}))
        turns.append({"role": "user", "content": content})
        return turns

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
        for turn in turns:
            for part in turn["content"]:
                if "image" in part:
                    part["image"] = convert(part["image"])
        return replace(self, messages=turns)

    def _check_content(self) -> None:
        if self.token_ids is not None:
            given = [name for name in _TEXT_FIELDS if getattr(self, name) is not None]
            if given:
                raise InputError(f"Its token_ids are its whole input, so it takes no {given[0]}.")
        elif self.messages is None:
            if not self.prompt and self.image is None:
                raise InputError("It is empty. Give it a prompt, an image or messages.")
        elif self.prompt is not None or self.system is not None or self.image is not None:
            raise InputError("Give either messages, or prompt, system and image, not both.")

    def _normalise(self) -> None:
        normalised = {
            "id": str(self.id),
            "group": None if self.group is None else str(self.group),
            "regions": _checked_regions(self.regions),
            "region_images": _as_json(self.region_images),
            "token_ids": _checked_token_ids(self.token_ids),
            "token_labels": _as_json(dict(self.token_labels)),
            "labels": _as_json(dict(self.labels)),
            "region_labels": _as_json(dict(self.region_labels)),
        }
        for name, value in normalised.items():
            object.__setattr__(self, name, value)  # the class is frozen

    def _check_regions(self) -> None:
        n_regions = 0 if self.regions is None else len(self.regions)
        n_images = len(self.images)  # which also checks the messages
        if n_regions and not n_images:
            raise InputError("It has regions but no image.")
        for name, values in self.region_labels.items():
            if not isinstance(values, list) or len(values) != n_regions:
                raise InputError(f"Region label {name!r} must list {n_regions}, one a region.")
        if self.region_images is None:
            if n_regions and n_images > 1:
                raise InputError(f"It has {n_images} images: give each region's in region_images.")
        elif len(self.region_images) != n_regions or set(self.region_images) - set(range(n_images)):
            raise InputError(f"region_images must list {n_regions} numbers below {n_images}.")


def _checked_token_ids(token_ids: Sequence[int] | None) -> tuple[int, ...] | None:
    if token_ids is None:
        return None
    values = _as_json(token_ids)
    ids = [id for id in values if type(id) is int and id >= 0] if isinstance(values, list) else []
    if not ids or ids != values:
        raise InputError(f"Its token_ids must be a list of token numbers, not {token_ids!r:.60}.")
    return tuple(ids)


def _checked_regions(regions: RegionsLike | None) -> Boxes | Masks | LazyMasks | None:
    if regions is None or len(regions) == 0:
        return None
    if isinstance(regions, LazyMasks):
        return regions
    return as_regions(regions)


def _as_json(value: object) -> Json:
    """Labels as JSON will give them back, so that nothing changes on the way through a cache."""
    if isinstance(value, float):
        return None if math.isnan(value) else float(value)
    # Exact types only: a subclass, such as NumPy's string or an enum, is converted below.
    if value is None or type(value) is str or type(value) is int or type(value) is bool:
        return value
    if isinstance(value, dict):
        return {str(name): _as_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_as_json(item) for item in value]
    if hasattr(value, "tolist"):
        return _as_json(value.tolist())
    if hasattr(value, "isoformat"):
        return value.isoformat()
    try:
        return json.loads(json.dumps(value))
    except TypeError:
        raise InputError(f"The label {value!r} is not text, a number or a list of them.") from None


def _is_message(message: object) -> TypeGuard[_Message]:
    return isinstance(message, _MAPPINGS) and isinstance(message.get("role"), str)


def _turn(message: object) -> Turn:
    if not _is_message(message):
        raise InputError(f'Each message needs a "role" and a "content", unlike {message!r:.80}.')
    content = message.get("content")
    if not isinstance(content, list | tuple):
        content = [{"type": "text", "text": content}]
    return {**message, "content": [_content_part(part) for part in content]}


def _content_part(part: object) -> ContentPart:
    if isinstance(part, _MAPPINGS):
        kind = part.get("type")
        if kind == "text" and isinstance(part.get("text"), str):
            return {"type": "text", "text": part["text"]}
        if kind == "image":
            source = part.get("image", part.get("path", part.get("url")))
            if isinstance(source, str) and source.startswith(("http://", "https://", "data:")):
                raise InputError(f"Images are not fetched: save {source:.80} and give its path.")
            if isinstance(source, str | os.PathLike | Image.Image):
                return {"type": "image", "image": source}
    raise InputError(f"Content must be text, or an image as a path or PIL image, not {part!r:.80}.")
