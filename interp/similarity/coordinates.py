"""Measures across images, by place: the kind `coordinate`, and `coordinate-gap`."""

from __future__ import annotations

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.similarity.bags import Bags
from interp.similarity.matching import NO_KEY, MatchedPairs
from interp.similarity.rows import NO_CLASS, Geometry, Means, Measure, Rows


class CoordinatePairs:
    """Ordered pairs of regions (u, v) in different groups, with the same class and the same box.

        same-coordinate   mean of u . v
        other-coordinate  mean of u . m(v), where m(v) is the mean of the rest of v's bag
        coordinate-gap    same-coordinate - other-coordinate

    A region that is alone in its bag has no m(v), and is left out of all three.
    """

    def __init__(self, rows: Rows, geometry: Geometry, bags: Bags) -> None:
        n_others = bags.size[bags.bag_of_row] - 1
        is_paired = (rows.class_index != NO_CLASS) & (n_others > 0)
        key = geometry.coordinate * rows.n_classes + rows.class_index
        self._pairs = MatchedPairs(
            np.where(is_paired, key, NO_KEY),
            rows.group,
            n_groups=rows.n_groups,
            n_vectors=np.ones_like(key),
            device=rows.device,
        )
        self._bag_of_row = torch.from_numpy(bags.bag_of_row).to(rows.device)
        self._n_others = torch.from_numpy(n_others)[:, None].float().to(rows.device)

    def measure(self, unit: Float[Tensor, "row d"], bag_sums: Float[Tensor, "bag d"]) -> Means:
        def mean_of_others(
            rows: Int[Tensor, " n"], vectors: Float[Tensor, "n d"]
        ) -> Float[Tensor, "n d"]:
            sum_of_bag = bag_sums.index_select(0, self._bag_of_row[rows])
            sum_of_others = sum_of_bag.sub_(vectors)
            return sum_of_others.div_(self._n_others[rows])

        same_totals, other_totals = self._pairs.totals_with_stand_ins(unit, mean_of_others)
        same = same_totals.mean()
        other = other_totals.mean()
        return {
            Measure("coordinate", "same-coordinate"): same,
            Measure("coordinate", "other-coordinate"): other,
            Measure("gap", "coordinate-gap"): same - other,
        }
