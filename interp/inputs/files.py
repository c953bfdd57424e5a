"""Telling one kind of input file from another, and reading the simple kinds."""

import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from interp.errors import InputError
from interp.inputs.coco import read_coco
from interp.inputs.delimited import read_delimited
from interp.inputs.rows import Options, Row
from interp.mazes import image_study
from interp.mazes.task.maze import looks_like_mazes, read_mazes
from interp.text import read_json_lines, read_text

_IMAGES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif", ".heic")


def read_path(path: Path, options: Options) -> Iterator[Row]:
    suffix = path.suffix.lower()
    if path.is_dir():
        return _folder(path)
    if not path.exists():
        raise InputError(f"{path} does not exist. Give a file or a folder of images.")
    if suffix in (".csv", ".tsv"):
        return read_delimited(path, options)
    if suffix in (".jsonl", ".ndjson"):
        return read_json_lines(path)
    if suffix == ".json":
        return _json(path, options)
    if suffix in (".txt", ""):
        return _lines(path)
    if suffix in _IMAGES:
        return iter([(path.name, {"id": path.name, "image": path.absolute()})])
    raise InputError(
        f"Cannot read {suffix} files. Save {path.name} as CSV (UTF-8), TSV, JSON Lines or text."
    )


def _json(path: Path, options: Options) -> Iterator[Row]:
    try:
        content: Any = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":
            return read_json_lines(path)
        raise InputError(f"{path} is not JSON: {error}.") from None
    if isinstance(content, dict) and "images" in content and "annotations" in content:
        return read_coco(path, content, options)
    items = content if isinstance(content, list) else [content]
    return ((f"{path.name} item {number}", item) for number, item in enumerate(items, 1))


def _lines(path: Path) -> Iterator[Row]:
    text = read_text(path)
    if looks_like_mazes(text):
        return ((path.name, e) for e in image_study.examples(read_mazes(path)))
    lines = enumerate((line.rstrip() for line in io.StringIO(text)), 1)
    return ((f"{path.name} line {number}", line) for number, line in lines if line)


def _folder(folder: Path) -> Iterator[Row]:
    """Every image below the folder, labelled with its subfolder. Or else its typed mazes."""
    found = [path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file()]
    found = [path for path in found if not any(part.startswith(".") for part in path.parts)]
    images = [path for path in found if path.suffix.lower() in _IMAGES]
    for path in images:
        label = {"folder": path.parent.as_posix()} if path.parent.name else {}
        yield str(path), {"id": path.as_posix(), "image": folder.absolute() / path, **label}
    for path in () if images else found:
        if path.suffix.lower() == ".txt" and looks_like_mazes(read_text(folder / path)):
            yield from _lines(folder / path)
