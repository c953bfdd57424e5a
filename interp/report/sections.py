"""A saved result, a figure or a table as one section of a report."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from interp.errors import InputError
from interp.figures.annotations import PLACE_COLUMNS
from interp.figures.files import read_png
from interp.layers import Layer, by_depth
from interp.probing.heads import Head
from interp.report import terms
from interp.results.about import About
from interp.results.files import as_csv, file_name
from interp.results.provenance import Provenance
from interp.results.result import VIEWS
from interp.results.shown_tables import ShownTable, shown_table
from interp.results.views import Shown, as_base64

MAX_DOWNLOAD_BYTES = 2_000_000
_PLAIN_NAMES = {
    "best": "the best",
    "closest": "each layer's closest match",
    "first": "the first lines",
    "headline": "the deepest layer",
    "largest": "the largest effects",
    "likeliest": "by place and layer",
    "probe": "every layer",
    "shown": "both ends",
}
"""Of tables, by the stems of their files."""


@dataclass(frozen=True)
class Download:
    name: str
    data: str | None
    """As base64. None if it is too large for the page."""

    @classmethod
    def of(cls, name: str, data: bytes) -> "Download":
        return cls(name, as_base64(data) if len(data) <= MAX_DOWNLOAD_BYTES else None)


@dataclass(frozen=True)
class Table:
    name: str
    shown: ShownTable
    definitions: dict[str, str] = field(default_factory=dict)
    """Of its columns."""


@dataclass(frozen=True)
class Picture:
    """A figure."""

    name: str
    png: str
    """As base64."""
    size: tuple[int, int]
    caption: str
    curves: pd.DataFrame

    @classmethod
    def of(cls, name: str, data: bytes, caption: str | None = None) -> "Picture":
        png = read_png(data)
        return cls(name, as_base64(png.pixels), png.size, caption or png.caption, png.curves)

    @property
    def points(self) -> object:
        """Its curves, as curves.js reads them."""
        return json.loads(self.curves.to_json(orient="split", index=False, double_precision=12))

    @property
    def download(self) -> Download:
        table = self.curves.rename(columns={"step": self.curves["along"].iloc[0]})
        csv = as_csv(table.drop(columns=["along", *PLACE_COLUMNS]))
        return Download.of(f"{self.name}-curves.csv", csv)


@dataclass(frozen=True)
class Section:
    title: str
    folder: str = ""
    findings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    figures: list[Picture] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    downloads: list[Download] = field(default_factory=list)
    terms: dict[str, str] = field(default_factory=dict)
    """Those of its own analysis."""
    origin: list[str] = field(default_factory=list)
    """Sentences on what it was computed from, and how."""
    provenance: Provenance | None = None
    heads: dict[Layer, Head] = field(default_factory=dict)
    """Of a probe, for the explorer."""
    examples: list[Shown] = field(default_factory=list)
    """Those that its result gives the explorer."""

    @property
    def models(self) -> str:
        return self.provenance.models if self.provenance else ""

    @property
    def text(self) -> str:
        """All that a reader sees of it, apart from its tables."""
        captions = [figure.caption for figure in self.figures]
        curves = [
            name for f in self.figures if len(f.curves) for name in f.curves["curve"].unique()
        ]
        return "\n".join([self.title, *self.findings, *self.notes, *captions, *curves])


def read_section(folder: Path, name: str, about: About, not_found: list[str]) -> Section:
    """`not_found` has the kinds of source that could not be checked. A lost file gets a note."""
    notes = [note for note in about.notes if note not in about.findings]
    figures = []
    for stem in about.figures:
        path = folder / f"{Path(stem).name}.png"
        try:
            figures.append(Picture.of(stem, path.read_bytes()))
        except (OSError, ValueError):
            notes.append(f"The figure {path.name} is missing.")
    tables = []
    for stem in about.tables:
        path = folder / f"{Path(stem).name}.csv"
        try:
            shown = about.shown_tables.get(stem) or shown_table(pd.read_csv(path))
        except (OSError, ValueError):
            notes.append(f"The table {path.name} is missing or cannot be read.")
        else:
            meanings = terms.of_columns(shown["columns"], {**about.columns, **about.terms})
            tables.append(Table(_PLAIN_NAMES.get(stem, stem), shown, meanings))
    paths = [folder / file for file in about.files if file.endswith(".csv")]
    paths = [p for p in paths if p.is_file() and (p.stem in about.tables or not _is_by_example(p))]
    origin = _origin(about.provenance)
    if not_found:
        kinds = " and ".join(dict.fromkeys(not_found))
        origin.append(f"Its {kinds} could not be found, so it may be out of date.")
    try:
        heads = _heads(folder, about)
        examples = json.loads((folder / VIEWS).read_bytes()) if VIEWS in about.files else []
    except (OSError, ValueError, InputError):
        notes.append("Some of its files cannot be read, so the explorer does not show it.")
        heads = {}
        examples = []
    return Section(
        title=about.title,
        folder=name,
        findings=list(about.findings),
        notes=notes,
        figures=figures,
        tables=tables,
        downloads=[_download(path) for path in paths],
        terms=dict(about.terms),
        origin=origin,
        provenance=about.provenance,
        heads=heads,
        examples=examples,
    )


def table_section(title: str, table: pd.DataFrame, findings: list[str]) -> Section:
    """An index is shown unless it only numbers the rows."""
    if any(table.index.names) or not table.index.equals(pd.RangeIndex(len(table))):
        table = table.reset_index(allow_duplicates=True)
    name = f"{file_name(title)}.csv"
    is_small = 2 * table.size <= MAX_DOWNLOAD_BYTES  # a cell and its comma
    download = Download.of(name, as_csv(table)) if is_small else Download(name, None)
    tables = [Table("", shown_table(table))]
    return Section(title, findings=findings, tables=tables, downloads=[download])


def _is_by_example(path: Path) -> bool:
    """Such a table holds texts and labels that the page does not show, and so stays out of it."""
    with path.open("rb") as file:
        return b"id" in file.readline().strip().split(b",")


def _download(path: Path) -> Download:
    with path.open("rb") as file:
        return Download.of(path.name, file.read(MAX_DOWNLOAD_BYTES + 1))


def _heads(folder: Path, about: About) -> dict[Layer, Head]:
    saved = [Path(name) for name in about.files if name.startswith("heads/")]
    heads = [Head.load(folder / path.parent) for path in saved if path.suffix == ".json"]
    by_layer = {head.layer: head for head in heads}
    return {layer: by_layer[layer] for layer in by_depth(by_layer)}


def _origin(provenance: Provenance | None) -> list[str]:
    if provenance is None:
        return ["It was saved by interp 0.1, which did not record its options."]
    sources = "; ".join(source.description for source in provenance.sources)
    options = ", ".join(f"{name}={value!r}" for name, value in provenance.options.items())
    return [f"Computed from {sources or 'no data of yours'}.", f"Options: {options}."]
