"""Class separation inside an image, and what the labels of other images would give.

    separation  for each class with a pair in the image: the mean of u . v for u and v of that
                class, less the mean for u of that class and v of any other; then the mean of those

That is a weighted sum of the image's Gram matrix, whose weights depend on its labels alone. So its
mean over all other images' labels, with places held fixed, needs only the mean of their weights.
"""

from collections.abc import Collection
from functools import lru_cache, reduce

import numpy as np
from jaxtyping import Float, Int

from interp.similarity.rows import NO_CLASS, Block, Rows

_Weights = Float[np.ndarray, "row region"]
_MAX_REMEMBERED_PAIRS = 2**25


class Separation:
    def __init__(self, rows: Rows, left_out: Collection[int], *, with_null: bool) -> None:
        """`left_out` are classes that take no part."""
        self._rows = rows
        self._classes = np.where(np.isin(rows.class_index, [*left_out]), NO_CLASS, rows.class_index)
        self.n_pairs = np.array([_n_pairs(self._classes[span]) for span in rows.spans])
        """For each example. It is 0 for one that lacks a like or an unlike pair."""
        n_remembered = _MAX_REMEMBERED_PAIRS // rows.most_pairs
        self._weights = lru_cache(n_remembered)(self._find_weights)
        self._group_sums = lru_cache(n_remembered)(self._sum_over_group)
        self._peers = rows.peers(np.flatnonzero(self.n_pairs)) if with_null else None
        self._layout_sums = {
            (layout, block.start): self._sum_over(examples, block)
            for layout, examples in (self._peers.by_layout.items() if self._peers else ())
            for block in rows.blocks(examples[0])
        }

    @property
    def has_null(self) -> bool:
        return self._peers is not None

    def value(self, block: Block, cosines: _Weights) -> float:
        """The block's part of its example's value."""
        return float(np.vdot(self._weights(block), cosines)) if self.n_pairs[block.example] else 0.0

    def null(self, block: Block, cosines: _Weights) -> float:
        """With the labels of each image of its layout in another group."""
        if self._peers is None or not self.n_pairs[block.example]:
            return 0.0
        layout = self._rows.layouts[block.example]
        in_own_group = self._peers.in_own_group[block.example]
        total = np.vdot(self._layout_sums[layout, block.start], cosines)
        total -= np.vdot(self._group_sums(block._replace(example=in_own_group[0])), cosines)
        return float(total / (len(self._peers.by_layout[layout]) - len(in_own_group)))

    def _sum_over_group(self, block: Block) -> _Weights:
        assert self._peers
        return self._sum_over(self._peers.in_own_group[block.example], block)

    def _sum_over(self, examples: list[int], block: Block) -> _Weights:
        return reduce(np.add, (self._weights(block._replace(example=each)) for each in examples))

    def _find_weights(self, block: Block) -> _Weights:
        classes = self._classes[self._rows.spans[block.example]]
        has_class = classes != NO_CLASS
        sizes = np.bincount(classes[has_class])
        size = np.where(has_class, sizes[classes.clip(min=0)], 0)[block.rows]
        share = (size > 1) / (sizes > 1).sum() / np.maximum(size, 1)
        like = (share / np.maximum(size - 1, 1)).astype(np.float32)
        unlike = (share / (has_class.sum() - size)).astype(np.float32)
        weights = np.where(classes[block.rows, None] == classes, like[:, None], -unlike[:, None])
        weights[:, ~has_class] = 0
        np.fill_diagonal(weights[:, block.rows], 0)
        return weights


def _n_pairs(classes: Int[np.ndarray, " region"]) -> int:
    _, sizes = np.unique(classes[classes != NO_CLASS], return_counts=True)
    if len(sizes) < 2 or sizes.max() < 2:
        return 0
    n_regions = sizes.sum()
    n_singles = (sizes == 1).sum()
    return int(n_regions * (n_regions - 1) - n_singles * (n_singles - 1)) // 2
