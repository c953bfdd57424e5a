"""Debiased linear CKA between layers, and between caches."""

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from interp.cache.reading import Cache, Record
from interp.errors import InputError


def layer_cka(
    cache: Cache, other: Cache | None = None, *, max_rows: int = 1000, seed: int = 0
) -> pd.DataFrame:
    """CKA of each layer of `cache` (down) with each of `other` or of itself (across).

    Rows are regions if both caches have them, and else the means of examples, paired by id. At
    most `max_rows` are drawn. The unbiased HSIC of Song et al. (2012) makes unrelated layers score
    near 0 however wide they are, and so a score can be slightly negative.
    """
    second = other or cache
    shared_ids = _shared_ids(cache, second)
    pool = "regions" if _have_same_regions(cache, second, shared_ids) else "mean"

    rng = np.random.default_rng(seed)
    ids = rng.permutation(shared_ids)[:max_rows].tolist()
    n_rows = len(cache.select(ids).table(pool=pool)) if ids else 0
    if n_rows < 4:
        raise InputError(f"CKA needs four or more rows that both caches have, and found {n_rows}.")
    rows = rng.permutation(n_rows)[:max_rows]

    down = _layer_grams(cache.select(ids), pool, rows)
    across = down if other is None else _layer_grams(other.select(ids), pool, rows)
    scores = down @ across.T
    return pd.DataFrame(scores.numpy(), index=cache.layers, columns=second.layers)


def _shared_ids(first: Cache, second: Cache) -> list[str]:
    """The ids that both caches have, which must stand for the same images in both."""
    second_ids = {record.id for record in second.examples}
    ids = [record.id for record in first.examples if record.id in second_ids]
    for id in ids:
        if _image_keys(first.example(id)) != _image_keys(second.example(id)):
            raise InputError(f"Example {id!r} shows different images in the two caches.")
    return ids


def _image_keys(record: Record) -> list[str]:
    return [image["key"] for image in record.images]


def _have_same_regions(first: Cache, second: Cache, ids: list[str]) -> bool:
    if not (first.has_region_vectors and second.has_region_vectors):
        return False
    return all(first.example(id).regions == second.example(id).regions for id in ids)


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
