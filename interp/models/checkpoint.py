"""A checkpoint's files, and their identity. Nothing here needs transformers."""

import hashlib
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from huggingface_hub.constants import HF_ASSETS_CACHE

from caches import digest
from interp.text import Json

_NOT_BEHAVIOUR = ("_name_or_path", "transformers_version", "dtype", "use_cache", "architectures")
_SHA256_LENGTH = 64


class FileState(NamedTuple):
    inode: int
    size: int
    modified: int


def file_state(file: Path) -> FileState:
    stat = file.stat()
    return FileState(stat.st_ino, stat.st_size, stat.st_mtime_ns)


def was_rewritten(file: Path, before: FileState) -> bool:
    """Whether that very file has been written since. Removing or replacing it leaves it whole."""
    if not file.exists():
        return False
    now = file_state(file)
    return now.inode == before.inode and now != before


def weight_files(folder: Path, fetch: Callable[[str], object] = lambda name: None) -> list[Path]:
    """The checkpoint's safetensors files, if it has any. `fetch` brings one into the folder."""
    single = folder / "model.safetensors"
    fetch(single.name)
    if single.is_file():
        return [single]
    index = folder / "model.safetensors.index.json"
    fetch(index.name)
    if not index.is_file():
        return []
    names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    for name in names:
        fetch(name)
    return [folder / name for name in names]


def checkpoint_id(folder: Path) -> str:
    """A hash of the weights and the configuration, as the files now are."""
    config = json.loads((folder / "config.json").read_bytes())
    # transformers also applies an adapter, and may run code, that lies beside the weights.
    beside = list(folder.glob("adapter_*"))
    if "auto_map" in config:
        beside += folder.glob("*.py")
    files = [*weight_files(folder), *sorted(beside)]
    return digest([file_sha256(file) for file in files], behaviour(config))


def behaviour(config: Mapping[str, Json]) -> dict[str, Json]:
    """A configuration without the settings that change no output."""
    return {
        name: behaviour(value) if isinstance(value, dict) else value
        for name, value in config.items()
        if name not in _NOT_BEHAVIOUR
    }


def file_sha256(file: Path) -> str:
    """The hub names blobs by this hash. Other files are hashed once for each version of them."""
    blob = file.readlink() if file.is_symlink() else file
    if blob.parent.name == "blobs" and len(blob.name) == _SHA256_LENGTH:
        return blob.name
    file = file.resolve()
    stat = file.stat()
    version = digest(str(file), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino)
    note = Path(HF_ASSETS_CACHE, "interp", version)
    if note.is_file() and len(remembered := note.read_text()) == _SHA256_LENGTH:
        return remembered
    with file.open("rb") as stream:
        sha256 = hashlib.file_digest(stream, "sha256").hexdigest()
    with suppress(OSError):  # a read-only home only costs the time to hash again
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(sha256)
    return sha256
