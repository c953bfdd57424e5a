"""An example as tokens, with the place and the box of every visual token."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import groupby
from typing import Any

import numpy as np
import torch
from PIL import Image

from caches import digest
from interp.encoding.rendering import locate, render, uses_template
from interp.errors import InputError, about, first_line
from interp.examples import Example
from interp.geometry import as_regions, check_inside
from interp.images import ImageSource, open_image
from interp.models.families import View
from interp.models.model import Model

_TOKENIZED_TOGETHER = 512


@dataclass(frozen=True, eq=False)
class Layout:
    """What the processor does with every image of one size."""

    views: list[View]
    text: str
    """What replaces the image's placeholder."""

    @cached_property
    def boxes(self) -> torch.Tensor:
        return torch.cat([view.token_boxes for view in self.views])

    @cached_property
    def view_of(self) -> np.ndarray:
        """The view of each token."""
        return np.repeat(np.arange(len(self.views)), [view.n_tokens for view in self.views])

    @cached_property
    def main(self) -> np.ndarray:
        """Which tokens are not a thumbnail's."""
        return np.array([not view.thumbnail for view in self.views])[self.view_of]


@dataclass(frozen=True, eq=False)
class Picture:
    source: ImageSource
    digest: str
    size: tuple[int, int]

    def open(self) -> Image.Image:
        image = open_image(self.source)
        if digest(image.size, image.tobytes()) != self.digest:
            raise InputError(f"The image {self.source} changed during the run. Run again.")
        return image


@dataclass(frozen=True, eq=False)
class Prompt:
    example: Example
    text: str
    """With one placeholder for each image."""
    ids: np.ndarray
    pictures: list[Picture] = field(default_factory=list)
    layouts: list[Layout] = field(default_factory=list)
    """One for each picture, or none if the model's geometry is unknown."""
    visual: list[np.ndarray] = field(default_factory=list)
    """The positions of each picture's tokens; all in one array if the geometry is unknown."""

    @property
    def regions(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The example's boxes or masks, and the image of each, checked against those images."""
        return _regions(self)

    @property
    def n_before_reply(self) -> int:
        return len(self.ids) - (len(self.example.reply.token_ids) if self.example.reply else 0)


@lru_cache(1)
def _regions(prompt: Prompt) -> tuple[torch.Tensor, torch.Tensor]:
    if prompt.example.regions is None:
        raise InputError("It has no regions. Give it some, such as grid_boxes(...).")
    regions = as_regions(prompt.example.regions)
    owners = torch.tensor(prompt.example.region_images or [0] * len(regions))
    for index in owners.unique().tolist():
        check_inside(regions[owners == index], prompt.pictures[index].size)
    return regions, owners


class Encoder:
    """Turns examples into prompts without running the image processor on each image."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._layout = lru_cache(4096)(self._measure)
        self._pictures: dict[Any, Picture] = {}

    def picture(self, source: ImageSource) -> Picture:
        name = id(source) if isinstance(source, Image.Image) else os.fspath(source)
        if name not in self._pictures:
            image = open_image(source)
            self._pictures[name] = Picture(source, digest(image.size, image.tobytes()), image.size)
        return self._pictures[name]

    def forget_pictures(self) -> None:
        """For an encoder that lives on while images change."""
        self._pictures.clear()

    def encode(self, example: Example) -> Prompt:
        return next(self.encode_all([example]))

    def encode_all(self, examples: Sequence[Example]) -> Iterator[Prompt]:
        """In order. Errors name their example."""
        for start in range(0, len(examples), _TOKENIZED_TOGETHER):
            drafts = [*map(self._draft, examples[start : start + _TOKENIZED_TOGETHER])]
            for special, run in groupby(drafts, lambda d: self._adds_special(d.example, d.text)):
                own = list(run)
                texts = [self._expand(draft.text, draft.layouts) for draft in own]
                found = self._tokenize(texts, special)["input_ids"]
                yield from map(self._finish, own, found)

    def _draft(self, example: Example) -> Prompt:
        """A prompt that lacks only its tokens."""
        model, sources = self.model, example.images
        with about(example.title):
            if sources and not model.sees:
                raise InputError(
                    f"It has an image, but {model.name} reads only text. "
                    "Use a vision-language model."
                )
            pictures, text = [*map(self.picture, sources)], render(model, example)
            if model.vision and text.count(marker := model.processor.image_token) != len(pictures):
                raise InputError(
                    f"Its text has {text.count(marker)} of the model's image marker {marker} for "
                    f"{len(pictures)} images. Remove the marker from the prompt."
                )
            layouts = [self._layout(picture.size) for picture in pictures] if model.vision else []
        return Prompt(example, text, np.empty(0), pictures, layouts)

    def _finish(self, draft: Prompt, found: list[int]) -> Prompt:
        example, pictures, layouts = draft.example, draft.pictures, draft.layouts
        with about(example.title):
            if pictures and not layouts:
                found = self.process(example, draft.text, pictures)["input_ids"][0].tolist()
            ids = np.array([*found, *self._reply_ids(example)], dtype=np.int64)
            self.check_length(len(ids))
            visual = self._visual(ids[: len(found)], layouts) if pictures else []
        return Prompt(example, draft.text, ids, pictures, layouts, visual)

    def check_length(self, n_tokens: int) -> None:
        limit = getattr(self.model.text_config, "max_position_embeddings", None)
        if not n_tokens:
            raise InputError("It has no tokens. Give it some text.")
        if limit and n_tokens > limit:
            raise InputError(
                f"It has {n_tokens:,} tokens, but {self.model.name} takes at most {limit:,}. "
                "Shorten it, or use smaller images: nothing is truncated."
            )

    def span(self, prompt: Prompt, name: str) -> list[np.ndarray | None]:
        """For each part of a span, the positions of the tokens that overlap it."""
        if prompt.pictures and not prompt.layouts:
            raise InputError("Spans cannot be placed among this model's visual tokens.")
        expanded = self._expand(prompt.text, prompt.layouts)
        offsets = self._tokenize(
            expanded, self._adds_special(prompt.example, prompt.text), return_offsets_mapping=True
        )
        starts, stops = np.array(offsets["offset_mapping"]).T
        parts: list[np.ndarray | None] = []
        for found in locate(self.model, prompt.example, name, prompt.text):
            if found is None:
                parts.append(None)
                continue
            start, stop = (len(self._expand(prompt.text[:end], prompt.layouts)) for end in found)
            parts.append(np.flatnonzero((starts < stop) & (stops > start) & (start < stop)))
        return parts

    def process(self, example: Example, text: str, pictures: list[Picture]) -> Any:
        """The whole processor's output, for a model that takes its own forward pass."""
        return self.model.processor(
            text=[text],
            images=[[picture.open() for picture in pictures]],
            add_special_tokens=self._adds_special(example, text),
            return_tensors="pt",
        )

    def pixels(self, image: Image.Image) -> Any:
        processor = self.model.processor
        try:
            options = getattr(processor, "images_kwargs", {})
            return processor.image_processor([image], return_tensors="pt", **options)
        except ValueError as error:
            size = f"{image.width}x{image.height}"
            raise InputError(
                f"The processor refuses a {size} image: {first_line(error)}."
            ) from None

    def _measure(self, size: tuple[int, int]) -> Layout:
        model, blank = self.model, Image.new("RGB", size)
        assert model.vision
        pixels = self.pixels(blank)
        text = model.processor.replace_image_token(pixels, image_idx=0)
        return Layout(model.vision.views(model.processor, pixels, blank), text)

    def _expand(self, text: str, layouts: list[Layout]) -> str:
        if not layouts:
            return text
        first, *rest = text.split(self.model.processor.image_token)
        return first + "".join(a.text + b for a, b in zip(layouts, rest, strict=False))

    def _adds_special(self, example: Example, text: str) -> bool:
        """As transformers does: a text template is complete, a processor's may leave BOS out."""
        bos = self.model.tokenizer.bos_token
        complete = uses_template(self.model, example) and not self.model.sees
        return not complete and not (bos and text.startswith(bos))

    def _tokenize(self, text: str | list[str], special: bool, **options: Any) -> Any:
        options |= {"return_attention_mask": False, "verbose": False}
        return self.model.tokenizer(text, add_special_tokens=special, **options)

    def _reply_ids(self, example: Example) -> tuple[int, ...]:
        if example.reply is None:
            return ()
        if self.decode(example.reply.token_ids) != example.reply.text:
            raise InputError(
                "Its reply's token ids come from another tokenizer. Give the reply as an "
                "assistant turn in messages instead."
            )
        return example.reply.token_ids

    def decode(self, ids: Any) -> str:
        return str(self.model.tokenizer.decode(list(ids), skip_special_tokens=True))

    def _visual(self, ids: np.ndarray, layouts: list[Layout]) -> list[np.ndarray]:
        positions = np.flatnonzero(ids == getattr(self.model.config, "image_token_id", -1))
        ends = np.cumsum([len(layout.boxes) for layout in layouts], dtype=int)
        if layouts and ends[-1] != len(positions):
            raise InputError(
                f"The processor made {len(positions)} visual tokens where this family has "
                f"{ends[-1]}, so their geometry is unknown. Use its stock settings."
            )
        return np.split(positions, ends[:-1])
