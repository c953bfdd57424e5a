"""Reading a finished store. It needs no lock and no write access."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Int64, Shaped
from torch import Tensor

from caches.digests import digest
from caches.errors import CacheError, damaged, missing
from caches.manifest import MANIFEST, SHARDS, Manifest, read_manifest
from caches.shards import Shard

SIDE_FILE = re.compile(r"(examples|vocabulary)-[0-9a-f]{32}\.jsonl?")
_FEW_ENTRIES = 64
_HUGE_BYTES = 2**25


@dataclass(frozen=True, eq=False)
class _Holders:
    """The shard that holds each entry, for all the tensors that lie in the same shards."""

    by_key: dict[str, Shard]


@dataclass(frozen=True)
class _Copies:
    """Runs of rows to copy from one shard, in the order in which they lie there."""

    sources: Int64[np.ndarray, " entry"]
    lengths: Int64[np.ndarray, " entry"]
    targets: Int64[np.ndarray, " entry"]

    def apply(self, source: Shaped[Tensor, "row ..."], target: Shaped[Tensor, "out ..."]) -> None:
        if len(self.lengths) <= _FEW_ENTRIES:
            for start, length, to in zip(self.sources, self.lengths, self.targets, strict=True):
                target[to : to + length] = source[start : start + length]
            return
        if len(self._source_rows) < len(source) or not self._is_in_order:
            source = source.index_select(0, self._source_rows)
        target.index_copy_(0, self._target_rows, source.to(target.dtype))

    @cached_property
    def _source_rows(self) -> Int64[Tensor, " row"]:
        return torch.from_numpy(self._each_row(self.sources))

    @cached_property
    def _target_rows(self) -> Int64[Tensor, " row"]:
        return torch.from_numpy(self._each_row(self.targets))

    @cached_property
    def _is_in_order(self) -> bool:
        return torch.equal(self._source_rows, torch.arange(len(self._source_rows)))

    def _each_row(self, starts: Int64[np.ndarray, " entry"]) -> Int64[np.ndarray, " row"]:
        n_before = self.lengths.cumsum() - self.lengths
        return np.asarray((starts - n_before).repeat(self.lengths) + np.arange(self.lengths.sum()))


class Store:
    """A finished cache folder. Records are parsed, and shards opened, on first use."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self._holders_by_name: dict[str, _Holders] = {}
        self._holders_by_shards: dict[tuple[Shard, ...], _Holders] = {}
        while True:
            self.manifest = _finished_manifest(folder)
            try:
                _check_sizes(folder, self.manifest)
                # Read now and parsed later, since a run that adds examples replaces these files.
                self._records = read_side_file(folder, self.manifest.examples)
                self._vocabulary = read_side_file(folder, self.manifest.vocabulary)
                return
            except CacheError:
                # A writer may have finished, and cleared up, since the manifest was read.
                if read_manifest(folder) == self.manifest:
                    raise

    def records(self) -> Iterator[dict[str, Any]]:
        """The examples' records, in input order."""
        return map(json.loads, self._records.splitlines())

    @cached_property
    def vocabulary(self) -> dict[int, str]:
        """The text of each stored token, by its id."""
        return {int(id): text for id, text in json.loads(self._vocabulary or "{}").items()}

    def entries(self, keys: Sequence[str]) -> "Entries":
        return Entries(self, keys)

    def verify(self) -> None:
        """Check every byte against its hash, and name the first file that fails."""
        for name in self.manifest.shards:
            Shard(self.folder / SHARDS / name).verify()

    @cached_property
    def _shards(self) -> list[Shard]:
        return [Shard(self.folder / SHARDS / name) for name in self.manifest.shards]

    def holders(self, name: str) -> _Holders:
        if name not in self._holders_by_name:
            shards = tuple(shard for shard in self._shards if name in shard.names)
            if shards not in self._holders_by_shards:
                by_key = {key: shard for shard in shards for key in shard.entries}
                self._holders_by_shards[shards] = _Holders(by_key)
            self._holders_by_name[name] = self._holders_by_shards[shards]
        return self._holders_by_name[name]


class Entries:
    """Some entries of a store, located once for reading any of their tensors."""

    def __init__(self, store: Store, keys: Sequence[str]) -> None:
        self._store = store
        self._keys = keys
        self._copies: dict[_Holders, dict[Shard, _Copies]] = {}

    def have(self, name: str) -> bool:
        by_key = self._store.holders(name).by_key
        return all(key in by_key for key in self._keys)

    def lengths(self, name: str) -> list[int]:
        """Each entry's number of rows, which is the same in all its tensors."""
        by_key = self._store.holders(name).by_key
        return [len(by_key[key].entries[key]) for key in self._keys]

    def read(
        self, name: str, dtype: torch.dtype | None = None, *, part: int | None = None
    ) -> Shaped[Tensor, "row ..."]:
        """The entries' rows end to end, in memory of their own. `part` indexes each row."""
        by_shard = self._located(self._store.holders(name))
        n_rows = sum(int(copies.lengths.sum()) for copies in by_shard.values())
        rows = None
        for shard, copies in by_shard.items():
            stored = shard.tensor(name) if part is None else shard.tensor(name)[:, part]
            if rows is None:
                rows = _empty((n_rows, *stored.shape[1:]), dtype or stored.dtype)
            copies.apply(stored, rows)
        return torch.empty(0) if rows is None else rows

    def _located(self, holders: _Holders) -> dict[Shard, _Copies]:
        if holders not in self._copies:
            runs: dict[Shard, list[tuple[int, int, int]]] = defaultdict(list)
            target = 0
            for key in self._keys:
                shard = holders.by_key[key]
                rows = shard.entries[key]
                runs[shard].append((rows.start, len(rows), target))
                target += len(rows)
            self._copies[holders] = {
                shard: _Copies(*np.array(sorted(in_shard)).T) for shard, in_shard in runs.items()
            }
        return self._copies[holders]


def _empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """NumPy asks Linux for huge pages. Touching small ones takes longer than reading the shards."""
    n_bytes = prod(shape) * dtype.itemsize
    if n_bytes < _HUGE_BYTES:
        return torch.empty(shape, dtype=dtype)
    return torch.from_numpy(np.empty(n_bytes, np.uint8)).view(dtype).view(shape)


def read_side_file(folder: Path, name: str | None) -> bytes:
    """The records or the vocabulary, checked against the hash in its name. Empty for None."""
    if name is None:
        return b""
    path = folder / Path(name).name
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        raise missing(path) from None
    if not path.stem.endswith(digest(content)):
        raise damaged(path, "was altered")
    return content


def _finished_manifest(folder: Path) -> Manifest:
    manifest = read_manifest(folder)
    if manifest and manifest.examples:
        return manifest
    if manifest or (folder / SHARDS).is_dir():
        raise CacheError(
            f"{folder} is unfinished, or has lost its {MANIFEST}. Run the same capture again: "
            "it computes only what the shards lack."
        )
    finding = f"has no {MANIFEST}" if folder.is_dir() else "is not a folder"
    raise CacheError(
        f"{folder} is not a cache: it {finding}. Name the folder that "
        "`python -m experiments.cache` or `interp.capture` wrote."
    )


def _check_sizes(folder: Path, manifest: Manifest) -> None:
    for name, size in manifest.shards.items():
        path = folder / SHARDS / name
        try:
            actual_size = path.stat().st_size
        except FileNotFoundError:
            raise missing(path) from None
        if actual_size != size:
            raise damaged(path, "is truncated or altered")
