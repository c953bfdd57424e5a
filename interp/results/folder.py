"""Putting a result into a folder without overwriting, or mixing with, one that differs from it."""

import filecmp
import logging
import shutil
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
    """Move the files of `about` from `staging` to `folder`. Its about.json arrives last."""
    assert about.provenance
    with FileLock(folder / ".saving.lock"):
        for place in [folder, *folder.glob(f"{EARLIER}/*/")]:
            old = read_about(place)
            if old and old.provenance and about.provenance.supersedes(old.provenance):
                _delete(place, old)
        # A file of the same name and content loses nothing by being replaced.
        differing = [name for name in about.files if not _same_file(staging / name, folder / name)]
        set_aside(folder, also=differing, successor=about.provenance)
        for name in about.files:
            (staging / name).replace(folder / name)
        about.write(folder)


def set_aside(
    folder: Path, *, also: Iterable[str] = (), successor: Provenance | None = None
) -> None:
    """Move the folder's result, and whatever has one of the names in `also`, to `earlier/`."""
    old = read_about(folder)
    names = [ABOUT, *(old.files if old else ()), *also]
    in_the_way = [folder / name for name in dict.fromkeys(names) if (folder / name).exists()]
    if not in_the_way:
        return
    stem = _folder_name(old.provenance if old else None, successor)
    candidates = (folder / EARLIER / (f"{stem}-{n}" if n > 1 else stem) for n in count(1))
    target = next(candidate for candidate in candidates if not candidate.exists())
    target.mkdir(parents=True)
    for path in in_the_way:
        path.replace(target / path.name)
    if old and old.provenance:
        # From two folders further down, the way to each source is two steps longer.
        ways = [way and f"../../{way}" for way in old.relative_paths]
        replace(old, relative_paths=ways).write(target)
    log.warning("%s held a different result, which is now in %s.", folder, target)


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


def _delete(folder: Path, about: About) -> None:
    for name in [ABOUT, *about.files]:
        path = folder / name
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    if folder.parent.name == EARLIER:
        with suppress(OSError):  # it is not empty if the user has put something there
            folder.rmdir()
