"""What a result was computed from, and with which options."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from caches import digest
from interp.cache.reading import Cache
from interp.models.checkpoint import file_sha256
from interp.text import Json


@dataclass(frozen=True)
class Source:
    kind: Literal["cache", "model", "examples", "file"]
    description: str
    fingerprint: str
    """A hash of its content when the result was computed."""
    path: str | None = None
    """Where it lay, if it can be looked at again to see whether it has changed."""
    site: str | None = None
    """Of a cache."""


@dataclass(frozen=True)
class Provenance:
    analysis: str
    options: Mapping[str, Json]
    """With defaults filled in."""
    sources: Sequence[Source]

    def __post_init__(self) -> None:
        # As JSON will give them back, so that saved options compare equal to these.
        plain = json.loads(json.dumps(self.options, default=_as_json))
        object.__setattr__(self, "options", plain)

    def repeats(self, earlier: "Provenance") -> bool:
        """Whether it is the same analysis, with the same options, of the same content."""
        same_question = (self.analysis, self.options) == (earlier.analysis, earlier.options)
        fingerprints = [source.fingerprint for source in self.sources]
        return same_question and fingerprints == [source.fingerprint for source in earlier.sources]


def _as_json(value: object) -> object:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def cache_sources(caches: Iterable[Cache]) -> list[Source]:
    """The whole caches that these are parts of, once each. `subset_option` says which parts."""
    distinct = {(cache.store, cache.site): cache for cache in caches}
    return [_cache_source(cache) for cache in distinct.values()]


def _cache_source(cache: Cache) -> Source:
    whole = Cache(cache.store, site=cache.site)
    settings = whole.settings
    description = (
        f"{len(whole):,} examples from {whole.model_name} (weights {settings['weights']:.8}, "
        f"{settings['dtype']}), {settings['tokens']} tokens, site {whole.site}"
    )
    return Source("cache", description, whole.fingerprint, str(cache.folder.resolve()), cache.site)


def subset_option(cache: Cache) -> str:
    """Which of its store's examples a cache has."""
    if len(cache) == cache.store.manifest.n_examples:
        return "all"
    return f"{len(cache):,} ({digest([record.id for record in cache.examples]):.8})"


def file_source(path: str | os.PathLike[str]) -> Source:
    file = Path(path).resolve()
    return Source("file", file.name, file_sha256(file), str(file))
