"""Sums of dot products over matched pairs from different groups, without forming any pair."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_BLOCK_ROWS = 128


class Sums:
    """Sums of the rows that share a key. Rows with a negative key are left out."""

    def __init__(self, key: np.ndarray) -> None:
        rows = np.flatnonzero(key >= 0)
        rows = rows[key[rows].argsort(kind="stable")]
        self.keys, starts = np.unique(key[rows], return_index=True)
        self.first = rows[starts]
        self._rows, self._starts = torch.from_numpy(rows), torch.from_numpy(starts)

    def __call__(self, x: Tensor) -> Tensor:
        return F.embedding_bag(self._rows, x, self._starts, mode="sum")


class Matched:
    """Pairs of rows with the same key in different groups. Each row stands for `sizes` vectors."""

    def __init__(
        self, key: np.ndarray, group: np.ndarray, n_groups: int, sizes: np.ndarray
    ) -> None:
        rows = np.flatnonzero(key >= 0)
        rows = rows[np.lexsort((group[rows], key[rows]))]
        # Blocks of whole keys are independent, and small enough to stay in the processor's cache.
        starts = np.flatnonzero(np.diff(key[rows], prepend=-1))
        cuts = starts[np.flatnonzero(np.diff(starts // _BLOCK_ROWS)) + 1]
        self._blocks, groups = [], [group[:0]]
        for own in np.split(rows, cuts) if len(rows) else ():
            by_group = Sums(key[own] * n_groups + group[own])
            by_key = Sums(keys := key[own][by_group.first])
            index = torch.from_numpy(by_key.keys.searchsorted(keys))
            merge = by_group if len(keys) < len(own) else torch.as_tensor
            self._blocks.append((torch.from_numpy(own), merge, by_key, index))
            groups.append(group[own][by_group.first])
        self._group, self._n_groups = np.concatenate(groups), n_groups
        self.counts = self.sums(torch.from_numpy(sizes).double()[:, None])[0]

    def sums(self, x: Tensor, y: Callable[[Tensor, Tensor], Tensor] | None = None) -> np.ndarray:
        """For each group, the sum over ordered pairs that involve it of x . x, and then of x . y.

        `y` makes its rows from their numbers and their `x`.
        """
        dots = [x.new_zeros(2 if y else 1, 0)]
        for rows, merge, by_key, index in self._blocks:
            own = merge(block := x.index_select(0, rows))
            rest = by_key(own).index_select(0, index).sub_(own)
            found = [2 * torch.linalg.vecdot(own, rest)]
            if y:
                own_y = merge(y(rows, block))
                rest_y = by_key(own_y).index_select(0, index).sub_(own_y)
                found.append(rest_y.mul_(own).addcmul_(own_y, rest).sum(1))
            dots.append(torch.stack(found))
        return np.array([np.bincount(self._group, d, self._n_groups) for d in torch.cat(dots, 1)])
