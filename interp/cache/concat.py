"""Several caches of one model as one, with no model."""

import json
import os
import shutil
import tempfile
import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from caches import Manifest, Store, Transaction
from caches.manifest import SHARDS, Run, Settings, differences
from caches.shards import Shard, write_shard
from caches.transaction import DEPEND_ON_IDENTITY
from interp.arguments import CACHE, checked, dict_of, list_of
from interp.cache.groups import joined_groups
from interp.cache.reading import Cache
from interp.cache.records import Record
from interp.cache.sources import sources
from interp.defaults import VERSION
from interp.errors import InputError
from interp.layers import Layer

SOURCE = "source"


@checked(caches=list_of(CACHE, "a list of caches") | dict_of(CACHE, "a dict of them by name"))
def concat(
    caches: Sequence[Cache] | Mapping[str, Cache], *, out: str | os.PathLike[str] | None = None
) -> Cache:
    """A new cache of the examples of a list or dict of `caches`, at the layers that all have.

    It is written to `out`, or to a folder that lasts as long as the returned cache. The label
    `source` is each example's cache: its name, or its number. A label that had this name becomes
    `earlier_source`. If two caches have an id in common, all ids get the source and a slash in
    front. Groups of one name are one group, and so are those with the same image, or the same text
    in another template.
    """
    named = dict(caches if isinstance(caches, Mapping) else enumerate(caches))
    if not named:
        raise InputError("caches must hold one cache at least.")
    first, *others = named.values()
    for other in others:
        if changes := differences(first.store.manifest.identity, other.store.manifest.identity):
            raise InputError(f"The caches differ in their {'; '.join(changes)}, so rows would too.")
    layers = _common_layers(list(named.values()))
    records = _records(named)
    folder = Path(tempfile.mkdtemp(prefix="interp-") if out is None else out)
    if folder.exists() and any(folder.iterdir()):
        raise InputError(f"{folder} is not empty. Choose a new folder as out.")
    with Transaction(folder, first.store.manifest.identity) as transaction:
        needs: dict[str, frozenset[str]] = {}
        for cache in named.values():
            _copy(cache, layers, transaction, needs)
        manifest = _manifest(list(named.values()), records, layers, transaction)
        transaction.finish(needs, lambda shards: replace(manifest, shards=shards))
    joined = Cache(Store(folder), site=first.site if first.site in layers else None)
    if out is None:
        weakref.finalize(joined.store, shutil.rmtree, folder, ignore_errors=True)
    return joined


def _common_layers(caches: Sequence[Cache]) -> dict[str, list[Layer]]:
    first = caches[0]
    common = {}
    for site, layers in first.settings["layers"].items():
        definition = first.store.manifest.sites[site]
        if all(cache.store.manifest.sites.get(site) == definition for cache in caches):
            by_cache = [cache.settings["layers"].get(site, []) for cache in caches]
            common[site] = [k for k in layers if all(k in held for held in by_cache)]
    if not any(common.values()):
        raise InputError("The caches have no site and layer in common.")
    return {site: layers for site, layers in common.items() if layers}


def _records(caches: Mapping[str, Cache] | Mapping[int, Cache]) -> list[Record]:
    counts = Counter(record.id for cache in caches.values() for record in cache.examples)
    if not counts:
        raise InputError("The caches have no examples.")
    ids_clash = max(counts.values()) > 1
    group_of = _linked_groups(list(caches.values()))
    return [
        replace(
            record,
            id=f"{name}/{record.id}" if ids_clash else record.id,
            group=group_of[record.group],
            labels=_with_label(record.labels, SOURCE, name),
        )
        for name, cache in caches.items()
        for record in cache.examples
    ]


def _linked_groups(caches: Sequence[Cache]) -> dict[str, str]:
    """For each group, the one that stands for all that a source in two caches links it with."""
    by_cache = sources(caches)
    n_caches = Counter(source for by_id in by_cache for source in set(by_id.values()))
    groups = [record.group for cache in caches for record in cache.examples]
    every_source = [source for by_id in by_cache for source in by_id.values()]
    links = [source if n_caches[source] > 1 else n for n, source in enumerate(every_source)]
    return joined_groups(groups, pd.factorize(pd.Series(links, dtype=object))[0])


def _with_label(labels: Mapping[str, object], name: str, value: object) -> Mapping[str, object]:
    if name in labels:
        labels = _with_label(labels, f"earlier_{name}", labels[name])
    return {**labels, name: value}


def _copy(
    cache: Cache,
    layers: Mapping[str, list[Layer]],
    transaction: Transaction,
    needs: dict[str, frozenset[str]],
) -> None:
    """Only what its examples use. It adds what it copies to `needs`."""
    taps = {f"{site}/{layer}" for site in layers for layer in layers[site]}
    wanted = {key for record in cache.examples for key in record.entry_keys}
    for name in cache.store.manifest.shards:
        shard = Shard(cache.folder / SHARDS / name)
        names = frozenset(name for name in shard.names if "/" not in name or name in taps)
        keys = [
            key for key in shard.entries if key in wanted and not names <= needs.get(key, set())
        ]
        if keys:
            identity = transaction.identity if shard.kind in DEPEND_ON_IDENTITY else None
            write_shard(
                transaction.folder, shard.excerpt(keys, names), identity, transaction.scratch
            )
            needs.update({key: needs.get(key, frozenset()) | names for key in keys})


def _manifest(
    caches: Sequence[Cache],
    records: Sequence[Record],
    layers: dict[str, list[Layer]],
    transaction: Transaction,
) -> Manifest:
    """Without its shards."""
    first = caches[0].store.manifest
    settings = Settings(**transaction.identity, layers=layers)
    renderings = [cache.settings.get("rendering", {}) for cache in caches]
    if all(renderings):
        settings["rendering"] = {
            name: value if all(other.get(name) == value for other in renderings) else None
            for name, value in renderings[0].items()
        }
    vocabulary = {id: text for cache in caches for id, text in cache.store.vocabulary.items()}
    info = first.info.copy()
    info["runs"] = [Run(command=f"interp.concat(<{len(caches)} caches>)", interp=VERSION)]
    lines = b"".join(record.to_line() for record in records)
    return Manifest(
        settings=settings,
        sites={site: first.sites[site] for site in layers},
        info=info,
        examples=transaction.write_side_file("examples", ".jsonl", lines),
        vocabulary=transaction.write_side_file(
            "vocabulary", ".json", json.dumps(vocabulary).encode()
        ),
        n_examples=len(records),
        shards={},
    )
