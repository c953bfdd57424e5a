"""Telling one kind of input file from another, and reading the simple kinds."""

import io
import json
from collections.abc import Iterator
from pathlib import Path

from interp.errors import InputError
from interp.inputs.coco import is_coco, read_coco
from interp.inputs.delimited import read_delimited
from interp.inputs.rows import Options
from interp.mazes import image_study
from interp.mazes.task.maze import looks_like_mazes, read_mazes
from interp.text import Row, read_json_lines, read_text

_IMAGE_SUFFIXES = (
    ".png",
    ".jpg",
    ".jpeg",
    ".webp",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".avif",
    ".heic",
)


def read_path(path: Path, options: Options) -> Iterator[Row]:
    """The rows of a folder, or of a file of the kind that its suffix names."""
    suffix = path.suffix.lower()
    if path.is_dir():
        return _read_folder(path)
    if not path.exists():
        raise InputError(f"{path} does not exist. Give a file or a folder of images.")
    if suffix in (".csv", ".tsv"):
        return read_delimited(path, options)
    if suffix in (".jsonl", ".ndjson"):
        return read_json_lines(path)
    if suffix == ".json":
        return _read_json(path, options)
    if suffix in (".txt", ""):
        return _read_lines(path)
    if suffix in _IMAGE_SUFFIXES:
        return iter([Row(path.name, {"id": path.name, "image": path.absolute()})])
    raise InputError(
        f"Cannot read {suffix} files. Save {path.name} as CSV (UTF-8), TSV, JSON Lines or text."
    )


def _read_json(path: Path, options: Options) -> Iterator[Row]:
    """COCO annotations, a list of rows, one row, or JSON Lines under the wrong suffix."""
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":
            return read_json_lines(path)
        raise InputError(f"{path} is not JSON: {error}.") from None
    if is_coco(content):
        return read_coco(path, content, options)
    items = content if isinstance(content, list) else [content]
    return (Row(f"{path.name} item {number}", item) for number, item in enumerate(items, 1))


def _read_lines(path: Path) -> Iterator[Row]:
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


def _read_mazes(path: Path) -> Iterator[Row]:
    return (Row(path.name, example) for example in image_study.examples(read_mazes(path)))


def _read_folder(folder: Path) -> Iterator[Row]:
    """Every image below the folder, labelled with its subfolder. Or else its typed mazes."""
    files = _visible_files(folder)
    images = [path for path in files if path.suffix.lower() in _IMAGE_SUFFIXES]
    if images:
        yield from (_image_row(folder, path) for path in images)
        return
    for path in files:
        if path.suffix.lower() == ".txt" and looks_like_mazes(read_text(folder / path)):
            yield from _read_mazes(folder / path)


def _visible_files(folder: Path) -> list[Path]:
    """Relative to the folder, and without those that a leading dot hides."""
    files = [path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file()]
    return [path for path in files if not any(part.startswith(".") for part in path.parts)]


def _image_row(folder: Path, path: Path) -> Row:
    content = {"id": path.as_posix(), "image": folder.absolute() / path}
    if path.parent.name:
        content["folder"] = path.parent.as_posix()
    return Row(str(path), content)
