"""Which examples the explorer holds, from all of a report's caches and results."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from interp.cache.reading import Cache, Record
from interp.report.cache_views import CacheViews
from interp.report.sections import Section
from interp.results.views import Shown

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


def explorer(
    caches: Sequence[Cache], sections: Sequence[Section], n_examples: int
) -> Explorer | None:
    probes = [section.heads for section in sections if section.heads]
    all_views = (CacheViews(cache, probes) for cache in caches)
    usable = [views for views in all_views if views.examples] if n_examples else []
    examples: dict[str, Shown] = {}
    notes = []
    for views in usable[:_MAX_CACHES]:
        chosen = _spread_over_groups(views.examples, n_examples)
        cosine_bytes = _COSINE_BYTES // (len(chosen) * len(usable[:_MAX_CACHES]))
        for record in chosen:
            _merge(examples, views.shown(record, cosine_bytes), views.cache.short_name)
        n_left_out = len(views.cache) - len(chosen)
        notes.append(
            f"It shows {len(chosen):,} of the {views.cache.data_name} in {views.cache.short_name}"
            + (f", and leaves out {n_left_out:,}." if n_left_out else ".")
        )
    if left_out := usable[_MAX_CACHES:]:
        notes.append(f"It leaves out {len(left_out)} older caches. Make a report of each.")
    for section in sections:
        for example in section.examples[:n_examples]:
            _merge(examples, example, section.folder or section.title)
    by_group: dict[str, list[Shown]] = defaultdict(list)
    for example in examples.values():
        if example["views"]:
            by_group[example["group"]].append(example)
    groups = [
        members[start : start + _MAX_SIDE_BY_SIDE]
        for members in by_group.values()
        for start in range(0, len(members), _MAX_SIDE_BY_SIDE)
    ]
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


def _merge(examples: dict[str, Shown], new: Shown, source: str) -> None:
    """A view whose name is taken gets that of its `source` added."""
    example = examples.setdefault(new["key"], {**new, "views": []})
    example["picture"] = example["picture"] or new["picture"]
    taken = {view["name"] for view in example["views"]}
    for view in new["views"]:
        name = f"{view['name']} ({source})" if view["name"] in taken else view["name"]
        example["views"].append({**view, "name": name})
