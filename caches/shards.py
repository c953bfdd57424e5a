"""One shard: a safetensors file of named entries, with a checksum for every tensor."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from caches.digests import digest
from caches.manifest import CacheError

SHARDS = "shards"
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
        self.path = path
        try:
            with safe_open(path, "pt") as file:
                index = (file.metadata() or {}).get("index", "")
        except FileNotFoundError:
            raise damaged(path, "is missing") from None
        except SafetensorError:
            raise damaged(path, "is truncated or damaged") from None
        if not path.stem.endswith(digest(index)):
            raise damaged(path, "has an altered header")
        fields = json.loads(index)
        ends = list(accumulate(fields["lengths"]))
        self.entries = dict(zip(fields["keys"], map(slice, [0, *ends], ends), strict=False))
        self._checksums: dict[str, str] = fields["checksums"]
        self._checked: set[str] = set()

    def tensor(self, name: str) -> Tensor:
        """One tensor, mapped from disk, and checked against its hash on first use."""
        try:
            with safe_open(self.path, "pt") as file:
                tensor = file.get_tensor(name)
        except (SafetensorError, FileNotFoundError):
            raise damaged(self.path, "is missing, truncated or damaged") from None
        if name not in self._checked and digest(tensor) != self._checksums[name]:
            raise damaged(self.path, f"was altered (in {name})")
        self._checked.add(name)
        return tensor

    def verify(self) -> None:
        for name in self._checksums:
            self.tensor(name)


def write_shard(folder: Path, block: Block, scratch: Path) -> None:
    """Write under `scratch`, then commit by renaming into the cache."""
    checksums = {name: digest(tensor) for name, tensor in block.tensors.items()}
    index = json.dumps({"keys": block.keys, "lengths": block.lengths, "checksums": checksums})
    partial = scratch / f"{block.kind}-{digest(index)}.safetensors"
    try:
        save_file(block.tensors, partial, {"index": index})
        # safetensors makes its files private; a cache is as readable as its folder.
        partial.chmod(folder.stat().st_mode & 0o666)
        partial.replace(folder / SHARDS / partial.name)
    except (SafetensorError, OSError) as error:
        partial.unlink(missing_ok=True)
        raise CacheError(
            f"Could not write to {folder}: {error}. Finished shards are kept; "
            "free some space and run again to resume."
        ) from error


def shard_paths(folder: Path) -> list[Path]:
    """The shards that the store wrote, and no other file."""
    return sorted(path for path in (folder / SHARDS).glob("*") if _NAME.fullmatch(path.name))


def damaged(path: Path, finding: str) -> CacheError:
    return CacheError(
        f"{path} {finding}. Restore it from a copy, or run the capture again with overwrite, "
        "which recomputes only what is damaged."
    )
