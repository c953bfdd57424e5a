"""Stray rows at position 0, whose norm would swamp any analysis of the others."""

import logging

import numpy as np
from jaxtyping import Bool

from interp.cache.reading import Cache
from interp.errors import InputError

log = logging.getLogger("interp")


def leaves_out_first_tokens(n_first: int, n_rows: int) -> bool:
    """Whether rows at position 0 are strays, which it then says. If all are, they were meant."""
    if n_first == n_rows:
        return False
    if n_first > n_rows / 2:
        raise InputError(
            f"{n_first:,} of {n_rows:,} rows are at position 0, whose norm is far larger than "
            "the rest, so they cannot be analysed together. Capture the examples with bos=True."
        )
    if n_first:
        log.warning(first_token_note(n_first))
    return True


def first_token_note(n_rows: int) -> str:
    return (
        f"{n_rows:,} rows at position 0 are left out, since its norm is far larger than the rest. "
        "To keep such tokens, capture the examples with bos=True."
    )


def without_stray_first_tokens(cache: Cache) -> Cache:
    """Without the examples whose mean has position 0 in it."""
    is_first = cache.at_first_token(pool="mean")
    if not is_first.any() or not leaves_out_first_tokens(int(is_first.sum()), len(cache)):
        return cache
    return cache.select(cache.table(pool="mean")["id"][~is_first])


def without_stray_rows(cache: Cache, pool: str | None) -> Bool[np.ndarray, " row"]:
    """Which rows of `vectors` are kept."""
    is_first = cache.at_first_token(pool=pool)
    return ~is_first | (not leaves_out_first_tokens(int(is_first.sum()), len(is_first)))
