"""Labels that are added to a finished cache. They lie in a file beside its records."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypedDict

from filelock import FileLock

from caches import CacheError
from caches.errors import unwritable
from interp.cache.records import Record
from interp.text import Json

LABELS = "added-labels.json"
_FORMAT = "interp-labels"


class OfExample(TypedDict):
    rows: str
    """Which rows they were added to. If those are replaced, the labels no longer apply."""
    labels: dict[str, Json]
    token_labels: dict[str, list[Json]]


@dataclass
class AddedLabels:
    by_id: dict[str, OfExample] = field(default_factory=dict)
    n_replacements: int = 0
    """How often values were replaced. That makes results stale, as a new label does not."""

    def on(self, record: Record) -> Record:
        added = self.by_id.get(record.id)
        if added is None:
            return record
        return replace(
            record,
            labels={**added["labels"], **record.labels},
            token_labels={**added["token_labels"], **record.token_labels},
        )


def rows_key(record: Record, identity: str) -> str:
    return f"{identity:.16} {record.content} {record.rows or record.patches}"


def read_added(folder: Path, records: Iterable[Record], identity: str) -> AddedLabels:
    """Those that apply to these records. `identity` is a hash of the cache's settings."""
    path = folder / LABELS
    try:
        fields = json.loads(path.read_bytes())
    except FileNotFoundError:
        return AddedLabels()
    except ValueError:
        raise CacheError(f"{path} is damaged. Delete it, and add the labels again.") from None
    if not isinstance(fields, dict) or fields.get("format") != _FORMAT:
        return AddedLabels()
    stored = fields["by_id"]
    by_id = {
        record.id: stored[record.id]
        for record in records
        if record.id in stored and stored[record.id]["rows"] == rows_key(record, identity)
    }
    return AddedLabels(by_id, fields["n_replacements"])


def store_added(
    folder: Path, records: Iterable[Record], identity: str, new: Mapping[str, OfExample]
) -> None:
    """Add labels by example id, and drop those whose rows are no longer among `records`."""
    try:
        with FileLock(folder / ".labels.lock"):
            added = read_added(folder, records, identity)
            added.n_replacements += any(_replaces(added.by_id.get(id), new[id]) for id in new)
            for id, of_example in new.items():
                kept = added.by_id.setdefault(id, of_example)
                kept["labels"].update(of_example["labels"])
                kept["token_labels"].update(of_example["token_labels"])
            partial = folder / f".{LABELS}.partial"
            partial.write_text(json.dumps({"format": _FORMAT, **vars(added)}))
            partial.replace(folder / LABELS)
    except OSError as error:
        raise unwritable(folder, error) from None


def _replaces(old: OfExample | None, new: OfExample) -> bool:
    before = {**old["labels"], **old["token_labels"]} if old else {}
    after = {**new["labels"], **new["token_labels"]}
    return any(before.get(name, value) != value for name, value in after.items())
