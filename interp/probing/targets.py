"""A label as a probe's target: one value for each row, and how predictions of it are scored."""

import math
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from interp.cache.reading import Cache
from interp.cache.tables import check_classes, label_name
from interp.errors import InputError, listed
from interp.layers import Layer
from probes.intervals import group_mean, interval, share_interval

MAX_CLASSES = 1000
_CHUNK_BYTES = 128 * 2**20


@dataclass(frozen=True, eq=False)
class Labelled:
    """The rows of a cache that have a value for one label."""

    cache: Cache
    target: str
    pool: str | None

    @cached_property
    def _all_values(self) -> list[Any]:
        records = self.cache.examples
        counts = self._all_rows["id"].value_counts()
        return [
            value
            for r in records
            for value in r.region_labels.get(self.target)
            or [r.labels.get(self.target)] * counts.get(r.id, 0)
        ]

    @cached_property
    def _all_rows(self) -> pd.DataFrame:
        return self.cache.table(pool=self.pool)

    @cached_property
    def _known(self) -> np.ndarray:
        return np.array([value not in (None, []) for value in self._all_values], bool)

    @cached_property
    def values(self) -> list[Any]:
        if not self._known.any():
            raise InputError(f"One part of the split has no rows with the label {self.target!r}.")
        return [value for value in self._all_values if value not in (None, [])]

    @cached_property
    def table(self) -> pd.DataFrame:
        return self._all_rows[self._known].reset_index(drop=True)

    @property
    def width(self) -> int:
        return int(
            self.cache.info["width"] * (self.cache.n_rows[0] if self.pool == "concat" else 1)
        )

    @cached_property
    def _chunks(self) -> list[Cache]:
        return self.cache.chunks(_CHUNK_BYTES // (4 * self.cache.info["width"]))

    def encoded_for(self, classes: list[Any] | None, *, strict: bool = True) -> Tensor:
        """The targets for a fitted head, which is wrong on any class that it does not have."""
        y = encode(self.values, classes)
        if classes and (unknown := (~y.any(1)).nonzero()[:, 0].tolist()):
            finding = (
                f"{len(unknown)} of {len(y)} rows have a {self.target} such as "
                f"{self.values[unknown[0]]!r}, but the head's classes are {listed(classes)}."
            )
            if strict and len(unknown) > len(y) / 10:
                raise InputError(f"{finding} Spell them alike, or leave those examples out.")
            warnings.warn(f"{finding} They count as wrong.", stacklevel=3)
        return y

    def batches(self, layers: Sequence[Layer]) -> Iterator[Tensor]:
        """The rows as [layer, row, d], a part at a time."""
        start = 0
        for chunk in self._chunks:
            x = torch.stack([chunk.vectors(layer, pool=self.pool) for layer in layers])
            known = self._known[start : (start := start + x.shape[1])]
            yield x if known.all() else x[:, known]


def labelled(cache: Cache, target: str, pool: str | None) -> Labelled:
    name, of_regions = label_name(cache, target)
    if of_regions and pool not in (None, "regions"):
        raise InputError(f"{name!r} is a label of regions, so rows cannot be pooled by {pool!r}.")
    if of_regions or pool == "regions":
        return Labelled(cache.select(lambda record: bool(record.regions)), name, "regions")
    return Labelled(cache, name, pool)


def find_classes(rows: Labelled, task: str) -> list[Any] | None:
    """The classes of training rows, or None for a regression."""
    if task not in ("auto", "classification", "regression"):
        raise InputError(f"There is no task {task!r}. Use auto, classification or regression.")
    if any(isinstance(item, list | dict) for value in rows.values for item in _items(value)):
        raise InputError(f"The label {rows.target!r} must be a value, or a list of good answers.")
    found = {item for value in rows.values for item in _items(value)}
    numeric = all(isinstance(value, int | float) for value in rows.values)
    if len(found) < 2:
        raise InputError(f"Every training row has {rows.target} {listed(found)}: nothing to learn.")
    if task == "auto" and not numeric:
        _refuse_numbers_as_text(rows.target, found)
    continuous = len(found) > (2 if any(isinstance(value, float) for value in found) else 20)
    if task == "regression" or (task == "auto" and numeric and continuous):
        return None
    if len(found) > MAX_CLASSES:
        raise InputError(
            f"{rows.target!r} has {len(found):,} classes, over the limit of {MAX_CLASSES:,}."
        )
    classes = sorted(found, key=lambda value: (isinstance(value, str), value))
    check_classes(rows.target, classes)
    return classes


def _refuse_numbers_as_text(name: str, found: set[Any]) -> None:
    """One stray cell makes a column text, and its every number would become a class."""
    numbers = {value for value in found if re.fullmatch(r"[-+]?\d*[.,]?\d+", str(value))}
    measured = len(numbers) > 20 or any(not str(value).isdecimal() for value in numbers)
    if measured and len(numbers) > max(2, len(found) / 2):
        odd = next(iter(found - numbers or {v for v in found if isinstance(v, str)}), None)
        if isinstance(odd, str):
            raise InputError(
                f"{name!r} looks like numbers, but has text such as {odd!r}. Correct that, or "
                "set the task to classification."
            )


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def encode(values: Sequence[Any], classes: list[Any] | None) -> Tensor:
    """Values [row, 1], or probabilities [row, class], uniform over a list of good answers.

    A class that training never saw gives a row of zeros, which no prediction gets right.
    """
    if classes is None:
        if odd := [v for v in values if not (isinstance(v, int | float) and math.isfinite(v))]:
            raise InputError(f"A regression needs numbers, but one label is {odd[0]!r}.")
        return torch.tensor(values, dtype=torch.float32)[:, None]
    index, y = (
        {name: n for n, name in enumerate(classes)},
        np.zeros((len(values), len(classes)), np.float32),
    )
    for row, value in enumerate(values):
        y[row, [index[item] for item in _items(value) if item in index]] = 1
    return torch.from_numpy(y / y.sum(1, keepdims=True).clip(min=1))


def score(
    outputs: Tensor, y: Tensor, groups: Any, *, classify: bool, weights: np.ndarray | None = None
) -> tuple[float, float, float]:
    """Accuracy or R², with its 95% interval over groups."""
    if classify:
        right = y[torch.arange(len(y)), outputs.argmax(1)] > 0
        return share_interval(right.numpy(), groups, weights)
    truth = y[:, 0].double().numpy()
    terms = (outputs[:, 0].numpy() - truth) ** 2, truth - truth.mean(), (truth - truth.mean()) ** 2
    error, mean, square = (group_mean(term, groups, weights) for term in terms)
    variance = square - mean**2
    return interval(1 - error / np.where(variance > 1e-12 * square, variance, np.nan))


def auroc(probabilities: Tensor, y: Tensor, weights: np.ndarray | None = None) -> float:
    """The mean over classes of one against the rest, where both occur."""
    from sklearn.metrics import roc_auc_score

    columns = zip((y > 0).T, probabilities.T, strict=True)
    mixed = [(truth, p) for truth, p in columns if 0 < truth.sum() < len(truth)]
    scores = [roc_auc_score(truth, p, sample_weight=weights) for truth, p in mixed]
    return float(np.mean(scores)) if scores else np.nan
