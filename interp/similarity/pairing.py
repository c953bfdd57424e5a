"""Which example of one cache is which of another."""

import logging
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Mapping

from caches import digest
from interp.cache.reading import Cache, Record
from interp.errors import InputError

log = logging.getLogger("interp")


def paired_ids(first: Cache, second: Cache, pair_by: str) -> dict[str, str]:
    """For examples of the first cache, the id of the same example in the second."""
    if pair_by not in ("auto", "id", "content"):
        raise InputError(f"pair_by must be 'auto', 'id' or 'content', not {pair_by!r}.")
    if pair_by == "content":
        return _by_content(first, second)
    second_ids = {record.id for record in second.examples}
    by_id = {record.id: record.id for record in first.examples if record.id in second_ids}
    # Row numbers, the default ids, say nothing once the same examples have different ones.
    if pair_by == "auto" and first is not second and all(id.isdecimal() for id in by_id):
        by_content = _by_content(first, second)
        is_mostly_shared = len(by_content) > min(len(first), len(second)) / 2
        if is_mostly_shared and _is_renumbered(first, second, by_content, by_id):
            log.warning(
                "%d examples are paired by content, since their row numbers differ. For "
                "parallel data, pass pair_by='id'.",
                len(by_content),
            )
            return by_content
    for id in by_id:
        if _image_keys(first.example(id)) != _image_keys(second.example(id)):
            raise InputError(f"Example {id!r} shows different images in the two caches.")
    return by_id


def _by_content(first: Cache, second: Cache) -> dict[str, str]:
    """Among copies of one text, those with the same chosen tokens pair first."""
    pairs: dict[str, str] = {}
    keys: list[Callable[[Record], Hashable]] = [_content_and_rows, _content]
    for key in keys:
        taken = set(pairs.values())
        waiting: dict[Hashable, deque[str]] = defaultdict(deque)
        for record in second.examples:
            if record.id not in taken:
                waiting[key(record)].append(record.id)
        for record in first.examples:
            if record.id not in pairs and (copies := waiting[key(record)]):
                pairs[record.id] = copies.popleft()
    return {record.id: pairs[record.id] for record in first.examples if record.id in pairs}


def _is_renumbered(
    first: Cache, second: Cache, by_content: Mapping[str, str], by_id: Mapping[str, str]
) -> bool:
    return any(
        id not in by_id
        or _content_and_rows(first.example(id)) != _content_and_rows(second.example(id))
        for id, other_id in by_content.items()
        if id != other_id
    )


def _content(record: Record) -> str:
    return digest(record.messages, _image_keys(record))


def _content_and_rows(record: Record) -> tuple[str, str | None]:
    return _content(record), record.rows


def _image_keys(record: Record) -> list[str]:
    return [image["key"] for image in record.images]
