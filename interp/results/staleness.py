"""Whether the sources of a saved result still are what it was computed from."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from caches import CacheError, digest
from caches.manifest import MANIFEST
from interp.cache.reading import Cache, open_cache
from interp.models.checkpoint import checkpoint_id, file_sha256
from interp.results.about import About
from interp.results.provenance import Source


@dataclass(frozen=True)
class Check:
    changed: list[str]
    """The kinds of source that have changed since. With any, the result is stale."""
    not_found: list[str]
    """Those that are no longer where they were, so that nothing can be said of them."""


def check_sources(about: About, folder: Path, nearby: Sequence[Cache] = ()) -> Check:
    """`folder` is where the result now lies. One of the caches `nearby` may be its own, moved."""
    if about.provenance is None:
        return _check_release_0_1(about, folder)
    check = Check([], [])
    for source, way in zip(about.provenance.sources, about.relative_paths, strict=True):
        if source.path is None:
            continue
        places = [folder / way, Path(source.path)] if way else [Path(source.path)]
        fingerprints = (_fingerprint_at(place, source) for place in places)
        now = next(filter(None, fingerprints), None)
        if now is None and not _is_among(source, nearby):
            check.not_found.append(source.kind)
        elif now not in (None, source.fingerprint):
            check.changed.append(source.kind)
    return check


def _fingerprint_at(path: Path, source: Source) -> str | None:
    """None if no such thing is there."""
    try:
        if source.kind == "cache":
            return _cache_fingerprint(open_cache(path), source)
        return checkpoint_id(path) if source.kind == "model" else file_sha256(path)
    except (OSError, ValueError):
        return None


def _cache_fingerprint(cache: Cache, source: Source) -> str:
    return cache.at(source.site).fingerprint if source.site in cache.sites else "another site"


def _is_among(source: Source, caches: Sequence[Cache]) -> bool:
    return any(_cache_fingerprint(cache, source) == source.fingerprint for cache in caches)


def _check_release_0_1(about: About, folder: Path) -> Check:
    around = [parent for parent in folder.absolute().parents if (parent / MANIFEST).is_file()]
    if about.format_1_cache is None or not around:
        return Check([], ["source"])
    try:
        manifest = open_cache(around[0]).store.manifest
    except CacheError:
        return Check([], ["cache"])
    if manifest.version > 1:
        # That hash is of a manifest in format 1. A cache that began in that format may be the same.
        return (
            Check(["cache"], []) if "interp" in manifest.info["versions"] else Check([], ["source"])
        )
    as_written = json.loads((around[0] / MANIFEST).read_bytes())["settings"]
    is_same = digest(as_written, manifest.examples) == about.format_1_cache
    return Check([] if is_same else ["cache"], [])
