"""The rows that lie furthest along a direction, and furthest against it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import pandas as pd
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor

from caches import digest
from interp import figures
from interp.arguments import ARRAY, checked
from interp.cache.first_tokens import without_stray_rows
from interp.cache.reading import Cache
from interp.cache.rows_to_show import default_pool, row_text, with_rows_for
from interp.errors import InputError
from interp.layers import Layer
from interp.results.provenance import Provenance, cache_sources, subset_option
from interp.results.result import Contents, Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CHUNK_ROWS = 2**14


@dataclass(frozen=True, repr=False)
class TopExamples(Result):
    """The rows at both ends of a direction.

    Columns:
        end: "highest" or "lowest".
        score, z: The row's length along the direction, and that in standard deviations.
        text: The example's text, or the token in its context.
    """

    table: pd.DataFrame
    """The highest rows and then the lowest, with `end`, `score`, `z`, `text` and their labels."""
    scores: pd.Series
    """Of all the rows."""
    cache: Cache
    provenance: Provenance

    def contents(self) -> Contents:
        note = (
            f"score is the length along the direction, and z counts standard deviations from the "
            f"mean of all {len(self.scores):,} rows. An example is shown once at most at each end."
        )
        shown = self.table.filter(["end", "id", "region", "position", "score", "z", "text"])
        says_nothing = [
            name for name in shown.filter(["position", "text"]) if shown[name].nunique() == 1
        ]
        shown = shown.drop(columns=says_nothing if len(shown["id"].unique()) > 1 else [])
        drawings = {"top-examples": self._draw}
        return Contents(
            "Top examples", [note], {"shown": shown}, {"top-examples": self.table}, drawings
        )

    def _draw(self) -> Figure:
        return figures.ranked(self.table, self.cache)


@checked(direction=ARRAY)
def top_examples(
    cache: Cache,
    direction: ArrayLike | Tensor,
    *,
    layer: Layer,
    top: int = 10,
    pool: str | None = None,
) -> TopExamples:
    """The `top` examples at each end of a `direction`, such as `head.direction()`.

    Rows are regions if the cache has them, and else its stored rows, which `pool="tokens"` asks for
    in any case. Other values of `pool` are as in `read_layer`.
    """
    unit = F.normalize(torch.as_tensor(direction).detach().cpu().flatten().float(), dim=0)
    read_pool = default_pool(cache, pool)
    cache = with_rows_for(cache, read_pool)
    parts = []
    for chunk in cache.chunks(_CHUNK_ROWS):
        x = chunk.vectors(layer, pool=read_pool).flatten(1)
        if x.shape[1] != len(unit) or not unit.isfinite().all() or not unit.any():
            raise InputError(f"direction must be {x.shape[1]} finite numbers, not all of them 0.")
        parts.append(x @ unit)
    every_row = cache.table(pool=read_pool)
    every_row = every_row.rename(columns={n: f"label_{n}" for n in ("end", "score", "z", "text")})
    rows = every_row.assign(score=torch.cat(parts).numpy())[without_stray_rows(cache, read_pool)]
    rows["z"] = (rows["score"] - rows["score"].mean()) / rows["score"].std()
    ends = [
        rows.sort_values("score", ascending=end == "lowest")
        .drop_duplicates("id")
        .head(top)
        .assign(end=end)
        for end in ("highest", "lowest")
    ]
    table = pd.concat(ends)
    table["text"] = [row_text(cache, every_row, index) for index in table.index]
    options = {"direction": digest(unit)[:8], "layer": layer, "top": top, "pool": pool}
    provenance = Provenance(
        "top-examples", {**options, "examples": subset_option(cache)}, cache_sources([cache])
    )
    return TopExamples(table.reset_index(drop=True), rows["score"], cache, provenance)
