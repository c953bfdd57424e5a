"""Debiased linear CKA between layers, and between caches."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from interp.arguments import CACHE, checked
from interp.cache.reading import Cache
from interp.devices import CPU, analysis_device
from interp.similarity.paired_rows import PairedRows, paired_rows


@checked(other=CACHE)
def layer_cka(
    cache: Cache,
    other: Cache | None = None,
    *,
    pair_by: str = "auto",
    max_rows: int = 1000,
    seed: int = 0,
    device: str | torch.device = "auto",
) -> pd.DataFrame:
    """CKA of each layer of `cache` (down) with each of `other` or of itself (across).

    Rows are regions if both caches have them, and else the means of examples. At most `max_rows`
    are drawn. `pair_by` pairs examples by "id" or by "content". "auto" is by id, unless ids are row
    numbers and most examples are in both caches, some under other numbers. Only pairs of rows from
    different groups count, so unrelated layers score near 0, and can score slightly less.
    """
    rows = paired_rows(cache, other or cache, pair_by, max_rows, seed)
    scores = cka_estimates(rows, analysis_device(device))[..., 0]
    return pd.DataFrame(scores, index=cache.layers, columns=(other or cache).layers)


def cka_estimates(
    rows: PairedRows, device: torch.device = CPU
) -> Float[np.ndarray, "layer other_layer 1+group"]:
    """On all groups, then without the pairs of each."""
    centring = _Centring.over(rows.are_apart.to(device))
    down = torch.stack([centring.gram(x) for x in rows.first_layers()], dim=1)
    across = (
        down if rows.is_one_cache else torch.stack([*map(centring.gram, rows.second_layers())], 1)
    )
    group = torch.from_numpy(rows.group)

    def estimates(by_row: Float[Tensor, "row ..."]) -> Float[Tensor, "... 1+group"]:
        """A group's pairs lie in its rows and in its columns."""
        by_group = torch.zeros(1 + rows.n_groups, *by_row.shape[1:], dtype=torch.float64)
        by_group.index_add_(0, 1 + group, by_row.cpu().double())
        return (by_group.sum(0) - 2 * by_group).movedim(0, -1)

    products = estimates(down @ across.mT)
    down_squares, across_squares = (estimates(x.norm(dim=-1).square()) for x in (down, across))
    norms = (down_squares[:, None] * across_squares).sqrt()
    return (products / norms).where(norms > 0, 0).numpy()


@dataclass(frozen=True)
class _Centring:
    """Removing from a Gram matrix, on the pairs that count, all of the form a_i + a_j.

    If every row is a group, that is the U-centring behind the unbiased HSIC of Song et al. (2012).
    """

    counts: Bool[Tensor, "n n"]
    solver: Float[Tensor, "n n"]
    """From the sums of a matrix's rows, the a that fit it best."""

    @classmethod
    def over(cls, counts: Bool[Tensor, "n n"]) -> "_Centring":
        return cls(counts, torch.linalg.inv(counts.sum(1).diag().double() + counts))

    def gram(self, x: Float[Tensor, "n d"]) -> Float[Tensor, "n n"]:
        """Of unit length, so that CKA is a dot product."""
        # A few huge dimensions would swamp float32 in these fourth powers.
        x = x.to(self.counts.device, torch.float64)
        x = x - x.mean(dim=0)
        gram = (x @ x.T).mul_(self.counts)
        margins = self.solver @ gram.sum(dim=1)
        centred = gram.sub_(margins).sub_(margins[:, None]).mul_(self.counts)
        return centred.div_(centred.norm().clamp(min=1e-300)).float()
