"""Turning examples into prompts, without running the image processor on each image."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from interp.encoding.pictures import Picture, Pictures
from interp.encoding.prompts import Layout, Positions, Prompt
from interp.encoding.regions import AreaWeights
from interp.encoding.rendering import locate, render, uses_template
from interp.errors import InputError, about, first_line
from interp.examples import Example
from interp.models.model import Model

if TYPE_CHECKING:
    from transformers import BatchEncoding, BatchFeature

_TOKENIZED_TOGETHER = 512


@dataclass(frozen=True)
class _Rendered:
    """A prompt that lacks only its tokens."""

    example: Example
    text: str
    pictures: list[Picture]
    layouts: list[Layout]


class Encoder:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.pictures = Pictures()
        self.area_weights = AreaWeights()
        self._layout = lru_cache(4096)(self._measure_layout)

    def forget_images(self) -> None:
        """For an encoder that lives on while images change."""
        self.pictures = Pictures()
        self.area_weights = AreaWeights()

    def encode(self, example: Example) -> Prompt:
        return next(self.encode_all([example]))

    def encode_all(self, examples: Sequence[Example]) -> Iterator[Prompt]:
        """In order. Errors name their example."""
        for start in range(0, len(examples), _TOKENIZED_TOGETHER):
            batch = [self._render(e) for e in examples[start : start + _TOKENIZED_TOGETHER]]
            for special, run in groupby(batch, lambda r: self._adds_special(r.example, r.text)):
                alike = list(run)
                texts = [self._expand(rendered.text, rendered.layouts) for rendered in alike]
                token_ids = self._tokenize(texts, special=special)["input_ids"]
                yield from map(self._prompt, alike, token_ids)

    def check_length(self, n_tokens: int) -> None:
        limit = self.model.architecture.max_tokens
        if not n_tokens:
            raise InputError("It has no tokens. Give it some text.")
        if limit and n_tokens > limit:
            raise InputError(
                f"It has {n_tokens:,} tokens, but {self.model.name} takes at most {limit:,}. "
                "Shorten it, or use smaller images: nothing is truncated."
            )

    def span(self, prompt: Prompt, name: str) -> list[Positions]:
        """For each part of a span, the tokens that overlap it. A part that is None has none."""
        if prompt.lacks_geometry:
            raise InputError("Spans cannot be placed among this model's visual tokens.")
        encoded = self._tokenize(
            self._expand(prompt.text, prompt.layouts),
            special=self._adds_special(prompt.example, prompt.text),
            offsets=True,
        )
        token_starts, token_stops = np.array(encoded["offset_mapping"]).T
        parts = []
        for characters in locate(self.model, prompt.example, name, prompt.text):
            start, stop = (
                len(self._expand(prompt.text[:end], prompt.layouts)) for end in characters or (0, 0)
            )
            overlaps = (token_starts < stop) & (token_stops > start) & (start < stop)
            parts.append(np.flatnonzero(overlaps))
        return parts

    def process(self, example: Example, text: str, pictures: list[Picture]) -> BatchFeature:
        """The whole processor's output, for the plain path."""
        return self.model.processor(
            text=[text],
            images=[[picture.open() for picture in pictures]],
            add_special_tokens=self._adds_special(example, text),
            return_tensors="pt",
        )

    def pixels(self, image: Image.Image) -> BatchFeature:
        processor = self.model.processor
        options = getattr(processor, "images_kwargs", {})
        try:
            return processor.image_processor([image], return_tensors="pt", **options)
        except ValueError as error:
            raise InputError(
                f"The processor refuses a {image.width}x{image.height} image: {first_line(error)}."
            ) from None

    def decode(self, ids: Iterable[int]) -> str:
        """Running text, without special tokens."""
        return str(self.model.tokenizer.decode(list(ids), skip_special_tokens=True))

    def token_texts(self, ids: Iterable[int]) -> list[str]:
        """Each token's own text. One that is only part of a character shows as U+FFFD."""
        tokenizer = self.model.tokenizer
        # SentencePiece drops the space of a text's first token, so each is decoded after another.
        first = tokenizer.encode("a", add_special_tokens=False)
        sequences = [first, *([*first, int(id)] for id in ids)]
        prefix, *texts = tokenizer.batch_decode(sequences, clean_up_tokenization_spaces=False)
        return [text.removeprefix(prefix) for text in texts]

    def _render(self, example: Example) -> _Rendered:
        model = self.model
        with about(example.title):
            sources = example.images
            if sources and not model.sees:
                raise InputError(
                    f"It has an image, but {model.name} reads only text. "
                    "Use a vision-language model."
                )
            pictures = [self.pictures.get(source) for source in sources]
            text = render(model, example)
            if model.architecture.vision is None:
                return _Rendered(example, text, pictures, [])
            marker = model.processor.image_token
            if text.count(marker) != len(pictures):
                raise InputError(
                    f"Its text has {text.count(marker)} of the model's image marker {marker} for "
                    f"{len(pictures)} images. Remove the marker from the prompt."
                )
            layouts = [self._layout(picture.size) for picture in pictures]
        return _Rendered(example, text, pictures, layouts)

    def _prompt(self, rendered: _Rendered, prompt_ids: list[int]) -> Prompt:
        example = rendered.example
        with about(example.title):
            if rendered.pictures and not rendered.layouts:
                # Only the processor itself knows how many tokens such a model gives an image.
                processed = self.process(example, rendered.text, rendered.pictures)
                prompt_ids = processed["input_ids"][0].tolist()
            ids = np.array([*prompt_ids, *self._reply_ids(example)], dtype=np.int64)
            self.check_length(len(ids))
            visual = []
            if rendered.pictures:
                visual = self._visual_positions(ids[: len(prompt_ids)], rendered.layouts)
        return Prompt(example, rendered.text, ids, rendered.pictures, rendered.layouts, visual)

    def _measure_layout(self, size: tuple[int, int]) -> Layout:
        family = self.model.architecture.vision
        assert family
        blank = Image.new("RGB", size)
        pixels = self.pixels(blank)
        text = self.model.processor.replace_image_token(pixels, image_idx=0)
        return Layout(family.views(self.model.processor, pixels, blank), text)

    def _expand(self, text: str, layouts: list[Layout]) -> str:
        """The text with each image's placeholder replaced by all its tokens."""
        if not layouts:
            return text
        first, *rest = text.split(self.model.processor.image_token)
        pairs = zip(layouts, rest, strict=False)
        return first + "".join(layout.text + following for layout, following in pairs)

    def _adds_special(self, example: Example, text: str) -> bool:
        """As transformers does: a text template is complete, a processor's may leave BOS out."""
        if uses_template(self.model, example) and not self.model.sees:
            return False
        bos = self.model.tokenizer.bos_token
        return not (bos and text.startswith(bos))

    def _tokenize(
        self, text: str | list[str], *, special: bool, offsets: bool = False
    ) -> BatchEncoding:
        return self.model.tokenizer(
            text,
            add_special_tokens=special,
            return_offsets_mapping=offsets,
            return_attention_mask=False,
            verbose=False,
        )

    def _reply_ids(self, example: Example) -> tuple[int, ...]:
        if example.reply is None:
            return ()
        if self.decode(example.reply.token_ids) != example.reply.text:
            raise InputError(
                "Its reply's token ids come from another tokenizer. Give the reply as an "
                "assistant turn in messages instead."
            )
        return example.reply.token_ids

    def _visual_positions(self, ids: np.ndarray, layouts: list[Layout]) -> list[Positions]:
        positions = np.flatnonzero(ids == self.model.architecture.image_token_id)
        ends = np.cumsum([len(layout.boxes) for layout in layouts], dtype=int)
        if layouts and ends[-1] != len(positions):
            raise InputError(
                f"The processor made {len(positions)} visual tokens where this family has "
                f"{ends[-1]}, so their geometry is unknown. Use its stock settings."
            )
        return np.split(positions, ends[:-1])
