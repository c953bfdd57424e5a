"""Reading a finished store."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from caches.digests import digest
from caches.manifest import MANIFEST, CacheError, read_manifest
from caches.shards import SHARDS, Shard, damaged


class Store:
    """A finished cache folder. Opening reads the manifest; all else loads on first use."""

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

    def records(self) -> Iterator[dict[str, Any]]:
        """The examples' records, in input order."""
        return read_records(self.folder / str(self.manifest.examples))

    @cached_property
    def _shards(self) -> dict[str, Shard]:
        shards = [Shard(self.folder / SHARDS / name) for name in self.manifest.shards]
        return {key: shard for shard in shards for key in shard.entries}

    def n_rows(self, key: str) -> int:
        rows = self._shards[key].entries[key]
        return int(rows.stop - rows.start)

    def read(self, keys: Sequence[str], name: str, dtype: torch.dtype | None = None) -> Tensor:
        """One tensor's rows for these entries, end to end, in memory of their own."""
        runs: dict[Shard, list[list[int]]] = defaultdict(list)
        n_rows = 0
        for key in keys:
            shard = self._shards[key]
            rows, found = shard.entries[key], runs[shard]
            runs_on = found and found[-1][1] == rows.start
            if runs_on and found[-1][2] + rows.start - found[-1][0] == n_rows:
                found[-1][1] = rows.stop
            else:
                found.append([rows.start, rows.stop, n_rows])
            n_rows += rows.stop - rows.start
        out = None
        for shard, found in runs.items():
            tensor = shard.tensor(name)
            if out is None:
                out = torch.empty(n_rows, *tensor.shape[1:], dtype=dtype or tensor.dtype)
            for start, stop, at in found:
                out[at : at + stop - start] = tensor[start:stop]
        return torch.empty(0) if out is None else out

    def verify(self) -> None:
        """Check every byte against its hash, and name the first file that fails."""
        next(self.records(), None)
        for name in self.manifest.shards:
            Shard(self.folder / SHARDS / name).verify()


def read_records(path: Path) -> Iterator[dict[str, Any]]:
    if not path.is_file():
        raise damaged(path, "is missing")
    data = path.read_bytes()
    if not path.stem.endswith(digest(data)):
        raise damaged(path, "was altered")
    return map(json.loads, data.splitlines())
