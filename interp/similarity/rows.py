"""What every measure is given, and what it returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int

from interp.devices import CPU
from interp.rows.pooling import Pooling
from interp.text import Label

NO_CLASS = -1
_BLOCK_PAIRS = 2**21
MAX_NAMED_CLASSES = 8
"""With more classes than this, they are reported together and not pair by pair."""


@dataclass(frozen=True)
class Geometry:
    """Where rows lie in their images."""

    image: Int[np.ndarray, " row"]
    """Which of its example's images the row is part of."""
    box: Float[np.ndarray, "row 4"]
    coordinate: Int[np.ndarray, " row"]
    """The same number for rows that have the same box, as fractions of their images."""


@dataclass(frozen=True)
class Peers:
    """Examples with the same boxes in the same order, which can exchange their labels."""

    by_layout: dict[int, list[int]]
    in_own_group: dict[int, list[int]]
    """For each example, those of its layout in its group, itself among them."""


class Block(NamedTuple):
    """Some rows of an example's matrix of pairs. Most examples are one block."""

    example: int
    start: int
    stop: int

    @property
    def rows(self) -> slice:
        return slice(self.start, self.stop)


@dataclass(frozen=True)
class Rows:
    """The regions, visual tokens or whole examples that are compared.

    Examples, groups and classes are numbered from 0. The rows of an example are consecutive.
    """

    example: Int[np.ndarray, " row"]
    group: Int[np.ndarray, " row"]
    class_index: Int[np.ndarray, " row"]
    """An index into `classes`, or NO_CLASS. Without a label, all rows are of class 0."""
    classes: Sequence[Label]
    """Empty without a label."""
    geometry: Geometry | None
    """None if the rows are whole examples."""
    group_names: pd.Index
    area_weights: Pooling | None = None
    """From the tokens to these rows, if the tokens are read too."""
    device: torch.device = CPU
    """Where their vectors are."""

    @cached_property
    def spans(self) -> list[slice]:
        """The rows of each example."""
        starts = np.flatnonzero(np.diff(self.example, prepend=-1)).tolist()
        return [slice(*ends) for ends in pairwise([*starts, len(self.example)])]

    def blocks(self, example: int) -> list[Block]:
        n_rows = self.spans[example].stop - self.spans[example].start
        step = max(_BLOCK_PAIRS // n_rows, 1)
        return [
            Block(example, start, min(start + step, n_rows)) for start in range(0, n_rows, step)
        ]

    @cached_property
    def most_pairs(self) -> int:
        """In one block."""
        return min(max(span.stop - span.start for span in self.spans) ** 2, _BLOCK_PAIRS)

    @cached_property
    def group_of_example(self) -> Int[np.ndarray, " example"]:
        return self.group[[span.start for span in self.spans]]

    @cached_property
    def layouts(self) -> Int[np.ndarray, " example"]:
        assert self.geometry
        places = np.stack([self.geometry.image, self.geometry.coordinate], axis=1)
        numbers, _ = pd.factorize(pd.Series([places[span].tobytes() for span in self.spans]))
        return np.asarray(numbers)

    def peers(self, examples: Int[np.ndarray, " n"]) -> Peers | None:
        """Among these examples. None unless each has its layout in common with another group."""
        by_layout: dict[int, list[int]] = {}
        by_both: dict[tuple[int, int], list[int]] = {}
        for example in examples.tolist():
            by_layout.setdefault(self.layouts[example], []).append(example)
            by_both.setdefault((self.layouts[example], self.group_of_example[example]), []).append(
                example
            )
        if not by_both or any(
            len(members) == len(by_layout[k]) for (k, _), members in by_both.items()
        ):
            return None
        return Peers(
            by_layout, {example: members for members in by_both.values() for example in members}
        )

    @property
    def n_groups(self) -> int:
        return int(self.group.max()) + 1

    @property
    def n_classes(self) -> int:
        return max(len(self.classes), 1)

    @property
    def names_classes(self) -> bool:
        """Whether the classes are few enough to be reported pair by pair."""
        return len(self.classes) <= MAX_NAMED_CLASSES

    def pair_name(self, first: int, second: int) -> str:
        """Such as "wall-floor", from two indices into `classes`."""
        return f"{self.classes[first]}-{self.classes[second]}"


class Measure(NamedTuple):
    """The `kind` and `measure` columns of the curves."""

    kind: Literal["within", "distance", "across", "classes", "coordinate", "gap", "slope"]
    name: str

    @property
    def is_difference(self) -> bool:
        return self.kind in ("gap", "slope")


Estimate: TypeAlias = Float[np.ndarray, " 1+group"]
"""A value on all groups, then without each in turn, as in `probes.intervals`."""


@dataclass(frozen=True)
class Mean:
    """A measure's estimate, and what it rests on."""

    estimate: Estimate
    n_pairs: int
    has_group: Bool[np.ndarray, " group"]
    """Which groups have any of its pairs."""
    null: Estimate | None = None

    def __sub__(self, other: "Mean") -> "Mean":
        n_pairs = self.n_pairs + other.n_pairs
        return Mean(self.estimate - other.estimate, n_pairs, self.has_group | other.has_group)

    @property
    def value(self) -> float:
        """On all groups. NaN if there were no pairs to average."""
        return float(self.estimate[0])

    @property
    def null_value(self) -> float:
        return np.nan if self.null is None else float(self.null[0])

    @property
    def excess(self) -> Estimate:
        return self.estimate - (np.nan if self.null is None else self.null)


Means: TypeAlias = dict[Measure, Mean]
