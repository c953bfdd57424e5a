"""What is compared: the label, its classes, and the conditions that are analysed apart."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from interp.cache.reading import Cache
from interp.cache.tables import check_classes, find_label
from interp.errors import InputError, listed
from interp.text import Label


@dataclass(frozen=True)
class Comparison:
    column: str | None
    """The label's column in the cache's table. None compares regions or tokens by place alone."""
    classes: Sequence[Label]
    """In the order that they take in the measures' names."""
    whole_examples: bool
    """Whether examples are compared, and not parts of images."""


def default_label(cache: Cache, by: str) -> str | None:
    """The first label of regions, or else the only label of examples apart from `by`."""
    region_label = next((name for record in cache.examples for name in record.region_labels), None)
    if region_label:
        return region_label
    names = {name for record in cache.examples for name in record.labels}
    if names != {by}:
        names.discard(by)
    if len(names) == 1:
        return names.pop()
    has_parts = cache.settings["pool"] in (None, "regions")
    has_image_parts = has_parts and cache.settings["tokens"] == "image"
    if names and not has_image_parts:
        raise InputError(f"Say which label to compare: one of {listed(sorted(names))}.")
    return None


def default_by(cache: Cache, label: str | None) -> str | None:
    """The label "condition", if there is one and it is not what is compared."""
    has_condition = any("condition" in record.labels for record in cache.examples)
    return "condition" if has_condition and label != "condition" else None


def choose_comparison(cache: Cache, label: str | None, first: Sequence[Label]) -> Comparison:
    """The classes in `first` lead, and the others follow from the commonest down."""
    if not label:
        return Comparison(column=None, classes=[], whole_examples=False)
    column, of_regions = find_label(cache, label)
    values = cache.table(pool="regions" if of_regions else "mean")[column].dropna()
    if any(isinstance(value, list | dict) for value in values):
        raise InputError(f"The label {column!r} holds lists, but each row needs a single class.")
    counts = values.value_counts(sort=False)
    classes = counts.sort_values(ascending=False, kind="stable").index.tolist()
    if not of_regions and not 1 < len(classes) < len(values):
        raise InputError(
            f"The label {column!r} has {len(classes)} classes among {len(values)} examples. "
            "It needs two or more, and one that repeats."
        )
    check_classes(column, classes)
    leading = [name for name in first if name in classes]
    following = [name for name in classes if name not in first]
    return Comparison(column, leading + following, whole_examples=not of_regions)


def split_conditions(cache: Cache, by: str | None) -> dict[str, Cache]:
    """The examples with each value of the label `by`."""
    if by is None:
        return {"all": cache}
    column, of_regions = find_label(cache, by)
    if of_regions:
        raise InputError(f"Conditions come from a label of examples, but {by!r} is of regions.")
    table = cache.table(pool="mean")
    conditions = table.groupby(np.array([str(value) for value in table[column]]), sort=False)
    return {str(name): cache.select(examples["id"]) for name, examples in conditions}
