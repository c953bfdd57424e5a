"""Putting a result into a folder without overwriting, or mixing with, one that differs from it."""

import filecmp
import logging
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

from filelock import FileLock

from interp.results.about import ABOUT, About, read_about
from interp.results.files import file_name
from interp.results.provenance import Provenance

log = logging.getLogger("interp")
EARLIER = "earlier"
_MAX_OPTIONS_IN_NAME = 3


def put_in_place(about: About, staging: Path, folder: Path) -> None:
    """Move the files of `about` from `staging` to `folder`. Nothing is deleted before that."""
    assert about.provenance
    about.write(staging)
    with FileLock(folder / ".saving.lock"):
        # A file of the same name and content loses nothing by being replaced.
        differing = [name for name in about.files if not _same_file(staging / name, folder / name)]
        moved_to = set_aside(folder, also=differing, successor=about.provenance)
        for name in [*about.files, ABOUT]:
            _move(staging, folder, name)
        for place in list(folder.glob(f"{EARLIER}/*/")):
            old = read_about(place)
            if old and old.provenance and about.provenance.repeats(old.provenance):
                _delete(place, old)
    if moved_to and moved_to.exists():
        log.warning("%s held something else, which is now in %s.", folder, moved_to)


def set_aside(
    folder: Path, *, also: Iterable[str] = (), successor: Provenance | None = None
) -> Path | None:
    """Move the folder's result, and whatever has one of the paths in `also`, to `earlier/`.

    Returns where it went, if there was anything.
    """
    old = read_about(folder)
    if old and old.provenance is None:  # release 0.1 did not list the folders that it wrote
        also = [Path(name).parts[0] for name in also]
    names = dict.fromkeys([ABOUT, *(old.files if old else ()), *also])
    if not any((folder / name).exists() for name in names):
        return None
    stem = _folder_name(old.provenance if old else None, successor)
    candidates = (folder / EARLIER / (f"{stem}-{n}" if n > 1 else stem) for n in count(1))
    target = next(candidate for candidate in candidates if not candidate.exists())
    target.mkdir(parents=True)
    if old and old.provenance:
        # From two folders further down, the way to each source is two steps longer.
        ways = [way and f"../../{way}" for way in old.relative_paths]
        replace(old, relative_paths=ways).write(target)
        (folder / ABOUT).unlink()
    for name in names:
        if (folder / name).exists() and not (target / name).exists():
            _move(folder, target, name)
    return target


def _move(source: Path, target: Path, name: str) -> None:
    (target / name).parent.mkdir(parents=True, exist_ok=True)
    (source / name).replace(target / name)
    _remove_empty_folders(source, name)


def _delete(folder: Path, about: About) -> None:
    """Its own files alone, so whatever the user has put among them stays."""
    for name in [ABOUT, *about.files]:
        (folder / name).unlink(missing_ok=True)
        _remove_empty_folders(folder, name)
    _remove_empty_folders(folder.parent.parent, f"{EARLIER}/{folder.name}/{ABOUT}")


def _remove_empty_folders(top: Path, name: str) -> None:
    """Those between `top` and the file of that name."""
    with suppress(OSError):
        for parent in Path(name).parents[:-1]:
            (top / parent).rmdir()


def _same_file(a: Path, b: Path) -> bool:
    return a.is_file() and b.is_file() and filecmp.cmp(a, b, shallow=False)


def _folder_name(old: Provenance | None, successor: Provenance | None) -> str:
    """What sets the old result apart from the new one."""
    if old is None:
        return "unknown-options"
    if successor is None or successor.analysis != old.analysis:
        return file_name(old.analysis)
    differing = [
        f"{name}-{'-'.join(map(str, value)) if isinstance(value, list) else value}"
        for name, value in old.options.items()
        if successor.options.get(name) != value
    ]
    return file_name("_".join(differing[:_MAX_OPTIONS_IN_NAME])) or "other-source"
