"""Gathering blocks into shards, which are hashed and written on other threads."""

import tempfile
import time
from collections import defaultdict, deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Self

import torch

from caches.manifest import Identity
from caches.shards import Block, write_shard

SHARD_BYTES = 32 * 2**20
SHARD_SECONDS = 30
_MAX_THREADS = 4


class ShardWriter:
    """`identity` is what the blocks depend on, or None if their keys say all."""

    def __init__(self, folder: Path, scratch: Path, identity: Identity | None) -> None:
        self._folder = folder
        self._scratch = Path(tempfile.mkdtemp(dir=scratch))
        self._identity = identity
        self._blocks: list[Block] = []
        self._n_bytes = 0
        self._started = time.monotonic()
        self._n_threads = min(torch.get_num_threads(), _MAX_THREADS)
        self._threads = ThreadPoolExecutor(self._n_threads)
        self._writing: deque[Future[None]] = deque()

    def add(self, block: Block) -> None:
        self._blocks.append(block)
        self._n_bytes += sum(tensor.nbytes for tensor in block.tensors.values())
        if self._n_bytes >= SHARD_BYTES or time.monotonic() - self._started > SHARD_SECONDS:
            self._flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Commit what is finished, after an error or Ctrl-C too."""
        with self._threads:
            self._flush()
            self._wait(n_left=0)

    def _wait(self, n_left: int) -> None:
        """Raises what any finished write has raised."""
        while len(self._writing) > n_left or (self._writing and self._writing[0].done()):
            self._writing[0].result()
            self._writing.popleft()

    def _flush(self) -> None:
        self._wait(n_left=self._n_threads - 1)
        if self._blocks:
            self._writing.append(self._threads.submit(self._write, self._blocks))
        self._blocks = []
        self._n_bytes = 0
        self._started = time.monotonic()

    def _write(self, blocks: list[Block]) -> None:
        alike: dict[tuple[str, ...], list[Block]] = defaultdict(list)
        refusal = None
        for block in blocks:
            try:
                block.ready()
            except Exception as error:  # the other blocks are finished work, and are kept
                refusal = refusal or error
            else:
                alike[block.kind, *block.tensors].append(block)
        for parts in alike.values():
            write_shard(self._folder, _joined(parts), self._identity, self._scratch)
        if refusal:
            raise refusal


def _joined(blocks: list[Block]) -> Block:
    first = blocks[0]
    if len(blocks) == 1:
        return replace(first, tensors={name: x.contiguous() for name, x in first.tensors.items()})
    return Block(
        first.kind,
        [key for block in blocks for key in block.keys],
        [length for block in blocks for length in block.lengths],
        {name: torch.cat([block.tensors[name] for block in blocks]) for name in first.tensors},
    )
