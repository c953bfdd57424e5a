"""A folder of saved results as one section of a report."""

import base64
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from interp.display import number
from interp.results.about import About
from interp.results.provenance import Provenance

_MAX_ROWS = 200


@dataclass(frozen=True)
class Table:
    name: str
    columns: list[str]
    rows: list[list[str]]


@dataclass(frozen=True)
class Section:
    title: str
    folder: str
    notes: list[str]
    origin: list[str]
    """Sentences on what it was computed from, and how."""
    tables: list[Table]
    figures: dict[str, str]
    """PNG in base 64, by name."""


def read_section(folder: Path, name: str, about: About, not_found: list[str]) -> Section:
    """`not_found` has the kinds of source that could not be checked. A lost file gets a note."""
    notes = list(about.notes)
    tables = []
    figures = {}
    for stem in about.tables:
        path = folder / f"{Path(stem).name}.csv"
        try:
            tables.append(_table(path))
        except (OSError, ValueError):
            notes.append(f"The table {path.name} is missing or cannot be read.")
    for stem in about.figures:
        path = folder / f"{Path(stem).name}.png"
        try:
            figures[stem] = base64.b64encode(path.read_bytes()).decode()
        except OSError:
            notes.append(f"The figure {path.name} is missing.")
    origin = _origin(about.provenance)
    if not_found:
        kinds = " and ".join(dict.fromkeys(not_found))
        origin.append(f"Its {kinds} could not be found, so it may be out of date.")
    return Section(about.title, name, notes, origin, tables, figures)


def _origin(provenance: Provenance | None) -> list[str]:
    if provenance is None:
        return ["It was saved by interp 0.1, which did not record its options."]
    sources = "; ".join(source.description for source in provenance.sources)
    options = ", ".join(f"{name}={value!r}" for name, value in provenance.options.items())
    return [f"Computed from {sources or 'no data of yours'}.", f"Options: {options}."]


def _table(path: Path) -> Table:
    table = pd.read_csv(path, keep_default_na=False, na_values=[""])
    shown = table.head(_MAX_ROWS).itertuples(index=False)
    name = path.stem
    if len(table) > _MAX_ROWS:
        name += f" (the first {_MAX_ROWS} of {len(table)} rows)"
    return Table(name, list(table), [[_cell(value) for value in row] for row in shown])


def _cell(value: object) -> str:
    if pd.isna(value):
        return ""
    return number(value) if isinstance(value, float) else str(value)
