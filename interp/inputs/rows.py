"""From one row of any table to an example."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from interp.errors import InputError, listed
from interp.examples import Example
from interp.geometry import LazyMasks, grid_boxes
from interp.images import image_size, open_image
from interp.text import plain_name

Row = tuple[str, Any]
"""Where it stands, for error messages, and its content."""
TEXT_FIELDS = ("id", "group", "prompt", "system", "image")
JSON_FIELDS = ("messages", "regions", "masks", "region_labels", "region_images", "spans", "labels")
CONTENT_FIELDS = ("prompt", "messages", "image")


@dataclass(frozen=True)
class Options:
    columns: dict[str, str]
    prompt: str | None
    grid: tuple[int, int] | None
    base: Path
    masks: bool
    chat: bool

    def __post_init__(self) -> None:
        if unknown := self.columns.keys() - {*TEXT_FIELDS, *JSON_FIELDS}:
            known = listed(TEXT_FIELDS + JSON_FIELDS)
            raise InputError(f"There is no field {listed(unknown)} to name. There are {known}.")

    def fields(self, column: object) -> list[str]:
        """The fields that a column fills, whatever its letter case. With none, it is a label."""
        name = plain_name(column)
        named = [field for field, own in self.columns.items() if plain_name(own) == name]
        by_default = name in TEXT_FIELDS + JSON_FIELDS and name not in self.columns
        return named + [name] * (by_default and not named)


def to_example(row: Any, index: int, origin: str, options: Options) -> Example:
    if isinstance(row, Example):
        example = row
    else:
        fields = _fields({"prompt": row} if isinstance(row, str) else row, options)
        if masks := fields.pop("masks", None):
            paths = [options.base.absolute() / path for path in masks]
            fields["regions"] = LazyMasks(len(paths), partial(_read_masks, paths))
        grid = fields.pop("regions") if isinstance(fields.get("regions"), _Grid) else None
        labelled = fields.pop("region_labels", {}) if "regions" not in fields else None
        example = Example(**{"id": index, **fields}, origin=origin)
        example = example.with_images(partial(_resolve, options.base))
        if labelled is not None and (grid or options.grid or labelled):
            example = _with_grid(example, grid or options.grid, region_labels=labelled)
    if options.grid and example.regions is None:
        example = _with_grid(example, options.grid)
    return example if options.chat else replace(example, chat=False)


class _Grid(tuple[int, int]):
    """Regions written as "4x6": rows and columns over the whole image."""


def _fields(row: Any, options: Options) -> dict[str, Any]:
    if not isinstance(row, Mapping):
        raise InputError(f"Expected an example, a dict of fields or a prompt, not {row!r:.60}.")
    fields: dict[str, Any] = {}
    labels = {}
    for column, value in row.items():
        for field in options.fields(column):
            if field in fields:
                raise InputError(f"Two columns give the {field}. Rename one.")
            fields[field] = value
        # A column that was named as the group, such as a lemma or an author, is still a label.
        if not options.fields(column) or (
            options.fields(column) == ["group"] != [plain_name(column)]
        ):
            known = plain_name(column) in ("split", "condition")
            labels[plain_name(column) if known else str(column)] = value
    if missing := [own for field, own in options.columns.items() if field not in fields]:
        raise InputError(f"There is no column {listed(missing)}. There are {listed(row)}.")
    if not fields.keys() & set(CONTENT_FIELDS):
        raise InputError(
            f"There is no prompt, messages or image among {listed(row)}. Say which column "
            "is which, as in --columns prompt question."
        )
    for name in ("id", "group"):
        if name in fields and fields[name] in (None, ""):
            raise InputError(f"Its {name} is empty. Fill it in, or remove that column.")
    fields = {name: value for name, value in fields.items() if not _is_blank(value)}
    if "labels" in fields and not _is_object(fields["labels"]):
        labels["labels"] = fields.pop("labels")
    fields = {name: _parsed(name, value) for name, value in fields.items()}
    if options.prompt and "messages" not in fields:
        fields.setdefault("prompt", options.prompt)
    return {**fields, "labels": {**labels, **fields.get("labels", {})}}


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _is_object(value: Any) -> bool:
    return isinstance(value, Mapping) or (isinstance(value, str) and value.startswith("{"))


def _parsed(field: str, value: Any) -> Any:
    if field in TEXT_FIELDS:
        whole = isinstance(value, float) and value.is_integer() and field in ("id", "group")
        return str(int(value) if whole else value) if isinstance(value, int | float) else value
    if isinstance(value, str):
        if field == "regions" and (grid := re.fullmatch(r"(\d+) ?[xX] ?(\d+)", value.strip())):
            return _Grid(map(int, grid.groups()))
        try:
            value = json.loads(value)
        except ValueError as error:
            raise InputError(f"Its {field} is not JSON: {error}.") from None
    wanted = Mapping if field in ("region_labels", "spans", "labels") else list | tuple | np.ndarray
    if not isinstance(value, wanted) and field != "regions":
        raise InputError(f"Its {field} must be {'an object' if wanted is Mapping else 'a list'}.")
    return list(value) if field in ("messages", "masks") else value


def _resolve(base: Path, image: Any) -> Any:
    if isinstance(image, Image.Image):
        return image
    path = base / Path(str(image).strip().replace("\\", "/")).expanduser()
    if not path.is_file():
        raise InputError(
            f"The image {path} does not exist. Paths are relative to {base.absolute()}."
        )
    return path


def _with_grid(example: Example, grid: tuple[int, int] | None, **changes: Any) -> Example:
    if grid and len(example.images) != 1:
        raise InputError(f"A grid needs one image, but it has {len(example.images)}.")
    regions = grid and grid_boxes(*grid, box=(0, 0, *image_size(example.images[0])))
    return replace(example, regions=regions, **changes)


def _read_masks(paths: list[Path]) -> list[Any]:
    """A mask is whatever is neither black nor transparent."""
    return [np.asarray(open_image(path, background="black")).any(axis=2) for path in paths]
