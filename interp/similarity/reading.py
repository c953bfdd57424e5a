"""Taking the rows of one condition from a cache: what they are, and their vectors at each layer."""

from dataclasses import replace
from math import prod
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.cache.raw_features import has_images, most_images, pixels, text_of
from interp.cache.reading import Cache, Record
from interp.cache.tables import BOX, relative_boxes, tile_tokens
from interp.devices import CPU
from interp.errors import InputError
from interp.layers import Layer
from interp.rows.pooling import Pooling
from interp.similarity.labels import Comparison
from interp.similarity.rows import NO_CLASS, Geometry, Rows

MAX_REGIONS = 8192
_PIXEL_SIDE = 8
_N_WORDS = 2048
_CHUNK_BYTES = 8 * 2**20
_Pool: TypeAlias = Literal["mean", "regions"] | None
"""What a row is: a whole example, a region, or with None a visual token."""


class LayerVectors(NamedTuple):
    rows: Float[Tensor, "row d"]
    tokens: Float[Tensor, "token d"] | None = None
    """The stored rows that those are pooled from, if they are wanted and there are some."""


class RowReader:
    """Reads what is compared: regions, or else visual tokens, or whole examples."""

    def __init__(
        self, cache: Cache, comparison: Comparison, *, with_tokens: bool, device: torch.device = CPU
    ) -> None:
        self._pool = _choose_pool(cache, comparison)
        self._table = _row_table(cache, self._pool)
        self._cache = cache.select(self._table["id"].unique())
        self.examples: list[Record] = self._cache.examples
        """In the order of their numbers in `rows`."""
        self._chunks = self._cache.chunks(_CHUNK_BYTES // (torch.float32.itemsize * cache.width))
        self._pooling = None
        """From the stored rows, if those are read."""
        if self._pool is None:
            self._pooling = _choice_of_tiles(self._cache)
        elif with_tokens and self._pool == "regions" and not cache.settings["pool"]:
            self._pooling = self._cache.region_pooling
        self._with_tokens = with_tokens and self._pooling is not None
        rows = _describe_rows(cache, self._table, comparison)
        self.rows = replace(rows, area_weights=self._pooling, device=device)
        n_read = self._pooling.n_rows if self._pooling else len(self._table)
        self._n_read = n_read
        self._buffer = torch.empty(n_read * cache.width, device=device)

    def read(self, layer: Layer) -> LayerVectors:
        """The next read overwrites these vectors, so the caller may too."""
        width = prod(self._cache.shape_at(layer))
        stored = self._buffer[: self._n_read * width].view(-1, width)
        start = 0
        for chunk in self._chunks:
            loaded = chunk.vectors(layer, pool=None if self._pooling else self._pool).flatten(1)
            stored[start : start + len(loaded)].copy_(loaded)
            start += len(loaded)
        if self._pooling is None:
            return LayerVectors(stored)
        return LayerVectors(self._pooling(stored), stored if self._with_tokens else None)

    def raw_inputs(self) -> dict[str, Float[Tensor, "row feature"]]:
        """The rows' "pixels", and for whole examples their "words", if those tell any apart."""
        inputs = {}
        if has_images(self._cache):
            inputs["pixels"] = pixels(
                self._cache, self._table, _PIXEL_SIDE, most_images(self._cache)
            )
        texts = [text_of(record) for record in self.examples]
        if len(set(map(str.strip, texts))) > 1 and self._pool == "mean":
            from sklearn.feature_extraction.text import TfidfVectorizer  # slow to import

            words = TfidfVectorizer(
                token_pattern=r"\w+|[^\w\s]",
                lowercase=False,
                max_features=_N_WORDS,
                dtype=np.float32,
            )
            inputs["words"] = words.fit_transform(texts).toarray()
        return {name: torch.from_numpy(x).to(self.rows.device) for name, x in inputs.items()}

    def token_pixels(self) -> LayerVectors | None:
        """What a layer would be if each token held only its own pixels, which may span regions."""
        if self._pool != "regions" or not self._with_tokens or not has_images(self._cache):
            return None
        assert self._pooling
        table = self._cache.table()
        is_visual = table["x0"].notna().to_numpy()
        visual = torch.from_numpy(pixels(self._cache, table[is_visual], _PIXEL_SIDE))
        tokens = visual.new_zeros(len(table), visual.shape[1])
        tokens[is_visual.copy()] = visual
        tokens = tokens.to(self.rows.device)
        return LayerVectors(self._pooling(tokens), tokens)


def _choice_of_tiles(cache: Cache) -> Pooling:
    tiles = torch.from_numpy(tile_tokens(cache.table()))
    n_tiles = len(tiles)
    return Pooling(torch.arange(n_tiles), tiles, torch.ones(n_tiles), n_tiles, sum(cache.n_rows))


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
    group, group_names = pd.factorize(table["group"].map(cache.joined_groups))
    if np.bincount(example).max() > MAX_REGIONS:
        raise InputError(f"An example has over {MAX_REGIONS:,} regions or tokens. Use a grid.")
    return Rows(
        example=example,
        group=group,
        class_index=_class_indices(table, comparison),
        classes=comparison.classes,
        geometry=None if comparison.whole_examples else _geometry(cache, table),
        group_names=pd.Index(group_names),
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
