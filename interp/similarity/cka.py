"""Debiased linear CKA between layers, and between caches."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from interp.arguments import CACHE, TEXT, checked, whole_from
from interp.cache.reading import Cache
from interp.errors import InputError
from interp.similarity.pairing import paired_ids


@checked(other=CACHE, pair_by=TEXT, max_rows=whole_from(4))
def layer_cka(
    cache: Cache,
    other: Cache | None = None,
    *,
    pair_by: str = "auto",
    max_rows: int = 1000,
    seed: int = 0,
) -> pd.DataFrame:
    """CKA of each layer of `cache` (down) with each of `other` or of itself (across).

    Rows are regions if both caches have them, and else the means of examples. At most `max_rows`
    are drawn. Examples are paired by "id" or by "content". "auto" is by id, unless ids are row
    numbers and most examples are in both caches, some under other numbers. The unbiased HSIC of
    Song et al. (2012) makes unrelated layers score near 0 however wide they are, and so a score
    can be slightly negative.
    """
    second = other or cache
    pairs = paired_ids(cache, second, pair_by)
    pool = "regions" if _have_same_regions(cache, second, pairs) else "mean"

    rng = np.random.default_rng(seed)
    ids = rng.permutation(list(pairs))[:max_rows].tolist()
    first_part = cache.select(ids)
    second_part = second.select([pairs[id] for id in ids])
    usable = _usable_rows(first_part, second_part, pool) if ids else np.empty(0, int)
    if len(usable) < 4:
        raise InputError(
            f"CKA needs four or more rows that both caches have, and found {len(usable)}."
        )
    rows = usable[rng.permutation(len(usable))[:max_rows]]

    down = _layer_grams(first_part, pool, rows)
    across = down if other is None else _layer_grams(second_part, pool, rows)
    scores = down @ across.T
    return pd.DataFrame(scores.numpy(), index=cache.layers, columns=second.layers)


def _usable_rows(first: Cache, second: Cache, pool: str) -> Int[np.ndarray, " n"]:
    """Without stray rows at position 0, whose norm would decide the score."""
    is_stray = first.at_first_token(pool=pool) | second.at_first_token(pool=pool)
    return np.arange(len(is_stray)) if is_stray.all() else np.flatnonzero(~is_stray)


def _have_same_regions(first: Cache, second: Cache, pairs: Mapping[str, str]) -> bool:
    if not (first.has_region_vectors and second.has_region_vectors):
        return False
    return all(first.example(a).regions == second.example(b).regions for a, b in pairs.items())


def _layer_grams(
    cache: Cache, pool: str, rows: Int[np.ndarray, " n"]
) -> Float[Tensor, "layer n*n"]:
    grams = [_centred_gram(cache.vectors(layer, pool=pool)[rows]) for layer in cache.layers]
    return torch.stack(grams)


def _centred_gram(x: Float[Tensor, "n d"]) -> Float[Tensor, " n*n"]:
    """The Gram matrix, U-centred and of unit length, so that CKA is a dot product.

    With K = x x^T and its diagonal set to 0, U-centring gives, off the diagonal,
    K_ij - (sum of row i + sum of column j) / (n - 2) + sum of K / ((n - 1)(n - 2)).
    """
    n = len(x)
    # A few huge dimensions would swamp float32 in these fourth powers.
    x = x.flatten(1).double()
    x = x - x.mean(dim=0)
    gram = (x @ x.T).fill_diagonal_(0)
    margins = gram.sum(dim=0) / (n - 2)
    centred = gram - margins - margins[:, None] + margins.sum() / (n - 1)
    centred.fill_diagonal_(0)
    return F.normalize(centred.flatten(), dim=0).float()
