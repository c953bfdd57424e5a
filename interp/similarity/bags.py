"""Bags: the rows of one class in one example.

The sum of u . v over all u in one bag and v in another is the dot product of the bags' sums. So
measures across examples need one vector for each bag, and not one for each row.
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Int

from interp.similarity.matching import NO_KEY, SumByKey
from interp.similarity.rows import NO_CLASS, Rows


@dataclass(frozen=True)
class Bags:
    sum: SumByKey
    """From vectors [row, d] to their sums [bag, d]."""
    bag_of_row: Int[np.ndarray, " row"]
    """0 for a row with no class, which is in no bag."""
    size: Int[np.ndarray, " bag"]
    group: Int[np.ndarray, " bag"]
    class_index: Int[np.ndarray, " bag"]

    @property
    def repeated_classes(self) -> list[int]:
        """Those that occur more than once in some example, like a maze's walls."""
        return sorted(set(self.class_index[self.size > 1].tolist()))

    @property
    def single_classes(self) -> list[int]:
        """Those that occur, but at most once in an example, like a maze's start."""
        return sorted(set(self.class_index.tolist()) - set(self.repeated_classes))


def make_bags(rows: Rows) -> Bags:
    has_class = rows.class_index != NO_CLASS
    key = rows.example * rows.n_classes + rows.class_index
    sum_by_bag = SumByKey(np.where(has_class, key, NO_KEY), rows.device)
    return Bags(
        sum=sum_by_bag,
        bag_of_row=np.where(has_class, sum_by_bag.sum_of_row, 0),
        size=sum_by_bag.n_rows,
        group=rows.group[sum_by_bag.first_row],
        class_index=rows.class_index[sum_by_bag.first_row],
    )
