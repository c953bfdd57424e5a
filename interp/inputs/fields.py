"""Which columns of a row fill which fields of an example, and what their cells mean."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from interp.errors import InputError, listed
from interp.examples.messages import is_message
from interp.images import IMAGE_SUFFIXES
from interp.inputs.cells import Cells, as_label, is_blank, loosely_parsed, parsed
from interp.inputs.options import Options
from interp.text import plain_name

_TEXT_FIELDS = ("id", "group", "prompt", "system")
_OBJECT_FIELDS = ("region_labels", "spans", "labels")
_BY_NAME = (
    *_TEXT_FIELDS,
    "image",
    "messages",
    "regions",
    "masks",
    "region_images",
    *_OBJECT_FIELDS,
)
"""A column of one of these names is that field, whatever it holds."""
_SWITCHES = ("chat", "thinking", "bos")
FIELDS = (*_BY_NAME, *_SWITCHES, "images", "prefill", "tools", "token_ids", "token_labels", "date")
CONTENT_FIELDS = ("prompt", "messages", "image", "images")
"""An example needs one of these, or token ids."""
_BUILT_IN_LABELS = ("split", "condition")
"""Analyses look these up by name, so they are stored in lower case."""
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}

Fields = dict[str, Any]
"""A row's values by field. They are the user's, and `Example` checks them."""


class Grid(NamedTuple):
    """Regions written as "4x6": cells over the whole image."""

    n_rows: int
    n_columns: int


def fields_of(column: object, options: Options) -> list[str]:
    """The fields that a column fills by its name alone, whatever its letter case."""
    name = plain_name(column)
    if fields := [field for field, named in options.columns.items() if plain_name(named) == name]:
        return fields
    if name in _BY_NAME and name not in options.columns and name not in options.as_labels:
        return [name]
    return []


def read_fields(row: Cells, options: Options) -> tuple[Fields, Cells]:
    """The fields that a row fills, parsed, and its other cells."""
    _check_named_columns(row, options)
    cells, others = _split(row, options)
    for field in ("id", "group"):
        if field in cells and is_blank(cells[field]):
            raise InputError(f"Its {field} is empty. Fill it in, or remove that column.")
    if not is_blank(cells.get("labels")) and not _is_object(cells["labels"]):
        others["labels"] = cells.pop("labels")  # one ordinary label, which has that name
    if is_conversation(cells.get("prompt")) and "messages" not in cells:
        cells["messages"] = cells.pop("prompt")
    fields = {
        field: _parse(field, cell, options.columns.get(field, field))
        for field, cell in cells.items()
        if not is_blank(cell) or (field == "prefill" and cell)  # a line break begins a reply too
    }
    return fields, others


def is_conversation(cell: object) -> bool:
    return isinstance(cell, list | tuple) and bool(cell) and is_message(cell[0])


def is_picture(cell: object) -> bool:
    """Whether it is an image itself, in PIL or as a data set stores one."""
    if isinstance(cell, dict):
        return bool(cell) and cell.keys() <= {"bytes", "path"} and _is_image_file(cell)
    return isinstance(cell, Image.Image)


def _is_image_file(stored: Mapping[str, object]) -> bool:
    if stored.get("path"):
        return names_image(stored["path"])
    return isinstance(stored.get("bytes"), bytes)


def names_image(cell: object) -> bool:
    text = str(cell).strip().lower()
    return text.endswith(IMAGE_SUFFIXES) or text.startswith("data:image")


def _check_named_columns(row: Cells, options: Options) -> None:
    if named := list(options.columns.values()):
        present = {plain_name(column) for column in row}
        if missing := [column for column in named if plain_name(column) not in present]:
            raise InputError(f"There is no column {listed(missing)}. There are {listed(row)}.")


def _split(row: Cells, options: Options) -> tuple[Cells, Cells]:
    """The cells that fill fields, by field, and the others, by column."""
    cells: Cells = {}
    others: Cells = {}
    for column, cell in row.items():
        name = plain_name(column)
        fields = fields_of(column, options)
        if not fields and (fields := _fields_by_value(name, as_label(cell), options)):
            cell = as_label(cell)
        for field in fields:
            if not is_blank(cells.get(field)):
                raise InputError(f"Two columns give the {field}. Rename one.")
            cells[field] = cell
        # A column that was named as the group, such as a lemma or an author, is still a label.
        is_named_group = fields == ["group"] and name != "group"
        if is_named_group or not fields:
            others[name if name in _BUILT_IN_LABELS else column] = cell
    return cells, others


def _fields_by_value(name: str, cell: object, options: Options) -> list[str]:
    """For names that labels also have: `tools` may be hammers, and `thinking` reasoning."""
    field = "messages" if name in ("conversations", "conversation") else name
    if field not in FIELDS or field == "date" or field in options.columns:
        return []
    if name in options.as_labels or name in options.in_template:
        return []
    if field == "messages" and (options.template or "prompt" in options.columns):
        return []
    if is_blank(cell) or _suits(field, cell):
        return [field]
    return []


def _suits(field: str, cell: object) -> bool:
    if field in _SWITCHES:
        if not isinstance(cell, bool) and _truth(cell) is not None:
            raise InputError(
                f"Its {field}, {cell!r}, may be a label or that setting. Say which: "
                f"--label-columns {field}, or --columns {field} {field}."
            )
        return isinstance(cell, bool)
    if field == "prefill":
        return isinstance(cell, str)
    value = loosely_parsed(cell)
    if isinstance(value, str) and value.startswith(("[{", "{")):
        return True  # meant as JSON, so that its fault is reported
    items = list(value) if isinstance(value, list | tuple | np.ndarray) else [value]
    if field == "messages":
        return is_conversation(value)
    if field == "tools":
        return all(isinstance(item, Mapping) for item in items)
    if field == "images":
        return all(is_picture(item) or names_image(item) or "://" in str(item) for item in items)
    return isinstance(value, Mapping | list | tuple) or bool(getattr(value, "ndim", 0))


def _truth(cell: object) -> bool | None:
    if isinstance(cell, int | float):
        return bool(cell) if cell in (0, 1) else None
    return _TRUTH.get(cell.strip().lower()) if isinstance(cell, str) else None


def _is_object(cell: object) -> bool:
    return isinstance(cell, Mapping) or (isinstance(cell, str) and cell.startswith("{"))


def _parse(field: str, cell: object, column: str) -> object:
    if field in (*_TEXT_FIELDS, "prefill"):
        return _number_as_text(field, cell) if isinstance(cell, int | float) else cell
    if field in _SWITCHES:
        return cell if _truth(cell) is None else _truth(cell)
    if field in ("image", "images"):
        return loosely_parsed(str(cell) if isinstance(cell, int) else cell)
    if field == "date":
        return cell
    if field == "regions":
        return _parse_regions(cell)
    value = parsed(field, cell)
    if field == "token_labels":
        return value if isinstance(value, Mapping) else {column: value}
    if field == "tools" and isinstance(value, Mapping):
        return [value]
    if field in _OBJECT_FIELDS:
        if not isinstance(value, Mapping):
            raise InputError(f"Its {field} must be an object.")
        return value
    if not isinstance(value, list | tuple) and not getattr(value, "ndim", 0):
        raise InputError(f"Its {field} must be a list.")
    return value.tolist() if field in ("messages", "masks") and hasattr(value, "tolist") else value


def _number_as_text(field: str, number: float) -> str:
    # Tables often hold whole numbers as floats, and the id 7.0 is then the id "7".
    if field in ("id", "group") and isinstance(number, float) and number.is_integer():
        return str(int(number))
    return str(number)


def _parse_regions(cell: object) -> object:
    if isinstance(cell, str) and (match := re.fullmatch(r"(\d+) ?[xX] ?(\d+)", cell.strip())):
        return Grid(n_rows=int(match[1]), n_columns=int(match[2]))
    return parsed("regions", cell)
