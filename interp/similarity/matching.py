"""Sums of dot products over pairs from different groups, without forming any pair.

Only rows with the same key are paired. For one key, let S_g be the sum of its rows in group g, and
R_g the sum of its rows in all other groups. The dot product is linear, so

    the sum of x_i . x_j, over i in g and j not in g,  =  S_g . R_g

which takes time linear in the number of rows.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int, Real
from torch import Tensor

from interp.devices import CPU
from interp.similarity.rows import Mean
from probes.intervals import ratio

NO_KEY = -1
"""The key of a row that is left out."""
_CPU_BLOCK_ROWS = 256
_GPU_BLOCK_ROWS = 2**15

StandIns: TypeAlias = Callable[[Int[Tensor, " n"], Float[Tensor, "n d"]], Float[Tensor, "n d"]]
"""From the indices of some rows and their vectors, another vector for each of them."""


class SumByKey:
    """Adds up the rows that share a key. The sums are in ascending order of their keys."""

    def __init__(self, key: Int[np.ndarray, " row"], device: torch.device = CPU) -> None:
        rows = np.flatnonzero(key != NO_KEY)
        rows = rows[key[rows].argsort(kind="stable")]
        keys, starts, n_rows = np.unique(key[rows], return_index=True, return_counts=True)
        self.first_row: Int[np.ndarray, " key"] = rows[starts]
        self.n_rows: Int[np.ndarray, " key"] = n_rows
        self.sum_of_row: Int[np.ndarray, " row"] = keys.searchsorted(key)
        """Which sum each row goes into. Meaningless for a row that is left out."""
        self._rows = torch.from_numpy(rows).to(device)
        self._starts = torch.from_numpy(starts).to(device)

    def __call__(self, x: Float[Tensor, "row d"]) -> Float[Tensor, "key d"]:
        return F.embedding_bag(self._rows, x, self._starts, mode="sum")


@dataclass(frozen=True)
class PairTotals:
    """For each group, the sum and the count of the ordered pairs that have one end in it."""

    sums: Float[np.ndarray, " group"]
    counts: Float[np.ndarray, " group"]

    def __sub__(self, subset: "PairTotals") -> "PairTotals":
        """The totals of the pairs that are not in `subset`."""
        return PairTotals(self.sums - subset.sums, self.counts - subset.counts)

    def mean(self) -> Mean:
        # Each pair is counted in both orders, and at both ends.
        n_pairs = round(self.counts.sum() / 4)
        return Mean(ratio(self.sums, self.counts, n_ends=2), n_pairs, self.counts > 0)


class MatchedPairs:
    """All pairs of rows that have the same key and are in different groups.

    A row may itself be a sum of `n_vectors` vectors, and then each of those counts in the pairs.
    """

    def __init__(
        self,
        key: Int[np.ndarray, " row"],
        group: Int[np.ndarray, " row"],
        *,
        n_groups: int,
        n_vectors: Real[np.ndarray, " row"],
        device: torch.device = CPU,
    ) -> None:
        self._n_groups = n_groups
        blocks = _split_rows(key, group, _CPU_BLOCK_ROWS if device == CPU else _GPU_BLOCK_ROWS)
        self._blocks = [_Block(rows, key[rows], group[rows], n_groups, device) for rows in blocks]
        # Were every vector the number 1, a sum of dot products would be a count of pairs.
        self._counts = self._sums(torch.from_numpy(n_vectors).double()[:, None].to(device))

    def totals(self, x: Float[Tensor, "row d"]) -> PairTotals:
        """The totals of x_i . x_j."""
        return PairTotals(self._sums(x), self._counts)

    def totals_with_stand_ins(
        self, x: Float[Tensor, "row d"], stand_ins: StandIns
    ) -> tuple[PairTotals, PairTotals]:
        """The totals of x_i . x_j and of x_i . y_j, where y_j is the stand-in for row j.

        Stand-ins are made a block at a time, while their rows are in the processor's cache.
        """
        x_x = []
        x_y = []
        for block in self._blocks:
            vectors = x.index_select(0, block.rows)
            x_sums = block.sums(vectors)
            y_sums = block.sums(stand_ins(block.rows, vectors))
            x_x.append(_dots(x_sums))
            x_y.append(_cross_dots(x_sums, y_sums))
        return (
            PairTotals(self._sum_by_group(x_x), self._counts),
            PairTotals(self._sum_by_group(x_y), self._counts),
        )

    def _sums(self, x: Float[Tensor, "row d"]) -> Float[np.ndarray, " group"]:
        dots = [_dots(block.sums(x.index_select(0, block.rows))) for block in self._blocks]
        return self._sum_by_group(dots)

    def _sum_by_group(self, dots: list[Float[Tensor, " part"]]) -> Float[np.ndarray, " group"]:
        """`dots` has a tensor for each block."""
        if not self._blocks:
            return np.zeros(self._n_groups)
        group = np.concatenate([block.group_of_part for block in self._blocks])
        return np.bincount(group, weights=torch.cat(dots).cpu().numpy(), minlength=self._n_groups)


def _split_rows(
    key: Int[np.ndarray, " row"], group: Int[np.ndarray, " row"], n_rows: int
) -> list[Int[np.ndarray, " n"]]:
    """The indices of the rows, sorted by key and then group, in blocks of about `n_rows`.

    Blocks of whole keys are independent, and small enough to stay in the processor's cache.
    """
    rows = np.flatnonzero(key != NO_KEY)
    if len(rows) == 0:
        return []
    rows = rows[np.lexsort((group[rows], key[rows]))]
    _, key_starts = np.unique(key[rows], return_index=True)
    _, first_keys = np.unique(key_starts // n_rows, return_index=True)
    block_starts = key_starts[first_keys]
    return np.split(rows, block_starts[1:])


class _Sums(NamedTuple):
    """S_g and R_g for each part of a block."""

    in_group: Float[Tensor, "part d"]
    in_other_groups: Float[Tensor, "part d"]


class _Block:
    """The rows of some whole keys, sorted. A part is the rows of one key in one group."""

    def __init__(
        self,
        rows: Int[np.ndarray, " n"],
        key: Int[np.ndarray, " n"],
        group: Int[np.ndarray, " n"],
        n_groups: int,
        device: torch.device,
    ) -> None:
        self.rows = torch.from_numpy(rows).to(device)
        self._sum_by_part = SumByKey(key * n_groups + group, device)
        first_rows = self._sum_by_part.first_row
        self.group_of_part = group[first_rows]
        self._parts_are_rows = len(first_rows) == len(rows)
        self._sum_by_key = SumByKey(key[first_rows], device)
        self._key_of_part = torch.from_numpy(self._sum_by_key.sum_of_row).to(device)

    def sums(self, vectors: Float[Tensor, "n d"]) -> _Sums:
        in_group = vectors if self._parts_are_rows else self._sum_by_part(vectors)
        in_all_groups = self._sum_by_key(in_group).index_select(0, self._key_of_part)
        return _Sums(in_group, in_other_groups=in_all_groups.sub_(in_group))


def _dots(x: _Sums) -> Float[Tensor, " part"]:
    """2 S_g . R_g: the pairs that start in g, and those that end in it."""
    return 2 * torch.linalg.vecdot(x.in_group, x.in_other_groups)


def _cross_dots(x: _Sums, y: _Sums) -> Float[Tensor, " part"]:
    """S_g(x) . R_g(y) + S_g(y) . R_g(x). Overwrites `y.in_other_groups`."""
    products = y.in_other_groups.mul_(x.in_group)
    products.addcmul_(y.in_group, x.in_other_groups)
    return products.sum(dim=1)
