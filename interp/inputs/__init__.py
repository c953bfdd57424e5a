"""Reading examples from files, folders, tables and iterables."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd
from PIL import Image

from interp.errors import InputError, about
from interp.examples import Example
from interp.images import ImageSource, open_image
from interp.inputs import files
from interp.inputs.rows import Options, Row, to_example

Inputs: TypeAlias = str | os.PathLike[str] | pd.DataFrame | Example | Iterable[Any]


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
    base = Path(images) if images else Path(source).parent if is_path else Path()  # type: ignore[arg-type]
    options = Options(dict(columns or {}), prompt, grid, base, masks, chat)
    rows = files.read_path(Path(source), options) if is_path else _rows(source)  # type: ignore[arg-type]
    found: dict[str, Example] = {}
    names = count()

    def spooled(image: ImageSource) -> ImageSource:
        if not isinstance(image, Image.Image):
            return image
        if spool is None or len(found) < 256:
            return open_image(image)  # a copy: a generator may reuse or close its image
        open_image(image).save(path := spool / f"{next(names)}.png", compress_level=1)
        return path

    for index, (origin, row) in enumerate(rows):
        with about(origin):
            example = to_example(row, index, origin, options)
            if example.id in found:
                first = found[example.id].origin or "an earlier row"
                raise InputError(f"The id {example.id!r} is also that of {first}. Ids must differ.")
        found[example.id] = (
            example if isinstance(source, Sequence) else example.with_images(spooled)
        )
    if not found:
        raise InputError(f"There are no examples in {source if is_path else 'the input'}.")
    return list(found.values())


def _rows(source: Any) -> Iterator[Row]:
    if isinstance(source, pd.DataFrame):
        if source.columns.has_duplicates:
            raise InputError("The table has two columns of the same name. Rename one.")
        table = source.reset_index() if source.index.name == "id" and "id" not in source else source
        source = table.astype(object).where(table.notna(), None).to_dict("records")
    if isinstance(source, Example | Mapping):
        source = [source]
    return ((f"row {index}", row) for index, row in enumerate(source))
