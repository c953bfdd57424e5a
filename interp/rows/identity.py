"""Row ids: 64-bit hashes that are equal for rows with equal activations, in any example."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Int64

from interp.rows.pooling import Pooling

RowIds = Int64[np.ndarray, " row"]
_Integers = Int64[np.ndarray, " _"]


def prefix_ids(token_keys: Sequence[_Integers], positions: Sequence[_Integers]) -> RowIds:
    """For some tokens of each sequence, a hash of the token and of all that comes before it."""
    lengths = np.array([len(keys) for keys in token_keys])
    starts = lengths.cumsum() - lengths
    placed = _mixed(np.concatenate(token_keys)) + np.arange(lengths.sum()) - starts.repeat(lengths)
    totals = np.concatenate([[0], _mixed(placed)]).cumsum()
    start_of_row = starts.repeat([len(chosen) for chosen in positions])
    return _mixed(totals[start_of_row + np.concatenate(positions) + 1] - totals[start_of_row])


def numbered_ids(entry_key: str, n_rows: int) -> RowIds:
    """For rows that are known only to be those of one entry."""
    return _mixed(np.arange(n_rows) + int(entry_key[:15], 16))


def pooled_ids(pooling: Pooling, ids: RowIds) -> RowIds:
    weight_bits = pooling.weight.numpy().view(np.int32)
    sums = np.zeros(pooling.n_pooled, np.int64)
    np.add.at(sums, pooling.target.numpy(), _mixed(ids[pooling.source.numpy()] + weight_bits))
    return sums


def _mixed(values: Int64[np.ndarray, " n"]) -> Int64[np.ndarray, " n"]:
    """The finaliser of SplitMix64. Sums and products wrap around."""
    bits = values.view(np.uint64)
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(bits ^ (bits >> 31)).view(np.int64)
