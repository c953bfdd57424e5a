"""Telling files from prompts, and what a user gave as sources of rows."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path

import pandas as pd
import pyarrow as pa

from interp.errors import InputError
from interp.examples import Example
from interp.inputs import arrow, files, hub
from interp.inputs.cells import with_integers_restored
from interp.inputs.options import Options
from interp.text import Row, is_file

_LONGEST_PATH = 1024
_HOW_TO_SAY = 'Give a prompt as {"prompt": ...}, and a file or folder as a pathlib.Path.'


@dataclass(frozen=True)
class Source:
    rows: Iterable[Row]
    options: Options
    name: str | None = None
    """Of a file among several."""
    is_stream: bool = False
    """Whether the user's code makes the rows, and so may reuse or close their images."""


def open_sources(
    given: object, options: Options, subset: hub.Subset, *, images: Path | None
) -> list[Source]:
    """Image paths are relative to `images`, or else to each file."""
    if isinstance(given, str | os.PathLike):
        return _file_sources([given], options, subset, images)
    options = replace(options, base=images or Path())
    if hub.is_dataset(given):
        return [Source(hub.dataset_rows(given, subset, "row"), options)]
    if isinstance(given, pd.DataFrame | pa.Table):
        rows = _table_rows(given)
        is_stream = False
    else:
        items = _items(given)
        is_stream = not isinstance(items, Sequence)
        paths, items = _paths_or_items(items)
        if paths:
            return _file_sources(paths, options, subset, images)
        rows = _item_rows(items) if is_stream else with_integers_restored(_item_rows(items))
    if subset.is_given:
        raise InputError("split, config and revision are for a data set, which the source is not.")
    return [Source(rows, options, is_stream=is_stream)]


def _items(given: object) -> Iterable[object]:
    if isinstance(given, Example | Mapping):
        return [given]
    if not isinstance(given, Iterable) or isinstance(given, bytes):
        raise InputError(
            "The source of examples must be a file, a folder, a table, a data set, or a list of "
            f"examples, dicts, prompts or files, not {given!r:.60}."
        )
    return given


def _paths_or_items(
    items: Iterable[object],
) -> tuple[list[str | os.PathLike[str]], Iterable[object]]:
    """The items as paths if they all are, and else none, with the items still to be read."""
    stream = iter(items)
    first = list(islice(stream, 1))
    if not first or not (_names_file(first[0]) or _names_folder(first[0])):
        return [], chain(first, stream)
    everything = [*first, *stream]
    paths = [item for item in everything if isinstance(item, str | os.PathLike)]
    if not all(_names_file(item) or _names_folder(item) for item in everything):
        return [], everything
    if not any(_names_file(path) or "/" in str(path) or os.sep in str(path) for path in paths):
        raise InputError(f"{paths[0]!r} may be a prompt or the folder of that name. {_HOW_TO_SAY}")
    return paths, []


def _could_be_path(text: str) -> bool:
    return len(text) <= _LONGEST_PATH and "\n" not in text


def _names_file(item: object) -> bool:
    if not isinstance(item, str):
        return isinstance(item, os.PathLike)
    if not _could_be_path(item):
        return False
    has_suffix = item.lower().endswith(files.DATA_SUFFIXES) and bool(Path(item).suffix)
    is_sentence = " " in item and not _names_folder(str(Path(item).parent))
    return (has_suffix and not is_sentence) or is_file(item)


def _names_folder(item: object) -> bool:
    """Among prompts this counts for nothing, since a word list may well hold "data" or "docs"."""
    if not isinstance(item, str) or not item.strip("./\\ "):
        return False
    return os.path.isdir(item)  # noqa: PTH112  # Path.is_dir raises for long text


def _item_rows(items: Iterable[object]) -> Iterator[Row]:
    for index, item in enumerate(items):
        if _names_file(item):
            raise InputError(
                f"row {index}: {item!r:.80} names a file, but other items do not. {_HOW_TO_SAY}"
            )
        yield Row(f"row {index}", item)


def _table_rows(table: pd.DataFrame | pa.Table) -> Iterable[Row]:
    """An index named "id" counts as a column."""
    if isinstance(table, pa.Table):
        return arrow.table_rows(table, "row")
    if table.columns.has_duplicates:
        raise InputError("The table has two columns of the same name. Rename one.")
    if table.index.name == "id" and "id" not in table:
        table = table.reset_index()
    narrow = table.select_dtypes("float32").columns  # whose 0.1 would be 0.10000000149011612
    table = table.astype(dict.fromkeys(narrow, str)).astype(dict.fromkeys(narrow, float))
    records = table.astype(object).where(table.notna(), None).to_dict("records")
    return with_integers_restored(Row(f"row {index}", row) for index, row in enumerate(records))


def _file_sources(
    given: Sequence[str | os.PathLike[str]],
    options: Options,
    subset: hub.Subset,
    images: Path | None,
) -> list[Source]:
    paths = [_as_path(name) for name in given]
    if len({path.resolve() for path in paths}) < len(paths):
        raise InputError("The source names one file twice. Name each once.")
    names = [path.name for path in paths]
    if len(set(names)) < len(names):
        names = [path.as_posix() for path in paths]
    sources = []
    for path, name in zip(paths, names, strict=True):
        data_name = options.data_name or path.absolute().name
        own_options = replace(options, base=images or path.parent, data_name=data_name)
        rows = _path_rows(path, own_options, subset)
        sources.append(Source(rows, own_options, name if len(paths) > 1 else None))
    return sources


def _as_path(name: str | os.PathLike[str]) -> Path:
    text = os.fspath(name)
    if "://" in text:
        raise InputError(f"The source {text:.80} is not fetched. Save it, and give its path.")
    has_long_part = any(len(part.encode(errors="replace")) > 255 for part in Path(text).parts)
    if not text or "\0" in text or has_long_part or not _could_be_path(text):
        raise InputError(f"The source {text!r:.60} is no path. Give prompts in a list.")
    return Path(os.path.expanduser(text))  # noqa: PTH111  # Path's raises for "~nobody"


def _path_rows(path: Path, options: Options, subset: hub.Subset) -> Iterable[Row]:
    if hub.is_saved_dataset(path):
        return hub.read_saved(path, subset)
    if not subset.is_given:
        return files.read_path(path, options)
    if path.is_file() or path.suffix.lower() in files.DATA_SUFFIXES:
        raise InputError(f"split, config and revision are for a data set, but {path} is a file.")
    return hub.read_named(path.as_posix(), subset)
