"""Measures inside an example: the kinds `within`, `distance` and `slope`, and their gaps.

All come from the example's Gram matrix of cosines. Each pair of rows has a type: its two classes
and its distance bin. One pass over the matrix adds up the cosines of each type, and a measure is
then a choice of types.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import combinations
from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Bool, Float, Int, Real
from scipy.sparse import csr_array
from torch import Tensor

from interp.similarity.bags import Bags
from interp.similarity.rows import (
    MAX_NAMED_CLASSES,
    NO_CLASS,
    Block,
    Geometry,
    Mean,
    Means,
    Measure,
    Rows,
)
from interp.similarity.separation import Separation
from probes.intervals import ratio

ContrastMatrix: TypeAlias = Float[np.ndarray, "region region"]
Contrasts: TypeAlias = Mapping[str, Sequence[ContrastMatrix | None]]
"""By the name of a slope, the contrast of each example. None leaves the example out."""

_BlockValues: TypeAlias = Float[np.ndarray, "row region"]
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
    """The types of the ordered pairs in one block."""

    of_pair: Int[np.ndarray, " row*region"]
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

    share: _BlockValues
    """The sum over tokens of the product of their two weights."""
    inverse_rest: _BlockValues
    """1 / (1 - share), and 0 for two regions that lie within one token."""
    types: _PairTypes
    """Without those."""
    contrasts_of_whole: dict[str, float]
    """For each slope, the sum of its contrast over those."""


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
        n_remembered = _REMEMBERED_BYTES // rows.most_pairs
        self._pair_types = lru_cache(n_remembered // 2)(self._find_pair_types)
        self._overlap = lru_cache(n_remembered // 10)(self._find_overlap)

    def measure(self, unit: Float[Tensor, "row d"]) -> Means:
        """Forms the Gram matrices one block at a time."""
        totals = self._empty_totals()
        separations, nulls = np.zeros((2, len(self._rows.spans)))
        for example in range(len(self._rows.spans)):
            for block, cosines in self._products(unit, example):
                self._add(totals, block, cosines, self._pair_types(block))
                separations[example] += self._separation.value(block, cosines)
                nulls[example] += self._separation.null(block, cosines)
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
            total = 0.0
            contrasts_of_whole = dict.fromkeys(self._contrasts, 0.0)
            for block, cosines in self._products(mean_units, example):
                overlap = self._overlap(block)
                cosines -= overlap.share
                cosines *= overlap.inverse_rest
                self._add(totals, block, cosines, overlap.types)
                total += float(cosines.sum())
                for name, contrast in overlap.contrasts_of_whole.items():
                    contrasts_of_whole[name] += contrast
            # Pairs within one token count as the mean, so that they tilt no slope.
            mean = total / (span.stop - span.start) ** 2
            for name, products in totals.contrast_products.items():
                products[example] += mean * contrasts_of_whole[name]
        return self._by_distance(totals) | self._slopes(totals)

    def _products(
        self, x: Float[Tensor, "row d"], example: int
    ) -> Iterator[tuple[Block, _BlockValues]]:
        own = x[self._rows.spans[example]]
        for block in self._rows.blocks(example):
            yield block, (own[block.rows] @ own.T).cpu().numpy()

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

    def _add(self, totals: _Totals, block: Block, cosines: _BlockValues, types: _PairTypes) -> None:
        totals.sums[block.example] += _sum_by_type(types.of_pair, cosines.ravel())
        totals.counts[block.example] += types.counts
        for name, contrast in self._contrasts_in(block).items():
            totals.contrast_products[name][block.example] += np.vdot(contrast, cosines)

    def _contrasts_in(self, block: Block) -> dict[str, _BlockValues]:
        whole = {name: matrices[block.example] for name, matrices in self._contrasts.items()}
        return {name: matrix[block.rows] for name, matrix in whole.items() if matrix is not None}

    def _find_overlap(self, block: Block) -> _Overlap:
        weights = self._weights[self._rows.spans[block.example]]
        share = (weights[block.rows] @ weights.T).toarray()
        has_rest = share < _WHOLE_SHARE
        inverse_rest = np.divide(1, 1 - share, out=np.zeros_like(share), where=has_rest)
        types = np.where(has_rest.ravel(), self._pair_types(block).of_pair, _UNCOUNTED)
        of_whole = {
            name: float(c[~has_rest].sum()) for name, c in self._contrasts_in(block).items()
        }
        return _Overlap(share, inverse_rest, _PairTypes(types, _sum_by_type(types)), of_whole)

    @cached_property
    def _weights(self) -> csr_array:
        assert self._rows.area_weights
        return self._rows.area_weights.as_matrix()

    def _find_pair_types(self, block: Block) -> _PairTypes:
        span = self._rows.spans[block.example]
        class_index = self._rows.class_index[span]
        bins = _distance_bins(self._geometry.box[span], self._geometry.image[span], block.rows)
        types = self._class_pairs(class_index[block.rows], class_index) * _N_BINS + bins

        is_left_out = class_index == NO_CLASS
        types[is_left_out[block.rows], :] = _UNCOUNTED
        types[:, is_left_out] = _UNCOUNTED
        np.fill_diagonal(types[:, block.rows], _UNCOUNTED)
        return _PairTypes(types.ravel(), counts=_sum_by_type(types.ravel()))

    def _class_pairs(
        self, down: Int[np.ndarray, " row"], across: Int[np.ndarray, " region"]
    ) -> Int[np.ndarray, "row region"]:
        """Each pair's low and high class as one number."""
        if not self._rows.names_classes:
            # Every like pair counts as the classes (0, 0), and every unlike pair as (0, 1).
            return np.not_equal.outer(down, across).astype(np.int16)
        down, across = down.astype(np.int16), across.astype(np.int16)
        return np.minimum.outer(down, across) * MAX_NAMED_CLASSES + np.maximum.outer(down, across)


class _ExampleMeans(NamedTuple):
    mean: Float[np.ndarray, " example"]
    n_pairs: Int[np.ndarray, " example"]


def _example_means(totals: _Totals, types: Bool[np.ndarray, " type"]) -> _ExampleMeans:
    sums = totals.sums.compress(types, axis=1).sum(axis=1)
    counts = totals.counts.compress(types, axis=1).sum(axis=1)
    return _ExampleMeans(sums / np.maximum(counts, 1), counts // 2)


def _distance_bins(
    boxes: Float[np.ndarray, "region 4"], image: Int[np.ndarray, " region"], rows: slice
) -> Int[np.ndarray, "row region"]:
    """By Manhattan distance between centres, in units of the median region's width and height."""
    top_left, bottom_right = np.hsplit(boxes, 2)
    median_size = np.median(bottom_right - top_left, axis=0)
    x, y = ((top_left + bottom_right) / 2 / median_size).T
    distances = np.abs(x[rows, None] - x) + np.abs(y[rows, None] - y)
    bins = np.zeros(distances.shape, np.int16)
    for edge in _DISTANCE_EDGES:
        bins += distances >= edge
    bins[image[rows, None] != image] = _DIFFERENT_IMAGES
    return bins


def _sum_by_type(
    types: Int[np.ndarray, " pair"], values: Float[np.ndarray, " pair"] | None = None
) -> Real[np.ndarray, " type"]:
    """Without values, the number of pairs of each type."""
    return np.bincount(types, weights=values, minlength=_N_TYPES)[:_N_TYPES]
