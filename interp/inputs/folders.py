"""The files below a folder, without those that we wrote there."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path

from caches.manifest import FORMAT, MANIFEST, SHARDS
from caches.transaction import WORK
from interp.results.about import read_about

log = logging.getLogger("interp")

_TOKEN_GRID = "token-grid.png"


def users_files(folder: Path) -> list[Path]:
    """Sorted and relative to the folder, without hidden files, caches, results and figures."""
    return sorted(path.relative_to(folder) for path in _walk(folder))


def _walk(folder: Path) -> Iterator[Path]:
    # The folder that the user named is read even if output was written straight into it.
    ours = {_TOKEN_GRID}
    if about := read_about(folder):
        ours.update(about.files)
    if _is_cache(folder):
        ours.add(SHARDS)
    for path in folder.iterdir():
        if path.name.startswith(".") or path.name in ours:
            continue
        if path.is_file():
            yield path
        elif _is_cache(path) or read_about(path):
            log.info("%s holds interp's own output, and is not read.", path)
        elif path.is_dir() and not _leads_back(path):
            yield from _walk(path)


def _leads_back(path: Path) -> bool:
    """Whether it is a link to a folder on the way to it."""
    return path.is_symlink() and any(
        parent.resolve().is_relative_to(path.resolve()) for parent in path.absolute().parents
    )


def _is_cache(folder: Path) -> bool:
    if (folder / WORK).is_dir():  # there before the manifest is
        return True
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except (OSError, ValueError):
        return False
    return isinstance(manifest, dict) and manifest.get("format") == FORMAT
