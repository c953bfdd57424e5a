"""Measures across examples, by class: the kinds `across` and `classes`, and `class-gap`."""

from __future__ import annotations

from itertools import combinations

import numpy as np
import torch
from jaxtyping import Float, Int, Real
from torch import Tensor

from interp.similarity.bags import Bags
from interp.similarity.matching import NO_KEY, MatchedPairs
from interp.similarity.rows import Mean, Means, Measure, Rows


class SingleClassPairs:
    """The kind `across`, for classes that occur at most once in an example.

        a-a                     mean of u . v, for u and v of class a in different groups
        a-b, of whole examples  mean of u . v, for u of a and v of b in different groups
        a-b, of regions         mean of u . v, for every u of a and every v of b
                                = (mean of u) . (mean of v)

    The last includes the pairs in one image.
    """

    def __init__(self, rows: Rows, bags: Bags) -> None:
        self._rows = rows
        self._bags = bags
        classes = bags.single_classes if rows.names_classes else []
        self._like = {a: self._pairs_among([a]) for a in classes}
        self._either = {(a, b): self._pairs_among([a, b]) for a, b in combinations(classes, 2)}

    def _pairs_among(self, classes: list[int]) -> MatchedPairs:
        key = np.where(np.isin(self._bags.class_index, classes), 0, NO_KEY)
        bags = self._bags
        return MatchedPairs(key, bags.group, n_groups=self._rows.n_groups, n_vectors=bags.size)

    def measure(self, bag_sums: Float[Tensor, "bag d"]) -> Means:
        like = {a: pairs.totals(bag_sums) for a, pairs in self._like.items()}
        means = {self._rows.pair_name(a, a): totals.mean() for a, totals in like.items()}
        for (a, b), either in self._either.items():
            name = self._rows.pair_name(a, b)
            if self._rows.geometry is None:
                unlike = either.totals(bag_sums) - like[a] - like[b]
                means[name] = unlike.mean()
            else:
                means[name] = self._dot_of_means(bag_sums, a, b)
        return {Measure("across", name): mean for name, mean in means.items()}

    def _dot_of_means(self, bag_sums: Float[Tensor, "bag d"], a: int, b: int) -> Mean:
        products = self._mean_vector(bag_sums, a) * self._mean_vector(bag_sums, b)
        of_a, of_b = (self._bags.group[self._bags.class_index == index] for index in (a, b))
        has_group = np.isin(np.arange(self._rows.n_groups), [*of_a, *of_b])
        return Mean(products.sum(dim=1).numpy(), len(of_a) * len(of_b), has_group)

    def _mean_vector(
        self, bag_sums: Float[Tensor, "bag d"], class_index: int
    ) -> Float[Tensor, "1+group d"]:
        """The mean of a single class, whose bags are rows: on all groups, then without each."""
        in_class = self._bags.class_index == class_index
        vectors = bag_sums[torch.from_numpy(in_class)]
        group = torch.from_numpy(self._bags.group[in_class])

        def sum_without_each_group(x: Float[Tensor, "n k"]) -> Float[Tensor, "1+group k"]:
            left_out = x.new_zeros(1 + self._rows.n_groups, x.shape[1])
            left_out.index_add_(0, 1 + group, x)
            return x.sum(dim=0) - left_out

        sums = sum_without_each_group(vectors)
        counts = sum_without_each_group(vectors.new_ones(len(vectors), 1))
        return sums / counts


class AllClassPairs:
    """The kind `classes`, over all pairs of labelled rows in different groups.

    within-class   mean of u . v, for u and v of the same class
    between-class  mean of u . v, for u and v of different classes
    class-gap      within-class - between-class
    """

    def __init__(
        self,
        class_index: Int[np.ndarray, " bag"],
        group: Int[np.ndarray, " bag"],
        size: Real[np.ndarray, " bag"],
        n_groups: int,
    ) -> None:
        self._like = MatchedPairs(class_index, group, n_groups=n_groups, n_vectors=size)
        self._all = MatchedPairs(np.zeros_like(group), group, n_groups=n_groups, n_vectors=size)

    def measure(self, bag_sums: Float[Tensor, "bag d"]) -> Means:
        like = self._like.totals(bag_sums)
        unlike = self._all.totals(bag_sums) - like
        within = like.mean()
        between = unlike.mean()
        return {
            Measure("classes", "within-class"): within,
            Measure("classes", "between-class"): between,
            Measure("gap", "class-gap"): within - between,
        }
