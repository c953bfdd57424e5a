"""Turning examples into prompts, without running the image processor on each image."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from itertools import chain, groupby, islice
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np
from PIL import Image

from interp.encoding.arrival import ArrivalCheck
from interp.encoding.conversations import Conversation
from interp.encoding.pictures import Picture, Pictures
from interp.encoding.prompts import Layout, Positions, Prompt
from interp.encoding.regions import AreaWeights
from interp.encoding.rendering import bidirectional_prefix, chat_template, render_all, uses_template
from interp.encoding.spans import locate
from interp.encoding.tokenizing import token_ids, tokenize
from interp.errors import InputError, about, first_line
from interp.examples import Example
from interp.models.model import Model
from interp.models.views import check_fixed_size, fixed_patches

if TYPE_CHECKING:
    from transformers import BatchFeature

_RENDERED_TOGETHER = 32
"""The turns of more would live long enough to set off Python's full garbage collections."""
_TOKENIZED_TOGETHER = 512
_Item = TypeVar("_Item")
_IMAGE_LEFT_OUT = (
    "The model's chat template leaves out one of its images. Put images in the user's turns."
)


class _Rendered(NamedTuple):
    """A prompt that lacks only its tokens."""

    example: Example
    text: str
    pictures: Sequence[Picture] = ()
    layouts: Sequence[Layout] = ()
    lost_reasoning: Sequence[int] = ()


class Encoder:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.pictures = Pictures()
        self.area_weights = AreaWeights()
        self._arrival = ArrivalCheck(model)
        tokenizer = model.tokenizer
        has_other_use = tokenizer.unk_token_id in (tokenizer.bos_token_id, tokenizer.eos_token_id)
        self._unknown_id = None if has_other_use else tokenizer.unk_token_id
        self._layout = lru_cache(4096)(self._measure_layout)

    def forget_images(self) -> None:
        """For an encoder that lives on while images change."""
        self.pictures = Pictures()
        self.area_weights = AreaWeights()

    def encode(self, example: Example) -> Prompt:
        return next(self.encode_all([example]))

    def encode_all(self, examples: Sequence[Example]) -> Iterator[Prompt]:
        """In order. Errors name their example."""
        few_at_a_time = map(self._render_all, _batches(examples, _RENDERED_TOGETHER))
        batches = _batches(chain.from_iterable(few_at_a_time), _TOKENIZED_TOGETHER)
        batch = next(batches, [])
        ids = self._token_ids(batch)
        # The tokenizer works on the next batch while Python makes the prompts of this one.
        with ThreadPoolExecutor(1) as thread:
            for following in batches:
                following_ids = thread.submit(self._token_ids, following)
                yield from map(self._prompt, batch, ids)
                batch = following
                ids = following_ids.result()
        yield from map(self._prompt, batch, ids)

    def check_length(self, n_tokens: int) -> None:
        limit = self.model.architecture.max_tokens
        if not n_tokens:
            raise InputError("It has no tokens. Give it some text.")
        if limit and n_tokens > limit:
            raise InputError(
                f"It has {n_tokens:,} tokens, but {self.model.name} takes at most {limit:,}. "
                "Shorten it, or shrink images with max_image_tokens: nothing is truncated."
            )

    def check_token_ids(self, ids: Sequence[int]) -> None:
        n_known = self.model.architecture.vocabulary_size
        if unknown := [id for id in ids if not 0 <= id < n_known]:
            raise InputError(f"There is no token {unknown[0]}: {self.model.name} has {n_known:,}.")

    def ends_with_closed_turn(self, prompt: Prompt) -> bool:
        example = prompt.example
        return uses_template(self.model, example) and example.turns[-1]["role"] == "assistant"

    def span(self, prompt: Prompt, name: str) -> list[Positions]:
        """For each part of a span, the tokens that overlap it. A part that is None has none."""
        if prompt.lacks_geometry:
            raise InputError("Spans cannot be placed among this model's visual tokens.")
        if prompt.example.token_ids is not None:
            raise InputError(f"It is given as token_ids, so choose positions, not {name!r}.")
        encoded = tokenize(
            self.model,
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
            positions = np.flatnonzero(overlaps) + prompt.bos_shift
            if characters and not (positions >= 0).any():
                raise InputError(f"A part of the span {name!r} holds no token.")
            parts.append(positions[positions >= 0])
        return parts

    def process(self, example: Example, text: str, pictures: Sequence[Picture]) -> BatchFeature:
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
        family = self.model.architecture.vision
        if family and family.pixel_options:
            options = options | family.pixel_options(processor)
        try:
            return processor.image_processor([image], **options | {"return_tensors": "pt"})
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

    def texts_by_id(self, ids: Iterable[int]) -> dict[int, str]:
        distinct = sorted(set(ids))
        return dict(zip(distinct, self.token_texts(distinct), strict=True))

    def _render_all(self, examples: Sequence[Example]) -> list[_Rendered]:
        model = self.model
        are_ids = [e.token_ids is not None and model.architecture.reads_text for e in examples]
        with_text = [e for e, is_ids in zip(examples, are_ids, strict=True) if not is_ids]
        template = chat_template(model)
        conversations = []
        pictures = []
        for example in with_text:
            with about(example.title):
                conversations.append(Conversation.of(example, template))
                pictures.append(self._pictures(conversations[-1]))
        texts = render_all(model, with_text, conversations)
        rendered = map(self._checked, with_text, conversations, pictures, texts)
        return [
            self._as_ids(example) if is_ids else next(rendered)
            for example, is_ids in zip(examples, are_ids, strict=True)
        ]

    def _as_ids(self, example: Example) -> _Rendered:
        assert example.token_ids is not None
        with about(example.title):
            self._check_prefix_model(example)
            self.check_token_ids(example.token_ids)
        return _Rendered(example, self.model.tokenizer.decode(example.token_ids))

    def _pictures(self, conversation: Conversation) -> list[Picture]:
        model = self.model
        turns = conversation.turns
        sources = [part["image"] for turn in turns for part in turn["content"] if "image" in part]
        if sources and not model.sees:
            raise InputError(
                f"It has an image, but {model.name} reads only text. Use a vision-language model."
            )
        if sources and not hasattr(model.processor, "image_processor"):
            raise InputError(
                f"It has an image, but {model.name} came with a tokenizer alone. Give "
                "load_model a processor."
            )
        if model.sees:
            self._check_n_images(len(sources))
        return [*map(self.pictures.get, sources)]

    def _checked(
        self, example: Example, conversation: Conversation, pictures: list[Picture], text: str
    ) -> _Rendered:
        model = self.model
        with about(example.title):
            self._check_prefix_model(example)
            lost_reasoning = self._arrival.lost_reasoning(example, conversation, text)
            layouts = []
            if model.architecture.vision and hasattr(model.processor, "image_processor"):
                self._check_image_markers(text, len(pictures))
                layouts = [self._layout(picture.size) for picture in pictures]
        return _Rendered(example, text, tuple(pictures), tuple(layouts), tuple(lost_reasoning))

    def _token_ids(self, batch: Sequence[_Rendered]) -> list[list[int]]:
        ids = []
        for special, run in groupby(batch, lambda r: self._adds_special(r.example, r.text)):
            texts = [self._expand(rendered.text, rendered.layouts) for rendered in run]
            ids += token_ids(self.model, texts, special=special)
        return ids

    def _check_prefix_model(self, example: Example) -> None:
        if (
            example.token_ids or example.bos is not None
        ) and self.model.architecture.is_prefix_model:
            raise InputError(
                f"{self.model.name} reads its question both ways, after a BOS token in a place of "
                "its own. Give it text, without token_ids or bos."
            )

    def _check_n_images(self, n_images: int) -> None:
        architecture = self.model.architecture
        if not architecture.reads_text and n_images != 1:
            raise InputError(f"It has {n_images} images, but {self.model.name} reads exactly one.")
        if not n_images and getattr(architecture.decoder.config, "cross_attention_layers", None):
            raise InputError(f"Without an image {self.model.name} skips some blocks. Give it one.")
        if n_images > 1 and architecture.vision and architecture.vision.takes_one_image:
            raise InputError(
                f"{self.model.name} lays out several images in another way than one, which is not "
                "known here. Give each example one image."
            )

    def _check_image_markers(self, text: str, n_images: int) -> None:
        marker = self.model.processor.image_token
        if text.count(marker) > n_images:
            raise InputError(
                f"Its text has {text.count(marker)} of the model's image marker {marker} for "
                f"{n_images} images. Remove the marker from the prompt."
            )
        if text.count(marker) < n_images:
            raise InputError(_IMAGE_LEFT_OUT)

    def _prompt(self, rendered: _Rendered, text_ids: list[int]) -> Prompt:
        example = rendered.example
        with about(example.title):
            if example.token_ids is not None:
                text_ids = list(example.token_ids)
            elif rendered.pictures and not rendered.layouts:
                text_ids = self._processed_ids(rendered)
            elif not self.model.architecture.is_encoder:  # those were trained with [UNK]
                self.check_known(rendered.text, text_ids)
            prompt_ids = self._with_bos(text_ids, example.bos)
            all_ids = [*prompt_ids, *self._reply_ids(example)] if example.reply else prompt_ids
            ids = np.fromiter(all_ids, np.int64, len(all_ids))
            self.check_length(len(ids))
            visual = []
            if rendered.pictures:
                visual = self._visual_positions(ids[: len(prompt_ids)], rendered.layouts)
                self._check_image_tokens(visual, len(rendered.pictures))
        return Prompt(
            example,
            rendered.text,
            ids,
            rendered.pictures,
            rendered.layouts,
            tuple(visual),
            bos_shift=len(prompt_ids) - len(text_ids),
            lost_reasoning=rendered.lost_reasoning,
            n_bidirectional=self._n_bidirectional(rendered, len(ids)),
        )

    def _n_bidirectional(self, rendered: _Rendered, n_tokens: int) -> int:
        architecture = self.model.architecture
        if not architecture.is_prefix_model:
            return n_tokens if architecture.looks_both_ways else 0
        prefix = bidirectional_prefix(self.model, Conversation.of(rendered.example, ""))
        expanded = self._expand(prefix, rendered.layouts)
        return len(tokenize(self.model, expanded, special=False).input_ids)

    def _processed_ids(self, rendered: _Rendered) -> list[int]:
        """Only the processor itself knows how many tokens an unknown family gives an image."""
        marker = getattr(self.model.processor, "image_token", None)
        if isinstance(marker, str) and 0 < rendered.text.count(marker) < len(rendered.pictures):
            raise InputError(_IMAGE_LEFT_OUT)
        try:
            processed = self.process(rendered.example, rendered.text, rendered.pictures)
        except (ValueError, IndexError) as error:
            raise InputError(f"The model's processor refuses it: {first_line(error)}.") from None
        return list(processed["input_ids"][0].tolist())

    def check_known(self, text: str, ids: list[int]) -> None:
        """Some tokenizers have one token for all the text that they have no tokens for."""
        if self._unknown_id is None or self._unknown_id not in ids:
            return
        tokenizer = self.model.tokenizer
        if ids.count(self._unknown_id) > text.count(tokenizer.unk_token):
            raise InputError(
                f"The model's tokenizer turns some of its text into {tokenizer.unk_token}. "
                "Remove the characters that it does not know."
            )

    def _with_bos(self, ids: list[int], wanted: bool | None) -> list[int]:
        bos = self.model.bos_token_id
        if wanted is None or wanted == (ids[:1] == [bos]):
            return ids
        if not wanted:
            return ids[1:]
        if bos is None:
            raise InputError(f"It has bos=True, but {self.model.name} has no BOS token.")
        return [bos, *ids]

    def _check_image_tokens(self, visual: list[Positions], n_images: int) -> None:
        n_tokens = max(map(len, visual)) * len(visual) // n_images
        limit = self.model.recipe.max_image_tokens
        if not n_tokens and self.model.architecture.image_token_id is not None:
            raise InputError(_IMAGE_LEFT_OUT)
        if limit and n_tokens > limit:
            raise InputError(
                f"Its image takes {n_tokens:,} tokens, and this model's processor cannot be held "
                f"to max_image_tokens={limit} on it. Raise that, or crop or shrink the image."
            )

    def _measure_layout(self, size: tuple[int, int]) -> Layout:
        family = self.model.architecture.vision
        assert family
        blank = Image.new("RGB", size)
        pixels = self.pixels(blank)
        text = self.model.processor.replace_image_token(pixels, image_idx=0)
        if family.tower and family.tower.patch_boxes is fixed_patches:
            check_fixed_size(self.model.config, pixels)
        views = family.views(self.model.processor, pixels, blank)
        return Layout(views, text, tuple(pixels["pixel_values"].shape))

    def _expand(self, text: str, layouts: Sequence[Layout]) -> str:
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
        if self.model.architecture.is_prefix_model:
            return False
        bos = self.model.tokenizer.bos_token
        return not (bos and text.startswith(bos))

    def _reply_ids(self, example: Example) -> tuple[int, ...]:
        if example.reply is None:
            return ()
        if self.decode(example.reply.token_ids) != example.reply.text:
            raise InputError(
                "Its reply's token ids come from another tokenizer. Give the reply as an "
                "assistant turn in messages instead."
            )
        return example.reply.token_ids

    def _visual_positions(self, ids: np.ndarray, layouts: Sequence[Layout]) -> list[Positions]:
        positions = np.flatnonzero(ids == self.model.architecture.image_token_id)
        if not layouts:
            return [positions]
        shows_image = np.concatenate([layout.shows_image for layout in layouts])
        if len(shows_image) != len(positions):
            raise InputError(
                f"The processor made {len(positions)} visual tokens where this family has "
                f"{len(shows_image)}, so their geometry is unknown. Use its stock settings."
            )
        ends = np.cumsum([len(layout.boxes) for layout in layouts])
        return np.split(positions[shows_image], ends[:-1])


def _batches(items: Iterable[_Item], size: int) -> Iterator[list[_Item]]:
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch
