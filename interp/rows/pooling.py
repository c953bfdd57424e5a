"""Pooling: every mean over tokens, a span's parts or a region is one weighted sum of rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int64
from scipy.sparse import csr_array
from torch import Tensor

from interp.errors import InputError
from interp.layers import Tokens, names_position_0


@dataclass(frozen=True, eq=False)
class Pooling:
    """A sparse matrix [pooled, row]: pooled[target[i]] += weight[i] * rows[source[i]]."""

    target: Int64[Tensor, " term"]
    """In ascending order."""
    source: Int64[Tensor, " term"]
    weight: Float[Tensor, " term"]
    n_pooled: int
    n_rows: int

    @classmethod
    def from_matrix(cls, weights: Float[Tensor, "pooled row"]) -> "Pooling":
        target, source = (
            index.clone(memory_format=torch.contiguous_format) for index in weights.nonzero().T
        )
        n_pooled, n_rows = weights.shape
        return cls(target, source, weights[target, source], n_pooled, n_rows)

    @classmethod
    def means(cls, lengths: Sequence[int], n_left_out: Sequence[int] | int = 0) -> "Pooling":
        """The mean of the first `lengths[0]` rows, then of the next `lengths[1]`, and so on.

        Each leaves out the first `n_left_out` of its rows.
        """
        counts = torch.tensor(lengths, dtype=torch.int64)
        skipped = torch.tensor(n_left_out, dtype=torch.int64).expand_as(counts)
        target = torch.repeat_interleave(counts - skipped)
        source = torch.arange(len(target)) + skipped.cumsum(0)[target]
        weight = (1 / (counts - skipped).double()).float()[target]
        return cls(target, source, weight, len(lengths), sum(lengths))

    @classmethod
    def block_diagonal(
        cls,
        target: Int64[Tensor, " term"],
        source: Int64[Tensor, " term"],
        weight: Float[Tensor, " term"],
        *,
        n_terms: Sequence[int],
        n_pooled: Sequence[int],
        n_rows: Sequence[int],
    ) -> "Pooling":
        """One pooling for many examples, from their terms end to end and the counts of each."""
        example = torch.repeat_interleave(torch.tensor(n_terms, dtype=torch.int64))
        return cls(
            target + _starts(n_pooled)[example],
            source + _starts(n_rows)[example],
            weight,
            sum(n_pooled),
            sum(n_rows),
        )

    @classmethod
    def joined(cls, parts: Sequence["Pooling"]) -> "Pooling":
        """One pooling for the parts' rows end to end."""
        return cls.block_diagonal(
            torch.cat([part.target for part in parts]),
            torch.cat([part.source for part in parts]),
            torch.cat([part.weight for part in parts]),
            n_terms=[len(part.weight) for part in parts],
            n_pooled=[part.n_pooled for part in parts],
            n_rows=[part.n_rows for part in parts],
        )

    def as_matrix(self) -> csr_array:
        terms = (self.weight.numpy(), (self.target.numpy(), self.source.numpy()))
        return csr_array(terms, (self.n_pooled, self.n_rows))

    def draws_on(self, is_marked: Bool[np.ndarray, " row"]) -> Bool[np.ndarray, " pooled"]:
        """Which pooled rows have a marked row among their terms."""
        marked_targets = self.target.numpy()[is_marked[self.source.numpy()]]
        return np.bincount(marked_targets, minlength=self.n_pooled) > 0

    def reordered(self, order: Int64[Tensor, " row"]) -> "Pooling":
        """The pooling that gives for `rows` what this one gives for `rows[order]`."""
        return replace(self, source=order[self.source])

    def __call__(self, rows: Float[Tensor, "row *shape"]) -> Float[Tensor, "pooled *shape"]:
        """In float32. A pooled row with no terms is zero."""
        pooled = F.embedding_bag(
            self.source.to(rows.device),
            rows.flatten(1).float(),
            self._first_terms.to(rows.device),
            mode="sum",
            per_sample_weights=self.weight.to(rows.device),
        )
        return pooled.unflatten(1, rows.shape[1:])

    @cached_property
    def _first_terms(self) -> Int64[Tensor, " pooled"]:
        return torch.searchsorted(self.target, torch.arange(self.n_pooled))


EXAMPLE_POOLS = ("mean", "mean-with-first", "last", "concat")
"""Those that give one row for each example."""


def mean_leaves_out_first(tokens: Tokens) -> bool:
    """Position 0 has a far larger norm than the rest. It stays only if it was chosen by number."""
    return not names_position_0(tokens) and tokens not in ("last", "image", "response", "assistant")


def example_pooling(
    lengths: Sequence[int], first_positions: Sequence[int], *, pool: str, tokens: Tokens
) -> Pooling:
    """For examples with so many rows of the selection `tokens`, beginning at these positions."""
    if pool == "last":
        return Pooling.means(lengths, [length - 1 for length in lengths])
    if pool != "mean" or not mean_leaves_out_first(tokens):
        return Pooling.means(lengths)
    pairs = zip(lengths, first_positions, strict=True)
    return Pooling.means(lengths, [int(first == 0 and length > 1) for length, first in pairs])


def pool_examples(
    rows: Float[Tensor, "row *shape"],
    lengths: Sequence[int],
    first_positions: Sequence[int],
    *,
    pool: str,
    tokens: Tokens,
) -> Float[Tensor, "example *pooled_shape"]:
    """One row for each example, by one of EXAMPLE_POOLS."""
    if pool != "concat":
        return example_pooling(lengths, first_positions, pool=pool, tokens=tokens)(rows)
    if len(set(lengths)) > 1:
        raise InputError("Rows are concatenated only if all examples have equally many.")
    return rows.reshape(len(lengths), -1)


def _starts(lengths: Sequence[int]) -> Int64[Tensor, " part"]:
    counts = torch.tensor(lengths, dtype=torch.int64)
    return counts.cumsum(0) - counts
