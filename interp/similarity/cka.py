"""Debiased linear CKA between layers, and between caches."""

from collections import defaultdict, deque
from collections.abc import Mapping

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from caches import digest
from interp.arguments import CACHE, checked, whole_from
from interp.cache.reading import Cache, Record
from interp.errors import InputError


@checked(other=CACHE, max_rows=whole_from(4))
def layer_cka(
    cache: Cache, other: Cache | None = None, *, max_rows: int = 1000, seed: int = 0
) -> pd.DataFrame:
    """CKA of each layer of `cache` (down) with each of `other` or of itself (across).

    Rows are regions if both caches have them, and else the means of examples. Examples are paired
    by id, or by their text and images where ids are row numbers that do not line up. At most
    `max_rows` are drawn. The unbiased HSIC of Song et al. (2012) makes unrelated layers score
    near 0 however wide they are, and so a score can be slightly negative.
    """
    second = other or cache
    pairs = _paired_ids(cache, second)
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


def _paired_ids(first: Cache, second: Cache) -> dict[str, str]:
    """For examples of the first cache, the id of the same example in the second."""
    second_ids = {record.id for record in second.examples}
    by_id = {record.id: record.id for record in first.examples if record.id in second_ids}
    waiting: dict[str, deque[str]] = defaultdict(deque)
    for record in second.examples:
        waiting[_content(record)].append(record.id)
    by_content = {
        record.id: copies.popleft()
        for record in first.examples
        if (copies := waiting[_content(record)])
    }
    # Row numbers, the default ids, say nothing once the same example has two different ones.
    are_row_numbers = all(id.isdecimal() for id in by_id)
    is_misnumbered = any(
        id not in by_id or _content(first.example(id)) != _content(second.example(id))
        for id in by_content
    )
    if are_row_numbers and is_misnumbered:
        return by_content
    for id in by_id:
        if _image_keys(first.example(id)) != _image_keys(second.example(id)):
            raise InputError(f"Example {id!r} shows different images in the two caches.")
    return by_id


def _content(record: Record) -> str:
    return digest(record.messages, _image_keys(record))


def _usable_rows(first: Cache, second: Cache, pool: str) -> Int[np.ndarray, " n"]:
    """Without stray rows at position 0, whose norm would decide the score."""
    is_stray = first.at_first_token(pool=pool) | second.at_first_token(pool=pool)
    return np.arange(len(is_stray)) if is_stray.all() else np.flatnonzero(~is_stray)


def _image_keys(record: Record) -> list[str]:
    return [image["key"] for image in record.images]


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
