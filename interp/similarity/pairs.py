"""Mean cosines over kinds of pairs, in time linear in the number of examples.

Rows are scaled to unit length, so the cosine of u and v is u . v. Within an example, pairs come
from its own Gram matrix. Across examples the sum of u . v over all pairs is the dot product of the
sums, so no such pair is ever formed.

    kind             gaps            module          null
    within           separation      separation.py   other images' labels
    distance, slope  distance-gap    within.py       all but pairs of distinct tokens
    across, classes  class-gap       across.py       other images' labels (exchange.py), or 0
    coordinate       coordinate-gap  coordinates.py  all but pairs of tokens
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
from jaxtyping import Float
from torch import Tensor

from interp.similarity.across import AllClassPairs, SingleClassPairs
from interp.similarity.bags import make_bags
from interp.similarity.coordinates import CoordinatePairs
from interp.similarity.exchange import MAX_CLASSES, ExchangedLabels
from interp.similarity.rows import Means, Measure, Rows
from interp.similarity.separation import Separation
from interp.similarity.within import Contrasts, WithinPairs

_CLASS_GAP = Measure("gap", "class-gap")


class Pairs:
    """The pairs among one set of rows, ready to be measured at any layer."""

    def __init__(
        self, rows: Rows, contrasts: Contrasts, left_out: Collection[int], *, with_nulls: bool
    ) -> None:
        self._rows = rows
        self._bags = bags = make_bags(rows)
        self._within: WithinPairs | None = None
        self._coordinates: CoordinatePairs | None = None
        self._exchanged: ExchangedLabels | None = None
        if rows.geometry is not None:
            separation = Separation(rows, left_out, with_null=with_nulls)
            self._within = WithinPairs(rows, rows.geometry, bags, contrasts, separation)
            self._coordinates = CoordinatePairs(rows, rows.geometry, bags)
            peers = rows.peers(np.unique(rows.example[rows.class_index >= 0]))
            if with_nulls and peers and 1 < rows.n_classes <= MAX_CLASSES:
                self._exchanged = ExchangedLabels(rows, peers)
        self._across: list[SingleClassPairs | AllClassPairs] = []
        if rows.n_classes > 1:
            of_all = AllClassPairs(bags.class_index, bags.group, bags.size, rows.n_groups)
            self._across = [SingleClassPairs(rows, bags), of_all]

    def measure(self, x: Float[Tensor, "row d"], tokens: Float[Tensor, "token d"] | None) -> Means:
        """Every measure that has pairs, for one layer. Some nulls need the `tokens` behind `x`."""
        unit = x * _inverse_norms(x)[:, None]
        bag_sums = self._bags.sum(unit)
        means: Means = {}
        if self._within is not None:
            means |= self._within.measure(unit)
        if self._across:
            double_sums = bag_sums.cpu().double()
            for pairs in self._across:
                means |= pairs.measure(double_sums)
            gap = means[_CLASS_GAP]
            if self._rows.geometry is None:  # exchanging whole examples' labels leaves no gap
                means[_CLASS_GAP] = replace(gap, null=np.zeros_like(gap.estimate))
            elif self._exchanged:
                means[_CLASS_GAP] = replace(gap, null=self._exchanged.class_gap(unit))
        if self._coordinates is not None:
            means |= self._coordinates.measure(unit, bag_sums)
        if tokens is not None:
            for measure, of_tokens in self._of_distinct_tokens(tokens).items():
                if measure.is_difference:
                    null = means[measure].estimate - of_tokens.estimate
                    means[measure] = replace(means[measure], null=null)
        return {measure: mean for measure, mean in means.items() if not np.isnan(mean.value)}

    def _of_distinct_tokens(self, tokens: Float[Tensor, "token d"]) -> Means:
        """Two regions' cosine is replaced by the area-weighted mean cosine of their tokens."""
        assert self._within and self._coordinates and self._rows.area_weights
        weights = self._rows.area_weights
        weight = weights.weight * _inverse_norms(tokens).cpu()[weights.source]
        mean_units = replace(weights, weight=weight)(tokens)
        return self._within.measure_distinct_tokens(mean_units) | self._coordinates.measure(
            mean_units, self._bags.sum(mean_units)
        )


def _inverse_norms(x: Float[Tensor, "row d"]) -> Float[Tensor, " row"]:
    return 1 / x.norm(dim=1).clamp(min=1e-12)
