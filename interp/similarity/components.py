"""The principal components of a layer."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from interp import figures
from interp.arguments import COUNT, checked
from interp.cache.first_tokens import without_stray_rows
from interp.cache.reading import Cache
from interp.cache.rows_to_show import default_pool, with_rows_for
from interp.cache.stored_rows import label_column
from interp.cache.tables import label_name
from interp.devices import analysis_device
from interp.errors import InputError
from interp.layers import Layer
from interp.results.provenance import Provenance, cache_sources, subset_option
from interp.results.result import Contents, Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CHUNK_ROWS = 2**13
MAX_WIDTH = 2**14


@dataclass(frozen=True, repr=False)
class Components(Result):
    """Rows along their principal components.

    Columns:
        pc*: The row along each component.
        component, share_of_variance: How much of the rows' variance lies along it.
    """

    table: pd.DataFrame
    """The table of the rows, with `pc1`, `pc2` and so on."""
    components: Float[Tensor, "component d"]
    mean: Float[Tensor, " d"]
    explained: pd.Series
    """Each component's share of the variance."""
    label: str | None
    """The column that colours the figure."""
    title: str
    provenance: Provenance

    def contents(self) -> Contents:
        note = (
            f"{len(self.explained)} components of {len(self.table):,} rows explain "
            f"{self.explained.sum():.1%} of their variance."
        )
        tables = {"explained": self.explained.reset_index()}
        return Contents(self.title, [note], tables, {"pca": self.table}, {"pca": self._draw})

    def _draw(self) -> Figure:
        shares = self.explained.tolist()
        return figures.components(self.table, shares, label=self.label, title=self.title)


@checked(n_components=COUNT)
def pca(
    cache: Cache,
    *,
    layer: Layer,
    n_components: int = 2,
    label: str | None = None,
    pool: str | None = None,
    device: str | torch.device = "auto",
) -> Components:
    """The rows along their first `n_components` principal components, coloured by `label`.

    Rows are chosen as in `top_examples`, without stray ones at position 0, and are streamed.
    """
    chosen_device = analysis_device(device)
    read_pool = default_pool(cache, pool)
    cache = with_rows_for(cache, read_pool)
    is_kept = without_stray_rows(cache, read_pool)
    table = cache.table(pool=read_pool)[is_kept].reset_index(drop=True)
    column = label_column(label_name(cache, label)[0]) if label else None
    if column and column not in table:
        raise InputError(
            f"{label!r} is a label of other rows than these. For one of regions, give no pool."
        )

    def batches() -> Iterator[Float[Tensor, "row d"]]:
        start = 0
        for chunk in cache.chunks(_CHUNK_ROWS):
            x = chunk.vectors(layer, pool=read_pool).flatten(1)
            yield x[is_kept[start : start + len(x)]].to(chosen_device)
            start += len(x)

    mean = (torch.stack([x.double().sum(0) for x in batches()]).sum(0) / len(table)).float()
    most = min(len(table) - 1, len(mean))
    if n_components > most or len(mean) > MAX_WIDTH:
        raise InputError(
            f"n_components must be at most {most}, for {len(table):,} rows of width {len(mean):,}, "
            f"and the width at most {MAX_WIDTH:,}."
        )
    variances, axes = _principal_axes((x - mean for x in batches()), len(table), len(mean))
    components = axes[:n_components]
    # As in scikit-learn, the largest entry of each is positive.
    components = components * components.take_along_dim(components.abs().argmax(1, True), 1).sign()
    names = pd.Index([f"pc{n}" for n in range(1, n_components + 1)], name="component")
    table[names] = torch.cat([(x - mean) @ components.T for x in batches()]).cpu().numpy()
    shares = variances[:n_components] / variances.sum().clamp(min=1e-300)
    options = {"layer": layer, "n_components": n_components, "label": label, "pool": pool}
    return Components(
        table,
        components.cpu(),
        mean.cpu(),
        pd.Series(shares.cpu().numpy(), names, name="share_of_variance"),
        column,
        f"Principal components at layer {layer}",
        Provenance("pca", {**options, "examples": subset_option(cache)}, cache_sources([cache])),
    )


def _principal_axes(
    centred: Iterator[Float[Tensor, "row d"]], n_rows: int, width: int
) -> tuple[Float[Tensor, " axis"], Float[Tensor, "axis d"]]:
    """Sums of squares along them, from the largest, and the axes."""
    if n_rows < width:
        _, singular_values, axes = torch.linalg.svd(torch.cat(list(centred)), full_matrices=False)
        return singular_values.double().square(), axes
    scatter = torch.as_tensor(sum((x.T @ x).double() for x in centred))
    values, vectors = torch.linalg.eigh(scatter)
    return values.flip(0).clamp(min=0), vectors.T.flip(0).float()
