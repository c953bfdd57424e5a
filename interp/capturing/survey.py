"""Checking every example before the model runs, and noting what a cache will say about each."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from tqdm.auto import tqdm

from caches import Block, digest
from interp.capturing.jobs import Job, Spec, make_jobs
from interp.encoding import selection
from interp.encoding.prompts import Encoder, Picture
from interp.errors import InputError, about
from interp.examples import Example
from interp.images import preview

_KEPT_TOKENS = 2**19


@dataclass
class Survey:
    records: list[dict[str, Any]] = field(default_factory=list)
    work: dict[str, tuple[Example, int, int]] = field(default_factory=dict)
    """For each distinct entry: an example that gives it, its number of rows, and of tokens."""
    jobs: dict[str, Job] = field(default_factory=dict)
    """The first jobs, so that a small run tokenizes once. A large one does so again, by window."""
    regions: dict[str, tuple[Example, list[str]]] = field(default_factory=dict)
    """For each distinct set of regions and tokens: an example with it, and its entries."""
    pictures: dict[str, Picture] = field(default_factory=dict)

    @property
    def keys(self) -> list[str]:
        """Every entry that the records refer to."""
        return [*self.work, *self.pictures, *(k for _, own in self.regions.values() for k in own)]

    def annotations(self, encoder: Encoder, spec: Spec, stored: set[str]) -> Iterator[Block]:
        """The region and picture entries that are not stored yet."""
        missing = [example for example, keys in self.regions.values() if not stored >= {*keys}]
        for job in make_jobs(encoder, spec, missing):
            blocks = _region_entries(job, None if spec.pool else job.token_rows(encoder, spec))
            yield from (block for block in blocks if block.keys[0] not in stored)
        for key, picture in self.pictures.items():
            if key not in stored:
                jpeg = torch.frombuffer(bytearray(preview(picture.open())), dtype=torch.uint8)
                yield Block("pictures", [key], [len(jpeg)], {"jpeg": jpeg})


def survey(encoder: Encoder, spec: Spec, examples: Sequence[Example], *, progress: bool) -> Survey:
    found, n_tokens = Survey(), 0
    _hash_pictures(encoder, examples)
    jobs = make_jobs(encoder, spec, examples)
    for job in tqdm(jobs, "Checking", len(examples), disable=not progress, delay=2, leave=False):
        prompt, example = job.request.prompt, job.request.prompt.example
        if job.key not in found.work:
            found.work[job.key] = example, job.n_rows, len(prompt.ids)
            if (n_tokens := n_tokens + len(prompt.ids)) <= _KEPT_TOKENS:
                found.jobs[job.key] = job
        found.pictures.update({picture.digest: picture for picture in prompt.pictures})
        content = {
            "prompt": digest(prompt.ids if example.reply else prompt.text.encode()),
            "pixels": digest(*(picture.digest for picture in prompt.pictures)),
            "edits": digest(*((edit.effect, at.tolist()) for edit, at in job.request.edits)),
        }
        turns = _stored_turns(example)
        same = content["pixels"] if prompt.pictures else digest(turns)
        record: dict[str, Any] = {
            "id": example.id,
            "group": same[:16] if example.group is None else example.group,
            "labels": example.labels,
            "region_labels": example.region_labels,
            "messages": turns,
            "reply": example.reply and asdict(example.reply),
            "rows": job.key,
            "content": " ".join(value[:8] for value in content.values()),
        }
        if prompt.pictures:
            record["images"] = [_image_record(job, index) for index in range(len(prompt.pictures))]
        if example.regions is not None:
            with about(example.title):
                record["regions"] = _regions(found, encoder, spec, job)
        found.records.append(record)
    return found


def _hash_pictures(encoder: Encoder, examples: Sequence[Example]) -> None:
    """Decode images side by side. One that fails is reported later, with its example."""

    def attempt(source: Any) -> None:
        with suppress(InputError):
            encoder.picture(source)

    sources = [source for example in examples for source in example.images]
    distinct = {id(s) if isinstance(s, Image.Image) else str(s): s for s in sources}
    with ThreadPoolExecutor(min(torch.get_num_threads(), 8)) as threads:
        list(threads.map(attempt, distinct.values() if encoder.model.sees else ()))


def _stored_turns(example: Example) -> list[dict[str, str]]:
    """The conversation as text. An image leaves its file's name, and none of its path."""

    def text(part: dict[str, Any]) -> str:
        if "text" in part:
            return str(part["text"])
        named = not isinstance(part["image"], Image.Image)
        return f"[image: {Path(part['image']).name}]\n" if named else "[image]\n"

    return [{"role": t["role"], "content": "".join(map(text, t["content"]))} for t in example.turns]


def _image_record(job: Job, index: int) -> dict[str, Any]:
    prompt = job.request.prompt
    views = prompt.layouts[index].views if prompt.layouts else []
    tiles = [view.box for view in views if not view.thumbnail]
    return {
        "key": prompt.pictures[index].digest,
        "size": prompt.pictures[index].size,
        "tiles": tiles,
    }


def _regions(found: Survey, encoder: Encoder, spec: Spec, job: Job) -> list[str]:
    """The keys of the entries for the regions' boxes and, if the rows allow it, their weights."""
    prompt = job.request.prompt
    rows = None if spec.pool else job.token_rows(encoder, spec)
    name = digest(*prompt.regions, *([rows.image, rows.box] if rows else []))
    if name not in found.regions:
        found.regions[name] = (
            prompt.example,
            [block.keys[0] for block in _region_entries(job, rows)],
        )
    return found.regions[name][1]


def _region_entries(job: Job, rows: selection.Rows | None) -> Iterator[Block]:
    boxes = selection.region_rows(job.request.prompt)
    yield _entry("regions", box=boxes.box, image=boxes.image)
    if rows and (weights := selection.region_weights(job.request.prompt, rows)) is not None:
        region, row = weights.nonzero().T
        yield _entry("weights", region=region, row=row, weight=weights[region, row])


def _entry(kind: str, **tensors: torch.Tensor) -> Block:
    copies = {name: tensor.clone().contiguous() for name, tensor in tensors.items()}
    return Block(kind, [digest(kind, *copies.values())], [len(next(iter(copies.values())))], copies)


def changes(old: Sequence[dict[str, Any]], new: Sequence[dict[str, Any]]) -> str | None:
    """What a finished cache would lose if these records replaced its own."""
    now = {record["id"]: record for record in new}
    if gone := [record["id"] for record in old if record["id"] not in now]:
        return f"holds {len(gone)} examples that are not among these, such as {gone[0]!r}"
    changed = [
        (record, now[record["id"]]) for record in old if record["rows"] != now[record["id"]]["rows"]
    ]
    if not changed:
        return None
    before, after = (record["content"].split() for record in changed[0])
    names = [
        n for n, a, b in zip(("prompt", "pixels", "edits"), before, after, strict=True) if a != b
    ]
    return (
        f"holds other versions of {len(changed)} of these examples: {changed[0][0]['id']!r} "
        f"differs in its {' and '.join(names) or 'tokens, spans or pooled regions'}"
    )
