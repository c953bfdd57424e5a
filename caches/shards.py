"""One shard: a safetensors file of named entries, with a checksum for every tensor."""

import json
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from caches.digests import digest
from caches.errors import damaged, missing, unwritable
from caches.manifest import SHARDS, Identity

_NAME = re.compile(r"[a-z]+-[0-9a-f]{32}\.safetensors")


@dataclass(frozen=True)
class Block:
    """Entries laid end to end: entry `keys[i]` owns `lengths[i]` rows of every tensor."""

    kind: str
    keys: list[str]
    lengths: list[int]
    tensors: dict[str, Tensor]
    ready: Callable[[], None] = lambda: None
    """Returns once the tensors hold their values, and raises if those must not be stored."""


class Shard:
    """An immutable file. Its name is the hash of its index, which holds the tensors' hashes."""

    def __init__(self, path: Path) -> None:
        try:
            with safe_open(path, "pt") as file:
                header = (file.metadata() or {}).get("index", "")
        except FileNotFoundError:
            raise missing(path) from None
        except SafetensorError:
            raise damaged(path, "is truncated or damaged") from None
        if not path.stem.endswith(digest(header)):
            raise damaged(path, "has an altered header")
        index = json.loads(header)
        ends = list(accumulate(index["lengths"]))
        self.path = path
        self.kind = path.name.partition("-")[0]
        self.entries = dict(zip(index["keys"], map(range, [0, *ends], ends), strict=False))
        """The rows of each key."""
        self.identity: Identity | None = index.get("settings")
        """What its activations depend on. Format 1 left that to the manifest."""
        self.names = frozenset[str](index["checksums"])
        self._checksums: dict[str, str] = index["checksums"]
        self._checked: set[str] = set()

    def tensor(self, name: str) -> Tensor:
        """One tensor, mapped from disk, and checked against its hash on first use."""
        try:
            with safe_open(self.path, "pt") as file:
                tensor = file.get_tensor(name)
        except FileNotFoundError:
            raise missing(self.path) from None
        except SafetensorError:
            raise damaged(self.path, "is truncated or damaged") from None
        if name not in self._checked and digest(tensor) != self._checksums[name]:
            raise damaged(self.path, f"was altered (in {name})")
        self._checked.add(name)
        return tensor

    def verify(self) -> None:
        for name in self._checksums:
            self.tensor(name)

    def excerpt(self, keys: list[str], names: Collection[str]) -> Block:
        """Some of its entries, with some of its tensors."""
        rows = torch.cat([torch.arange(self.entries[k].start, self.entries[k].stop) for k in keys])
        tensors = {name: self.tensor(name)[rows] for name in self._checksums if name in names}
        return Block(self.kind, keys, [len(self.entries[key]) for key in keys], tensors)


def write_shard(folder: Path, block: Block, identity: Identity | None, scratch: Path) -> Path:
    """Write under `scratch`, then commit by renaming into the cache."""
    checksums = {name: digest(tensor) for name, tensor in block.tensors.items()}
    index = json.dumps(
        {"keys": block.keys, "lengths": block.lengths, "checksums": checksums, "settings": identity}
    )
    partial = scratch / f"{block.kind}-{digest(index)}.safetensors"
    try:
        save_file(block.tensors, partial, {"index": index})
        # safetensors makes its files private; a cache is as readable as its folder.
        with suppress(OSError):  # some mounts have no permissions to set
            partial.chmod(folder.stat().st_mode & 0o666)
        return partial.replace(folder / SHARDS / partial.name)
    except (SafetensorError, OSError) as error:
        partial.unlink(missing_ok=True)
        raise unwritable(folder, error) from error


def shard_paths(folder: Path) -> list[Path]:
    """The shards that the store wrote, and no other file."""
    return sorted(path for path in (folder / SHARDS).glob("*") if _NAME.fullmatch(path.name))
