"""What a probe is to predict, and which rows train, tune and test it in each fold.

No stored row that a head was fitted on is scored as held out. Groups keep most such rows apart.
But tokens that follow the same prefix have the same activations in any example: a template's, a
span's before the question, or those of a copy in another group.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from jaxtyping import Int, Shaped

from interp.errors import InputError
from interp.probing.folds import Plan
from interp.probing.splits import Split
from interp.probing.targets import Labelled, Targets, encode, find_classes, labelled
from interp.rows.identity import RowIds
from probes import metrics
from probes.head import Classes
from probes.intervals import Estimate, Interval, group_numbers

log = logging.getLogger("interp")
Rows = Int[np.ndarray, " n"]
"""Indices into a task's rows, in ascending order."""


@dataclass(frozen=True)
class Task:
    """The targets of some rows, to be predicted from any features of those rows."""

    parts: Split[Labelled]
    """The rows are theirs, end to end."""
    y: Targets
    classes: Classes | None
    """None for a regression."""
    any_of: bool
    groups: Shaped[np.ndarray, " row"]
    folds: Sequence[Split[Rows]]
    """The first is the split of `parts`, without repeated rows."""
    row_ids: RowIds
    ids_by_entry: bool
    notes: Sequence[str]

    @cached_property
    def tested(self) -> Rows:
        """Fold after fold, which is the order of all held-out outputs."""
        return np.concatenate([fold.test for fold in self.folds])

    @cached_property
    def tested_groups(self) -> Int[np.ndarray, " tested"]:
        return group_numbers(self.groups[self.tested])

    @property
    def n_tested_groups(self) -> int:
        return int(self.tested_groups.max()) + 1

    def score(self, outputs: Targets) -> Interval:
        """Accuracy or R² of held-out outputs."""
        classify = self.classes is not None
        return metrics.score(outputs, self.y[self.tested], self.tested_groups, classify=classify)

    def estimate(self, outputs: Targets, columns: slice = slice(None)) -> Estimate:
        """`columns` chooses among several numeric targets."""
        y = self.y[self.tested, columns]
        return metrics.score_estimate(
            outputs[:, columns], y, self.tested_groups, classify=self.classes is not None
        )


def make_task(plan: Plan, like: Labelled, task: str, *, any_of: bool) -> Task:
    """Each part's rows are chosen as `like` chooses them."""
    parts = plan.split.map(
        lambda cache: replace(
            labelled(cache, like.targets, like.pool, like.covering),
            leaves_out_first_token=like.leaves_out_first_token,
        )
    )
    values = [value for part in parts for value in part.values]
    classes = find_classes(parts.train if plan.n_folds == 1 else like, task)
    by_entry = not all(cache.has_row_ids for cache in plan.split)
    row_ids = np.concatenate([part.row_ids(by_entry=by_entry) for part in parts])
    if plan.n_folds == 1:
        groups = np.concatenate([part.groups for part in parts])
        ends = np.cumsum([len(part) for part in parts])
        whole_folds = [Split(*np.split(np.arange(ends[-1]), ends[:-1]))]
    else:
        ids = pd.concat([part.table["id"] for part in parts])
        groups = ids.map(plan.group_of).to_numpy()
        whole_folds = list(_rotations(ids.map(plan.fold_of).to_numpy(), plan.n_folds))
    folds = [_without_repeats(fold, row_ids) for fold in whole_folds]
    notes = list(_repeat_notes(whole_folds, folds))
    for note in notes:
        log.warning(note)
    n_groups = len({record.group for part in parts for record in part.cache.examples})
    n_joined = len(set(plan.group_of.values())) or sum(
        len({*p.cache.joined_groups.values()}) for p in parts
    )
    if n_joined < n_groups:
        notes.append(
            f"{n_groups:,} groups count as {n_joined:,}, since examples in them have the same rows."
        )
    y = encode(values, classes, len(like.targets))
    return Task(parts, y, classes, any_of, groups, folds, row_ids, by_entry, notes)


def _rotations(fold_of_row: Int[np.ndarray, " row"], n_folds: int) -> Iterator[Split[Rows]]:
    for tested in range(n_folds):
        steps_after = (fold_of_row - tested) % n_folds
        yield Split(steps_after > 1, steps_after == 1, steps_after == 0).map(np.flatnonzero)


def _without_repeats(fold: Split[Rows], row_ids: RowIds) -> Split[Rows]:
    ids = fold.map(lambda rows: row_ids[rows])
    tune = fold.tune[~np.isin(ids.tune, ids.train)]
    test = fold.test[~np.isin(ids.test, np.concatenate([ids.train, ids.tune]))]
    for name, rows in (("tuning", tune), ("test", test)):
        if not len(rows):
            raise InputError(
                f"Every {name} row is the same stored row as one that the head is fitted on, so "
                "nothing is held out. A token's activations depend only on the tokens up to it: "
                "choose later tokens, or use more distinct examples."
            )
    return Split(fold.train, tune, test)


def _repeat_notes(whole: Sequence[Split[Rows]], kept: Sequence[Split[Rows]]) -> Iterator[str]:
    for name, part in (("tuning", "tune"), ("test", "test")):
        n_whole, n_kept = (
            sum(len(getattr(fold, part)) for fold in folds) for folds in (whole, kept)
        )
        if n_kept < n_whole:
            yield (
                f"{n_whole - n_kept:,} of {n_whole:,} {name} rows are left out, since they are the "
                "same stored rows as some that the head is fitted on."
            )
