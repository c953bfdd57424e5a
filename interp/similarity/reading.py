"""Taking the rows of one condition from a cache: what they are, and their vectors at each layer."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.cache.reading import Cache, Record
from interp.cache.tables import BOX, relative_boxes, tile_tokens
from interp.errors import InputError
from interp.layers import Layer
from interp.similarity.labels import Comparison
from interp.similarity.rows import NO_CLASS, Geometry, Rows

MAX_REGIONS = 8192
_CHUNK_BYTES = 8 * 2**20
_Pool: TypeAlias = Literal["mean", "regions"] | None
"""What a row is: a whole example, a region, or with None a visual token."""


class LayerVectors(NamedTuple):
    real: Float[Tensor, "row d"]
    shuffled: Float[Tensor, "row d"] | None
    """The same rows after each image's tokens are permuted, if there is a null."""


class RowReader:
    """Reads what is compared: regions, or else visual tokens, or whole examples.

    With a `shuffle_seed` it also reads them from shuffled tokens, shuffled alike at every layer.
    """

    def __init__(self, cache: Cache, comparison: Comparison, shuffle_seed: int | None) -> None:
        pool = _choose_pool(cache, comparison)
        table = _row_table(cache, pool)
        self.rows = _describe_rows(cache, table, comparison)
        with_rows = cache.select(table["id"].unique())
        self.examples: list[Record] = with_rows.examples
        """In the order of their numbers in `rows`."""

        width = cache.width
        rng = None if shuffle_seed is None else np.random.default_rng(shuffle_seed)
        parts = with_rows.chunks(_CHUNK_BYTES // (torch.float32.itemsize * width))
        self._chunks = [_make_chunk(part, pool, rng) for part in parts]
        if rng is None:
            self._buffers = LayerVectors(torch.empty(len(table), width), shuffled=None)
        else:
            real, shuffled = torch.empty(2, len(table), width)
            self._buffers = LayerVectors(real, shuffled)

    def read(self, layer: Layer) -> LayerVectors:
        """The next read overwrites these vectors, so the caller may too."""
        start = 0
        for chunk in self._chunks:
            loaded = chunk.load(layer)
            vectors = chunk.to_rows(loaded)
            span = slice(start, start + len(vectors.real))
            for buffer, part in zip(self._buffers, vectors, strict=True):
                if buffer is not None and part is not None:
                    buffer[span] = part
            start = span.stop
        return self._buffers


def why_no_null(cache: Cache, comparison: Comparison) -> str | None:
    """The reason that there are no tokens to shuffle, or None if there are some."""
    if comparison.whole_examples:
        return "examples are compared whole"
    if cache.settings["pool"]:
        return "this cache was pooled before storage"
    return None


def _choose_pool(cache: Cache, comparison: Comparison) -> _Pool:
    if comparison.whole_examples:
        return "mean"
    if comparison.column or cache.has_region_vectors:
        return "regions"
    return None


def _row_table(cache: Cache, pool: _Pool) -> pd.DataFrame:
    table = cache.table(pool=pool)
    if pool is None:
        table = table.iloc[tile_tokens(table)]
    if table.empty:
        raise InputError("There are no regions, visual tokens or labels to compare. Name a label.")
    return table


def _describe_rows(cache: Cache, table: pd.DataFrame, comparison: Comparison) -> Rows:
    example, _ = pd.factorize(table["id"])
    group, _ = pd.factorize(table["group"].map(cache.joined_groups))
    if np.bincount(example).max() > MAX_REGIONS:
        raise InputError(f"An example has over {MAX_REGIONS:,} regions or tokens. Use a grid.")
    return Rows(
        example=example,
        group=group,
        class_index=_class_indices(table, comparison),
        classes=comparison.classes,
        geometry=None if comparison.whole_examples else _geometry(cache, table),
    )


def _class_indices(table: pd.DataFrame, comparison: Comparison) -> Int[np.ndarray, " row"]:
    column = comparison.column
    if not column:
        return np.zeros(len(table), int)
    if column in table:
        indices = pd.Index(comparison.classes).get_indexer(table[column])
        if (indices != NO_CLASS).any():
            return indices
    raise InputError(f"One of the conditions has no rows with the label {column!r}.")


def _geometry(cache: Cache, table: pd.DataFrame) -> Geometry:
    # The nudge moves fractions such as 1/16 off a tie, where float error would decide the rounding.
    rounded = (relative_boxes(cache, table) + 1e-6 / 3).round(3)
    _, coordinate = np.unique(rounded, axis=0, return_inverse=True)
    return Geometry(
        image=table["image"].to_numpy(),
        box=table[BOX].to_numpy(float),
        coordinate=coordinate.ravel(),
    )


@dataclass(frozen=True)
class _Chunk:
    """A few examples, which are read together."""

    cache: Cache
    pool: _Pool
    visual_tokens: Int[np.ndarray, " row"] | None
    """The stored tokens that are compared, if rows are tokens."""
    shuffle: Int[Tensor, " token"] | None
    """An order of the stored tokens, if there is a null."""

    def load(self, layer: Layer) -> Float[Tensor, "n d"]:
        """Pooled already, unless the tokens must be shuffled first."""
        return self.cache.vectors(layer, pool=self.pool if self.shuffle is None else None).flatten(
            1
        )

    def to_rows(self, loaded: Float[Tensor, "n d"]) -> LayerVectors:
        if self.visual_tokens is not None:
            shuffled = None if self.shuffle is None else loaded[self.shuffle[self.visual_tokens]]
            return LayerVectors(loaded[self.visual_tokens], shuffled)
        if self.shuffle is None:
            return LayerVectors(loaded, shuffled=None)
        pooling = self.cache.region_pooling
        return LayerVectors(real=pooling(loaded), shuffled=pooling.reordered(self.shuffle)(loaded))


def _make_chunk(cache: Cache, pool: _Pool, rng: np.random.Generator | None) -> _Chunk:
    if pool is not None and rng is None:
        return _Chunk(cache, pool, visual_tokens=None, shuffle=None)
    tokens = cache.table()
    visual = tile_tokens(tokens)
    return _Chunk(
        cache,
        pool,
        visual_tokens=visual if pool is None else None,
        shuffle=None if rng is None else _shuffle(tokens, visual, rng),
    )


def _shuffle(
    tokens: pd.DataFrame, visual: Int[np.ndarray, " visual"], rng: np.random.Generator
) -> Int[Tensor, " token"]:
    """An order of the tokens that permutes each image's on their own, and moves no others."""
    order = np.arange(len(tokens))
    images = tokens.iloc[visual].groupby(["id", "image"], sort=False)
    for indices in images.indices.values():
        of_image = visual[indices]
        order[of_image] = rng.permutation(of_image)
    return torch.from_numpy(order)
