"""A result: a few sentences, tables and figures, which can save itself with its provenance."""

from __future__ import annotations

import os
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from interp import figures
from interp.arguments import PATH, TEXT, checked, list_of
from interp.display import as_text
from interp.errors import InputError
from interp.figures.annotations import name_subject
from interp.results.about import About, relative_paths
from interp.results.files import write_json, write_table
from interp.results.folder import put_in_place
from interp.results.provenance import Provenance, file_source
from interp.results.shown_tables import shown_table
from interp.results.terms import definitions_in
from interp.results.views import Shown

if TYPE_CHECKING:
    from matplotlib.figure import Figure

VIEWS = "explorer.json"
_MAX_PRINTED_ROWS = 50


@dataclass(frozen=True)
class Contents:
    title: str
    notes: Sequence[str]
    tables: Mapping[str, pd.DataFrame]
    """Short enough to be printed, and shown in a report."""
    long_tables: Mapping[str, pd.DataFrame] = field(default_factory=dict)
    """Only saved."""
    figures: Mapping[str, Callable[[], Figure]] = field(default_factory=dict)
    """Drawn when they are asked for. The first is the main one."""
    attachments: Mapping[str, Callable[[Path], object]] = field(default_factory=dict)
    """By the name of a file or folder: a function that writes it at a given path."""
    findings: Sequence[str] | None = None
    """Those of the notes that a report opens with. By default the first."""
    examples: Sequence[Shown] = ()
    """For a report's explorer."""
    defined_by: Sequence[object] = ()
    """What has the docstrings that define its columns, if not its own class."""


class Result(ABC):
    """What an analysis returns. It prints its findings and tables, and can be saved."""

    provenance: Provenance

    @abstractmethod
    def contents(self) -> Contents: ...

    @property
    def figure(self) -> Figure:
        """Its main figure, from matplotlib."""
        drawings = list(self.contents().figures.values())
        if not drawings:
            raise InputError(f"A result of {self.provenance.analysis} has tables, but no figure.")
        return self._drawn(drawings[0])

    def figures(self) -> dict[str, Figure]:
        """All its figures, by name."""
        return {name: self._drawn(draw) for name, draw in self.contents().figures.items()}

    @checked(title=TEXT, inputs=list_of(PATH, "a list of paths"))
    def save(
        self,
        folder: str | os.PathLike[str],
        *,
        title: str | None = None,
        inputs: Sequence[str | os.PathLike[str]] = (),
    ) -> Path:
        """Write its tables as CSV, its figures as PNG and PDF, and about.json for the report.

        A result that the folder holds already is replaced if this is the same analysis, with the
        same options, of the same sources. Any other is moved, whole, to `earlier/` in the folder.
        `inputs` are files that the examples came from: if one changes, the result is stale.
        `title` heads its section in a report.
        """
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        contents = self.contents()
        sources = [*self.provenance.sources, *map(file_source, inputs)]
        provenance = replace(self.provenance, sources=sources)
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as name:
            staging = Path(name)
            self._write(contents, staging)
            definitions = definitions_in(*contents.defined_by or [type(self)])
            written = [path for path in staging.rglob("*") if path.is_file()]
            about = About(
                title=title or contents.title,
                notes=contents.notes,
                tables=list(contents.tables),
                figures=list(contents.figures),
                files=sorted(path.relative_to(staging).as_posix() for path in written),
                provenance=provenance,
                relative_paths=relative_paths(provenance, folder),
                findings=contents.notes[:1] if contents.findings is None else contents.findings,
                shown_tables={name: shown_table(t) for name, t in contents.tables.items()},
                columns=definitions.columns,
                terms=definitions.terms,
            )
            put_in_place(about, staging, folder)
        return folder

    def __repr__(self) -> str:
        contents = self.contents()
        tables = [as_text(table, _MAX_PRINTED_ROWS) for table in contents.tables.values()]
        return "\n\n".join(["\n".join(contents.notes), *tables])

    def _drawn(self, draw: Callable[[], Figure]) -> Figure:
        figure = draw()
        name_subject(figure, self.provenance.subject)
        return figure

    def _write(self, contents: Contents, folder: Path) -> None:
        for name, table in {**contents.tables, **contents.long_tables}.items():
            write_table(table, folder / f"{name}.csv")
        for name, draw in contents.figures.items():
            figures.save(self._drawn(draw), folder / name)
        for name, write in contents.attachments.items():
            write(folder / name)
        if contents.examples:
            write_json(contents.examples, folder / VIEWS)
