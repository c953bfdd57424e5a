"""Sparse pooling against dense matrix products."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from interp.rows.pooling import Pooling

SHAPES = st.lists(st.tuples(st.integers(0, 4), st.integers(1, 5)), min_size=1, max_size=4)


@given(SHAPES, st.sampled_from([(3,), (2, 3)]), st.integers(0, 99))
def test_joined_poolings_are_a_block_diagonal_matrix(shapes, row_shape, seed):
    rng = torch.Generator().manual_seed(seed)
    matrices = [torch.randn(shape, generator=rng).relu() for shape in [(1, 2), *shapes]]
    whole = torch.block_diag(*matrices)
    rows = torch.randn(whole.shape[1], *row_shape, generator=rng)
    order = torch.randperm(len(rows), generator=rng)
    pooling = Pooling.joined([Pooling.from_matrix(matrix) for matrix in matrices])
    torch.testing.assert_close(pooling(rows), torch.tensordot(whole, rows, 1))
    torch.testing.assert_close(
        pooling.reordered(order)(rows), torch.tensordot(whole, rows[order], 1)
    )


def test_means_are_over_consecutive_rows():
    rows = torch.arange(6.0)[:, None]
    assert Pooling.means([1, 3, 2])(rows).flatten().tolist() == [0, 2, 4.5]
