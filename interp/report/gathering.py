"""Finding the caches and the current results in and below a folder."""

from pathlib import Path

from caches import CacheError
from caches.manifest import MANIFEST
from interp.cache.reading import Cache, open_cache
from interp.report.sections import Section, read_section
from interp.results.about import ABOUT, read_about
from interp.results.folder import EARLIER
from interp.results.staleness import check_sources

_MAX_DEPTH = 5
"""Of folders below the run."""


def caches_below(folder: Path, notes: list[str]) -> list[Cache]:
    """The newest first. It adds to `notes` what it leaves out."""
    caches = []
    for path in sorted(_below(folder, MANIFEST), key=lambda path: -path.stat().st_mtime):
        if path.parent == folder:
            continue
        try:
            caches.append(open_cache(path.parent))
        except CacheError:
            name = path.parent.relative_to(folder).as_posix()
            notes.append(f"{name} is left out: it is not a finished cache.")
    return caches


def sections_below(folder: Path, caches: list[Cache], notes: list[str]) -> list[Section]:
    """In the order in which they were saved, and replaced ones last. It adds to `notes`."""

    def order(path: Path) -> tuple[bool, float]:
        return path.parent.parent.name == EARLIER, path.stat().st_mtime

    sections = []
    for path in sorted(_below(folder, ABOUT), key=order):
        name = path.parent.relative_to(folder).as_posix() if path.parent != folder else folder.name
        about = read_about(path.parent)
        if about is None:
            notes.append(f"{name} is left out: its {ABOUT} does not describe a result of interp.")
            continue
        check = check_sources(about, path.parent, caches)
        if check.changed and path.parent.parent.name == EARLIER:
            continue  # it has been computed again already
        if check.changed:
            changed = " and ".join(dict.fromkeys(check.changed))
            notes.append(
                f"{name} is left out: its {changed} has changed since. Run that analysis again."
            )
        else:
            sections.append(read_section(path.parent, name, about, check.not_found))
            if check.not_found and about.provenance:
                notes.append(
                    f"{name} may be out of date: its {check.not_found[0]} cannot be found."
                )
    return sections


def _below(folder: Path, name: str) -> list[Path]:
    patterns = ["/".join([*["*"] * depth, name]) for depth in range(_MAX_DEPTH + 1)]
    return [path for pattern in patterns for path in sorted(folder.glob(pattern))]
