"""Measures inside an example: the kinds `within`, `distance` and `slope`, and their gaps.

All come from the example's Gram matrix of cosines. Each pair of rows has a type: its two classes
and its distance bin. One pass over the matrix adds up the cosines of each type, and a measure is
then a choice of types.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations, pairwise
from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Bool, Float, Int, Real
from torch import Tensor

from interp.similarity.bags import Bags
from interp.similarity.rows import (
    MAX_NAMED_CLASSES,
    Estimate,
    Estimates,
    Geometry,
    Measure,
    Rows,
    value_of,
)
from probes.intervals import ratio

ContrastMatrix: TypeAlias = Float[np.ndarray, "region region"]
Contrasts: TypeAlias = Mapping[str, Sequence[ContrastMatrix | None]]
"""By the name of a slope, the contrast of each example. None leaves the example out."""

_DISTANCES = ("distance-1", "distance-2-3", "distance-4-6", "distance-7+")
_DISTANCE_EDGES = (1.5, 3.5, 6.5)
_DIFFERENT_IMAGES = len(_DISTANCES)
"""One more distance bin, for the pairs of an example that have no distance."""
_N_BINS = len(_DISTANCES) + 1


class _Types(NamedTuple):
    """What each type of pair stands for."""

    low_class: Int[np.ndarray, " type"]
    high_class: Int[np.ndarray, " type"]
    distance_bin: Int[np.ndarray, " type"]


_N_TYPES = MAX_NAMED_CLASSES * MAX_NAMED_CLASSES * _N_BINS
_TYPES = _Types(
    *np.unravel_index(np.arange(_N_TYPES), (MAX_NAMED_CLASSES, MAX_NAMED_CLASSES, _N_BINS))
)
_UNCOUNTED = _N_TYPES
"""In place of a type, for a pair that no measure includes."""
_MAX_REMEMBERED_PAIRS = 2**27
"""Types are the same at every layer, so this many are kept, at two bytes each."""


class _PairTypes(NamedTuple):
    """The types of the ordered pairs in one example."""

    of_pair: Int[np.ndarray, " region*region"]
    counts: Int[np.ndarray, " type"]


@dataclass(frozen=True)
class _Totals:
    """All that the measures need of the examples' Gram matrices."""

    sums: Float[np.ndarray, "example type"]
    """Of the cosines."""
    counts: Int[np.ndarray, "example type"]
    """Of the pairs."""
    contrast_products: dict[str, Float[np.ndarray, " example"]]
    """For each slope, sum(c * cosine)."""


class WithinPairs:
    """Pairs of different regions in one example, of classes that repeat in an example.

        a-b           mean of u . v, for u of class a and v of class b
        separation    mean of the measures a-a - mean of the measures a-b
        distance-k    mean of u . v, for u and v of one class, k regions apart in one image
        distance-gap  distance-1 - distance-7+
        a slope       sum(c * u . v) / sum(c^2): least squares on the centred contrast c

    Each mean is taken in an example, and then over the examples that have such pairs. Slopes are
    fitted to the pairs of all examples together.
    """

    def __init__(self, rows: Rows, geometry: Geometry, bags: Bags, contrasts: Contrasts) -> None:
        self._rows = rows
        self._geometry = geometry
        self._classes = bags.repeated_classes
        starts = np.flatnonzero(np.diff(rows.example, prepend=-1))
        self._spans = [slice(*ends) for ends in pairwise([*starts, len(rows.example)])]
        self._group_of_example = rows.group[starts]
        self._contrasts = {
            name: [matrices[example] for example in rows.example[starts]]
            for name, matrices in contrasts.items()
        }
        self._contrast_squares = {
            name: np.array([0 if c is None else (c**2).sum() for c in matrices], float)
            for name, matrices in self._contrasts.items()
        }
        most_rows = max(int(span.stop - span.start) for span in self._spans)
        self._pair_types = lru_cache(_MAX_REMEMBERED_PAIRS // most_rows**2)(self._find_pair_types)

    def measure(self, unit: Float[Tensor, "row d"]) -> Estimates:
        totals = self._add_up(unit)
        return self._by_class(totals) | self._by_distance(totals) | self._slopes(totals)

    def _by_class(self, totals: _Totals) -> Estimates:
        def mean(low: int, high: int) -> Estimate:
            return self._mean(totals, (_TYPES.low_class == low) & (_TYPES.high_class == high))

        if not self._rows.classes:
            return {}
        if self._rows.names_classes:
            name = self._rows.pair_name
            like = {name(a, a): mean(a, a) for a in self._classes}
            unlike = {name(a, b): mean(a, b) for a, b in combinations(self._classes, 2)}
        else:
            # `_class_pairs` has reduced all the classes to these two cases.
            like = {"same-class": mean(0, 0)}
            unlike = {"other-class": mean(0, 1)}
        estimates = {Measure("within", pair): value for pair, value in (like | unlike).items()}
        # Two classes that never meet in an example have no mean, and must not void the gap.
        meeting = [value for value in unlike.values() if not np.isnan(value_of(value))]
        if meeting:
            separation = np.mean(list(like.values()), axis=0) - np.mean(meeting, axis=0)
            estimates[Measure("gap", "separation")] = separation
        return estimates

    def _by_distance(self, totals: _Totals) -> Estimates:
        of_one_class = _TYPES.low_class == _TYPES.high_class
        means = {
            name: self._mean(totals, of_one_class & (_TYPES.distance_bin == index))
            for index, name in enumerate(_DISTANCES)
        }
        estimates = {Measure("distance", name): mean for name, mean in means.items()}
        estimates[Measure("gap", "distance-gap")] = means["distance-1"] - means["distance-7+"]
        return estimates

    def _slopes(self, totals: _Totals) -> Estimates:
        return {
            Measure("slope", name): self._ratio(products, self._contrast_squares[name])
            for name, products in totals.contrast_products.items()
        }

    def _mean(self, totals: _Totals, types: Bool[np.ndarray, " type"]) -> Estimate:
        """The mean over examples of the mean cosine of these types of pair in each."""
        sums = totals.sums.compress(types, axis=1).sum(axis=1)
        counts = totals.counts.compress(types, axis=1).sum(axis=1)
        example_means = sums / np.maximum(counts, 1)
        has_pairs = counts > 0
        return self._ratio(example_means, has_pairs.astype(float))

    def _ratio(
        self, numerator: Float[np.ndarray, " example"], denominator: Float[np.ndarray, " example"]
    ) -> Estimate:
        """sum(numerator) / sum(denominator)."""
        return ratio(
            np.bincount(self._group_of_example, weights=numerator),
            np.bincount(self._group_of_example, weights=denominator),
        )

    def _add_up(self, unit: Float[Tensor, "row d"]) -> _Totals:
        """Forms the Gram matrices one at a time."""
        n_examples = len(self._spans)
        totals = _Totals(
            sums=np.zeros((n_examples, _N_TYPES)),
            counts=np.zeros((n_examples, _N_TYPES), int),
            contrast_products={name: np.zeros(n_examples) for name in self._contrasts},
        )
        for example, span in enumerate(self._spans):
            cosines = (unit[span] @ unit[span].T).numpy()
            types = self._pair_types(example)
            totals.sums[example] = _sum_by_type(types.of_pair, cosines.ravel())
            totals.counts[example] = types.counts
            for name, products in totals.contrast_products.items():
                contrast = self._contrasts[name][example]
                if contrast is not None:
                    products[example] = (contrast * cosines).sum()
        return totals

    def _find_pair_types(self, example: int) -> _PairTypes:
        span = self._spans[example]
        class_index = self._rows.class_index[span]
        bins = _distance_bins(self._geometry.box[span], self._geometry.image[span])
        types = (self._class_pairs(class_index) * _N_BINS + bins).astype(np.int16)

        is_left_out = ~np.isin(class_index, self._classes)
        types[is_left_out, :] = _UNCOUNTED
        types[:, is_left_out] = _UNCOUNTED
        np.fill_diagonal(types, _UNCOUNTED)
        return _PairTypes(types.ravel(), counts=_sum_by_type(types.ravel()))

    def _class_pairs(
        self, class_index: Int[np.ndarray, " region"]
    ) -> Int[np.ndarray, "region region"]:
        """Each pair's low and high class as one number."""
        if not self._rows.names_classes:
            # Every like pair counts as the classes (0, 0), and every unlike pair as (0, 1).
            return np.not_equal.outer(class_index, class_index).astype(int)
        low = np.minimum.outer(class_index, class_index)
        high = np.maximum.outer(class_index, class_index)
        return low * MAX_NAMED_CLASSES + high


def _distance_bins(
    boxes: Float[np.ndarray, "region 4"], image: Int[np.ndarray, " region"]
) -> Int[np.ndarray, "region region"]:
    """By Manhattan distance between centres, in units of the median region's width and height."""
    top_left, bottom_right = np.hsplit(boxes, 2)
    median_size = np.median(bottom_right - top_left, axis=0)
    x, y = ((top_left + bottom_right) / 2 / median_size).T
    distances = np.abs(x[:, None] - x) + np.abs(y[:, None] - y)
    in_one_image = image[:, None] == image
    return np.where(in_one_image, np.digitize(distances, _DISTANCE_EDGES), _DIFFERENT_IMAGES)


def _sum_by_type(
    types: Int[np.ndarray, " pair"], values: Float[np.ndarray, " pair"] | None = None
) -> Real[np.ndarray, " type"]:
    """Without values, the number of pairs of each type."""
    return np.bincount(types, weights=values, minlength=_N_TYPES)[:_N_TYPES]
