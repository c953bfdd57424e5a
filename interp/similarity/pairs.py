"""Mean cosines over kinds of pairs, in time linear in the number of examples.

Rows are scaled to unit length, so the cosine of u and v is u . v. Within an example, pairs come
from its own Gram matrix. Across examples the sum of u . v over all pairs is the dot product of the
sums, so no such pair is ever formed.

    kind                     gaps                      module
    within, distance, slope  separation, distance-gap  within.py
    across, classes          class-gap                 across.py
    coordinate               coordinate-gap            coordinates.py
"""

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from interp.similarity.across import AllClassPairs, SingleClassPairs
from interp.similarity.bags import make_bags
from interp.similarity.coordinates import CoordinatePairs
from interp.similarity.rows import Estimates, Rows, value_of
from interp.similarity.within import Contrasts, WithinPairs


class Pairs:
    """The pairs among one set of rows, ready to be measured at any layer."""

    def __init__(self, rows: Rows, contrasts: Contrasts) -> None:
        self._unit = torch.empty(0)  # reused, since fresh memory costs as much as the sums do
        self._bags = make_bags(rows)
        self._within: WithinPairs | None = None
        self._coordinates: CoordinatePairs | None = None
        if rows.geometry is not None:
            self._within = WithinPairs(rows, rows.geometry, self._bags, contrasts)
            self._coordinates = CoordinatePairs(rows, rows.geometry, self._bags)
        self._across: list[SingleClassPairs | AllClassPairs] = []
        if rows.n_classes > 1:
            self._across = [SingleClassPairs(rows, self._bags), AllClassPairs(rows, self._bags)]

    def measure(self, x: Float[Tensor, "row d"]) -> Estimates:
        """Every measure that has pairs, for one layer's vectors."""
        unit = F.normalize(x, dim=1, out=self._unit.resize_as_(x))
        bag_sums = self._bags.sum(unit)
        estimates: Estimates = {}
        if self._within is not None:
            estimates |= self._within.measure(unit)
        if self._across:
            double_sums = bag_sums.double()
            for pairs in self._across:
                estimates |= pairs.measure(double_sums)
        if self._coordinates is not None:
            estimates |= self._coordinates.measure(unit, bag_sums)
        return {
            measure: estimate
            for measure, estimate in estimates.items()
            if not np.isnan(value_of(estimate))
        }
