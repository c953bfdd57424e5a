"""CSV and TSV as spreadsheets and people save them."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from interp.errors import InputError, listed
from interp.inputs.rows import CONTENT_FIELDS, Options, Row
from interp.text import plain_name, read_text

_SEPARATORS = (",", ";", "\t", "|")
_MISSING = ("", "na", "n/a", "#n/a", "nan", "null")
_N_TITLE_LINES = 20


def read_delimited(path: Path, options: Options) -> Iterator[Row]:
    lines = io.StringIO(read_text(path)).readlines()
    n_above, separator = _find_header(path, lines, options)
    header, *rows = _records(path, lines, n_above, separator)
    names = [plain_name(name) for name in header[1]]
    if twice := {name for name in names if name and names.count(name) > 1}:
        raise InputError(f"{path.name} has two columns named {listed(twice)}. Rename one.")
    rows = [row for row in rows if [*map(plain_name, row[1])] != names]
    n_named = max(index for index, name in enumerate(names) if name) + 1
    for where, cells in rows:
        if any(cell.strip() for cell in cells[n_named:]):
            raise InputError(
                f"{where} has more cells than the header's {n_named}. Put text that "
                f"contains {separator!r} in double quotes."
            )
        cells += [""] * (n_named - len(cells))
    columns = {}
    for index, name in enumerate(names[:n_named]):
        cells, fields = [row[index] for _, row in rows], options.fields(name)
        if {"prompt", "system"} & set(fields):
            columns[name] = [cell.strip(" \t") for cell in cells]
        elif fields and fields != ["labels"]:
            columns[name] = [cell.strip() for cell in cells]
        elif name:
            columns[name] = _typed(name, [cell.strip() for cell in cells], [w for w, _ in rows])
    for index, (where, _) in enumerate(rows):
        yield where, {name: cells[index] for name, cells in columns.items()}


def _find_header(path: Path, lines: list[str], options: Options) -> tuple[int, str]:
    """The first line that, under some separator, names a column with the examples' content."""
    found = []
    for number, line in enumerate(islice(lines, _N_TITLE_LINES)):
        for separator in _SEPARATORS:
            cells = next(
                csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True), []
            )
            if any(field in CONTENT_FIELDS for cell in cells for field in options.fields(cell)):
                found.append((sum(bool(cell.strip()) for cell in cells) == 1, number, separator))
    if not found:
        wanted = [options.columns.get(field, field) for field in CONTENT_FIELDS]
        first = next((line.strip() for line in lines if line.strip()), "")
        raise InputError(
            f"{path.name} has no header with one of the columns {listed(wanted)}; it begins "
            f"{first[:80]!r}. Say which column is which, as in --columns prompt question."
        )
    # A lone name may be a title, so a line with several names comes first.
    alone, number, separator = min(found, key=lambda candidate: candidate[:2])
    return number, "\t" if alone and path.suffix.lower() == ".tsv" else separator


def _records(path: Path, lines: list[str], n_above: int, separator: str) -> list[Row]:
    reader = csv.reader(lines[n_above:], delimiter=separator, skipinitialspace=True, strict=True)
    records, number, limit = [], n_above + 1, csv.field_size_limit(2**31 - 1)
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                records.append((f"{path.name} line {number}", cells))
            number = n_above + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path.name} line {number} has unbalanced quotes ({error}). Put the whole cell in "
            "double quotes, and double any quote inside it."
        ) from None
    finally:
        csv.field_size_limit(limit)
    return records


def _typed(name: str, cells: list[str], places: list[str]) -> list[Any]:
    """Numbers or truth values if the whole column is, and else text. An empty cell is missing."""
    given = [cell.lower() for cell in cells if cell.lower() not in _MISSING]

    def every(pattern: str) -> bool:
        return bool(given) and all(re.fullmatch(pattern, cell) for cell in given)

    def convert(parse: Any) -> list[Any]:
        return [None if cell.lower() in _MISSING else parse(cell.lower()) for cell in cells]

    whole = r"[-+]?(0|[1-9]\d*)"  # with a leading zero it is a code, not a number
    if every("true|false"):
        return convert(lambda cell: cell == "true")
    if every(whole):
        return convert(int)
    if every(rf"({whole}(\.\d*)?|[-+]?\.\d+)(e[-+]?\d+)?"):
        return convert(float)
    if every(rf"{whole}(,\d+)?"):
        if every(rf"{whole}|[-+]?[1-9]\d{{0,2}},\d{{3}}"):
            index = next(index for index, cell in enumerate(cells) if "," in cell)
            raise InputError(
                f"{places[index]}: in {name} {cells[index]!r}, the comma may mark decimals or "
                "thousands. Write numbers with a decimal point and no grouping."
            )
        return convert(lambda cell: float(cell.replace(",", ".")))
    return [cell or None for cell in cells]
