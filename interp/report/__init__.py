"""One self-contained HTML file for a run."""

from __future__ import annotations

import html
import os
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Self

import jinja2
import pandas as pd

from caches.manifest import MANIFEST
from interp.arguments import (
    CACHE,
    CACHE_OR_FOLDER,
    ID,
    INDEX,
    TABLE,
    TEXT,
    checked,
    list_of,
    of_class,
)
from interp.cache.naming import model_and_data, short_name
from interp.cache.reading import Cache, open_cache
from interp.errors import InputError
from interp.figures.files import FIGURE, to_png
from interp.report import terms
from interp.report.explorer import explorer
from interp.report.gathering import caches_below, sections_below
from interp.report.opening import facts, opening
from interp.report.sections import Picture, Section, read_section, table_section
from interp.results.about import read_about
from interp.results.files import file_name
from interp.results.result import Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CONTENT = of_class("Result", "a result") | FIGURE | TABLE | of_class("Series", "a Series")


@dataclass(repr=False)
class Report:
    """Findings, figures, tables and an explorer of examples. A notebook shows it in a frame."""

    notes: list[str]
    """What was left out or could not be checked, and why."""
    _title: str | None
    _summary: str
    _n_examples: int
    _ids: list[str]
    _caches: list[Cache] = field(default_factory=list)
    _sections: list[Section] = field(default_factory=list)

    @checked(title=TEXT, content=_CONTENT | CACHE | TEXT, caption=TEXT)
    def add(
        self,
        title: str,
        content: Result | Figure | pd.DataFrame | pd.Series | Cache | str,
        *,
        caption: str | None = None,
    ) -> Self:
        """Add a section under `title`, and return the report.

        `content` is a result, a matplotlib figure, a table or a text. A cache goes into the
        explorer, where the probes that were fitted on it show their outputs. `caption` stands
        under a figure, and is otherwise a finding of your own, which the report opens with.
        """
        own_findings = [caption] if caption else []
        if isinstance(content, Cache):
            self._caches.append(content)
            notes = [f"The explorer, below, has the activations of {model_and_data(content)}."]
            self._sections.append(Section(title, findings=own_findings, notes=notes))
        elif isinstance(content, Result):
            self._sections.append(_result_section(title, content, own_findings))
        elif isinstance(content, pd.DataFrame | pd.Series):
            self._sections.append(table_section(title, pd.DataFrame(content), own_findings))
        elif isinstance(content, str):
            self._sections.append(
                Section(title, findings=own_findings, notes=content.split("\n\n"))
            )
        else:
            picture = Picture.of(file_name(title), to_png(content), caption)
            self._sections.append(Section(title, figures=[picture]))
        return self

    @property
    def html(self) -> str:
        """The whole page."""
        sections = self._sections
        head = opening(self._caches, sections, may_quote=self._n_examples > 0)
        findings = "\n".join(finding for section in sections for finding in section.findings)
        undefined = dict(terms.COMMON)

        def first_defined_in(text: str) -> dict[str, str]:
            return {name: undefined.pop(name) for name in terms.used_in(text, undefined)}

        opening_terms = first_defined_in("\n".join([*head.sentences, findings]))
        for section in sections:
            opening_terms |= terms.used_in("\n".join(section.findings), section.terms)
        section_terms = [
            first_defined_in(s.text) | terms.used_in(s.text, s.terms) for s in sections
        ]
        n_with_title = Counter(section.title for section in sections)
        pages = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
        return pages.from_string(_packaged("page.html")).render(
            title=self._title or head.title,
            summary=self._summary,
            sentences=head.sentences,
            notes=self.notes,
            opening_terms=opening_terms,
            sections=sections,
            section_terms=section_terms,
            titles=[
                f"{s.title} ({s.folder})" if s.folder and n_with_title[s.title] > 1 else s.title
                for s in sections
            ],
            names_subjects=len({section.models for section in sections} - {""}) > 1,
            explorer=explorer(self._caches, sections, self._n_examples, self._ids),
            caches=[(short_name(cache), facts(cache)) for cache in self._caches],
            packaged=_packaged,
        )

    @checked()
    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write it to `path`, or to report.html if that is a folder."""
        file = Path(path, "report.html") if Path(path).is_dir() else Path(path)
        page = self.html
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(page, encoding="utf-8", errors="replace")
        return file

    def _repr_html_(self) -> str:
        frame = 'sandbox="allow-scripts allow-downloads" style="width:100%;height:900px;border:0"'
        return f'<iframe {frame} srcdoc="{html.escape(self.html)}"></iframe>'


@checked(
    run=CACHE_OR_FOLDER,
    n_images=INDEX,
    title=TEXT,
    summary=TEXT,
    ids=list_of(ID, "a list of examples' ids"),
)
def make_report(
    run: Cache | str | os.PathLike[str] | None = None,
    *,
    title: str | None = None,
    summary: str = "",
    n_images: int = 6,
    ids: Sequence[str] = (),
) -> Report:
    """A report of every result and cache in or below the folder `run`. Without one it is empty.

    A result is left out, with a note, if what it was computed from has changed since. The explorer
    holds `n_images` examples of each cache, or those with these `ids`, with their pictures and
    prompts. With 0 it is left out. The `title` by default names the model and the data. A `summary`
    of your own stands under it, as plain text.
    """
    if run is None:
        return Report([], title, summary, n_images, [*map(str, ids)])
    folder = run.folder if isinstance(run, Cache) else Path(run).absolute()
    notes: list[str] = []
    caches = [open_cache(run)] if isinstance(run, Cache) or (folder / MANIFEST).exists() else []
    caches += caches_below(folder, notes)
    sections = sections_below(folder, caches, notes)
    if not caches and not sections:
        advice = " ".join(notes) or "Name the folder of a run, or none for an empty report."
        raise InputError(f"{run} holds no cache and no current results. {advice}")
    return Report(notes, title, summary, n_images, [*map(str, ids)], caches, sections)


def _result_section(title: str, result: Result, own_findings: list[str]) -> Section:
    with tempfile.TemporaryDirectory() as name:
        folder = result.save(name)
        about = read_about(folder)
        assert about
        findings = [*own_findings, *about.findings]
        return read_section(folder, "", replace(about, title=title, findings=findings), [])


def _packaged(name: str) -> str:
    return (files(__name__) / name).read_text(encoding="utf-8")
