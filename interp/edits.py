"""Edits to activations, for `capture`, `generate` and the scores of answers and tokens.

Each acts at one layer of one site, by default the residual stream. It acts on `tokens` (a
selection's name, or positions) or on `regions` (numbers of the example's regions: every visual
token that touches one, in every view of the image).
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property, lru_cache
from math import prod
from typing import TYPE_CHECKING, Literal, Protocol

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int64
from numpy.typing import ArrayLike
from scipy.linalg import orth
from torch import Tensor

from caches import digest
from interp.arguments import ARRAY, NUMBERS, RULES, Rule, checked, of_class
from interp.errors import InputError
from interp.layers import Layer, Regions, Tap, Tokens

if TYPE_CHECKING:
    from concept_erasure import LeaceEraser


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
class Edit:
    """A change, and where it acts."""

    change: Change
    _: KW_ONLY
    layer: Layer | Literal["all"]
    site: str = "residual"
    tokens: Tokens = "all"
    regions: Regions = None
    rotation_seed: int | None = None
    """If set, the change is rotated at random, which keeps its size and loses its direction."""

    def __repr__(self) -> str:
        kind = f"{self.change!r}" if self.rotation_seed is None else f"random like {self.change!r}"
        where = f"tokens={self.tokens!r}" if self.regions is None else f"regions={self.regions!r}"
        return f"Edit({kind}, site={self.site!r}, layer={self.layer!r}, {where})"

    @property
    def tap(self) -> Tap:
        assert self.layer != "all"
        return Tap(self.site, self.layer)

    @property
    def selection(self) -> str | None:
        """The name of the tokens that it acts on, if they have one."""
        return self.tokens if self.regions is None and isinstance(self.tokens, str) else None

    @cached_property
    def on_last_token(self) -> "Edit":
        return replace(self, tokens="last")

    def at(self, layer: Layer) -> "Edit":
        """The same change at another layer. It is one object, so a pass applies it in one step."""
        if layer not in self._by_layer:
            self._by_layer[layer] = replace(self, layer=layer)
        return self._by_layer[layer]

    @cached_property
    def _by_layer(self) -> dict[Layer, "Edit"]:
        return {}

    def apply(
        self, rows: Float[Tensor, "token *shape"], chosen: Int64[Tensor, " token"]
    ) -> Float[Tensor, "token *shape"]:
        """The edited rows. `chosen` says which of the edit's tokens these are."""
        before = rows.float()
        after = self.change(before, chosen)
        if self.rotation_seed is not None:
            step = (after - before).flatten(1)
            rotation = _rotation(step.shape[1], self.rotation_seed, step.device)
            after = before + (step @ rotation).view(before.shape)
        return after.to(rows.dtype)

    @cached_property
    def effect(self) -> str:
        """A hash of what it does, apart from the tokens. Stored rows are identified by it."""
        place = self.layer if self.site == "residual" else str(self.tap)
        return digest(place, *self.change.parameters, self.rotation_seed)


Edits = Edit | Sequence[Edit] | Mapping[str, Edit | Sequence[Edit]] | None
"""The same edits for every example, or each example's own by its id."""


@checked(vector=NUMBERS)
def add(
    vector: ArrayLike | Tensor,
    *,
    layer: Layer,
    site: str = "residual",
    tokens: Tokens = "all",
    regions: Regions = None,
) -> Edit:
    """Steer: add a head's direction, say, or a difference of class means."""
    change = Affine(keep=1.0, offset=_offset(vector))
    return Edit(change, layer=layer, site=site, tokens=tokens, regions=regions)


@checked(values=NUMBERS)
def patch(
    values: ArrayLike | Tensor,
    *,
    layer: Layer,
    site: str = "residual",
    tokens: Tokens = "all",
    regions: Regions = None,
) -> Edit:
    """Put `values`, a row for each chosen token, in their place. `activations` reads them."""
    change = Affine(keep=0.0, offset=_offset(values), token_by_token=True)
    return Edit(change, layer=layer, site=site, tokens=tokens, regions=regions)


@checked(value=NUMBERS)
def ablate(
    *,
    layer: Layer,
    site: str = "residual",
    tokens: Tokens = "all",
    regions: Regions = None,
    value: ArrayLike | Tensor = 0.0,
) -> Edit:
    """Set the chosen tokens to zero, or to one row such as a mean."""
    change = Affine(keep=0.0, offset=_offset(value))
    return Edit(change, layer=layer, site=site, tokens=tokens, regions=regions)


@checked(eraser=of_class("LeaceEraser", "a LeaceEraser, as from fit_eraser"))
def erase(
    eraser: "LeaceEraser",
    *,
    layer: Layer,
    site: str | None = None,
    tokens: Tokens = "all",
    regions: Regions = None,
) -> Edit:
    """Apply a `concept_erasure.LeaceEraser`, such as the one from `fit_eraser`.

    `site` is by default the one that it was fitted on.
    """
    site = site or getattr(eraser, "site", None) or "residual"
    left = eraser.proj_left
    right = eraser.proj_right
    mean_part = 0.0 if eraser.bias is None else left @ (right @ eraser.bias)
    change = Affine(
        keep=1.0, offset=_offset(mean_part), left=finite_tensor(left), right=finite_tensor(right)
    )
    return Edit(change, layer=layer, site=site, tokens=tokens, regions=regions)


@checked(direction=ARRAY, layer=RULES["layer"] | Rule("'all'", lambda value: value == "all"))
def project_out(
    direction: ArrayLike | Tensor,
    *,
    layer: Layer | Literal["all"] = "all",
    site: str = "residual",
    tokens: Tokens = "all",
    regions: Regions = None,
) -> Edit:
    """Remove each row's component along a direction [width], or along several [n, width].

    At "all" layers, no block is given it and none leaves it in the stream.
    """
    directions = torch.atleast_2d(finite_tensor(direction)).flatten(1)
    if not directions.norm(dim=1).all():
        raise InputError("A direction of length 0 cannot be projected out.")
    units = F.normalize(directions.double(), dim=1).numpy()
    basis = finite_tensor(orth(units.T, rcond=1e-5)).contiguous()
    change = Affine(keep=1.0, offset=_offset(0.0), left=basis, right=basis.T.contiguous())
    return Edit(change, layer=layer, site=site, tokens=tokens, regions=regions)


@checked()
def random_like(edit: Edit, *, seed: int = 0) -> Edit:
    """A control that moves each token exactly as far as `edit` would, in a random direction."""
    return replace(edit, rotation_seed=seed)


@lru_cache(2)
def _rotation(width: int, seed: int, device: torch.device) -> Float[Tensor, "width width"]:
    q, r = torch.linalg.qr(torch.randn(width, width, generator=torch.Generator().manual_seed(seed)))
    return torch.as_tensor(q * r.diagonal().sign(), device=device)


def finite_tensor(values: ArrayLike | Tensor) -> Float[Tensor, "..."]:
    tensor = torch.as_tensor(values).detach().to("cpu", torch.float32, copy=True)
    if not tensor.isfinite().all():
        raise InputError("An edit takes finite values, but these have NaN or infinity.")
    return tensor


def _offset(values: ArrayLike | Tensor) -> Float[Tensor, "..."]:
    """One row is the same as [width] and as [1, width]."""
    tensor = finite_tensor(values)
    return tensor[0] if tensor.ndim == 2 and len(tensor) == 1 else tensor


def edits_for(edits: Edits, id: str) -> list[Edit]:
    """The edits of one example."""
    chosen = edits.get(id) if isinstance(edits, Mapping) else edits
    return [chosen] if isinstance(chosen, Edit) else list(chosen or ())


def describe_edits(edits: Edits) -> str:
    """In a line, however many examples have their own."""
    return f"<for {len(edits)} examples>" if isinstance(edits, Mapping) else repr(edits)


def check_ids(edits: Edits, ids: Collection[str]) -> None:
    if isinstance(edits, Mapping) and (unknown := [id for id in edits if id not in ids]):
        raise InputError(f"There are edits for {unknown[0]!r}, but no example has that id.")
