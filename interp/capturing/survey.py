"""Checking every example before the model runs, and noting what a cache will say about each."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import fields
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from caches import Block, digest
from interp.cache.records import AttendedRecord, ImageRecord, Record, StackKeys
from interp.capturing.groups import group_of, pixels_hash, stored_messages, with_prefill
from interp.capturing.jobs import Job, Selection, make_job
from interp.encoding.encoder import Encoder
from interp.encoding.pictures import Picture
from interp.encoding.prompts import Positions, Prompt
from interp.encoding.regions import regions_of
from interp.encoding.rendering import rendering_of
from interp.encoding.token_labels import row_labels
from interp.errors import about
from interp.examples import Example, Turn
from interp.images import preview
from interp.layers import StackName
from interp.rows.info import as_tensors
from interp.rows.pooling import Pooling
from interp.rows.regions import packed_masks
from interp.rows.spec import Rendering
from interp.text import Json
from interp.tracing.requests import Request, make_requests

CONTENT_PARTS = ("prompt", "pixels", "edits")
"""What the short hashes in a record's `content` are of."""
_KEPT_TOKENS = 2**24
_JOB_TOKENS = 100
"""A job takes the memory of this many tokens besides its own."""
_NO_KEYS = StackKeys(None, None)
_OF_NOTHING = digest()


class Entry(NamedTuple):
    """One distinct set of rows to store, and an example that gives it."""

    example: Example
    stack: StackName
    n_rows: int
    n_tokens: int
    n_keys: int
    """Of a stored row of its patterns."""
    beginning: tuple[str, ...]
    """Examples that begin alike sort together by this, so windows and workers keep prefixes."""


class Survey:
    def __init__(
        self, encoder: Encoder, selection: Selection, stacks: Collection[StackName]
    ) -> None:
        self.records: list[Record] = []
        self.entries: dict[str, Entry] = {}
        self.jobs: dict[str, Job] = {}
        """The first ones, so that all but a very large run tokenize once."""
        self.region_blocks: dict[str, Block] = {}
        """Each distinct set of boxes, of area weights, and of attention's keys."""
        self.pictures: dict[str, Picture] = {}
        self.token_ids: set[int] = set()
        """Those that are stored as rows of their own, or as keys."""
        self.first_prompt: Prompt | None = None
        self.n_chosen: set[int] = set()
        """How many tokens examples have among those that are chosen."""
        self.last_chosen: Counter[int] = Counter()
        """How many examples' chosen tokens end with each token id."""
        self.data_names: dict[str | None, None] = {}
        self.n_without_reasoning = 0
        self.most_image_tokens = 0
        self.stacks = stacks
        self._encoder = encoder
        self._selection = selection
        self._renderings: set[Rendering] = set()
        self._weights_keys: dict[Pooling, str] = {}
        self._n_tokens = 0

    @property
    def rendering(self) -> Rendering:
        """What the renderings of all the examples have in common."""
        shared = {}
        for field in fields(Rendering):
            values = {getattr(rendering, field.name) for rendering in self._renderings}
            shared[field.name] = values.pop() if len(values) == 1 else None
        return Rendering(**shared)

    def annotation_needs(self) -> dict[str, frozenset[str]]:
        """The entries that need no model: boxes, weights and previews."""
        needs = {key: frozenset(block.tensors) for key, block in self.region_blocks.items()}
        return needs | dict.fromkeys(self.pictures, frozenset(["jpeg"]))

    def annotations(self, keys: Collection[str]) -> Iterator[Block]:
        for key in keys:
            if key in self.region_blocks:
                yield self.region_blocks[key]
            else:
                yield preview_block(self.pictures[key])

    def add(self, request: Request) -> None:
        prompt = request.prompt
        example = prompt.example
        turns = example.turns
        beginning = _texts_and_pictures(prompt, turns)
        jobs = {}
        keys = {"decoder": _NO_KEYS, "tower": _NO_KEYS}
        for stack in self.stacks:
            jobs[stack] = make_job(self._encoder, self._selection, request, stack)
            keys[stack] = self._add_entry(jobs[stack], beginning)
        decoder = keys["decoder"]
        tower = keys["tower"]
        for picture in prompt.pictures:
            self.pictures[picture.digest] = picture
        self._renderings.add(rendering_of(self._encoder.model, prompt, turns))
        self._count(request)
        messages = stored_messages(prompt, turns)
        group = group_of(prompt, messages)
        record = Record(
            id=example.id,
            group=group,
            labels=example.labels,
            region_labels=example.region_labels,
            messages=with_prefill(messages, example),
            reply=example.reply,
            content=_content(request),
            token_labels=self._token_labels(request),
            images=[_image_record(prompt, index) for index in range(len(prompt.pictures))] or (),
            regions=None if example.regions is None else self._add_boxes(prompt),
            rows=decoder.rows,
            weights=decoder.weights,
            patches=tower.rows,
            patch_weights=tower.weights,
            attended=self._add_attended(jobs["decoder"]) if "decoder" in jobs else None,
        )
        self.records.append(record)

    def _count(self, request: Request) -> None:
        prompt = request.prompt
        self.first_prompt = self.first_prompt or prompt
        self.data_names[prompt.example.data_name] = None
        self.n_chosen.add(len(request.positions))
        self.last_chosen[int(prompt.ids[request.positions[-1]])] += 1
        self.n_without_reasoning += bool(prompt.lost_reasoning)
        for positions in prompt.visual:
            self.most_image_tokens = max(self.most_image_tokens, len(positions))

    def _token_labels(self, request: Request) -> dict[str, list[Json]]:
        prompt = request.prompt
        if not prompt.example.token_labels:
            return {}
        selection = self._selection
        with about(prompt.example.title):
            return row_labels(
                self._encoder,
                prompt,
                request.positions,
                tokens=selection.tokens,
                pool=selection.pool,
            )

    def _add_entry(self, job: Job, beginning: tuple[str, ...]) -> StackKeys:
        request = job.request
        prompt = request.prompt
        stack = job.stack
        if job.key not in self.entries:
            self.entries[job.key] = Entry(
                prompt.example, stack, job.n_rows, len(prompt.ids), job.n_keys, beginning
            )
            self._n_tokens += len(prompt.ids) + _JOB_TOKENS
            if self._n_tokens <= _KEPT_TOKENS:
                self.jobs[job.key] = job
            if stack == "decoder" and not job.pooled:
                self.token_ids.update(prompt.ids[request.positions].tolist())
            elif stack == "decoder" and self._selection.pool == "last":
                self.token_ids.add(int(prompt.ids[request.positions[-1]]))
        has_weights = prompt.example.regions is not None and not job.pooled
        return StackKeys(job.key, self._add_weights(job) if has_weights else None)

    def _add_weights(self, job: Job) -> str | None:
        prompt = job.request.prompt
        with about(prompt.example.title):
            rows = job.stored_rows(self._encoder.model)
            pooling = self._encoder.area_weights.pooling(prompt, rows)
        if pooling is None:
            return None
        if pooling not in self._weights_keys:
            terms = {"region": pooling.target, "row": pooling.source, "weight": pooling.weight}
            shapes = regions_of(prompt).shapes
            if shapes.ndim == 3:  # a box's area follows from its corners, but a mask's does not
                terms["area"] = (shapes > 0).sum((1, 2)).float()[pooling.target]
            self._weights_keys[pooling] = self._add_block("weights", **terms)
        return self._weights_keys[pooling]

    def _add_attended(self, job: Job) -> AttendedRecord | None:
        if job.attended is None:
            return None
        tokens = as_tensors([job.attended.tokens])
        del tokens["position"]
        tokens["even"] = job.even_pattern()
        self.token_ids.update(job.attended.tokens.token_id.tolist())
        coverage = None
        if job.attended.coverage is not None:
            terms = Pooling.from_matrix(job.attended.coverage)
            coverage = self._add_block(
                "weights", region=terms.target, row=terms.source, weight=terms.weight
            )
        spans = {name: _stretches(positions) for name, positions in job.attended.spans.items()}
        return AttendedRecord(
            tokens=self._add_block("keys", **tokens), coverage=coverage, spans=spans
        )

    def _add_boxes(self, prompt: Prompt) -> str:
        with about(prompt.example.title):
            return self._add_block("regions", **region_tensors(prompt))

    def _add_block(self, kind: str, **tensors: Tensor) -> str:
        key = digest(kind, *tensors.values())
        n_rows = len(next(iter(tensors.values())))
        self.region_blocks.setdefault(key, Block(kind, [key], [n_rows], tensors))
        return key


def survey_examples(
    encoder: Encoder,
    selection: Selection,
    stacks: Collection[StackName],
    examples: Sequence[Example],
    *,
    progress: bool,
) -> Survey:
    if encoder.model.sees:
        encoder.pictures.decode_all(source for example in examples for source in example.images)
    survey = Survey(encoder, selection, stacks)
    requests = make_requests(encoder, examples, tokens=selection.tokens, edits=selection.edits)
    bar = tqdm(requests, "Checking", len(examples), disable=not progress, delay=2, leave=False)
    for request in bar:
        survey.add(request)
    return survey


def preview_block(picture: Picture) -> Block:
    jpeg = bytearray(preview(picture.open()))
    tensors = {"jpeg": torch.frombuffer(jpeg, dtype=torch.uint8)}
    return Block("pictures", [picture.digest], [len(jpeg)], tensors)


def region_tensors(prompt: Prompt) -> dict[str, Tensor]:
    regions = regions_of(prompt)
    tensors = {"box": torch.tensor(regions.info.box), "image": torch.tensor(regions.info.image)}
    if regions.shapes.ndim == 3:
        tensors["mask"] = packed_masks(regions.shapes, tensors["box"])
    return tensors


def _stretches(positions: Positions) -> list[list[int]]:
    runs = np.split(positions, np.flatnonzero(np.diff(positions) > 1) + 1)
    return [[int(run[0]), int(run[-1]) + 1] for run in runs]


def _texts_and_pictures(prompt: Prompt, turns: Sequence[Turn]) -> tuple[str, ...]:
    if prompt.example.token_ids is not None:
        return (prompt.text,)
    digests = (picture.digest for picture in prompt.pictures)
    parts = [part for turn in turns for part in turn["content"]]
    return tuple([part["text"] if part["type"] == "text" else next(digests) for part in parts])


def _content(request: Request) -> str:
    """In the order of CONTENT_PARTS."""
    prompt = request.prompt
    of_prompt = digest(prompt.ids if prompt.example.reply else prompt.text.encode())
    of_pixels = pixels_hash(prompt) if prompt.pictures else _OF_NOTHING
    edits = [(placed.edit.effect, placed.positions.tolist()) for placed in request.edits]
    of_edits = digest(*edits) if edits else _OF_NOTHING
    return f"{of_prompt[:8]} {of_pixels[:8]} {of_edits[:8]}"


def _image_record(prompt: Prompt, index: int) -> ImageRecord:
    picture = prompt.pictures[index]
    views = prompt.layouts[index].views if prompt.layouts else []
    tiles = [view.box for view in views if not view.thumbnail]
    return ImageRecord(key=picture.digest, size=picture.size, tiles=tiles)
