"""Edits to the residual stream, for `capture` and `generate`.

Each acts at one layer, on `tokens` (a selection's name, or positions) or on `regions` (numbers of
the example's regions: every visual token that touches one, in every view of the image).
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor

from caches import digest
from interp.errors import InputError
from interp.layers import Layer

Tokens = str | int | Sequence[int]
Regions = int | Sequence[int] | None


@dataclass(frozen=True, eq=False)
class Edit:
    """h becomes keep * h + vector - left @ right @ h."""

    layer: Layer
    tokens: Tokens
    regions: Regions
    keep: float
    vector: Tensor
    """[d_model], or [token, d_model] with a row for each chosen token."""
    left: Tensor | None = None
    right: Tensor | None = None
    turn: int | None = None
    """The seed of a rotation of the change, which keeps its size and loses its direction."""

    def __repr__(self) -> str:
        kind = "erase" if self.left is not None else "add" if self.keep else "replace"
        where = f"tokens={self.tokens!r}" if self.regions is None else f"regions={self.regions!r}"
        return (
            f"Edit({'random like ' * (self.turn is not None)}{kind}, layer={self.layer!r}, {where})"
        )

    def apply(self, hidden: Tensor, rows: Tensor) -> Tensor:
        """Edit [token, d_model]; `rows` says which of the chosen tokens these are."""
        wide, vector = hidden.float(), self.vector[rows] if self.vector.ndim == 2 else self.vector
        edited = self.keep * wide + vector.to(wide)
        if self.left is not None and self.right is not None:
            edited -= wide @ self.right.T.to(wide) @ self.left.T.to(wide)
        if self.turn is not None:
            edited = wide + (edited - wide) @ _rotation(wide.shape[1], self.turn).to(wide)
        return edited.to(hidden.dtype)

    @cached_property
    def effect(self) -> str:
        """A hash of what it does, apart from where."""
        return digest(self.layer, self.keep, self.vector, self.left, self.right, self.turn)


Edits = Edit | Sequence[Edit] | Mapping[str, Edit | Sequence[Edit]] | None
"""The same edits for every example, or each example's own by its id."""


def add(vector: Any, *, layer: Layer, tokens: Tokens = "all", regions: Regions = None) -> Edit:
    """Steer: add a head's direction, say, or a difference of class means."""
    return Edit(layer, tokens, regions, 1.0, _values(vector))


def patch(values: Any, *, layer: Layer, tokens: Tokens = "all", regions: Regions = None) -> Edit:
    """Put `values` [token, d_model] in place of the chosen tokens. `activations` reads them."""
    return Edit(layer, tokens, regions, 0.0, _values(values))


def ablate(
    *, layer: Layer, tokens: Tokens = "all", regions: Regions = None, value: Any = 0.0
) -> Edit:
    """Set the chosen tokens to zero, or to one vector such as a mean."""
    return Edit(layer, tokens, regions, 0.0, _values(value))


def erase(eraser: Any, *, layer: Layer, tokens: Tokens = "all", regions: Regions = None) -> Edit:
    """Apply a `concept_erasure.LeaceEraser`, such as the one from `fit_eraser`."""
    left, right = _values(eraser.proj_left), _values(eraser.proj_right)
    offset = 0.0 if eraser.bias is None else eraser.proj_left @ (eraser.proj_right @ eraser.bias)
    return Edit(layer, tokens, regions, 1.0, _values(offset), left, right)


def random_like(edit: Edit, *, seed: int = 0) -> Edit:
    """A control that moves each token exactly as far as `edit` would, in a random direction."""
    return replace(edit, turn=seed)


@lru_cache(2)
def _rotation(width: int, seed: int) -> Tensor:
    q, r = torch.linalg.qr(torch.randn(width, width, generator=torch.Generator().manual_seed(seed)))
    return torch.as_tensor(q * r.diagonal().sign())


def _values(values: Any) -> Tensor:
    tensor = torch.as_tensor(values).detach().to("cpu", torch.float32, copy=True)
    if tensor.ndim > 2 or not tensor.isfinite().all():
        raise InputError("An edit takes finite values, as [d_model] or [token, d_model].")
    return tensor[0] if tensor.ndim == 2 and len(tensor) == 1 else tensor


def edits_for(edits: Edits, id: str) -> list[Edit]:
    own = edits.get(id, ()) if isinstance(edits, Mapping) else edits or ()
    return [own] if isinstance(own, Edit) else list(own)


def check_ids(edits: Edits, ids: set[str]) -> None:
    if isinstance(edits, Mapping) and (unknown := [id for id in edits if id not in ids]):
        raise InputError(f"There are edits for {unknown[0]!r}, but no example has that id.")
