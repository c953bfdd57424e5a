"""Reading examples from files, folders, tables, data sets and iterables."""

import datetime
import heapq
import os
import random
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import NamedTuple, TypeAlias

import pandas as pd
from PIL import Image

from interp.arguments import (
    COUNT,
    INPUTS,
    NAMES,
    PATH,
    SWITCH,
    TEXT,
    WHOLE,
    checked,
    dict_of,
    list_of,
    of_class,
)
from interp.errors import InputError, about, listed
from interp.examples import Example
from interp.examples.values import as_date
from interp.images import ImageSource, is_embedded, open_image
from interp.inputs.fields import FIELDS
from interp.inputs.hub import Subset
from interp.inputs.options import Options
from interp.inputs.rows import to_example
from interp.inputs.sources import Source, open_sources
from interp.inputs.templates import parse_template
from interp.text import Row

_Path: TypeAlias = str | os.PathLike[str]
_Item: TypeAlias = Example | Mapping[str, object] | _Path
"""An example, a dict of its fields and labels, a prompt, or a file."""
Inputs: TypeAlias = _Item | pd.DataFrame | Iterable[_Item]
_N_UNSPOOLED = 256
"""This many images stay in memory, even with a spool."""


class _SourceRow(NamedTuple):
    source: Source
    number: int
    """Within its source, from 0."""
    row: Row


class _Read(NamedTuple):
    source: Source
    origin: str
    example: Example


@checked(
    source=INPUTS,
    columns=dict_of(TEXT | WHOLE, 'a dict such as {"prompt": "question"}'),
    label_columns=NAMES,
    template=TEXT,
    prompt=TEXT,
    grid=list_of(COUNT, "(rows, columns)", n=2),
    images=PATH,
    masks=SWITCH,
    chat=SWITCH,
    bos=SWITCH,
    date=TEXT | of_class("date", "a date"),
    prefill=TEXT,
    data_name=TEXT,
    limit=COUNT,
    sample=COUNT,
    split=TEXT,
    config=TEXT,
    revision=TEXT,
    spool=PATH,
)
def read_examples(
    source: Inputs,
    *,
    columns: Mapping[str, str] | None = None,
    label_columns: Sequence[str] = (),
    template: str | None = None,
    prompt: str | None = None,
    grid: tuple[int, int] | None = None,
    images: _Path | None = None,
    masks: bool = False,
    chat: bool = True,
    thinking: bool = False,
    bos: bool | None = None,
    date: str | datetime.date | None = None,
    prefill: str | None = None,
    data_name: str | None = None,
    limit: int | None = None,
    sample: int | None = None,
    seed: int = 0,
    split: str | None = None,
    config: str | None = None,
    revision: str | None = None,
    spool: Path | None = None,
) -> list[Example]:
    """Examples from a `source`: files, a folder, a table, a data set, or rows or prompts.

    `columns` names the column for a field, as in {"prompt": "question"}, and `label_columns` those
    that are only labels. `template`, as in "Where is {name}?", makes the prompt, with a span for
    each column. `prompt`, `grid` (rows, columns), `chat`, `thinking`, `bos`, `date` and `prefill`
    serve rows that lack their own. Image paths are relative to `images`, or else to the file.
    `masks` takes COCO's outlines rather than its boxes. `limit` keeps the first rows, and `sample`
    that many drawn by `seed`. With `split`, the source is a data set on the hub or in a folder,
    with its `config` and `revision`. `data_name` is what figures call the data, by default the
    file. With `spool`, a folder, a generator's images wait there rather than in memory.
    """
    if template is not None and prompt is not None:
        raise InputError("Give a template or a prompt, not both.")
    if limit is not None and sample is not None:
        raise InputError("Give limit, for the first rows, or sample, for random ones, not both.")
    options = Options(
        columns=_columns(columns or {}),
        label_columns=[label_columns] if isinstance(label_columns, str) else label_columns,
        template=None if template is None else parse_template(template),
        prompt=prompt,
        grid=None if grid is None else (grid[0], grid[1]),
        base=Path(),
        masks=masks,
        chat=chat,
        thinking=thinking,
        bos=bos,
        date=None if date is None else as_date("date", date),
        prefill=prefill,
        data_name=data_name,
    )
    subset = Subset(split, config, revision)
    read = partial(_read, _spool_files(_folder("spool", spool)))

    sources = open_sources(source, options, subset, images=_folder("images", images))
    rows = (_SourceRow(s, number, row) for s in sources for number, row in enumerate(s.rows))
    chosen = _sample(rows, read, sample, seed) if sample else list(map(read, islice(rows, limit)))
    if not chosen:
        where = source if isinstance(source, str | os.PathLike) else "the input"
        raise InputError(f"There are no examples in {where}.")
    _check_ids(chosen)
    if prompt and all(item.example.prompt != prompt for item in chosen):
        raise InputError(
            "Every row has text of its own, so prompt would not reach the model. To put it "
            "around that text, use a template such as 'Translate: {prompt}'."
        )
    if unread := {source.name for source in sources} - {item.source.name for item in chosen}:
        warnings.warn(f"No example comes from {listed(sorted(map(str, unread)))}.", stacklevel=2)
    return [item.example for item in chosen]


def _columns(columns: Mapping[str, str]) -> dict[str, str]:
    if unknown := columns.keys() - set(FIELDS):
        raise InputError(
            f"There is no field {listed(unknown)} to name in columns. There are "
            f"{listed(FIELDS, len(FIELDS))}."
        )
    return {field: str(column) for field, column in columns.items()}


def _folder(name: str, path: _Path | None) -> Path | None:
    folder = None if path is None else Path(path).expanduser()
    if folder and not folder.is_dir():
        raise InputError(f"{name} must be a folder that exists, not {str(path)!r}.")
    return folder


def _read(spool_files: Iterator[Path | None], item: _SourceRow) -> _Read:
    source, number, row = item
    with about(row.origin):
        example = to_example(row, number, source.options)
        if source.is_stream:
            example = example.with_images(partial(_copy_image, spool_files))
    if source.name:
        example = _with_file(example, source.name)
    return _Read(source, row.origin, example)


def _with_file(example: Example, name: str) -> Example:
    """Labelled with its file, whose name also keeps its id apart from those in other files."""
    label = "input_file" if "file" in example.labels else "file"
    id = name if example.id == Path(name).name else f"{name}/{example.id}"
    return replace(example, id=id, labels={**example.labels, label: name})


def _sample(
    rows: Iterable[_SourceRow], read: Callable[[_SourceRow], _Read], n_wanted: int, seed: int
) -> list[_Read]:
    """The rows with the highest random draws, in their order. It holds no others in memory."""
    rng = random.Random(seed)
    highest: list[tuple[float, int, _Read]] = []
    for position, row in enumerate(rows):
        draw = rng.random()
        if len(highest) < n_wanted:
            heapq.heappush(highest, (draw, position, read(row)))
        elif draw > highest[0][0]:
            heapq.heapreplace(highest, (draw, position, read(row)))
    if 0 < len(highest) < n_wanted:
        message = f"A sample of {n_wanted} was asked for, but there are only {len(highest)} rows."
        warnings.warn(message, stacklevel=3)
    by_position = {position: item for _, position, item in highest}
    return [by_position[position] for position in sorted(by_position)]


def _check_ids(chosen: Iterable[_Read]) -> None:
    origins: dict[str, str] = {}
    for _, origin, example in chosen:
        if example.id in origins:
            raise InputError(
                f"{origin}: The id {example.id!r} is also that of {origins[example.id]}. Ids must "
                "differ. To number the rows instead, give --label-columns id."
            )
        origins[example.id] = origin


def _spool_files(spool: Path | None) -> Iterator[Path | None]:
    """Where each next image waits. None is in memory."""
    for number in count():
        yield spool / f"{number}.png" if spool and number >= _N_UNSPOOLED else None


def _copy_image(spool_files: Iterator[Path | None], image: ImageSource) -> ImageSource:
    """A copy in the next free file, or else in memory: a generator may reuse or close its image."""
    if not isinstance(image, Image.Image) or is_embedded(image):
        return image
    copy = open_image(image)
    path = next(spool_files)
    if path is None:
        return copy
    copy.save(path, compress_level=1)
    return path
