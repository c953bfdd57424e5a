"""The finished cache that a folder already holds, and what a new run would change in it."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from caches import CacheError, Manifest, read_manifest
from caches.manifest import Identity
from caches.reader import read_side_file
from interp.cache.records import Record, parse_record
from interp.capturing.survey import CONTENT_PARTS


@dataclass(frozen=True)
class Previous:
    manifest: Manifest
    records: list[Record]
    """Empty if their file is lost."""

    def shares_examples_with(self, records: Sequence[Record]) -> bool:
        """Whether any of these shows the model what one of its own did."""
        contents = {record.content for record in self.records}
        return not contents or any(record.content in contents for record in records)

    def has_records(self, records: Sequence[Record]) -> bool:
        return [r.to_line() for r in self.records] == [r.to_line() for r in records]


def loss(old_records: Sequence[Record], new_records: Sequence[Record]) -> str | None:
    """What a cache would lose if its records were replaced, as the rest of a sentence."""
    new = {record.id: record for record in new_records}
    if gone := [old.id for old in old_records if old.id not in new]:
        return f"holds {len(gone)} examples that are not among these, such as {gone[0]!r}"
    changed = [old for old in old_records if _rows_differ(old, new[old.id])]
    if not changed:
        return None
    old = changed[0]
    hashes = zip(CONTENT_PARTS, old.content.split(), new[old.id].content.split(), strict=True)
    parts = [name for name, before, after in hashes if before != after]
    return (
        f"holds other versions of {len(changed)} of these examples: {old.id!r} "
        "differs in its "
        f"{' and '.join(parts) or 'tokens, or the spans or regions that are pooled or summed onto'}"
    )


def orphaned_records(folder: Path) -> list[Record]:
    """Those of a cache that has lost its manifest."""
    if read_manifest(folder):
        return []
    for path in folder.glob("examples-*.jsonl"):
        with suppress(CacheError):
            lines = read_side_file(folder, path.name).splitlines()
            return [parse_record(json.loads(line)) for line in lines]
    return []


def previous_cache(folder: Path, identity: Identity) -> Previous | None:
    """The folder's finished cache, if it was made with this identity."""
    manifest = read_manifest(folder)
    if manifest is None or manifest.examples is None or manifest.identity != identity:
        return None
    try:
        lines = read_side_file(folder, manifest.examples).splitlines()
    except CacheError:
        if read_manifest(folder) != manifest:  # another run has just finished
            return previous_cache(folder, identity)
        lines = []
    return Previous(manifest, [parse_record(json.loads(line), manifest) for line in lines])


def _rows_differ(old: Record, new: Record) -> bool:
    pairs = [(old.rows, new.rows), (old.patches, new.patches)]
    return any(before and after and before != after for before, after in pairs)
