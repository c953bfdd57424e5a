"""A label as a probe's target: the rows that have it, its classes, and its values as a tensor."""

import math
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from interp.cache.coverage import Covering, with_covering_labels
from interp.cache.first_tokens import leaves_out_first_tokens
from interp.cache.reading import Cache
from interp.cache.tables import check_classes, label_name
from interp.errors import InputError, listed
from interp.layers import Layer
from interp.rows.identity import RowIds
from interp.text import Label
from probes.design import Features, with_rows
from probes.head import Classes
from probes.networks import Sequences

Value = Label | list[Label]
"""A row's label: a class, a number, or a list of equally good answers."""
Targets = Float[Tensor, "row output"]
"""Class probabilities, or a column of values for each numeric target."""
MAX_CLASSES = 1000
_MAX_INTEGER_CLASSES = 20
_CHUNK_BYTES = 128 * 2**20


@dataclass(frozen=True, eq=False)
class Labelled:
    """The rows of a cache that have a value for one label."""

    cache: Cache
    targets: tuple[str, ...]
    """The label, or several that are numbers."""
    pool: str | None
    covering: Covering | None = None
    """If set, rows are visual tokens, labelled by the regions that cover them."""
    leaves_out_first_token: bool = False
    unwanted: Bool[np.ndarray, " row"] | None = None
    """Rows of the whole table that are left out for another reason."""

    @property
    def target(self) -> str:
        return ", ".join(self.targets)

    def without(self, rows: Bool[np.ndarray, " kept"]) -> "Labelled":
        """`rows` says, for each of its own, whether it goes."""
        unwanted = ~self.is_kept
        unwanted[self.is_kept] = rows
        return replace(self, unwanted=unwanted)

    def row_ids(self, *, by_entry: bool) -> RowIds:
        return self.cache.row_ids(pool=self.pool, by_entry=by_entry)[self.is_kept]

    @cached_property
    def n_at_first_token(self) -> int:
        """Of the rows that have the label, whether or not they are left out."""
        return int((self._at_first_token & self._has_value).sum())

    def __len__(self) -> int:
        return int(self.is_kept.sum())

    @cached_property
    def values(self) -> list[Value]:
        if not self.is_kept.any():
            raise InputError(f"One part of the split has no rows with the label {self.target!r}.")
        pairs = zip(self._all_values, self.is_kept, strict=True)
        return [value for value, is_kept in pairs if is_kept and value is not None]

    @cached_property
    def table(self) -> pd.DataFrame:
        return self._all_rows[self.is_kept].reset_index(drop=True)

    @property
    def tokens_before(self) -> Int[np.ndarray, " row"]:
        """The id of the stored token before each row, whether or not that has the label, or -1."""
        before = self._all_rows.groupby("id")["token_id"].shift(fill_value=-1)
        return np.asarray(before[self.is_kept])

    @property
    def n_unlabelled(self) -> int:
        """Examples with rows, but none that has the label."""
        ids = self._all_rows["id"]
        return int(ids.nunique() - ids[self._has_value].nunique())

    @property
    def groups(self) -> Shaped[np.ndarray, " row"]:
        return self.table["group"].map(self.cache.joined_groups).to_numpy()

    def width(self, layer: Layer) -> int:
        n_values = math.prod(self.cache.shape_at(layer))
        return n_values * self.cache.n_rows[0] if self.pool == "concat" else n_values

    def batches(self, layers: Sequence[Layer]) -> Iterator[Features]:
        """The rows' activations, a part at a time."""
        stacks = (
            torch.stack([chunk.vectors(layer, pool=self.pool).flatten(1) for layer in layers])
            for chunk in self._chunks
        )
        for x, rows in with_rows(stacks):
            is_kept = self.is_kept[rows]
            yield x if is_kept.all() else x[:, is_kept]

    def sequences(self, layer: Layer) -> Sequences:
        """The tokens that each row is the mean of."""
        parts = [sequences_of(chunk, layer) for chunk in self._chunks]
        whole = Sequences(
            torch.cat([p.tokens for p in parts]), torch.cat([p.lengths for p in parts])
        )
        return (
            whole if self.is_kept.all() else whole[torch.from_numpy(np.flatnonzero(self.is_kept))]
        )

    def encoded_for(self, classes: Classes | None, *, strict: bool = True) -> Targets:
        """The targets for a fitted head, which is wrong on any class that it does not have."""
        y = encode(self.values, classes, len(self.targets))
        if not classes:
            return y
        unknown_rows = (~y.any(1)).nonzero()[:, 0].tolist()
        if unknown_rows:
            finding = (
                f"{len(unknown_rows)} of {len(y)} rows have a {self.target} such as "
                f"{self.values[unknown_rows[0]]!r}, but the head's classes are {listed(classes)}."
            )
            if strict and len(unknown_rows) > len(y) / 10:
                raise InputError(f"{finding} Spell them alike, or leave those examples out.")
            warnings.warn(f"{finding} They count as wrong.", stacklevel=3)
        return y

    @cached_property
    def _all_rows(self) -> pd.DataFrame:
        return self.cache.table(pool=self.pool)

    @cached_property
    def _all_values(self) -> list[Value | None]:
        """One for each of `_all_rows`, and None for a missing label or an empty list."""
        if len(self.targets) == 1:
            return self._values_of(self.target)
        by_row = zip(*map(self._values_of, self.targets), strict=True)
        return [None if None in values else list(values) for values in by_row]

    def _values_of(self, target: str) -> list[Value | None]:
        n_rows_by_id = self._all_rows["id"].value_counts().to_dict()
        values: list[Value | None] = []
        for record in self.cache.examples:
            if region_values := record.region_labels.get(target):
                values += region_values
            elif target in record.token_labels:
                values += record.token_labels[target]
            else:
                values += [record.labels.get(target)] * n_rows_by_id.get(record.id, 0)
        return [None if value == [] else value for value in values]

    @cached_property
    def _has_value(self) -> Bool[np.ndarray, " row"]:
        return np.array([value is not None for value in self._all_values], bool)

    @cached_property
    def _at_first_token(self) -> Bool[np.ndarray, " row"]:
        return self.cache.at_first_token(pool=self.pool)

    @cached_property
    def is_kept(self) -> Bool[np.ndarray, " row"]:
        """Which rows of the cache's whole table these are."""
        is_kept = self._has_value.copy()
        if self.leaves_out_first_token:
            is_kept &= ~self._at_first_token
        if self.unwanted is not None:
            is_kept &= ~self.unwanted
        return is_kept

    @cached_property
    def _chunks(self) -> list[Cache]:
        row_bytes = torch.float32.itemsize * self.cache.width
        return self.cache.chunks(_CHUNK_BYTES // row_bytes)


def labelled(
    cache: Cache, target: str | Sequence[str], pool: str | None, covering: Covering | None = None
) -> Labelled:
    """The rows for `target`, given in any letter case. A label of regions has a row a region."""
    found = [label_name(cache, name) for name in ([target] if isinstance(target, str) else target)]
    names = tuple(name for name, _ in found)
    of_regions = any(is_of_regions for _, is_of_regions in found)
    if covering:
        if len(names) > 1 or not of_regions:
            raise InputError("pool='tokens' takes one label of regions, which cover the tokens.")
        return Labelled(with_covering_labels(cache, names[0], covering), names, None, covering)
    if of_regions and pool not in (None, "regions"):
        raise InputError(f"{listed(names)} is of regions, so rows cannot be pooled by {pool!r}.")
    of_tokens = any(name in record.token_labels for record in cache.examples for name in names)
    if of_tokens and (pool or of_regions or cache.stack != "decoder"):
        raise InputError(f"{listed(names)} is of the decoder's tokens, so it takes no pool.")
    if of_regions or pool == "regions":
        return Labelled(examples_with_regions(cache), names, "regions")
    return Labelled(cache, names, pool)


def rows_to_fit(
    cache: Cache, target: str | Sequence[str], pool: str | None, covering: Covering | None = None
) -> Labelled:
    """The labelled rows, without stray ones at position 0, whose norm would swamp the others."""
    rows = labelled(cache, target, pool, covering)
    leaves_out = leaves_out_first_tokens(rows.n_at_first_token, len(rows))
    return replace(rows, leaves_out_first_token=leaves_out)


def sequences_of(cache: Cache, layer: Layer) -> Sequences:
    """For each example, the rows that its mean is taken over."""
    terms = cache.pooling("mean")
    tokens = cache.vectors(layer).flatten(1)
    if terms is None:
        return Sequences(tokens, torch.ones(len(tokens), dtype=torch.int64))
    return Sequences(tokens[terms.source], torch.bincount(terms.target))


def examples_with_regions(cache: Cache) -> Cache:
    return cache.select(lambda record: bool(record.regions))


def find_classes(rows: Labelled, task: str, *, warn: bool = True) -> list[Label] | None:
    """The classes of training rows, or None for a regression."""
    if task not in ("auto", "classification", "regression"):
        raise InputError(f"There is no task {task!r}. Use auto, classification or regression.")
    if len(rows.targets) > 1:
        if task == "classification":
            raise InputError(
                "Several targets at once are numbers. Fit classes one label at a time."
            )
        return None
    distinct = _distinct_answers(rows)
    if task == "regression":
        return None
    if task == "auto":
        if not all(isinstance(value, int | float) for value in rows.values):
            _refuse_numbers_as_text(rows.target, distinct)
        elif _is_continuous(distinct):
            return None
    if len(distinct) > MAX_CLASSES:
        raise InputError(
            f"{rows.target!r} has {len(distinct):,} classes, over the limit of {MAX_CLASSES:,}."
        )
    # Numbers come first, since they cannot be compared with text.
    classes = sorted(distinct, key=lambda value: (isinstance(value, str), value))
    if warn:
        check_classes(rows.target, classes)
    return classes


def _answers(value: Label | Sequence[Label]) -> Sequence[Label]:
    return [value] if isinstance(value, str) or not isinstance(value, Sequence) else value


def _distinct_answers(rows: Labelled) -> set[Label]:
    answers = [answer for value in rows.values for answer in _answers(value)]
    if any(isinstance(answer, list | dict) for answer in answers):
        raise InputError(f"The label {rows.target!r} must be a value, or a list of good answers.")
    lists = (value for value in rows.values if isinstance(value, list) and len(value) > 1)
    if numbers := next((v for v in lists if any(isinstance(a, float) for a in v)), None):
        raise InputError(
            f"The label {rows.target!r} holds several numbers, such as {numbers}, but a list names "
            "equally good classes. Give each number a label of its own, and list those "
            "as the target."
        )
    distinct = set(answers)
    if len(distinct) < 2:
        raise InputError(
            f"Every training row has {rows.target} {listed(distinct)}: nothing to learn."
        )
    return distinct


def _is_continuous(numbers: set[Label]) -> bool:
    if any(isinstance(number, float) for number in numbers):
        return len(numbers) > 2
    return len(numbers) > _MAX_INTEGER_CLASSES


def _refuse_numbers_as_text(name: str, distinct: set[Label]) -> None:
    """One stray cell makes a column text, and its every number would become a class."""
    numbers = {value for value in distinct if re.fullmatch(r"[-+]?\d*[.,]?\d+", str(value))}
    only_digits = all(str(number).isdecimal() for number in numbers)
    could_be_classes = only_digits and len(numbers) <= _MAX_INTEGER_CLASSES
    mostly_numbers = len(numbers) > max(2, len(distinct) / 2)
    if could_be_classes or not mostly_numbers:
        return
    strays = distinct - numbers
    if not strays:
        strays = {value for value in distinct if isinstance(value, str)}
    stray = next(iter(strays), None)
    if isinstance(stray, str):
        raise InputError(
            f"{name!r} looks like numbers, but has text such as {stray!r}. Correct that, or "
            "set the task to classification."
        )


def encode(
    values: Sequence[Label | Sequence[Label]], classes: Classes | None, n_targets: int = 1
) -> Targets:
    """Numbers as a column for each target, or classes as probabilities, uniform over good answers.

    A class that training never saw gives a row of zeros, which no prediction gets right.
    """
    if classes is None:
        for value in values:
            numbers = value if n_targets > 1 and isinstance(value, list) else [value]
            if not all(isinstance(n, int | float) and math.isfinite(n) for n in numbers):
                raise InputError(f"A regression needs numbers, but one label is {value!r}.")
        return torch.tensor(values, dtype=torch.float64).view(len(values), n_targets)
    column_of = {name: column for column, name in enumerate(classes)}
    is_good = np.zeros((len(values), len(classes)), np.float32)
    for row, value in enumerate(values):
        columns = [column_of[answer] for answer in _answers(value) if answer in column_of]
        is_good[row, columns] = 1
    n_good = is_good.sum(1, keepdims=True)
    return torch.from_numpy(is_good / n_good.clip(min=1))
