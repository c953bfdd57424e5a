"""What a result was computed from, and with which options."""

import json
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypedDict

from caches import Store, digest
from interp.cache.naming import data_name, is_temporary
from interp.cache.reading import Cache, Record
from interp.display import joined
from interp.models.checkpoint import file_sha256
from interp.text import Json

_EXCERPT = 200


class Data(TypedDict):
    """Some examples, for a reader."""

    phrase: str
    """Such as "600 texts (cities.csv)"."""
    names: list[str]
    n_examples: int
    first_text: str


def data_of(cache: Cache) -> Data:
    first = cache.examples[0].messages[-1]["content"] if len(cache) else ""
    names = cache.info.get("data", [])
    return Data(
        phrase=data_name(cache), names=names, n_examples=len(cache), first_text=excerpt(first)
    )


def excerpt(text: str) -> str:
    """Its end."""
    return text if len(text) <= _EXCERPT else f"…{text[-_EXCERPT:]}"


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
    model: str | None = None
    """The name of its model, if it has one."""
    data: Data | None = None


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

    @property
    def subject(self) -> str:
        """The model and the data, as figures name them."""
        return " on ".join(filter(None, [self.models, self.data]))

    @property
    def models(self) -> str:
        return joined(source.model for source in self.sources if source.model)

    @property
    def data(self) -> str:
        return joined(source.data["phrase"] for source in self.sources if source.data)

    def repeats(self, earlier: "Provenance") -> bool:
        """Whether it is the same analysis, with the same options, of the same content."""
        same_question = (self.analysis, self.options) == (earlier.analysis, earlier.options)
        fingerprints = [source.fingerprint for source in self.sources]
        return same_question and fingerprints == [source.fingerprint for source in earlier.sources]


def _as_json(value: object) -> object:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def cache_sources(caches: Iterable[Cache]) -> list[Source]:
    """The whole caches that these are parts of, once each. `subset_option` says which parts."""
    parts: dict[tuple[Store, str], dict[str, Record]] = defaultdict(dict)
    for cache in caches:
        parts[cache.store, cache.site] |= {record.id: record for record in cache.examples}
    return [
        _cache_source(Cache(store, list(records.values()), site))
        for (store, site), records in parts.items()
    ]


def _cache_source(used: Cache) -> Source:
    whole = Cache(used.store, site=used.site)
    settings = whole.settings
    description = (
        f"{len(whole):,} examples from {whole.model_name} (weights {settings['weights']:.8}, "
        f"{settings['dtype']}), {settings['tokens']} tokens, site {whole.site}"
    )
    path = None if is_temporary(used) else str(used.folder.resolve())
    return Source(
        "cache", description, whole.fingerprint, path, used.site, used.model_name, data_of(used)
    )


def subset_option(cache: Cache) -> str:
    """Which of its store's examples a cache has."""
    if len(cache) == cache.store.manifest.n_examples:
        return "all"
    return f"{len(cache):,} ({digest([record.id for record in cache.examples]):.8})"


def file_source(path: str | os.PathLike[str]) -> Source:
    file = Path(path).resolve()
    return Source("file", file.name, file_sha256(file), str(file))
