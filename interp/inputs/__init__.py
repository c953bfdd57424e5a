"""Reading examples from files, folders, tables and iterables."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import count
from pathlib import Path
from typing import TypeAlias

import pandas as pd
from PIL import Image

from interp.errors import InputError, about
from interp.examples import Example
from interp.images import ImageSource, open_image
from interp.inputs import files
from interp.inputs.rows import Options, to_example
from interp.text import Row

_Item: TypeAlias = Example | Mapping[str, object] | str
"""An example, a dict of its fields and labels, or a prompt."""
_InMemory: TypeAlias = pd.DataFrame | Example | Iterable[_Item]
Inputs: TypeAlias = str | os.PathLike[str] | _InMemory
_N_UNSPOOLED = 256
"""The images of this many examples stay in memory, even with a spool."""


def read_examples(
    source: Inputs,
    *,
    columns: Mapping[str, str] | None = None,
    prompt: str | None = None,
    grid: tuple[int, int] | None = None,
    images: str | os.PathLike[str] | None = None,
    masks: bool = False,
    chat: bool = True,
    spool: Path | None = None,
) -> list[Example]:
    """Examples from a file, a folder, a DataFrame, or an iterable of examples, dicts or prompts.

    `columns` names the column for a field, as in {"prompt": "question"}. `prompt` and `grid`
    (rows, columns) serve rows that have no prompt or no regions of their own. Image paths are
    relative to `images`, or else to the file. `masks` takes COCO's outlines rather than its boxes.
    With `spool`, a folder, a generator's images wait there rather than in memory.
    """
    is_path = isinstance(source, str | os.PathLike)
    base = _image_folder(source, images)
    options = Options(dict(columns or {}), prompt, grid, base, masks, chat)
    spool_files = None if spool is None else (spool / f"{number}.png" for number in count())
    examples: dict[str, Example] = {}
    for index, row in enumerate(_rows(source, options)):
        with about(row.origin):
            example = to_example(row, index, options)
            if example.id in examples:
                first = examples[example.id].origin or "an earlier row"
                raise InputError(f"The id {example.id!r} is also that of {first}. Ids must differ.")
        if not isinstance(source, Sequence):
            free_files = spool_files if len(examples) >= _N_UNSPOOLED else None
            example = example.with_images(partial(_copy_image, free_files))
        examples[example.id] = example
    if not examples:
        raise InputError(f"There are no examples in {source if is_path else 'the input'}.")
    return list(examples.values())


def _image_folder(source: Inputs, images: str | os.PathLike[str] | None) -> Path:
    if images:
        return Path(images)
    if isinstance(source, str | os.PathLike):
        return Path(source).parent
    return Path()


def _rows(source: Inputs, options: Options) -> Iterator[Row]:
    if isinstance(source, str | os.PathLike):
        return files.read_path(Path(source), options)
    return (Row(f"row {index}", item) for index, item in enumerate(_items(source)))


def _items(source: _InMemory) -> Iterable[_Item]:
    if isinstance(source, pd.DataFrame):
        return _table_rows(source)
    if isinstance(source, Example | Mapping):
        return [source]
    return source


def _table_rows(table: pd.DataFrame) -> list[dict[str, object]]:
    """With None for every kind of missing value. An index named "id" counts as a column."""
    if table.columns.has_duplicates:
        raise InputError("The table has two columns of the same name. Rename one.")
    if table.index.name == "id" and "id" not in table:
        table = table.reset_index()
    return table.astype(object).where(table.notna(), None).to_dict("records")


def _copy_image(free_files: Iterator[Path] | None, image: ImageSource) -> ImageSource:
    """A copy in the next free file, or else in memory: a generator may reuse or close its image."""
    if not isinstance(image, Image.Image):
        return image
    copy = open_image(image)
    if free_files is None:
        return copy
    path = next(free_files)
    copy.save(path, compress_level=1)
    return path
