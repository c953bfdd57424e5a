"""Reading a finished store."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from caches.digests import digest
from caches.manifest import MANIFEST, CacheError, read_manifest
from caches.shards import SHARDS, Shard, damaged

_FEW_ENTRIES = 64


@dataclass(frozen=True)
class Entries:
    """Some entries, located once for reading any of their tensors."""

    places: dict[Shard, np.ndarray]
    """For each entry in a shard: its first row there, its length, and its first row in a result."""
    n_rows: int

    def read(self, name: str, dtype: torch.dtype | None = None) -> Tensor:
        """The entries' rows end to end, in memory of their own."""
        out = None
        for shard, places in self.places.items():
            tensor, (starts, lengths, targets) = shard.tensor(name), places.T
            if out is None:
                out = torch.empty(self.n_rows, *tensor.shape[1:], dtype=dtype or tensor.dtype)
            if len(places) <= _FEW_ENTRIES:
                for start, length, at in places.tolist():
                    out[at : at + length] = tensor[start : start + length]
                continue
            within = np.arange(lengths.sum()) - (lengths.cumsum() - lengths).repeat(lengths)
            rows, at = (first.repeat(lengths) + within for first in (starts, targets))
            if not np.array_equal(rows, np.arange(len(tensor))):
                tensor = tensor.index_select(0, torch.from_numpy(rows))
            out.index_copy_(0, torch.from_numpy(at), tensor.to(out.dtype))
        return torch.empty(0) if out is None else out


class Store:
    """A finished cache folder. Records are parsed, and shards opened, on first use."""

    def __init__(self, folder: Path) -> None:
        manifest = read_manifest(folder)
        if manifest is None:
            finding = f"has no {MANIFEST}" if folder.is_dir() else "is not a folder"
            raise CacheError(
                f"{folder} is not a cache: it {finding}. Name the folder that "
                "`python -m experiments.cache` or `interp.capture` wrote."
            )
        if not manifest.complete:
            raise CacheError(f"{folder} is unfinished. Run the same capture again to resume it.")
        for name, size in manifest.shards.items():
            path = folder / SHARDS / name
            if not path.is_file() or path.stat().st_size != size:
                raise damaged(path, "is truncated or altered" if path.exists() else "is missing")
        self.folder = folder.absolute()
        self.manifest = manifest
        # Read now and parsed later, since a run that adds examples replaces this file.
        self._records = record_bytes(folder / str(manifest.examples))

    def records(self) -> Iterator[dict[str, Any]]:
        """The examples' records, in input order."""
        return map(json.loads, self._records.splitlines())

    @cached_property
    def _shards(self) -> dict[str, Shard]:
        shards = [Shard(self.folder / SHARDS / name) for name in self.manifest.shards]
        return {key: shard for shard in shards for key in shard.entries}

    def n_rows(self, key: str) -> int:
        rows = self._shards[key].entries[key]
        return int(rows.stop - rows.start)

    def select(self, keys: Sequence[str]) -> "Entries":
        by_shard: dict[Shard, list[tuple[int, int, int]]] = defaultdict(list)
        n_rows = 0
        for key in keys:
            rows = self._shards[key].entries[key]
            by_shard[self._shards[key]].append((rows.start, rows.stop - rows.start, n_rows))
            n_rows += rows.stop - rows.start
        return Entries({shard: np.array(sorted(own)) for shard, own in by_shard.items()}, n_rows)

    def read(self, keys: Sequence[str], name: str) -> Tensor:
        return self.select(keys).read(name)

    def verify(self) -> None:
        """Check every byte against its hash, and name the first file that fails."""
        for name in self.manifest.shards:
            Shard(self.folder / SHARDS / name).verify()


def record_bytes(path: Path) -> bytes:
    if not path.is_file():
        raise damaged(path, "is missing")
    data = path.read_bytes()
    if not path.stem.endswith(digest(data)):
        raise damaged(path, "was altered")
    return data
