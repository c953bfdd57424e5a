"""Pooling: every mean over tokens, a span's parts or a region is one weighted sum of rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int64
from torch import Tensor

from interp.errors import InputError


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
    def means(cls, lengths: Sequence[int]) -> "Pooling":
        """The mean of the first `lengths[0]` rows, then of the next `lengths[1]`, and so on."""
        counts = torch.tensor(lengths, dtype=torch.int64)
        target = torch.repeat_interleave(counts)
        weight = (1 / counts.double()).float()[target]
        return cls(target, torch.arange(len(target)), weight, len(lengths), len(target))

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


def pool_examples(
    rows: Float[Tensor, "row *shape"], lengths: Sequence[int], pool: str
) -> Float[Tensor, "example *pooled_shape"]:
    """One row for each example, which has `lengths[i]` of them: their "mean", or "concat"."""
    if pool == "mean":
        return Pooling.means(lengths)(rows)
    if len(set(lengths)) > 1:
        raise InputError("Rows are concatenated only if all examples have equally many.")
    return rows.reshape(len(lengths), -1)


def _starts(lengths: Sequence[int]) -> Int64[Tensor, " part"]:
    counts = torch.tensor(lengths, dtype=torch.int64)
    return counts.cumsum(0) - counts
