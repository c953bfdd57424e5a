"""Which columns of a row fill which fields of an example, and what their cells mean."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from interp.errors import InputError, listed
from interp.text import plain_name

TEXT_FIELDS = ("id", "group", "prompt", "system", "image")
JSON_FIELDS = ("messages", "regions", "masks", "region_labels", "region_images", "spans", "labels")
FIELDS = TEXT_FIELDS + JSON_FIELDS
CONTENT_FIELDS = ("prompt", "messages", "image")
"""An example needs one of these."""
_OBJECT_FIELDS = ("region_labels", "spans", "labels")
_BUILT_IN_LABELS = ("split", "condition")
"""Analyses look these up by name, so they are stored in lower case."""

Columns = Mapping[str, str]
"""The column that the user named for a field, as in {"prompt": "question"}."""
Fields = dict[str, Any]
"""A row's values by field. They are the user's, and `Example` checks them."""


class Grid(NamedTuple):
    """Regions written as "4x6": cells over the whole image."""

    n_rows: int
    n_columns: int


def fields_of(column: object, columns: Columns) -> list[str]:
    """The fields that a column fills, whatever its letter case. With none, it is a label."""
    name = plain_name(column)
    if fields := [field for field, named in columns.items() if plain_name(named) == name]:
        return fields
    if name in FIELDS and name not in columns:
        return [name]
    return []


def read_fields(row: Mapping[str, object], columns: Columns) -> Fields:
    """The fields that a row fills, parsed. Its other columns are added to the field "labels"."""
    cells, labels = _cells_and_labels(row, columns)
    _check_required(cells, row, columns)
    cells = {field: cell for field, cell in cells.items() if not _is_blank(cell)}
    if "labels" in cells and not _is_object(cells["labels"]):
        labels["labels"] = cells.pop("labels")  # one ordinary label, which has that name
    fields: Fields = {field: _parse(field, cell) for field, cell in cells.items()}
    fields["labels"] = {**labels, **fields.get("labels", {})}
    return fields


def _cells_and_labels(
    row: Mapping[str, object], columns: Columns
) -> tuple[dict[str, object], dict[str, object]]:
    """The cells that fill fields, by field, and those that are labels, by name."""
    cells: dict[str, object] = {}
    labels: dict[str, object] = {}
    for column, cell in row.items():
        fields = fields_of(column, columns)
        for field in fields:
            if field in cells:
                raise InputError(f"Two columns give the {field}. Rename one.")
            cells[field] = cell
        name = plain_name(column)
        # A column that was named as the group, such as a lemma or an author, is still a label.
        is_named_group = fields == ["group"] and name != "group"
        if is_named_group or not fields:
            label = name if name in _BUILT_IN_LABELS else str(column)
            labels[label] = cell
    return cells, labels


def _check_required(
    cells: Mapping[str, object], row: Mapping[str, object], columns: Columns
) -> None:
    if missing := [column for field, column in columns.items() if field not in cells]:
        raise InputError(f"There is no column {listed(missing)}. There are {listed(row)}.")
    if not any(field in cells for field in CONTENT_FIELDS):
        raise InputError(
            f"There is no prompt, messages or image among {listed(row)}. Say which column "
            "is which, as in --columns prompt question."
        )
    for field in ("id", "group"):
        if field in cells and cells[field] in (None, ""):
            raise InputError(f"Its {field} is empty. Fill it in, or remove that column.")


def _is_blank(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def _is_object(cell: object) -> bool:
    return isinstance(cell, Mapping) or (isinstance(cell, str) and cell.startswith("{"))


def _parse(field: str, cell: object) -> object:
    if field in TEXT_FIELDS:
        return _number_as_text(field, cell) if isinstance(cell, int | float) else cell
    if field == "regions":
        return _parse_regions(cell)
    value = _parse_json(field, cell)
    if field in _OBJECT_FIELDS:
        if not isinstance(value, Mapping):
            raise InputError(f"Its {field} must be an object.")
        return value
    if not isinstance(value, list | tuple | np.ndarray):
        raise InputError(f"Its {field} must be a list.")
    return list(value) if field in ("messages", "masks") else value


def _number_as_text(field: str, number: float) -> str:
    # Tables often hold whole numbers as floats, and the id 7.0 is then the id "7".
    if field in ("id", "group") and isinstance(number, float) and number.is_integer():
        return str(int(number))
    return str(number)


def _parse_regions(cell: object) -> object:
    if isinstance(cell, str) and (match := re.fullmatch(r"(\d+) ?[xX] ?(\d+)", cell.strip())):
        return Grid(n_rows=int(match[1]), n_columns=int(match[2]))
    return _parse_json("regions", cell)


def _parse_json(field: str, cell: object) -> object:
    """Text is read as JSON. Anything else is a value already."""
    if not isinstance(cell, str):
        return cell
    try:
        return json.loads(cell)
    except ValueError as error:
        raise InputError(f"Its {field} is not JSON: {error}.") from None
