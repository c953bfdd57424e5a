"""CSV and TSV as spreadsheets and people save them."""

import csv
import io
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from interp.errors import InputError, listed
from interp.inputs.cells import Written
from interp.inputs.conversations import ALPACA_COLUMNS
from interp.inputs.fields import CONTENT_FIELDS, fields_of
from interp.inputs.options import Options
from interp.text import Label, Row, plain_name, read_text

log = logging.getLogger("interp")

_SEPARATORS = (",", ";", "\t", "|")
_MISSING = ("", "na", "n/a", "#n/a", "nan", "null")
_N_TITLE_LINES = 20
_CONTENT_COLUMNS = ("images", "conversations", "conversation", "instruction", "token_ids")
"""Besides the content fields, these mark a line as the header."""
_QUOTED_CELL = re.compile(r' *"([^"]|"")*"')

_INTEGER = r"[-+]?(0|[1-9]\d*)"  # with a leading zero it is a code, not a number
_DECIMAL = rf"({_INTEGER}(\.\d*)?|[-+]?\.\d+)(e[-+]?\d+)?"
_DECIMAL_COMMA = rf"{_INTEGER}(,\d+)?"
_THOUSANDS_COMMA = rf"{_INTEGER}|[-+]?[1-9]\d{{0,2}},\d{{3}}"
_GROUPED_BY_COMMAS = r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?"
_GROUPED_BY_SPACES = r"[-+]?[1-9]\d{0,2}([\xa0\u202f]\d{3})+([.,]\d+)?"  # no-break spaces
_GROUPED_BY_POINTS = r"[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d+)?"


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
    header = _find_header(path, lines, options)
    header_record, *records = _records(path, lines, header)
    names = _as_names(header_record)
    if twice := {name for name in names if name and names.count(name) > 1}:
        raise InputError(f"{path.name} has two columns named {listed(twice)}. Rename one.")
    if not header.has_one_name:  # in a list of words, the column's name may be one of them
        records = [record for record in records if _as_names(record) != names]
    while not names[-1]:  # spreadsheets save empty columns at the end
        names.pop()
    for record in records:
        _pad(record, len(names), header.separator)

    origins = [record.origin for record in records]
    values_by_name = {}
    for index, name in enumerate(names):
        if name or fields_of(name, options):
            cells = [record.cells[index] for record in records]
            values_by_name[name] = _column_values(name, cells, origins, options)
    for index, origin in enumerate(origins):
        yield Row(origin, {name: values[index] for name, values in values_by_name.items()})


def _find_header(path: Path, lines: list[str], options: Options) -> _Header:
    """The first line that, under some separator, names a column with the examples' content."""
    candidates = list(_possible_headers(lines, options))
    if not candidates:
        wanted = [options.columns.get(field, field) for field in CONTENT_FIELDS]
        if options.template:
            wanted = list(options.template.columns)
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


def _possible_headers(lines: list[str], options: Options) -> Iterator[_Header]:
    for n_lines_above, line in enumerate(lines[:_N_TITLE_LINES]):
        beginning = line[:100_000]  # within the csv module's limit on a cell
        for separator in _SEPARATORS:
            cells = next(csv.reader([beginning], delimiter=separator, skipinitialspace=True), [])
            if any(_names_content(cell, options) for cell in cells):
                names = [cell for cell in cells if cell.strip()]
                yield _Header(n_lines_above, separator, has_one_name=len(names) == 1)


def _names_content(cell: str, options: Options) -> bool:
    name = plain_name(cell)
    if name in _CONTENT_COLUMNS or name in options.nested_columns or name in options.in_template:
        return True
    return any(field in (*CONTENT_FIELDS, "token_ids") for field in fields_of(cell, options))


def _records(path: Path, lines: list[str], header: _Header) -> list[_Record]:
    """The header and the rows below it, without the empty ones."""
    table = lines[header.n_lines_above :]
    is_tsv = header.separator == "\t"
    is_padded = _is_padded(table[0], header.separator)
    reader = csv.reader(
        table,
        delimiter=header.separator,
        skipinitialspace=is_padded,
        quoting=csv.QUOTE_NONE if is_tsv and _has_plain_quotes(table) else csv.QUOTE_MINIMAL,
        strict=True,
    )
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
    if is_tsv:
        _refuse_rows_inside_quotes(records)
    return records


def _is_padded(header: str, separator: str) -> bool:
    """Whether a space follows every separator, as in "id, prompt". It is then no part of a cell."""
    later_names = [name for name in header.split(separator)[1:] if name.strip()]
    return bool(later_names) and all(name.startswith(" ") for name in later_names)


def _has_plain_quotes(lines: list[str]) -> bool:
    """Whether a TSV's quotes are text: each line is a whole row, and some enclose no cell."""
    rows = [line.rstrip("\n").split("\t") for line in lines if line.strip()]
    if any(len(row) != len(rows[0]) for row in rows):
        return False
    cells = [cell for row in rows for cell in row]
    if len(rows[0]) == 1 and any(cell.startswith('"') and cell.count('"') % 2 for cell in cells):
        return False  # with one column, any line of a quoted cell looks like a whole row
    return any('"' in cell and not _QUOTED_CELL.fullmatch(cell) for cell in cells)


def _refuse_rows_inside_quotes(records: list[_Record]) -> None:
    n_tabs_in_a_row = len(records[0].cells) - 1
    for record in records:
        if any("\n" in cell and cell.count("\t") >= n_tabs_in_a_row for cell in record.cells):
            raise InputError(
                f"{record.origin} is ambiguous: its quote may open one cell of several lines, or "
                "be text in the first of several rows. Save the table as CSV or JSON Lines."
            )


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
    name: str, cells: list[str], origins: list[str], options: Options
) -> Sequence[Label | Written | None]:
    """A field's cells stay text, and a label's get a type."""
    fields = fields_of(name, options)
    stripped = [cell.strip() for cell in cells]
    is_prefill = name == "prefill" and not {*map(str.lower, stripped)} <= {"true", "false", ""}
    if is_prefill or {"prompt", "system", "prefill"} & set(fields):
        _report_spaces(name, cells, origins)
        return cells
    if fields and fields != ["labels"]:
        return stripped
    if name not in options.in_template and name not in ALPACA_COLUMNS:
        pairs = zip(stripped, _typed(name, stripped, origins), strict=True)
        return [
            label if fields or label is None or str(label) == text else Written(text, label)
            for text, label in pairs
        ]
    if name in options.in_template:
        _report_spaces(name, cells, origins)
    try:
        labels = _typed(name, stripped, origins)
    except InputError:  # the model reads "1,234" as it stands, whichever number it is
        labels = [cell or None for cell in stripped]
    return [Written(text, label) for text, label in zip(cells, labels, strict=True)]


def _report_spaces(name: str, cells: list[str], origins: list[str]) -> None:
    spaced = [
        origin for origin, cell in zip(origins, cells, strict=True) if cell != cell.strip(" ")
    ]
    if spaced:
        message = "Spaces around the %s are kept, in %d of %d rows (first in %s)."
        log.warning(message, name, len(spaced), len(cells), spaced[0])


def _without_digit_spaces(cell: str) -> str:
    return "".join(cell.split()) if re.fullmatch(_GROUPED_BY_SPACES, cell) else cell


def _typed(name: str, cells: list[str], origins: list[str]) -> list[Label | None]:
    """Numbers or truth values if the whole column is, and else text. An empty cell is missing."""
    lowered = [_without_digit_spaces(cell.lower()) for cell in cells]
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
    if all_match(f"{_DECIMAL}|{_GROUPED_BY_COMMAS}"):
        number = float if any("." in cell or "e" in cell for cell in given) else int
        return converted(lambda cell: number(cell.replace(",", "")))
    has_both_marks = any("." in cell and "," in cell for cell in given)
    if has_both_marks and all_match(f"{_DECIMAL_COMMA}|{_GROUPED_BY_POINTS}"):
        return converted(lambda cell: float(cell.replace(".", "").replace(",", ".")))
    return [cell if cell else None for cell in cells]
