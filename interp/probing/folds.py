"""Which examples train, tune and test a probe: one split, or each fold of a cross-validation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from interp.cache.reading import Cache
from interp.errors import InputError
from interp.probing.splits import Split, checked_split, default_split, split_name
from interp.probing.targets import Labelled

N_FOLDS = 5
MIN_TEST_GROUPS = 20
"""If a single split would test on fewer, the default is cross-validation."""
_MIN_FOLDS = 3


@dataclass(frozen=True)
class Plan:
    """Fold k is tested by a probe that fold k + 1 has tuned and the others have trained."""

    split: Split[Cache]
    """The only split, or that in which fold 0 is tested."""
    n_folds: int = 1
    fold_of: Mapping[str, int] = field(default_factory=dict)
    group_of: Mapping[str, str] = field(default_factory=dict)
    """Both by example id, in a cross-validation."""

    def for_cache(self, other: Cache) -> "Plan":
        """The same for another cache of these examples."""
        return replace(
            self, split=self.split.map(lambda part: other.select(r.id for r in part.examples))
        )


def make_plan(
    cache: Cache,
    rows: Labelled,
    split: Sequence[Cache] | None,
    folds: int | None,
    *,
    classify: bool,
    seed: int,
) -> Plan:
    if split:
        if folds not in (None, 1):
            raise InputError("Give a split or folds, not both.")
        return Plan(checked_split(split))
    cache = cache.select(rows.table["id"].unique())
    n_groups = len(set(cache.joined_groups.values()))
    if folds is None:
        is_given = any(split_name(record.labels) for record in cache.examples)
        is_small = _MIN_FOLDS <= n_groups < N_FOLDS * MIN_TEST_GROUPS
        folds = min(N_FOLDS, n_groups) if is_small and not is_given else 1
    if folds == 1:
        return Plan(checked_split(default_split(cache, seed)))
    if not _MIN_FOLDS <= folds <= n_groups:
        raise InputError(
            f"folds must be 1, or from {_MIN_FOLDS} to the {n_groups} groups, not {folds}: each "
            "fold has one part to test and another to tune."
        )
    groups = rows.table["group"].map(cache.joined_groups)
    fold_of_group = _dealt(_strata(groups, rows, classify), folds, seed)
    group_of = {record.id: cache.joined_groups[record.group] for record in cache.examples}
    fold_of = {id: fold_of_group[group] for id, group in group_of.items()}
    first = Split(
        train=cache.select(lambda record: fold_of[record.id] > 1),
        tune=cache.select(lambda record: fold_of[record.id] == 1),
        test=cache.select(lambda record: fold_of[record.id] == 0),
    )
    return Plan(checked_split(first), folds, fold_of, group_of)


def _strata(groups: pd.Series, rows: Labelled, classify: bool) -> pd.Series:
    """For each group a number that is near for groups of like labels.

    For classes that is its rarest class, and then that class's share of it.
    """
    values = pd.Series([v[0] if isinstance(v, list) else v for v in rows.values])
    if not classify:
        return pd.to_numeric(values, errors="coerce").groupby(groups).mean()
    names = values.map(repr)
    rarity = names.map({name: n for n, name in enumerate(names.value_counts(ascending=True).index)})
    is_rarest = rarity == rarity.groupby(groups).transform("min")
    return 2 * rarity.groupby(groups).min() + is_rarest.groupby(groups).mean()


def _dealt(strata: pd.Series, n_folds: int, seed: int) -> dict[str, int]:
    """In order of their strata, each run of `n_folds` groups goes to all the folds, at random."""
    rng = np.random.default_rng(seed)
    ordered = strata.iloc[rng.permutation(len(strata))].sort_values(kind="stable")
    rounds = [rng.permutation(n_folds) for _ in range(0, len(ordered), n_folds)]
    return dict(zip(ordered.index, np.concatenate(rounds).tolist(), strict=False))
