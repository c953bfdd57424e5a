"""What an edit does, apart from where it does it."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Protocol

from jaxtyping import Float, Int64
from torch import Tensor

from interp.errors import InputError
from interp.layers import Regions, Tokens


class Change(Protocol):
    """What an edit does to the rows that it acts on."""

    def __call__(
        self, rows: Float[Tensor, "token *shape"], chosen: Int64[Tensor, " token"]
    ) -> Float[Tensor, "token *shape"]:
        """New rows, in float32. `chosen` says which of the edit's tokens these are."""

    def n_tokens(self, row_shape: tuple[int, ...]) -> int | None:
        """How many tokens it has values for, or None if it treats all alike.

        It raises InputError if it cannot act on rows of this shape.
        """

    @property
    def parameters(self) -> tuple[object, ...]:
        """Tensors and JSON values, which differ whenever two changes have different effects."""


@dataclass(frozen=True, eq=False)
class Affine:
    """h becomes keep * h + offset - left @ right @ h."""

    keep: float
    offset: Float[Tensor, "..."]
    """A number, one row (which may be flattened), or a row for each chosen token."""
    left: Float[Tensor, "width rank"] | None = None
    right: Float[Tensor, "rank width"] | None = None
    token_by_token: bool = False
    """Whether a single row is that of one token, and does not serve for all."""

    def __repr__(self) -> str:
        if self.left is not None:
            return "erase"
        return "add" if self.keep else "replace"

    def __call__(
        self, rows: Float[Tensor, "token *shape"], chosen: Int64[Tensor, " token"]
    ) -> Float[Tensor, "token *shape"]:
        offset = self.offset
        if offset.ndim and offset.numel() == rows.shape[1:].numel():
            offset = offset.reshape(rows.shape[1:])
        elif offset.ndim:
            offset = offset[chosen]
        edited = self.keep * rows + offset.to(rows)
        if self.left is not None and self.right is not None:
            removed = rows.flatten(1) @ self.right.T.to(rows) @ self.left.T.to(rows)
            edited -= removed.view(rows.shape)
        return edited

    def n_tokens(self, row_shape: tuple[int, ...]) -> int | None:
        if self.right is not None and self.right.shape[1] != prod(row_shape):
            raise InputError(
                f"An edit removes directions of width {self.right.shape[1]}, but a row there has "
                f"the shape {list(row_shape)}."
            )
        if self.offset.shape in ((), row_shape, (prod(row_shape),)):
            return 1 if self.token_by_token else None
        if self.offset.shape[1:] == row_shape:
            return len(self.offset)
        raise InputError(
            f"An edit has values of shape {list(self.offset.shape)}, but a row there has the "
            f"shape {list(row_shape)}. Give one row, or one for each token."
        )

    @property
    def parameters(self) -> tuple[object, ...]:
        return self.keep, self.offset, self.left, self.right


@dataclass(frozen=True, eq=False)
class Cut:
    """Some keys get no attention. The others share it all, as if those were not there."""

    positions: Sequence[int] | None
    """Of the keys. None until the edit is placed in a prompt."""
    tokens: Tokens = "all"
    regions: Regions = None

    def __repr__(self) -> str:
        return f"block attention to {self.tokens if self.regions is None else self.regions!r}"

    @property
    def parameters(self) -> tuple[object, ...]:
        return "cut", self.positions
