"""Telling one kind of input file from another, and reading the simple kinds."""

import io
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from interp.errors import InputError
from interp.images import IMAGE_SUFFIXES
from interp.inputs import arrow
from interp.inputs.cells import with_integers_restored
from interp.inputs.coco import is_coco, read_coco
from interp.inputs.delimited import read_delimited
from interp.inputs.folders import users_files
from interp.inputs.options import Options
from interp.mazes import image_study
from interp.mazes.task.maze import looks_like_mazes, read_mazes
from interp.text import Row, read_json_lines, read_text

_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".parquet", ".pq", ".arrow", ".feather")
DATA_SUFFIXES = (*_TABLE_SUFFIXES, *IMAGE_SUFFIXES, ".json", ".txt", ".xlsx", ".xls", ".gz")
"""A name that ends in one of these means a file, whether or not it can be read."""


def read_path(path: Path, options: Options) -> Iterable[Row]:
    """The rows of a folder, or of a file of the kind that its suffix names."""
    suffix = path.suffix.lower()
    if path.is_dir():
        return _read_folder(path, options)
    if not path.exists():
        raise InputError(
            f"{path} does not exist. Give a file or a folder, prompts in a list, or the name of a "
            "data set on the hub with its split."
        )
    if suffix in (".csv", ".tsv"):
        return with_integers_restored(read_delimited(path, options))
    if suffix in (".jsonl", ".ndjson"):
        return with_integers_restored(read_json_lines(path))
    if suffix in (".parquet", ".pq"):
        return arrow.read_parquet(path)
    if suffix in (".arrow", ".feather"):
        return arrow.read_arrow(path)
    if suffix == ".json":
        return _read_json(path, options)
    if suffix in (".txt", ""):
        return _read_lines(path)
    if suffix in IMAGE_SUFFIXES:
        return [Row(path.name, {"id": path.name, "image": path.absolute()})]
    raise InputError(
        f"Cannot read {suffix} files. Save {path.name} as CSV (UTF-8), TSV, JSON Lines, Parquet "
        "or text."
    )


def _read_json(path: Path, options: Options) -> Iterable[Row]:
    """COCO annotations, a list of rows, one row, or JSON Lines under the wrong suffix."""
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":
            return with_integers_restored(read_json_lines(path))
        raise InputError(f"{path} is not JSON: {error}.") from None
    if is_coco(content):
        return read_coco(path, content, options)
    items = content if isinstance(content, list) else [content]
    rows = (Row(f"{path.name} item {number}", item) for number, item in enumerate(items, 1))
    return with_integers_restored(rows)


def _read_lines(path: Path) -> Iterable[Row]:
    """Typed mazes, or else a prompt on each line."""
    text = read_text(path)
    if looks_like_mazes(text):
        return _read_mazes(path)
    prompts = (line.rstrip() for line in io.StringIO(text))
    return (
        Row(f"{path.name} line {number}", prompt)
        for number, prompt in enumerate(prompts, 1)
        if prompt
    )


def _read_mazes(path: Path) -> Iterable[Row]:
    return (Row(path.name, example) for example in image_study.examples(read_mazes(path)))


def _read_folder(folder: Path, options: Options) -> Iterator[Row]:
    """Every image below the folder, labelled with its subfolder. Or else its typed mazes."""
    files = users_files(folder)
    images = [path for path in files if path.suffix.lower() in IMAGE_SUFFIXES]
    tables = [path for path in files if path.suffix.lower() in (*_TABLE_SUFFIXES, ".json")]
    remedy = "Name the file itself, or give --split to read the folder as a data set."
    if images:
        if metadata := [path for path in tables if path.stem == "metadata"]:
            options.warn_once(f"Only the images in {folder} are read, not {metadata[0]}. {remedy}")
        yield from (_image_row(folder, path) for path in images)
        return
    texts = [folder / path for path in files if path.suffix.lower() == ".txt"]
    mazes = [path for path in texts if looks_like_mazes(read_text(path))]
    if tables and not mazes:
        raise InputError(f"{folder} has no images, but it has {tables[0]}. {remedy}")
    for path in mazes:
        yield from _read_mazes(path)


def _image_row(folder: Path, path: Path) -> Row:
    content = {"id": path.as_posix(), "image": folder.absolute() / path}
    if path.parent.name:
        content["folder"] = path.parent.as_posix()
    return Row(str(path), content)
