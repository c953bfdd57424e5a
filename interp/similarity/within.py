"""Measures inside an example: the kinds `within`, `distance` and `slope`, and their gaps.

All come from the example's Gram matrix of cosines. Each pair of rows has a type: its two classes
and its distance bin. One pass over the matrix adds up the cosines of each type, and a measure is
then a choice of types.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import combinations
from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Bool, Float, Int, Real
from scipy.sparse import csr_array
from torch import Tensor

from interp.similarity.bags import Bags
from interp.similarity.rows import MAX_NAMED_CLASSES, NO_CLASS, Geometry, Mean, Means, Measure, Rows
from interp.similarity.separation import Separation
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
_REMEMBERED_BYTES = 2**28
"""Of types and of overlaps, which are the same at every layer."""
_WHOLE_SHARE = 0.99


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
    """Of the ordered pairs."""
    contrast_products: dict[str, Float[np.ndarray, " example"]]
    """For each slope, sum(c * cosine)."""


class _Overlap(NamedTuple):
    """How far each two regions of an example draw on the same tokens."""

    share: Float[np.ndarray, "region region"]
    """The sum over tokens of the product of their two weights."""
    inverse_rest: Float[np.ndarray, "region region"]
    """1 / (1 - share), and 0 for two regions that lie within one token."""
    types: _PairTypes
    """Without those."""


class WithinPairs:
    """Pairs of different regions in one example.

        a-b           mean of u . v, for u of class a and v of class b, where both classes repeat
        separation    see separation.py
        distance-k    mean of u . v, for u and v of one class, k regions apart in one image
        distance-gap  distance-1 - distance-7+, in the examples that have both
        a slope       sum(c * u . v) / sum(c^2): least squares on the centred contrast c

    Each mean is taken in an example, and then over the examples that have such pairs. Slopes are
    fitted to the pairs of all examples together.
    """

    def __init__(
        self,
        rows: Rows,
        geometry: Geometry,
        bags: Bags,
        contrasts: Contrasts,
        separation: Separation,
    ) -> None:
        self._rows = rows
        self._geometry = geometry
        self._classes = bags.repeated_classes
        self._contrasts = contrasts
        self._separation = separation
        self._contrast_squares = {
            name: np.array([0 if c is None else (c**2).sum() for c in matrices], float)
            for name, matrices in contrasts.items()
        }
        self._contrast_counts = {
            name: np.array([0 if c is None else np.count_nonzero(c) // 2 for c in matrices])
            for name, matrices in contrasts.items()
        }
        most_pairs = max(span.stop - span.start for span in rows.spans) ** 2
        self._pair_types = lru_cache(_REMEMBERED_BYTES // (2 * most_pairs))(self._find_pair_types)
        self._overlap = lru_cache(_REMEMBERED_BYTES // (10 * most_pairs))(self._find_overlap)

    def measure(self, unit: Float[Tensor, "row d"]) -> Means:
        """Forms the Gram matrices one at a time."""
        totals = self._empty_totals()
        separations, nulls = np.zeros((2, len(self._rows.spans)))
        for example, span in enumerate(self._rows.spans):
            cosines = (unit[span] @ unit[span].T).numpy()
            self._add(totals, example, cosines, self._pair_types(example))
            separations[example] = self._separation.value(example, cosines)
            nulls[example] = self._separation.null(example, cosines)
        separation = self._over_examples(separations, self._separation.n_pairs)
        if self._separation.has_null:
            null = self._over_examples(nulls, self._separation.n_pairs)
            separation = replace(separation, null=null.estimate)
        by_class = self._by_class(totals) | {Measure("gap", "separation"): separation}
        return by_class | self._by_distance(totals) | self._slopes(totals)

    def measure_distinct_tokens(self, mean_units: Float[Tensor, "row d"]) -> Means:
        """Distances and slopes from each region's weighted mean of its tokens' unit vectors.

        The dot product of two is the mean cosine of their tokens, of which a token with itself
        gives a known part. What is left has the same expectation at any distance, in noise.
        """
        totals = self._empty_totals()
        for example, span in enumerate(self._rows.spans):
            overlap = self._overlap(example)
            products = (mean_units[span] @ mean_units[span].T).numpy()
            cosines = (products - overlap.share) * overlap.inverse_rest
            cosines[overlap.inverse_rest == 0] = cosines.mean()  # so that they tilt no slope
            self._add(totals, example, cosines, overlap.types)
        return self._by_distance(totals) | self._slopes(totals)

    def _by_class(self, totals: _Totals) -> Means:
        def mean(low: int, high: int) -> Mean:
            of_classes = (_TYPES.low_class == low) & (_TYPES.high_class == high)
            return self._over_examples(*_example_means(totals, of_classes))

        if not self._rows.classes:
            return {}
        if self._rows.names_classes:
            pairs = [*((a, a) for a in self._classes), *combinations(self._classes, 2)]
            means = {self._rows.pair_name(a, b): mean(a, b) for a, b in pairs}
        else:
            # `_class_pairs` has reduced all the classes to these two cases.
            means = {"same-class": mean(0, 0), "other-class": mean(0, 1)}
        return {Measure("within", name): value for name, value in means.items()}

    def _by_distance(self, totals: _Totals) -> Means:
        of_one_class = _TYPES.low_class == _TYPES.high_class
        by_example = {
            name: _example_means(totals, of_one_class & (_TYPES.distance_bin == index))
            for index, name in enumerate(_DISTANCES)
        }
        means = {
            Measure("distance", name): self._over_examples(*x) for name, x in by_example.items()
        }
        near = by_example["distance-1"]
        far = by_example["distance-7+"]
        n_pairs = np.where((near.n_pairs > 0) & (far.n_pairs > 0), near.n_pairs + far.n_pairs, 0)
        means[Measure("gap", "distance-gap")] = self._over_examples(near.mean - far.mean, n_pairs)
        return means

    def _slopes(self, totals: _Totals) -> Means:
        return {
            Measure("slope", name): self._ratio(
                products, self._contrast_squares[name], self._contrast_counts[name]
            )
            for name, products in totals.contrast_products.items()
        }

    def _over_examples(
        self, values: Float[np.ndarray, " example"], n_pairs: Int[np.ndarray, " example"]
    ) -> Mean:
        """The mean over the examples that have pairs."""
        has_pairs = (n_pairs > 0).astype(float)
        return self._ratio(values * has_pairs, has_pairs, n_pairs)

    def _ratio(
        self,
        numerator: Float[np.ndarray, " example"],
        denominator: Float[np.ndarray, " example"],
        n_pairs: Int[np.ndarray, " example"],
    ) -> Mean:
        """sum(numerator) / sum(denominator)."""
        group = self._rows.group_of_example
        estimate = ratio(np.bincount(group, numerator), np.bincount(group, denominator))
        return Mean(estimate, int(n_pairs.sum()), np.bincount(group, n_pairs) > 0)

    def _empty_totals(self) -> _Totals:
        n_examples = len(self._rows.spans)
        return _Totals(
            sums=np.zeros((n_examples, _N_TYPES)),
            counts=np.zeros((n_examples, _N_TYPES), int),
            contrast_products={name: np.zeros(n_examples) for name in self._contrasts},
        )

    def _add(
        self, totals: _Totals, example: int, cosines: ContrastMatrix, types: _PairTypes
    ) -> None:
        totals.sums[example] = _sum_by_type(types.of_pair, cosines.ravel())
        totals.counts[example] = types.counts
        for name, products in totals.contrast_products.items():
            contrast = self._contrasts[name][example]
            if contrast is not None:
                products[example] = (contrast * cosines).sum()

    def _find_overlap(self, example: int) -> _Overlap:
        weights = self._weights[self._rows.spans[example]]
        share = (weights @ weights.T).toarray()
        has_rest = share < _WHOLE_SHARE
        inverse_rest = np.divide(1, 1 - share, out=np.zeros_like(share), where=has_rest)
        types = np.where(has_rest.ravel(), self._pair_types(example).of_pair, _UNCOUNTED)
        return _Overlap(share, inverse_rest, _PairTypes(types, _sum_by_type(types)))

    @cached_property
    def _weights(self) -> csr_array:
        assert self._rows.area_weights
        return self._rows.area_weights.as_matrix()

    def _find_pair_types(self, example: int) -> _PairTypes:
        span = self._rows.spans[example]
        class_index = self._rows.class_index[span]
        bins = _distance_bins(self._geometry.box[span], self._geometry.image[span])
        types = (self._class_pairs(class_index) * _N_BINS + bins).astype(np.int16)

        is_left_out = class_index == NO_CLASS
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


class _ExampleMeans(NamedTuple):
    mean: Float[np.ndarray, " example"]
    n_pairs: Int[np.ndarray, " example"]


def _example_means(totals: _Totals, types: Bool[np.ndarray, " type"]) -> _ExampleMeans:
    sums = totals.sums.compress(types, axis=1).sum(axis=1)
    counts = totals.counts.compress(types, axis=1).sum(axis=1)
    return _ExampleMeans(sums / np.maximum(counts, 1), counts // 2)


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
