"""The rows that some examples have in one stack: their values, pooling and description."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import pairwise

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int64
from torch import Tensor

from caches import Entries, Store
from interp.cache.records import Record
from interp.errors import InputError, listed
from interp.layers import StackName, Tap, names_position_0
from interp.rows.identity import RowIds, numbered_ids, pooled_ids
from interp.rows.info import ROW_ID
from interp.rows.pooling import EXAMPLE_POOLS, Pooling, example_pooling, pool_examples

BOX = ["x0", "y0", "x1", "y1"]
_OWN_COLUMNS = (
    *("id", "group", "position", "token_id", "token_text", "region", "image", "thumbnail"),
    *BOX,
)
Columns = dict[str, object]
_POOLED_AT_ONCE = 2**13


def label_column(label: str) -> str:
    """A label named like one of the table's own columns gets "label_" in front."""
    return f"label_{label}" if label in _OWN_COLUMNS else label


def chunk_cuts(lengths: Sequence[int], n_rows: int) -> list[slice]:
    """Consecutive examples with about `n_rows` rows between them."""
    first_rows = np.cumsum(lengths) - lengths
    chunk_of = first_rows // max(n_rows, 1)
    cuts = [0, *(np.flatnonzero(np.diff(chunk_of)) + 1), len(chunk_of)]
    return [slice(start, stop) for start, stop in pairwise(cuts)]


class StoredRows:
    def __init__(self, store: Store, records: Sequence[Record], stack: StackName) -> None:
        self._store = store
        self._records = records
        self._stack = stack
        self._stored_pool = store.manifest.settings["pool"]
        self._tokens = store.manifest.settings["tokens"]

    @cached_property
    def entries(self) -> Entries:
        return self._store.entries([str(r.keys(self._stack).rows) for r in self._records])

    @cached_property
    def lengths(self) -> list[int]:
        """The number of rows of each example."""
        return self.entries.lengths("position")

    @property
    def has_region_vectors(self) -> bool:
        weights = [record.keys(self._stack).weights for record in self._with_regions]
        return self._stored_pool == "regions" or (bool(weights) and all(weights))

    def vectors(
        self, tap: Tap, pool: str | None, part: int | None = None
    ) -> Float[Tensor, "row *shape"]:
        self._check(pool)
        is_as_stored = pool is None or pool == self._stored_pool
        if not is_as_stored and pool != "concat" and self._chunks:
            chunks = self._chunks
            if pool == "regions" and self.has_region_vectors:  # one without any would be refused
                chunks = [chunk for chunk in chunks if chunk._with_regions]
            return torch.cat([chunk.vectors(tap, pool, part) for chunk in chunks])
        rows = self.entries.read(str(tap), torch.float32, part=part)
        if pool is None or is_as_stored:
            return rows
        if pool == "regions":
            return self.region_pooling(rows)
        return pool_examples(
            rows, self.lengths, self._first_positions, pool=pool, tokens=self._tokens
        )

    @cached_property
    def _chunks(self) -> list["StoredRows"]:
        """Rows that are pooled are read a few examples at a time. Empty if one read will do."""
        cuts = chunk_cuts(self.lengths, _POOLED_AT_ONCE)
        if len(cuts) <= 1:
            return []
        return [StoredRows(self._store, self._records[cut], self._stack) for cut in cuts]

    @property
    def has_row_ids(self) -> bool:
        """Format 1 has none."""
        return self.entries.have(ROW_ID)

    def row_ids(self, pool: str | None, *, by_entry: bool) -> RowIds:
        """One for each row of `vectors`. `by_entry` tells only whole entries apart."""
        if by_entry:
            keys = [str(record.keys(self._stack).rows) for record in self._records]
            ids = np.concatenate([*map(numbered_ids, keys, self.lengths)])
        else:
            ids = self.entries.read(ROW_ID).numpy()
        pooling = self.pooling(pool)
        return pooled_ids(pooling, ids) if pooling else ids

    def at_first_token(self, pool: str | None) -> Bool[np.ndarray, " row"]:
        """Which rows of `vectors` are, or mix in, position 0 without that having been asked for."""
        was_asked_for = names_position_0(self._tokens) or pool == "mean-with-first"
        at_0 = (self._positions == 0) & (not was_asked_for and self._tokens != "image")
        pooling = self.pooling(pool)
        return pooling.draws_on(at_0) if pooling else at_0

    def pooling(self, pool: str | None) -> Pooling | None:
        """Which stored rows make each row of `vectors`. None if they are the same."""
        self._check(pool)
        if pool is None or pool == self._stored_pool:
            return None
        if pool == "regions":
            return self.region_pooling
        return example_pooling(self.lengths, self._first_positions, pool=pool, tokens=self._tokens)

    @cached_property
    def _positions(self) -> Int64[np.ndarray, " row"]:
        """In the decoder's sequence, and else -1."""
        positions = self.entries.read("position").numpy()
        return positions if self._stack == "decoder" else np.full_like(positions, -1)

    @cached_property
    def _first_positions(self) -> list[int]:
        if self._stored_pool:  # only tokens are left out of a mean, not parts of a span
            return [-1] * len(self._records)
        return list(self._positions[np.cumsum(self.lengths, dtype=int) - self.lengths].tolist())

    @cached_property
    def region_pooling(self) -> Pooling:
        """From all the rows onto the regions of all the examples that have some."""
        if not self.has_region_vectors:
            raise InputError(
                "This cache cannot give region vectors. They need examples with regions, the "
                "tokens 'image' or 'all', and a model whose token geometry is known."
            )
        keys = [str(record.keys(self._stack).weights) for record in self._with_regions]
        weights = self._store.entries(keys)
        return Pooling.block_diagonal(
            weights.read("region"),
            weights.read("row"),
            weights.read("weight"),
            n_terms=self._or_zero(weights.lengths("weight")),
            n_pooled=self._n_regions,
            n_rows=self.lengths,
        )

    def table(self, pool: str | None) -> pd.DataFrame:
        """A line for each row of `vectors`."""
        self._check(pool)
        if (pool or self._stored_pool) == "regions":
            return self._table(self._n_regions, self._region_columns())
        if pool in EXAMPLE_POOLS:
            return self._table([1] * len(self._records), {})
        return self._table(self.lengths, self._token_columns())

    def _check(self, pool: str | None) -> None:
        if pool not in (None, self._stored_pool, "regions", *EXAMPLE_POOLS):
            raise InputError(f"There is no pool {pool!r}. Use 'regions', {listed(EXAMPLE_POOLS)}.")

    def _table(self, counts: Sequence[int], columns: Columns) -> pd.DataFrame:
        examples = pd.DataFrame(
            {"id": record.id, "group": record.group}
            | {label_column(name): value for name, value in record.labels.items()}
            for record in self._records
        )
        example_of_row = np.repeat(np.arange(len(self._records)), counts)
        return examples.iloc[example_of_row].reset_index(drop=True).assign(**columns)

    def _token_columns(self) -> Columns:
        if not self._records:
            return {}
        token_id = self.entries.read("token_id").numpy()
        labels = [record.token_labels for record in self._records]
        return {
            "position": self.entries.read("position").numpy(),
            "token_id": token_id,
            **_place_columns(self.entries),
            "token_text": pd.Series(token_id).map(self._store.vocabulary).astype("str"),
            "thumbnail": self._thumbnails(),
            **(_label_columns(labels, self.lengths) if self._stack == "decoder" else {}),
        }

    def _region_columns(self) -> Columns:
        counts = self._n_regions
        columns: Columns = {"region": np.concatenate([np.arange(count) for count in counts])}
        if self._with_regions:
            columns |= _place_columns(self._regions)
        return columns | _label_columns([r.region_labels for r in self._records], counts)

    def _thumbnails(self) -> Bool[np.ndarray, " row"]:
        if self.entries.have("thumbnail"):
            return self.entries.read("thumbnail").numpy()
        # Format 1 did not store this. A thumbnail comes last, and covers two tiles or more.
        x0, y0, x1, y1 = self.entries.read("box").numpy().T
        area = pd.Series((x1 - x0) * (y1 - y0))
        example = np.repeat(np.arange(len(self._records)), self.lengths)
        first_area = area.groupby([example, self.entries.read("image").numpy()]).transform("first")
        return np.asarray(area >= 1.5 * first_area)

    @cached_property
    def _with_regions(self) -> list[Record]:
        return [record for record in self._records if record.regions]

    @cached_property
    def _regions(self) -> Entries:
        return self._store.entries([str(record.regions) for record in self._with_regions])

    @cached_property
    def _n_regions(self) -> list[int]:
        return self._or_zero(self._regions.lengths("box"))

    def _or_zero(self, counts: Sequence[int]) -> list[int]:
        """From a count for each example with regions, one for every example."""
        remaining = iter(counts)
        return [next(remaining) if record.regions else 0 for record in self._records]


def _place_columns(entries: Entries) -> Columns:
    corners = entries.read("box").numpy().T
    return {"image": entries.read("image").numpy(), **dict(zip(BOX, corners, strict=True))}


def _label_columns(
    labels: Sequence[Mapping[str, Sequence[object]]], counts: Sequence[int]
) -> Columns:
    """From each example's labels of its rows, and its number of rows."""
    names = dict.fromkeys(name for of_example in labels for name in of_example)
    return {
        label_column(name): [
            value
            for of_example, count in zip(labels, counts, strict=True)
            for value in of_example.get(name, [None] * count)
        ]
        for name in names
    }
