"""CSV and TSV as spreadsheets and people save them."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from interp.errors import InputError, listed
from interp.inputs.fields import CONTENT_FIELDS, Columns, fields_of
from interp.inputs.rows import Options
from interp.text import Label, Row, plain_name, read_text

_SEPARATORS = (",", ";", "\t", "|")
_MISSING = ("", "na", "n/a", "#n/a", "nan", "null")
_N_TITLE_LINES = 20

_INTEGER = r"[-+]?(0|[1-9]\d*)"  # with a leading zero it is a code, not a number
_DECIMAL = rf"({_INTEGER}(\.\d*)?|[-+]?\.\d+)(e[-+]?\d+)?"
_DECIMAL_COMMA = rf"{_INTEGER}(,\d+)?"
_THOUSANDS_COMMA = rf"{_INTEGER}|[-+]?[1-9]\d{{0,2}},\d{{3}}"


class _Header(NamedTuple):
    n_lines_above: int
    separator: str
    has_one_name: bool


class _Record(NamedTuple):
    """A row of cells, which may span several lines."""

    origin: str
    cells: list[str]


def read_delimited(path: Path, options: Options) -> Iterator[Row]:
    """Each row as a dict by column name. Titles, empty rows and repeated headers are skipped."""
    lines = io.StringIO(read_text(path)).readlines()
    header = _find_header(path, lines, options.columns)
    header_record, *records = _records(path, lines, header)
    names = _as_names(header_record)
    if twice := {name for name in names if name and names.count(name) > 1}:
        raise InputError(f"{path.name} has two columns named {listed(twice)}. Rename one.")
    records = [record for record in records if _as_names(record) != names]
    while not names[-1]:  # spreadsheets save empty columns at the end
        names.pop()
    for record in records:
        _pad(record, len(names), header.separator)

    origins = [record.origin for record in records]
    values_by_name = {}
    for index, name in enumerate(names):
        fields = fields_of(name, options.columns)
        if name or fields:
            cells = [record.cells[index] for record in records]
            values_by_name[name] = _column_values(name, fields, cells, origins)
    for index, origin in enumerate(origins):
        yield Row(origin, {name: values[index] for name, values in values_by_name.items()})


def _find_header(path: Path, lines: list[str], columns: Columns) -> _Header:
    """The first line that, under some separator, names a column with the examples' content."""
    candidates = list(_possible_headers(lines, columns))
    if not candidates:
        wanted = [columns.get(field, field) for field in CONTENT_FIELDS]
        first = next((line.strip() for line in lines if line.strip()), "")
        raise InputError(
            f"{path.name} has no header with one of the columns {listed(wanted)}; it begins "
            f"{first[:80]!r}. Say which column is which, as in --columns prompt question."
        )
    # A lone name may be a title, so a line with several names comes first.
    header = min(candidates, key=lambda header: (header.has_one_name, header.n_lines_above))
    if header.has_one_name and path.suffix.lower() == ".tsv":
        return header._replace(separator="\t")
    return header


def _possible_headers(lines: list[str], columns: Columns) -> Iterator[_Header]:
    for n_lines_above, line in enumerate(lines[:_N_TITLE_LINES]):
        beginning = line[:100_000]  # within the csv module's limit on a cell
        for separator in _SEPARATORS:
            cells = next(csv.reader([beginning], delimiter=separator, skipinitialspace=True), [])
            if any(field in CONTENT_FIELDS for cell in cells for field in fields_of(cell, columns)):
                names = [cell for cell in cells if cell.strip()]
                yield _Header(n_lines_above, separator, has_one_name=len(names) == 1)


def _records(path: Path, lines: list[str], header: _Header) -> list[_Record]:
    """The header and the rows below it, without the empty ones."""
    table = lines[header.n_lines_above :]
    reader = csv.reader(table, delimiter=header.separator, skipinitialspace=True, strict=True)
    records = []
    line_number = header.n_lines_above + 1
    usual_limit = csv.field_size_limit(2**31 - 1)
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                records.append(_Record(f"{path.name} line {line_number}", cells))
            line_number = header.n_lines_above + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path.name} line {line_number} has unbalanced quotes ({error}). Put the whole cell "
            "in double quotes, and double any quote inside it."
        ) from None
    finally:
        csv.field_size_limit(usual_limit)
    return records


def _as_names(record: _Record) -> list[str]:
    return [plain_name(cell) for cell in record.cells]


def _pad(record: _Record, n_columns: int, separator: str) -> None:
    """Fill a short row with empty cells, and refuse a long one."""
    if any(cell.strip() for cell in record.cells[n_columns:]):
        raise InputError(
            f"{record.origin} has more cells than the header's {n_columns}. Put text that "
            f"contains {separator!r} in double quotes."
        )
    record.cells.extend([""] * (n_columns - len(record.cells)))


def _column_values(
    name: str, fields: list[str], cells: list[str], origins: list[str]
) -> Sequence[Label | None]:
    """A field's cells stay text, and a label's get a type."""
    if "prompt" in fields or "system" in fields:
        return [cell.strip(" \t") for cell in cells]  # line breaks are part of a prompt
    cells = [cell.strip() for cell in cells]
    if fields and fields != ["labels"]:
        return cells
    return _typed(name, cells, origins)


def _typed(name: str, cells: list[str], origins: list[str]) -> list[Label | None]:
    """Numbers or truth values if the whole column is, and else text. An empty cell is missing."""
    lowered = [cell.lower() for cell in cells]
    given = [cell for cell in lowered if cell not in _MISSING]

    def all_match(pattern: str) -> bool:
        return bool(given) and all(re.fullmatch(pattern, cell) for cell in given)

    def converted(parse: Callable[[str], Label]) -> list[Label | None]:
        return [None if cell in _MISSING else parse(cell) for cell in lowered]

    if all_match("true|false"):
        return converted(lambda cell: cell == "true")
    if all_match(_INTEGER):
        return converted(int)
    if all_match(_DECIMAL):
        return converted(float)
    if all_match(_DECIMAL_COMMA):
        if all_match(_THOUSANDS_COMMA):
            index = next(index for index, cell in enumerate(cells) if "," in cell)
            raise InputError(
                f"{origins[index]}: in {name} {cells[index]!r}, the comma may mark decimals or "
                "thousands. Write numbers with a decimal point and no grouping."
            )
        return converted(lambda cell: float(cell.replace(",", ".")))
    return [cell if cell else None for cell in cells]
