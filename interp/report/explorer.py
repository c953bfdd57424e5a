"""Which examples the explorer holds, from all of a report's caches and results."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from interp.cache.naming import data_name, short_name
from interp.cache.reading import Cache, Record
from interp.errors import InputError, listed
from interp.report.cache_views import CacheViews
from interp.report.sections import Section
from interp.results.views import Shown, evenly_spaced

_MAX_CACHES = 4
_MAX_SIDE_BY_SIDE = 4
_COSINE_BYTES = 4_500_000
"""For all the examples of all the caches."""


@dataclass(frozen=True)
class Explorer:
    groups: list[list[Shown]]
    """The examples of one group are shown side by side."""
    notes: list[str]
    """On what is left out."""


class _FromSource(NamedTuple):
    example: Shown
    source: str
    """The name of its cache or result."""


def explorer(
    caches: Sequence[Cache], sections: Sequence[Section], n_examples: int, ids: Sequence[str]
) -> Explorer | None:
    """With `ids`, those are a cache's examples, and else `n_examples` are chosen."""
    if not n_examples:
        return None
    all_views = (CacheViews(cache, sections) for cache in caches)
    usable = [views for views in all_views if views.examples]
    if lacking := set(ids) - {record.id for views in usable for record in views.examples}:
        raise InputError(
            f"ids has {listed(sorted(lacking))}, of which no cache has anything to show."
        )
    gathered: list[_FromSource] = []
    notes = []
    for views in usable[:_MAX_CACHES]:
        # The examples of earlier caches come first, so that each has the views of all.
        wanted = set(ids) or {each.example["id"] for each in gathered}
        chosen = [record for record in views.examples if record.id in wanted]
        if not ids:
            chosen = chosen[:n_examples] or _spread_over_groups(views.examples, n_examples)
        cosine_bytes = _COSINE_BYTES // (max(len(chosen), 1) * len(usable[:_MAX_CACHES]))
        name = short_name(views.cache)
        gathered += [_FromSource(views.shown(record, cosine_bytes), name) for record in chosen]
        n_left_out = len(views.cache) - len(chosen)
        notes.append(
            f"It shows {len(chosen):,} of the {data_name(views.cache)} in {name}"
            + (f", and leaves out {n_left_out:,}." if n_left_out else ".")
        )
    if left_out := usable[_MAX_CACHES:]:
        notes.append(f"It leaves out {len(left_out)} older caches. Make a report of each.")
    for section in (section for section in sections if section.examples):
        kept = evenly_spaced(len(section.examples), n_examples)
        if section.provenance and len(section.examples) > 1:
            notes.append(f"{section.title} is shown for {len(kept)} of {section.provenance.data}.")
        gathered += [
            _FromSource(section.examples[n], section.folder or section.title) for n in kept
        ]
    groups = _side_by_side(_merged(gathered))
    return Explorer(groups, notes) if groups else None


def _spread_over_groups(records: Sequence[Record], n_wanted: int) -> list[Record]:
    """From groups all through the cache: an example of each condition, or else the first two."""
    if len(records) <= n_wanted:
        return list(records)
    groups: dict[str, dict[object, Record]] = defaultdict(dict)
    for record in records:
        members = groups[record.group]
        condition = record.labels.get("condition")
        key = min(len(members), 1) if condition is None else str(condition)
        if len(members) < _MAX_SIDE_BY_SIDE:
            members.setdefault(key, record)
    sets = [list(members.values()) for members in groups.values()]
    n_sets = np.clip(n_wanted // max(map(len, sets)), 1, len(sets))
    chosen = np.linspace(0, len(sets) - 1, n_sets).round().astype(int)
    return [record for index in chosen for record in sets[index]][:n_wanted]


def _merged(gathered: Sequence[_FromSource]) -> list[Shown]:
    """Each example once. A kind of view that several sources have is named after its own."""
    sources: dict[str, set[str]] = defaultdict(set)
    for example, source in gathered:
        for view in example["views"]:
            sources[view["name"]].add(source)
    examples: dict[str, Shown] = {}
    for new, source in gathered:
        example = examples.setdefault(new["key"], {**new, "views": []})
        example["picture"] = example["picture"] or new["picture"]
        for view in new["views"]:
            name = f"{view['name']} ({source})" if len(sources[view["name"]]) > 1 else view["name"]
            n_alike = sum(other["name"].startswith(name) for other in example["views"])
            example["views"].append({**view, "name": f"{name} {n_alike + 1}" if n_alike else name})
    return [example for example in examples.values() if example["views"]]


def _side_by_side(examples: Sequence[Shown]) -> list[list[Shown]]:
    by_group: dict[str, list[Shown]] = defaultdict(list)
    for example in examples:
        by_group[example["group"]].append(example)
    return [
        members[start : start + _MAX_SIDE_BY_SIDE]
        for members in by_group.values()
        for start in range(0, len(members), _MAX_SIDE_BY_SIDE)
    ]
