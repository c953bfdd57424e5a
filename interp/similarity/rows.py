"""What every measure is given, and what it returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Float, Int

from interp.text import Label

NO_CLASS = -1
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


Estimate: TypeAlias = Float[np.ndarray, " 1+group"]
"""A value on all groups, then without each in turn, as in `probes.intervals`."""
Estimates: TypeAlias = dict[Measure, Estimate]


def value_of(estimate: Estimate) -> float:
    """The value on all groups. NaN if there were no pairs to average."""
    return float(estimate[0])
