"""Debiased linear CKA between layers, and between caches."""

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from interp.cache.reading import Cache
from interp.errors import InputError


def layer_cka(
    cache: Cache, other: Cache | None = None, *, max_rows: int = 1000, seed: int = 0
) -> pd.DataFrame:
    """CKA of each layer of `cache` (down) with each of `other` or of itself (across).

    Rows are regions if both caches have them, and else the means of examples, paired by id. At
    most `max_rows` are drawn. The unbiased HSIC of Song et al. (2012) makes unrelated layers score
    near 0 however wide they are, and so a score can be slightly negative.
    """
    theirs = {record.id: record for record in (other or cache).examples}
    ids = [record.id for record in cache.examples if record.id in theirs]
    both = [(cache.example(id), theirs[id]) for id in ids]
    if differing := [
        a.id for a, b in both if [i["key"] for i in a.images] != [i["key"] for i in b.images]
    ]:
        raise InputError(f"Example {differing[0]!r} shows different images in the two caches.")
    has_regions = all(part.has_region_vectors for part in (cache, other or cache))
    pool = (
        "regions"
        if has_regions and all(a.regions[:1] == b.regions[:1] for a, b in both)
        else "mean"
    )
    rng = np.random.default_rng(seed)
    ids = rng.permutation(ids)[:max_rows].tolist()
    n_rows = len(cache.select(ids).table(pool=pool)) if ids else 0
    if n_rows < 4:
        raise InputError(f"CKA needs four or more rows that both caches have, and found {n_rows}.")
    rows = rng.permutation(n_rows)[:max_rows]

    def grams(part: Cache) -> Tensor:
        return torch.stack([_centred_gram(part.vectors(k, pool=pool)[rows]) for k in part.layers])

    ours = grams(cache.select(ids))
    scores = ours @ (ours if other is None else grams(other.select(ids))).T
    return pd.DataFrame(scores.numpy(), index=cache.layers, columns=(other or cache).layers)


def _centred_gram(x: Tensor) -> Tensor:
    """U-centred and of unit length, so that CKA is a dot product."""
    # A few huge dimensions would swamp float32 in these fourth powers.
    x, n = x.double() - x.double().mean(0), len(x)
    gram = (x @ x.T).fill_diagonal_(0)
    sums = gram.sum(0) / (n - 2)
    gram = (gram - sums - sums[:, None] + sums.sum() / (n - 1)).fill_diagonal_(0)
    return F.normalize(gram.flatten(), dim=0).float()
