"""Shuffled batches of rows, from chunks that each fit in memory."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor


class Rows(NamedTuple):
    vectors: Float[Tensor, "row *shape"]
    table: pd.DataFrame
    """A line for each row."""


def shuffled_batches(
    chunks: Iterable[Rows], batch_size: int, rng: np.random.Generator
) -> Iterator[Rows]:
    """Each chunk is shuffled together with the rows that the last batch before it left over."""
    left_over = None
    for chunk in chunks:
        rows = chunk if left_over is None else _joined(left_over, chunk)
        order = rng.permutation(len(rows.table))
        *batches, rest = np.split(order, range(batch_size, len(order) + 1, batch_size))
        for batch in batches:
            yield _taken(rows, batch)
        left_over = _taken(rows, rest) if len(rest) else None
    if left_over is not None:
        yield left_over


def _joined(first: Rows, second: Rows) -> Rows:
    table = pd.concat([first.table, second.table], ignore_index=True)
    return Rows(torch.cat([first.vectors, second.vectors]), table)


def _taken(rows: Rows, index: np.ndarray) -> Rows:
    return Rows(rows.vectors[index], rows.table.iloc[index].reset_index(drop=True))
