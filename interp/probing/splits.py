"""Training, tuning and test sets that share no group."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Generic, NamedTuple, TypeVar

from interp.cache.reading import Cache
from interp.errors import InputError, listed
from interp.text import Json

T_co = TypeVar("T_co", covariant=True)
U = TypeVar("U")
_SYNONYMS = {
    "training": "train",
    "val": "tune",
    "valid": "tune",
    "validation": "tune",
    "dev": "tune",
}


class Split(NamedTuple, Generic[T_co]):
    """Three caches, or the rows, features or targets of each."""

    train: T_co
    """Fits the weights."""
    tune: T_co
    """Chooses the penalty, the temperature and the best layer."""
    test: T_co
    """Only gives the scores."""

    def map(self, function: Callable[[T_co], U]) -> "Split[U]":
        return Split(function(self.train), function(self.tune), function(self.test))


def split_name(labels: Mapping[str, Json]) -> str | None:
    """The part that an example's label "split" names, with "val" and the like read as "tune"."""
    label = labels.get("split")
    if label is None:
        return None
    name = str(label).lower()
    return _SYNONYMS.get(name, name)


def default_split(cache: Cache, seed: int) -> Split[Cache]:
    """By the label "split", or else at random. A quarter of training stands in for no tuning."""
    names = {split_name(record.labels) for record in cache.examples}
    if names == {None}:
        return Split(*cache.split(0.6, 0.2, 0.2, seed=seed))
    if not {"train", "test"} <= names <= {"train", "tune", "calibration", "test"}:
        raise InputError(
            f"The label 'split' has {listed(names)}. It needs train and test, and may have tune "
            "and calibration. Rename the label if it means something else."
        )

    def part(name: str) -> Cache:
        return cache.select(lambda record: split_name(record.labels) == name)

    if "tune" in names:
        return Split(part("train"), part("tune"), part("test"))
    train, tune = part("train").split(0.75, 0.25, seed=seed)
    return Split(train, tune, part("test"))


def checked_split(caches: Sequence[Cache]) -> Split[Cache]:
    """Refuse parts that are empty, have rows of different kinds or share a group."""
    if len(caches) != 3 or any(len(cache) == 0 for cache in caches):
        raise InputError("A split is three caches with examples in them: train, tune and test.")
    for a, b in combinations(caches, 2):
        spec = a.row_spec(a.layers[0])
        if changes := spec.differences(replace(b.row_spec(b.layers[0]), layer=spec.layer)):
            raise InputError(f"The parts of the split differ in their {'; '.join(changes)}.")
        check_apart(a, b)
    return Split(*caches)


def check_apart(a: Cache, b: Cache) -> None:
    """Refuse two caches that share a group."""
    groups_of_a = {record.group for record in a.examples}
    for record in b.examples:
        if record.group in groups_of_a:
            raise InputError(
                f"The group of example {record.id!r} is in two parts of the split, which would "
                "leak. Keep each group, and each repeated input, in one part."
            )
