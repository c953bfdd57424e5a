"""Changing a cache. Shards are only added, until one rename makes a new manifest current."""

import os
import shutil
from collections.abc import Callable, Collection
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from caches.digests import digest
from caches.errors import CacheError, unwritable
from caches.inventory import Inventory, Needs, Use
from caches.manifest import MANIFEST, SHARDS, Identity, Manifest, differences, read_manifest
from caches.reader import SIDE_FILE
from caches.shards import Shard, shard_paths, write_shard

WORK = ".interp"
DEPEND_ON_IDENTITY = ("rows", "tokens", "patterns")
"""The keys of the other kinds of shard are hashes of all that is in them."""


class Transaction:
    """The right to write a cache folder, or to add one named `part` beside the other parts.

    Without `overwrite` no shard is ever deleted. With it, `finish` deletes every byte that the
    new cache does not use, once that cache is in place.
    """

    def __init__(
        self, folder: Path, identity: Identity, *, overwrite: bool = False, part: str | None = None
    ) -> None:
        self.folder = folder
        self.identity = identity
        self.overwrite = overwrite
        self._name = f"part-{part}" if part else "whole"
        self._work = folder / WORK
        self.scratch = self._work / self._name
        self._lock = FileLock(self._work / f"{self._name}.lock", blocking=False)
        self._manifest_lock = FileLock(self._work / "manifest.mutex")
        self._damaged: set[str] = set()

    def __enter__(self) -> Self:
        read_manifest(self.folder)  # someone else's manifest.json is refused before any change
        with ExitStack() as undo:
            try:
                self._work.mkdir(parents=True, exist_ok=True)
                with self._manifest_lock:
                    self._claim()
                undo.push(self)
                shutil.rmtree(self.scratch, ignore_errors=True)
                self.scratch.mkdir()
                (self.folder / SHARDS).mkdir(exist_ok=True)
            except OSError as error:
                raise unwritable(self.folder, error) from None
            undo.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)
        self._lock.release()

    def inventory(self) -> Inventory:
        """What need not be computed. Without `overwrite`, another cache's folder is refused."""
        with self._manifest_lock:
            manifest = read_manifest(self.folder)
            paths = shard_paths(self.folder)
        if not self.overwrite:
            self._refuse_another_identity(manifest, paths)
        return self._scan(manifest, paths, verify=paths if self.overwrite else ())

    def n_bytes_to_copy(self, inventory: Inventory, needs: Needs) -> int:
        """What `finish` writes in order to drop unused entries from shards that it keeps."""
        if not self.overwrite:
            return 0
        return sum(use.n_bytes for use in inventory.uses(needs) if not use.is_whole)

    def write_side_file(self, stem: str, suffix: str, content: bytes) -> str:
        """Add a file that a manifest will name, and return its name."""
        name = f"{stem}-{digest(content)}{suffix}"
        assert SIDE_FILE.fullmatch(name)
        self._write_atomically(name, content)
        return name

    def finish(self, needs: Needs, describe: Callable[[dict[str, int]], Manifest]) -> bool:
        """Make the cache current if all that it needs is there, and say whether it was.

        `describe` makes its manifest, given the size of each of its shards.
        """
        with self._manifest_lock:
            old = read_manifest(self.folder)
            paths = shard_paths(self.folder)
            # A damaged shard may have been computed again under the same name.
            suspect = [path for path in paths if path.name in self._damaged]
            inventory = self._scan(old, paths, verify=suspect)
            if not inventory.satisfies(needs):
                return False
            used = [self._without_unused(use) for use in inventory.uses(needs)]
            if old or self.overwrite:
                # A power cut must not leave the new manifest without its data and the old one gone.
                for path in used:
                    _flush_to_disk(path)
            new = describe({path.name: path.stat().st_size for path in sorted(used)})
            self._write_atomically(MANIFEST, new.to_bytes())
            self._delete_unused(new)
            return True

    def _claim(self) -> None:
        """Parts may run side by side if they have one identity. A whole run has to be alone."""
        rivals = "part-*.lock" if self._name == "whole" else "whole.lock"
        note = self._work / "identity"
        if self._is_held(rivals):
            raise self._busy()
        if not self._is_held("*.lock"):
            note.write_text(digest(self.identity))
        elif note.read_text() != digest(self.identity):
            raise self._busy(" with other settings")
        try:
            self._lock.acquire()
        except Timeout:
            raise self._busy() from None

    def _is_held(self, pattern: str) -> bool:
        """Whether any writer holds one of these locks."""
        try:
            for path in self._work.glob(pattern):
                with FileLock(path, blocking=False):
                    pass
        except Timeout:
            return True
        return False

    def _busy(self, how: str = "") -> CacheError:
        return CacheError(
            f"Another process is writing {self.folder}{how}. Wait for it, or choose another folder."
        )

    def _refuse_another_identity(self, manifest: Manifest | None, paths: list[Path]) -> None:
        if manifest:
            recorded: list[Identity | None] = [manifest.identity] if paths else []
        else:
            recorded = recorded_identities(self.folder)
        if not recorded or self.identity in recorded:
            return
        if recorded[0] is None:
            raise CacheError(
                f"{self.folder} has lost its manifest, and its shards are in format 1, which do "
                "not say how they were made. Restore it, choose another folder, or overwrite."
            )
        changes = "; ".join(differences(recorded[0], self.identity))
        raise CacheError(
            f"{self.folder} was made with different {changes}. "
            "Choose another folder, or overwrite this one."
        )

    def _scan(
        self, manifest: Manifest | None, paths: list[Path], *, verify: Collection[Path]
    ) -> Inventory:
        inventory = Inventory()
        to_verify = set(verify)
        for path in paths:
            try:
                shard = Shard(path)
                if self._fits(shard, manifest):
                    if path in to_verify:
                        shard.verify()
                    inventory.add(shard)
            except CacheError:
                if manifest and path.name in manifest.shards and not self.overwrite:
                    raise
                self._damaged.add(path.name)
        return inventory

    def _fits(self, shard: Shard, manifest: Manifest | None) -> bool:
        if shard.kind not in DEPEND_ON_IDENTITY:
            return True
        if shard.identity is not None:
            return shard.identity == self.identity
        # In format 1 the manifest speaks for every shard. Later ones speak for those they list.
        if manifest is None or manifest.identity != self.identity:
            return False
        return manifest.version == 1 or shard.path.name in manifest.shards

    def _without_unused(self, use: Use) -> Path:
        shard = use.shard
        if use.is_whole or not self.overwrite:
            return shard.path
        identity = self.identity if shard.kind in DEPEND_ON_IDENTITY else None
        return write_shard(self.folder, shard.excerpt(use.keys, use.names), identity, self.scratch)

    def _write_atomically(self, name: str, content: bytes) -> None:
        partial = self.scratch / name
        try:
            partial.write_bytes(content)
            _flush_to_disk(partial)
            partial.replace(self.folder / name)
        except OSError as error:
            raise unwritable(self.folder, error) from error

    def _delete_unused(self, manifest: Manifest) -> None:
        for path in self.folder.iterdir():
            is_current = path.name in (manifest.examples, manifest.vocabulary)
            if SIDE_FILE.fullmatch(path.name) and not is_current:
                path.unlink()
        if self.overwrite:
            for path in shard_paths(self.folder):
                if path.name not in manifest.shards:
                    path.unlink()
            for scratch in self._work.glob("part-*/"):  # left by parts that were killed
                shutil.rmtree(scratch, ignore_errors=True)


def recorded_identities(folder: Path) -> list[Identity | None]:
    """How the activations in a folder without a manifest were made, by their shards' own word."""
    identities: list[Identity | None] = []
    for path in shard_paths(folder):
        try:
            shard = Shard(path)
        except CacheError:
            continue
        if shard.kind in DEPEND_ON_IDENTITY and shard.identity not in identities:
            identities.append(shard.identity)
    return identities


def _flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
