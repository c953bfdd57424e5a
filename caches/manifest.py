"""The manifest: what a cache holds, how it was made, and whether it is whole."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

FORMAT = "interp-cache"
VERSION = 1
MANIFEST = "manifest.json"


class CacheError(ValueError):
    """A cache is missing, unfinished, damaged, busy, or made with other settings."""


@dataclass(frozen=True)
class Manifest:
    settings: dict[str, Any]
    """All that the stored numbers depend on, besides each example's own content."""
    info: dict[str, Any]
    """Provenance, which never invalidates a cache: names, versions, the device."""
    complete: bool = False
    examples: str | None = None
    """The file with the records of the last run that finished."""
    n_examples: int = 0
    shards: dict[str, int] = field(default_factory=dict)
    """The size in bytes of each shard that those records use."""


def read_manifest(folder: Path) -> Manifest | None:
    """The folder's manifest, or None if it has none."""
    path = folder / MANIFEST
    if not path.is_file():
        return None
    try:
        fields = json.loads(path.read_bytes())
        name, version = fields.pop("format"), fields.pop("version")
        if name == FORMAT and version == VERSION:
            return Manifest(**fields)
    except (ValueError, KeyError, TypeError, AttributeError):
        name = None
    if name != FORMAT:
        raise CacheError(f"{path} is damaged or is not an interp manifest. Choose another folder.")
    raise CacheError(
        f"{folder} has cache format {version}, but this release reads {VERSION}. Upgrade interp."
    )


def write_manifest(folder: Path, manifest: Manifest) -> None:
    fields = {"format": FORMAT, "version": VERSION, **asdict(manifest)}
    write_atomically(folder / MANIFEST, json.dumps(fields, indent=1).encode())


def write_atomically(path: Path, data: bytes) -> None:
    """Write a file that readers see whole or not at all. The caller holds the manifest lock."""
    partial = path.with_name(".manifest.partial")
    with partial.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """One phrase for each setting that changed, nested ones under their own names."""
    found = []
    for name in sorted(old.keys() | new.keys()):
        before, after = old.get(name), new.get(name)
        if isinstance(before, dict) and isinstance(after, dict):
            found += [f"{name}.{phrase}" for phrase in differences(before, after)]
        elif before != after:
            found.append(f"{name} (was {_short(before)}, now {_short(after)})")
    return found


def _short(value: object) -> str:
    text = str(value)
    return text if len(text) <= 40 else f"{text[:24]}...{text[-12:]}"
