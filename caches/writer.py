"""Writing a store: shards commit one by one, and the manifest says when they make a whole."""

import json
import shutil
import tempfile
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from filelock import FileLock, Timeout

from caches.digests import digest
from caches.manifest import (
    CacheError,
    Manifest,
    differences,
    read_manifest,
    write_atomically,
    write_manifest,
)
from caches.reader import record_bytes
from caches.shards import SHARDS, Block, Shard, shard_paths, write_shard

SHARD_BYTES = 32 * 2**20
SHARD_SECONDS = 30
_WORK = ".interp"


class ShardWriter:
    """Gathers blocks of one kind into shards, and writes them on a thread of its own."""

    def __init__(self, folder: Path, scratch: Path) -> None:
        self._folder = folder
        self._scratch = Path(tempfile.mkdtemp(dir=scratch))
        self._blocks: list[Block] = []
        self._n_bytes = 0
        self._started = time.monotonic()
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def add(self, block: Block) -> None:
        self._blocks.append(block)
        self._n_bytes += sum(tensor.nbytes for tensor in block.tensors.values())
        if self._n_bytes >= SHARD_BYTES or time.monotonic() - self._started > SHARD_SECONDS:
            self._flush()

    def _flush(self) -> None:
        if self._writing:
            self._writing.result()
        if self._blocks:
            self._writing = self._thread.submit(self._write, self._blocks)
        self._blocks, self._n_bytes, self._started = [], 0, time.monotonic()

    def _write(self, blocks: list[Block]) -> None:
        for block in blocks:
            block.ready()
        whole = blocks[0]
        if len(blocks) > 1:
            whole = Block(
                whole.kind,
                [key for block in blocks for key in block.keys],
                [length for block in blocks for length in block.lengths],
                {name: torch.cat([b.tensors[name] for b in blocks]) for name in whole.tensors},
            )
        write_shard(self._folder, whole, self._scratch)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Commit what is finished, after an error or Ctrl-C too."""
        with self._thread:
            self._flush()
            self._flush()


class Transaction:
    """The right to write a cache folder, or to add one named `part` beside the other parts."""

    def __init__(self, folder: Path, *, part: str | None = None) -> None:
        self.folder = folder
        self._name = f"part-{part}" if part else "whole"
        self.scratch = folder / _WORK / self._name
        self._own = FileLock(folder / _WORK / f"{self._name}.lock", blocking=False)
        self._manifest_lock = FileLock(folder / _WORK / "manifest.mutex")
        self._stale: list[Path] = []

    def __enter__(self) -> Self:
        read_manifest(self.folder)
        (self.folder / _WORK).mkdir(parents=True, exist_ok=True)
        with self._manifest_lock:
            if self._is_busy("part-*.lock" if self._name == "whole" else "whole.lock"):
                raise self._busy()
            try:
                self._own.acquire()
            except Timeout:
                raise self._busy() from None
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.scratch.mkdir()
        (self.folder / SHARDS).mkdir(exist_ok=True)
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)
        self._own.release()

    def _is_busy(self, pattern: str) -> bool:
        """Whether another writer holds one of these locks."""
        try:
            for path in (self.folder / _WORK).glob(pattern):
                if path.stem != self._name:
                    with FileLock(path, blocking=False):
                        pass
        except Timeout:
            return True
        return False

    def _busy(self, how: str = "") -> CacheError:
        return CacheError(
            f"Another process is writing {self.folder}{how}. Wait for it, or choose another folder."
        )

    def reusable(self, settings: dict[str, Any], *, overwrite: bool) -> set[str]:
        """The entries that a run with these settings need not compute. Changes nothing."""
        with self._manifest_lock:
            old, paths = read_manifest(self.folder), shard_paths(self.folder)
        changes = differences(old.settings, settings) if old else ["a missing manifest"]
        if changes and paths and not overwrite:
            raise CacheError(
                f"{self.folder} was made with different {'; '.join(changes)}. "
                "Choose another folder, or overwrite this one."
            )
        self._stale = paths if changes else []
        keys: set[str] = set()
        for path in [] if changes else paths:
            try:
                shard = Shard(path)
                if overwrite:
                    shard.verify()
                keys.update(shard.entries)
            except CacheError:
                if not overwrite:
                    raise
                self._stale.append(path)
        return keys

    @property
    def n_stale_bytes(self) -> int:
        """The space that `begin` will free."""
        return sum(path.stat().st_size for path in self._stale)

    def finished_records(self) -> list[dict[str, Any]]:
        """The records of the last run that finished here."""
        with self._manifest_lock:
            old = read_manifest(self.folder)
            data = record_bytes(self.folder / old.examples) if old and old.examples else b""
        return [*map(json.loads, data.splitlines())]

    def begin(self, settings: dict[str, Any], info: dict[str, Any]) -> None:
        """Mark the cache unfinished, and delete what `reusable` was allowed to overwrite."""
        with self._manifest_lock:
            old = read_manifest(self.folder)
            others = set(shard_paths(self.folder)) - set(self._stale)
            if old and old.settings != settings and (others or self._is_busy("*.lock")):
                raise self._busy(" with other settings")
            if old:
                write_manifest(self.folder, replace(old, complete=False))
            while self._stale:
                self._stale.pop().unlink()
            if not old or old.settings != settings:
                write_manifest(self.folder, Manifest(settings, info))
                if old and old.examples:
                    (self.folder / Path(old.examples).name).unlink(missing_ok=True)

    def finish(self, records: Iterable[dict[str, Any]], keys: Sequence[str]) -> bool:
        """Publish the records if every entry in `keys` is there, and say whether it was."""
        with self._manifest_lock:
            missing, sizes = set(keys), {}
            for path in shard_paths(self.folder):
                entries = {} if path in self._stale else Shard(path).entries
                if not missing.isdisjoint(entries):
                    missing.difference_update(entries)
                    sizes[path.name] = path.stat().st_size
            old = read_manifest(self.folder)
            if missing or old is None:
                return False
            lines = [json.dumps(record).encode() + b"\n" for record in records]
            data = b"".join(lines)
            name = f"examples-{digest(data)}.jsonl"
            write_atomically(self.folder / name, data)
            new = replace(old, complete=True, examples=name, n_examples=len(lines), shards=sizes)
            write_manifest(self.folder, new)
            if old.examples and old.examples != name:
                (self.folder / Path(old.examples).name).unlink(missing_ok=True)
            return True
