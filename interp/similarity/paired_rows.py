"""A sample of the rows that two caches have in common, with their groups."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import prod

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.cache.reading import Cache
from interp.errors import InputError
from interp.similarity.pairing import paired_ids

MIN_GROUPS = 4
_CHUNK_VALUES = 2**23


@dataclass(frozen=True)
class PairedRows:
    first: Cache
    second: Cache
    """The sampled examples, in the same order."""
    pool: str
    rows: Int[np.ndarray, " row"]
    group: Int[np.ndarray, " row"]
    """From 0. Where there are too few groups, each row is one."""
    has_real_groups: bool
    is_one_cache: bool

    @property
    def n_groups(self) -> int:
        return int(self.group.max()) + 1

    @property
    def are_apart(self) -> Bool[Tensor, "row row"]:
        return torch.from_numpy(self.group[:, None] != self.group)

    def first_layers(self) -> Iterator[Float[Tensor, "row d"]]:
        return self._layers(self.first)

    def second_layers(self) -> Iterator[Float[Tensor, "row d"]]:
        return self._layers(self.second)

    def _layers(self, cache: Cache) -> Iterator[Float[Tensor, "row d"]]:
        chunks = cache.chunks(_CHUNK_VALUES // cache.width)
        for layer in cache.layers:
            sample = torch.empty(len(self.rows), prod(cache.shape_at(layer)))
            start = 0
            for chunk in chunks:
                x = chunk.vectors(layer, pool=self.pool).flatten(1)
                chosen = np.flatnonzero((self.rows >= start) & (self.rows < start + len(x)))
                sample[chosen] = x[self.rows[chosen] - start]
                start += len(x)
            yield sample


def paired_rows(first: Cache, second: Cache, pair_by: str, max_rows: int, seed: int) -> PairedRows:
    """Regions if both have the same, and else the means of examples."""
    pairs = paired_ids(first, second, pair_by)
    pool = "regions" if _have_same_regions(first, second, pairs) else "mean"
    if pool == "regions":
        pairs = {id: other_id for id, other_id in pairs.items() if first.example(id).regions}
    rng = np.random.default_rng(seed)
    ids = rng.permutation(list(pairs))[:max_rows].tolist()
    parts = first.select(ids), second.select([pairs[id] for id in ids])
    usable = _usable_rows(*parts, pool) if ids else np.empty(0, int)
    if len(usable) < MIN_GROUPS:
        raise InputError(
            f"This needs four or more distinct rows that both caches have, and found {len(usable)}."
        )
    rows = usable[rng.permutation(len(usable))[:max_rows]]
    # The coarser grouping of the two is the safer.
    groupings = [
        pd.factorize(part.table(pool=pool)["group"].iloc[rows].map(part.joined_groups))[0]
        for part in parts
    ]
    group = min(groupings, key=max)
    has_real_groups = group.max() + 1 >= MIN_GROUPS
    group = group if has_real_groups else np.arange(len(rows))
    return PairedRows(*parts, pool, rows, group, has_real_groups, is_one_cache=first is second)


def _usable_rows(first: Cache, second: Cache, pool: str) -> Int[np.ndarray, " n"]:
    """Without copies, or stray rows at position 0, whose norm would decide the score."""
    is_stray = first.at_first_token(pool=pool) | second.at_first_token(pool=pool)
    ids = [cache.row_ids(pool=pool, by_entry=not cache.has_row_ids) for cache in (first, second)]
    is_copy = pd.DataFrame(np.stack(ids, axis=1)).duplicated().to_numpy()
    return np.flatnonzero(~is_copy if is_stray.all() else ~is_copy & ~is_stray)


def _have_same_regions(first: Cache, second: Cache, pairs: Mapping[str, str]) -> bool:
    if not (first.has_region_vectors and second.has_region_vectors):
        return False
    return all(first.example(a).regions == second.example(b).regions for a, b in pairs.items())
