"""Which rows stand for a cache when no label decides it, and a row as text."""

import numpy as np
import pandas as pd

from interp.cache.raw_features import text_of
from interp.cache.reading import Cache
from interp.errors import InputError

_N_CHARACTERS = 70
_N_TOKENS_AROUND = 8


def default_pool(cache: Cache, pool: str | None) -> str | None:
    """Regions if the cache has them, and else, or with "tokens", its stored rows."""
    if pool is None and cache.has_region_vectors:
        return "regions"
    return None if pool == "tokens" else pool


def with_rows_for(cache: Cache, pool: str | None) -> Cache:
    if pool == "regions":
        cache = cache.select(lambda record: bool(record.regions))
    if not len(cache):
        raise InputError(f"The cache has no examples with rows for the pool {pool!r}.")
    return cache


def row_text(cache: Cache, rows: pd.DataFrame, index: int) -> str:
    """A token in brackets among its stored neighbours, or else the end of the example's text."""
    id = rows.loc[index, "id"]
    near = rows.loc[index - _N_TOKENS_AROUND : index + _N_TOKENS_AROUND]
    near = near[near["id"] == id]
    if (
        "token_text" in rows
        and len(near) > 1
        and near["token_text"].notna().all()
        and near["x0"].isna().all()
    ):
        texts = np.where(near.index == index, "[" + near["token_text"] + "]", near["token_text"])
        return " ".join("".join(texts).split())
    text = " ".join(text_of(cache.example(id)).split())
    return text if len(text) <= _N_CHARACTERS else f"…{text[-_N_CHARACTERS:]}"
