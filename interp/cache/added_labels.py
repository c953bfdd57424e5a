"""Labels that are added to a finished cache. They lie in a file beside its records."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NotRequired, TypedDict

from filelock import FileLock

from caches import CacheError
from caches.errors import unwritable
from interp.cache.new_labels import NewLabels
from interp.cache.records import Record
from interp.text import Json

LABELS = "added-labels.json"
_FORMAT = "interp-labels"


class _Added(TypedDict):
    """One label of one example, and what must stay the same for it to apply."""

    value: Json
    content: str
    """Hashes of the cache's settings and of the example's prompt, pixels and edits."""
    rows: NotRequired[str | None]
    """For a label of tokens, the key of the rows."""
    sources: NotRequired[dict[str, Json]]
    """The example's own labels that it was computed from."""


@dataclass
class AddedLabels:
    by_id: dict[str, dict[str, _Added]] = field(default_factory=dict)
    """By example id and name."""
    n_changes: int = 0
    """How often a label was changed or extended, which makes results stale. A new one does not."""

    def on(self, record: Record) -> Record:
        added = self.by_id.get(record.id)
        if not added:
            return record
        labels = {name: label["value"] for name, label in added.items() if "rows" not in label}
        of_tokens = {
            name: label["value"]
            for name, label in added.items()
            if "rows" in label and isinstance(label["value"], list)
        }
        return replace(
            record,
            labels={**labels, **record.labels},
            token_labels={**of_tokens, **record.token_labels},
        )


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
    by_id = {}
    for record in records:
        stored = fields["by_id"].get(record.id, {})
        if kept := {name: x for name, x in stored.items() if _applies(x, record, identity)}:
            by_id[record.id] = kept
    return AddedLabels(by_id, fields["n_changes"])


def _applies(label: _Added, record: Record, identity: str) -> bool:
    has_same_sources = label.get("sources", {}).items() <= record.labels.items()
    has_same_rows = label.get("rows", record.rows) == record.rows
    return label["content"] == _content(record, identity) and has_same_rows and has_same_sources


def _content(record: Record, identity: str) -> str:
    return f"{identity:.8} {record.content}"


def store_added(
    folder: Path, records: Mapping[str, Record], identity: str, new: NewLabels | None = None
) -> None:
    """Add any `new` labels, and drop those that no longer apply to the cache's `records`."""
    try:
        with FileLock(folder / ".labels.lock"):
            added = read_added(folder, records.values(), identity)
            if new:
                _add(added, new, records, identity)
            partial = folder / f".{LABELS}.partial"
            partial.write_text(json.dumps({"format": _FORMAT, **vars(added)}))
            partial.replace(folder / LABELS)
    except OSError as error:
        raise unwritable(folder, error) from None


def _add(added: AddedLabels, new: NewLabels, records: Mapping[str, Record], identity: str) -> None:
    old_names = {name for labels in added.by_id.values() for name in labels}
    is_changed = False
    for id in new.labels.keys() & records.keys():
        record = records[id]
        content = _content(record, identity)
        sources = {name: value for name, value in record.labels.items() if name == new.source}
        before = added.by_id.get(id, {})
        after = {name: label for name, label in before.items() if name not in new.outdated}
        for name, value in new.labels[id].items():
            after[name] = _Added(value=value, content=content, sources=sources)
        for name, values in new.token_labels.get(id, {}).items():
            after[name] = _Added(value=values, content=content, rows=record.rows)
        is_changed |= any(before.get(name) != after.get(name) for name in old_names)
        added.by_id[id] = after
    added.n_changes += is_changed
