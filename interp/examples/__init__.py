"""An example: what the model is shown, and what is known about it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace

from interp.errors import InputError, about, listed
from interp.examples import values
from interp.examples.messages import ContentPart, Turn, as_turns
from interp.geometry import RegionsLike
from interp.images import ImageSource, as_image_source, is_embedded
from interp.text import Json

Part = str | tuple[int, int] | None
"""One piece of a span: a phrase, a (start, end) in characters, or None where it is absent."""
SELECTIONS = ("image", "last", "all", "response")
"""The built-in choices of tokens."""
_TEXT_FIELDS = ("prompt", "system", "image", "messages", "prefill", "tools")

_Check = Callable[[str, object], object]
"""Takes a field's name and value, and gives the value to keep."""
_OPTIONAL_FIELDS: dict[str, _Check] = {
    "prompt": values.as_text,
    "system": values.as_text,
    "image": lambda name, image: as_image_source(image, name),
    "regions": values.as_checked_regions,
    "region_images": values.as_indices,
    "group": values.as_name,
    "prefill": values.as_text,
    "tools": values.as_tools,
    "bos": values.as_switch,
    "date": values.as_date,
    "token_ids": values.as_token_ids,
    "data_name": values.as_text,
    "origin": values.as_text,
}
_OTHER_FIELDS: dict[str, _Check] = {
    "id": values.as_name,
    "chat": values.as_switch,
    "thinking": values.as_switch,
}
_DICT_FIELDS: dict[str, _Check] = {
    "labels": values.as_labels,
    "labels_as_typed": values.as_labels,
    "region_labels": values.as_label_lists,
    "token_labels": values.as_label_lists,
    "spans": values.as_spans,
}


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
    """Chat turns in transformers', OpenAI's or ShareGPT's form, with any number of images."""
    regions: RegionsLike | None = field(default=None, repr=False)
    """Boxes [region, 4] or masks [region, height, width]. They are kept as a torch tensor."""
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
    labels_as_typed: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Cells of a CSV file, such as "2.50", whose labels are numbers. Answers are scored so."""
    data_name: str | None = field(default=None, repr=False)
    """What figures and reports call its data set. By default the file that it was read from."""
    origin: str | None = field(default=None, repr=False)
    """The file and row that it was read from, for error messages."""

    def __post_init__(self) -> None:
        try:
            self._normalise()
            self._check_content()
            images = self.images  # which also checks the messages
            self._check_regions(len(images))
            if self.spans and (taken := set(self.spans) & set(SELECTIONS)):
                raise InputError(f"In its spans, {listed(taken)} is a built-in name. Rename it.")
        except InputError:
            with about(self.title):  # entered only now, since it costs as much as the checks
                raise
        if self.messages is not None and any(map(is_embedded, images)):
            object.__setattr__(self, "messages", self.turns)  # so that each is decoded once

    @property
    def title(self) -> str:
        if self.origin:
            return f"Example {self.id!r} ({self.origin})"
        return f"Example {self.id!r}"

    @property
    def turns(self) -> list[Turn]:
        """The conversation, with every turn's content a list of parts. It is a new copy."""
        if self.messages is not None:
            return as_turns(self.messages)
        turns: list[Turn] = []
        if self.system:
            turns.append({"role": "system", "content": [{"type": "text", "text": self.system}]})
        content: list[ContentPart] = []
        if self.image is not None:
            content.append({"type": "image", "image": self.image})
        if self.prompt:
            content.append({"type": "text", "text": self.prompt})
        turns.append({"role": "user", "content": content})
        return turns

    @property
    def images(self) -> list[ImageSource]:
        if self.messages is None:
            return [] if self.image is None else [self.image]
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
        fields = vars(self)  # written to directly, since the class is frozen
        for name, check in _OTHER_FIELDS.items():
            fields[name] = check(name, fields[name])
        for name, check in _OPTIONAL_FIELDS.items():
            if fields[name] is not None:
                fields[name] = check(name, fields[name])
        for name, check in _DICT_FIELDS.items():
            is_empty = type(fields[name]) is dict and not fields[name]
            fields[name] = {} if is_empty else check(name, fields[name])
        if isinstance(self.messages, list):  # the caller may go on to add turns to its list
            fields["messages"] = list(self.messages)
        if self.reply is not None and not isinstance(self.reply, Reply):
            raise values.wrong("reply", "what interp.generate gave", self.reply)

    def _check_regions(self, n_images: int) -> None:
        n_regions = 0 if self.regions is None else len(self.regions)
        if n_regions and not n_images:
            raise InputError("It has regions but no image.")
        for name, labels in self.region_labels.items():
            if len(labels) != n_regions:
                raise InputError(f"region_labels[{name!r}] must list {n_regions}, one a region.")
        if self.region_images is None:
            if n_regions and n_images > 1:
                raise InputError(f"It has {n_images} images: give each region's in region_images.")
        elif len(self.region_images) != n_regions or set(self.region_images) - set(range(n_images)):
            raise InputError(f"region_images must list {n_regions} numbers below {n_images}.")
