"""about.json: what a folder of results holds, and where it came from."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from interp.defaults import VERSION
from interp.results.files import write_json
from interp.results.provenance import Provenance, Source
from interp.results.shown_tables import ShownTable

ABOUT = "about.json"
_FORMAT = "interp-result"
_FOR_THE_REPORT = ("findings", "shown_tables", "columns", "terms")


@dataclass(frozen=True)
class About:
    title: str
    notes: Sequence[str]
    tables: Sequence[str]
    """The stems of the CSV files that a report shows."""
    figures: Sequence[str]
    files: Sequence[str]
    """Every file in or below the folder that belongs to the result."""
    provenance: Provenance | None
    """Release 0.1 recorded none."""
    relative_paths: Sequence[str | None] = ()
    """The way from this folder to each source, which stays true if they are moved together."""
    findings: Sequence[str] = ()
    """The sentences that a report opens with."""
    shown_tables: Mapping[str, ShownTable] = field(default_factory=dict)
    columns: Mapping[str, str] = field(default_factory=dict)
    terms: Mapping[str, str] = field(default_factory=dict)
    """The meanings of its tables' columns, and of its own words."""
    format_1_cache: str | None = None
    """All that release 0.1 recorded: a hash of the manifest of the cache around it."""

    def write(self, folder: Path) -> None:
        fields = {"format": _FORMAT, "interp": VERSION, **asdict(self)}
        del fields["format_1_cache"]
        write_json(fields, folder / ABOUT)


def relative_paths(provenance: Provenance, folder: Path) -> list[str | None]:
    start = folder.resolve()
    return [
        os.path.relpath(source.path, start)
        if source.path and Path(source.path).anchor == start.anchor
        else None
        for source in provenance.sources
    ]


def read_about(folder: Path) -> About | None:
    """None if the folder has no about.json, or one that is not ours."""
    try:
        fields = json.loads((folder / ABOUT).read_bytes())
        shown = {name: fields[name] for name in ("title", "notes", "tables", "figures")}
        if fields.get("format") != _FORMAT:
            files = _files_of_release_0_1(fields["tables"], fields["figures"])
            return About(**shown, files=files, provenance=None, format_1_cache=fields["cache"])
        recorded = fields["provenance"]
        sources = [Source(**source) for source in recorded["sources"]]
        return About(
            **shown,
            files=[name for name in fields["files"] if _lies_inside(name)],
            provenance=Provenance(recorded["analysis"], recorded["options"], sources),
            relative_paths=fields["relative_paths"],
            **{name: fields[name] for name in _FOR_THE_REPORT if name in fields},
        )
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _lies_inside(name: str) -> bool:
    path = Path(name)
    return bool(path.parts) and not path.anchor and ".." not in path.parts


def _files_of_release_0_1(tables: Sequence[str], figures: Sequence[str]) -> list[str]:
    names = [f"{stem}.csv" for stem in tables]
    names += [f"{stem}.{suffix}" for stem in figures for suffix in ("png", "pdf")]
    return [Path(name).name for name in names]
