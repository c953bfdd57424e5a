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
from interp.arguments import PATH, checked, list_of
from interp.display import as_text
from interp.results.about import About, relative_paths
from interp.results.files import write_table
from interp.results.folder import put_in_place
from interp.results.provenance import Provenance, file_source

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Contents:
    title: str
    notes: Sequence[str]
    tables: Mapping[str, pd.DataFrame]
    """Short enough to be printed, and shown in a report."""
    long_tables: Mapping[str, pd.DataFrame] = field(default_factory=dict)
    """Only saved."""
    figures: Mapping[str, Callable[[], Figure]] = field(default_factory=dict)
    """Drawn when they are asked for."""
    attachments: Mapping[str, Callable[[Path], object]] = field(default_factory=dict)
    """By the name of a file or folder: a function that writes it at a given path."""


class Result(ABC):
    provenance: Provenance

    @abstractmethod
    def contents(self) -> Contents: ...

    def figures(self) -> dict[str, Figure]:
        return {name: draw() for name, draw in self.contents().figures.items()}

    @checked(inputs=list_of(PATH, "a list of paths"))
    def save(
        self, folder: str | os.PathLike[str], *, inputs: Sequence[str | os.PathLike[str]] = ()
    ) -> Path:
        """Write its tables as CSV, its figures as PNG and PDF, and about.json for the report.

        A result that the folder holds already is replaced if this is the same analysis, with the
        same options, of the same sources. Any other is moved, whole, to `earlier/` in the folder.
        `inputs` are files that the examples came from: if one changes, the result is stale.
        """
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        contents = self.contents()
        sources = [*self.provenance.sources, *map(file_source, inputs)]
        provenance = replace(self.provenance, sources=sources)
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as name:
            staging = Path(name)
            _write(contents, staging)
            written = [path for path in staging.rglob("*") if path.is_file()]
            about = About(
                title=contents.title,
                notes=contents.notes,
                tables=list(contents.tables),
                figures=list(contents.figures),
                files=sorted(path.relative_to(staging).as_posix() for path in written),
                provenance=provenance,
                relative_paths=relative_paths(provenance, folder),
            )
            put_in_place(about, staging, folder)
        return folder

    def __repr__(self) -> str:
        contents = self.contents()
        tables = [as_text(table) for table in contents.tables.values()]
        return "\n\n".join(["\n".join(contents.notes), *tables])


def _write(contents: Contents, folder: Path) -> None:
    for name, table in {**contents.tables, **contents.long_tables}.items():
        write_table(table, folder / f"{name}.csv")
    for name, draw in contents.figures.items():
        figures.save(draw(), folder / name)
    for name, write in contents.attachments.items():
        write(folder / name)
