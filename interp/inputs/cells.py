"""The cells of a row, whichever library or format they came from."""

import json
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from interp.errors import InputError
from interp.text import Label, Row, plain_name

Cells = dict[str, object]
"""By column."""


@dataclass(frozen=True)
class Written:
    """A cell of a CSV file that may be wanted both as text and as a label."""

    text: str
    """As typed: "1.50" or "TRUE"."""
    label: Label | None


def plain_cells(row: Mapping[object, object], nested_names: Collection[str]) -> Cells:
    """Python values, with None for what is missing.

    A column that one of `nested_names` leads into, as "a.b" does into "a", gives way to its parts.
    """
    cells: Cells = {}
    for column, cell in row.items():
        value = _plain(cell)
        parts = _parts(value) if _leads_into(nested_names, column) else None
        if parts is None:
            cells[str(column)] = value
        else:
            inner: dict[object, object] = {f"{column}.{key}": part for key, part in parts}
            cells.update(plain_cells(inner, nested_names))
    return cells


def _leads_into(names: Collection[str], column: object) -> bool:
    return any(name.startswith(f"{plain_name(column)}.") for name in names)


def _parts(value: object) -> Iterable[tuple[object, object]] | None:
    value = loosely_parsed(as_label(value))
    if isinstance(value, Mapping):
        return value.items()
    return enumerate(value) if isinstance(value, list | tuple) else None


def _plain(cell: object) -> object:
    if isinstance(cell, np.float32):
        cell = float(str(cell))
    if isinstance(cell, np.generic) and not isinstance(cell, np.datetime64):
        cell = cell.item()
    if is_missing(cell):
        return None
    # pandas holds Parquet's lists as arrays of objects, at every depth.
    if isinstance(cell, np.ndarray) and cell.dtype == object and cell.ndim == 1:
        return without_filler([_plain(item) for item in cell])
    if type(cell) is dict:
        return {key: _plain(item) for key, item in cell.items()}
    return cell


def without_filler(value: object) -> object:
    """Arrow gives each object in a column the keys of all, with nulls that templates would show."""
    if isinstance(value, dict):
        return {key: without_filler(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_filler(item) for item in value]
    return value


def is_missing(cell: object) -> bool:
    if isinstance(cell, float):
        return math.isnan(cell)
    return cell is None or cell is pd.NA or cell is pd.NaT


def is_blank(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def as_label(cell: object) -> object:
    return cell.label if isinstance(cell, Written) else cell


def as_written(cell: object) -> object:
    return cell.text if isinstance(cell, Written) else cell


def parsed(field: str, cell: object) -> object:
    """Text is read as JSON. Anything else is a value already."""
    if not isinstance(cell, str):
        return cell
    try:
        return json.loads(cell)
    except ValueError as error:
        raise InputError(f"Its {field} is not JSON: {error}.") from None


def loosely_parsed(cell: object) -> object:
    """The list or object that a text spells in JSON. Any other cell stays as it is."""
    if not isinstance(cell, str) or not cell.startswith(("[", "{")):
        return cell
    try:
        return json.loads(cell)
    except ValueError:
        return cell


def are_whole_with_gaps(values: Iterable[object]) -> bool:
    """Whether they are integers that pandas has made floats, in order to hold a missing one."""
    has_gap = False
    for value in values:
        if is_missing(value):
            has_gap = True
        elif not isinstance(value, float) or not value.is_integer() or abs(value) > 2**53:
            return False
    return has_gap


def with_integers_restored(rows: Iterable[Row]) -> list[Row]:
    """Class numbers stay integers though a value is missing, and so are not regressed on."""
    rows = list(rows)
    tables = [row.content for row in rows if isinstance(row.content, dict)]
    floats = {name for cells in tables for name, cell in cells.items() if isinstance(cell, float)}
    whole = {name for name in floats if are_whole_with_gaps(cells.get(name) for cells in tables)}
    if not whole:
        return rows
    return [
        Row(row.origin, with_integers(row.content, whole)) if isinstance(row.content, dict) else row
        for row in rows
    ]


def with_integers(cells: Cells, columns: Collection[str]) -> Cells:
    return {
        name: int(cell)
        if name in columns and isinstance(cell, float) and cell.is_integer()
        else cell
        for name, cell in cells.items()
    }
