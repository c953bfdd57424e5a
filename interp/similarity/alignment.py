"""How alike two models represent the same examples, layer by layer."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import product
from typing import TYPE_CHECKING, Literal

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from interp import figures
from interp.arguments import CACHE, COUNT, checked, one_of
from interp.cache.reading import Cache
from interp.errors import InputError
from interp.results.provenance import Provenance, cache_sources, subset_option
from interp.results.result import Contents, Result
from interp.similarity.cka import cka_estimates
from interp.similarity.paired_rows import PairedRows, paired_rows
from interp.text import Json
from probes.intervals import interval, ratio

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LEGENDS = {"cka": "Debiased linear CKA", "mutual-knn": "Share of nearest neighbours in common"}


@dataclass(frozen=True, repr=False)
class Alignment(Result):
    """How alike two models or sites arrange the same rows.

    Columns:
        layer, other_layer: A layer of each cache.
        value, low, high: The metric, with a 95% interval over groups.
        chance: What unrelated rows would give.
        n_rows, n_groups: How many were compared.
    """

    table: pd.DataFrame
    """A line for each pair of layers: `value`, `low`, `high`, `chance`, `n_rows` and `n_groups`."""
    metric: str
    names: tuple[str, str]
    provenance: Provenance

    @property
    def matrix(self) -> pd.DataFrame:
        """The first cache's layers down, and the second's across."""
        down, across = (self.table[column].unique() for column in ("layer", "other_layer"))
        return pd.DataFrame(self.table["value"].to_numpy().reshape(len(down), -1), down, across)

    def contents(self) -> Contents:
        closest = self.table.loc[self.table.groupby("layer", sort=False)["value"].idxmax()]
        best = self.table.loc[self.table["value"].idxmax()]
        note = (
            f"{_LEGENDS[self.metric]} on {best.n_rows:,} rows. The highest is {best.value:.3f} "
            f"({best.low:.3f} to {best.high:.3f}), between layer {best.layer} of {self.names[0]} "
            f"and layer {best.other_layer} of {self.names[1]}. Unrelated rows would give "
            f"{best.chance:.3f}."
        )
        return Contents(
            f"Alignment of {' and '.join(self.names)}",
            [note],
            {"closest": closest},
            {"alignment": self.table},
            {"alignment": self._draw},
        )

    def _draw(self) -> Figure:
        down, across = (f"Layer of {name}" for name in self.names)
        return figures.matrix(self.matrix, x=across, y=down, legend=_LEGENDS[self.metric])


@checked(other=CACHE, metric=one_of(*_LEGENDS), k=COUNT)
def alignment(
    cache: Cache,
    other: Cache,
    *,
    metric: Literal["cka", "mutual-knn"] = "cka",
    k: int = 10,
    pair_by: str = "auto",
    max_rows: int = 1000,
    seed: int = 0,
) -> Alignment:
    """Every layer of one cache against every layer of the `other`, with intervals over groups.

    The `metric` is "cka", or "mutual-knn": the share of a row's `k` nearest rows, by centred
    cosine, that are the same in both (Huh et al., 2024). In both metrics a row is compared only
    with rows of other groups. `max_rows` and `pair_by` choose and pair rows as in `layer_cka`.
    """
    rows = paired_rows(cache, other, pair_by, max_rows, seed)
    if metric == "cka":
        estimates = cka_estimates(rows)
        chance = 0.0
    else:
        estimates = _mutual_neighbours(rows, k)
        chance = float((k / rows.are_apart.sum(1)).mean())
    intervals = [interval(estimate) for estimate in estimates.reshape(-1, 1 + rows.n_groups)]
    table = pd.DataFrame(intervals).clip(-1 if metric == "cka" else 0, 1)
    if not rows.has_real_groups:
        table[["low", "high"]] = np.nan
    layers = pd.DataFrame(product(cache.layers, other.layers), columns=["layer", "other_layer"])
    n_groups = rows.n_groups if rows.has_real_groups else np.nan
    table = layers.join(table).assign(chance=chance, n_rows=len(rows.rows), n_groups=n_groups)
    options = {"metric": metric, "k": k, "pair_by": pair_by, "max_rows": max_rows, "seed": seed}
    parts: dict[str, Json] = {
        "examples": [subset_option(cache), subset_option(other)],
        "layers": [cache.layers, other.layers],
    }
    provenance = Provenance("alignment", {**options, **parts}, cache_sources([cache, other]))
    return Alignment(table, metric, (cache.model_name, other.model_name), provenance)


def _mutual_neighbours(rows: PairedRows, k: int) -> Float[np.ndarray, "layer other_layer 1+group"]:
    are_apart = rows.are_apart
    n_candidates = int(are_apart.sum(1).min())
    if k >= n_candidates:
        raise InputError(f"k must be below {n_candidates}, the rows that lie in other groups.")
    down, across = (
        torch.stack([_nearest(x, are_apart, k, seed) for x in layers], dim=1).float()
        for seed, layers in enumerate([rows.first_layers(), rows.second_layers()])
    )
    # A pair of neighbours involves two groups: the row's, and its neighbour's.
    in_common = (down @ across.mT + down.transpose(0, 2) @ across.permute(2, 0, 1)) / k
    sums = in_common.new_zeros(rows.n_groups, *in_common.shape[1:], dtype=torch.float64)
    sums.index_add_(0, torch.from_numpy(rows.group), in_common.double())
    counts = 2 * np.bincount(rows.group)
    return np.apply_along_axis(ratio, -1, sums.movedim(0, -1).numpy(), counts, n_ends=2)


def _nearest(
    x: Float[Tensor, "row d"], candidates: Bool[Tensor, "row row"], k: int, seed: int
) -> Bool[Tensor, "row row"]:
    unit = F.normalize(x.double() - x.double().mean(0), dim=1)
    # Equal rows, as at layer 0, must not have the same neighbours in both only by their order.
    generator = torch.Generator().manual_seed(seed)
    jitter = 1e-9 * torch.rand(candidates.shape, generator=generator, dtype=torch.float64)
    cosines = (unit @ unit.T + jitter).masked_fill(~candidates, -torch.inf)
    return torch.zeros_like(candidates).scatter(1, cosines.topk(k).indices, True)
