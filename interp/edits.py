"""Edits to activations, for `capture`, `generate` and the scores of answers and tokens.

Each acts at one layer of one site, by default the residual stream. It acts on `tokens` (a
selection's name, or positions) or on `regions` (their numbers, or a label such as "bus": every
visual token that touches one, in every view of the image). With `heads` or `neurons` it acts on
those alone, by default at the site of that name. Its values are then for those, or for whole rows.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Literal

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int64
from numpy.typing import ArrayLike
from scipy.linalg import orth
from torch import Tensor

from caches import digest
from interp.arguments import ARRAY, INDEX, NUMBER, NUMBERS, REGIONS, RULES, Rule, checked, of_class
from interp.changes import Affine, Change, Cut
from interp.dictionaries import SAE, Dictionary, SetFeature
from interp.errors import InputError
from interp.layers import PATTERN, Layer, Layers, Regions, Tap, Tokens, choose_layers

if TYPE_CHECKING:
    from concept_erasure import LeaceEraser

Units = int | Sequence[int] | None
"""Numbers of heads or of neurons."""
_MAX_LAYERS = 1000


@dataclass(frozen=True, eq=False)
class Edit:
    """A change, and where it acts."""

    change: Change | Cut
    _: KW_ONLY
    layer: Layer | Literal["all"] | tuple[Layer, ...]
    site: str = "residual"
    tokens: Tokens = "all"
    regions: Regions = None
    heads: Sequence[int] | None = None
    neurons: Sequence[int] | None = None
    rotation_seed: int | None = None
    """If set, the change is rotated at random, which keeps its size and loses its direction."""

    def __repr__(self) -> str:
        kind = f"{self.change!r}" if self.rotation_seed is None else f"random like {self.change!r}"
        where = f"tokens={self.tokens!r}" if self.regions is None else f"regions={self.regions!r}"
        if self.units is not None:
            where += f", {'heads' if self.heads else 'neurons'}={self.units}"
        return f"Edit({kind}, site={self.site!r}, layer={self.layer!r}, {where})"

    @property
    def tap(self) -> Tap:
        assert self.layer != "all" and not isinstance(self.layer, tuple)
        return Tap(self.site, self.layer)

    @property
    def units(self) -> Sequence[int] | None:
        """Its heads or neurons: what it acts on along the first axis of a row."""
        return self.heads or self.neurons

    @property
    def in_tower(self) -> bool:
        return self.site == "vision"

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

    def n_tokens(self, row_shape: tuple[int, ...]) -> int | None:
        """How many tokens it has values for, or None. It refuses rows that it does not fit."""
        if self.units is not None:
            name = "heads" if self.heads else "neurons"
            if (len(row_shape) > 1 or isinstance(self.change, Cut)) != bool(self.heads):
                raise InputError(f"The site {self.site!r} has no {name}. Use the site {name!r}.")
            if max(self.units) >= row_shape[0]:
                raise InputError(
                    f"The {name} of {self.tap} are 0 to {row_shape[0] - 1}, not {max(self.units)}."
                )
        if isinstance(self.change, Cut):
            return None
        if self.units is None or self._fits(row_shape):
            return self.change.n_tokens(row_shape)
        return self.change.n_tokens((len(self.units), *row_shape[1:]))

    def _fits(self, row_shape: tuple[int, ...]) -> bool:
        """Whether its values are for whole rows, rather than for its units alone."""
        assert not isinstance(self.change, Cut)
        with suppress(InputError):
            self.change.n_tokens(row_shape)
            return True
        return False

    def apply(
        self, rows: Float[Tensor, "token *shape"], chosen: Int64[Tensor, " token"]
    ) -> Float[Tensor, "token *shape"]:
        """The edited rows. `chosen` says which of the edit's tokens these are."""
        assert not isinstance(self.change, Cut)
        units = slice(None) if self.units is None else list(self.units)
        before = rows[:, units].float()
        if self.units is not None and self._fits(rows.shape[1:]):
            after = self.change(rows.float(), chosen)[:, units]
        else:
            after = self.change(before, chosen)
        if self.rotation_seed is not None:
            step = (after - before).flatten(1)
            rotation = _rotation(step.shape[1], self.rotation_seed, step.device)
            after = before + (step @ rotation).view(before.shape)
        if self.units is None:
            return after.to(rows.dtype)
        edited = rows.clone()
        edited[:, units] = after.to(rows.dtype)
        return edited

    @cached_property
    def effect(self) -> str:
        """A hash of what it does, apart from the tokens. Stored rows are identified by it."""
        place = self.layer if self.site == "residual" else str(self.tap)
        units = [] if self.units is None else [list(self.units)]
        return digest(place, *self.change.parameters, self.rotation_seed, *units)


Edits = Edit | Sequence[Edit] | Mapping[str, Edit | Sequence[Edit]] | None
"""The same edits for every example, or each example's own by its id."""


@checked(vector=NUMBERS)
def add(
    vector: ArrayLike | Tensor,
    *,
    layer: Layer,
    site: str | None = None,
    tokens: Tokens = "all",
    regions: Regions = None,
    heads: Units = None,
    neurons: Units = None,
) -> Edit:
    """Steer: add a `vector`, such as a probe's direction or a difference of class means."""
    change = Affine(keep=1.0, offset=_offset(vector))
    return _edit(change, layer, site, tokens, regions, heads, neurons)


@checked(values=NUMBERS)
def patch(
    values: ArrayLike | Tensor,
    *,
    layer: Layer,
    site: str | None = None,
    tokens: Tokens = "all",
    regions: Regions = None,
    heads: Units = None,
    neurons: Units = None,
) -> Edit:
    """Put `values`, a row for each chosen token, in their place. `activations` reads them."""
    change = Affine(keep=0.0, offset=_offset(values), token_by_token=True)
    return _edit(change, layer, site, tokens, regions, heads, neurons)


@checked(value=NUMBERS)
def ablate(
    *,
    layer: Layer,
    site: str | None = None,
    tokens: Tokens = "all",
    regions: Regions = None,
    heads: Units = None,
    neurons: Units = None,
    value: ArrayLike | Tensor = 0.0,
) -> Edit:
    """Set the chosen tokens to zero, or to one row `value`, such as a mean."""
    change = Affine(keep=0.0, offset=_offset(value))
    return _edit(change, layer, site, tokens, regions, heads, neurons)


@checked(eraser=of_class("LeaceEraser", "a LeaceEraser, as from fit_eraser"))
def erase(
    eraser: "LeaceEraser",
    *,
    layer: Layer,
    site: str | None = None,
    tokens: Tokens = "all",
    regions: Regions = None,
    heads: Units = None,
    neurons: Units = None,
) -> Edit:
    """Apply an `eraser` of concept-erasure, such as the one from `fit_eraser`.

    `site` is by default the one that it was fitted on.
    """
    site = site or getattr(eraser, "site", None)
    left = eraser.proj_left
    right = eraser.proj_right
    mean_part = 0.0 if eraser.bias is None else left @ (right @ eraser.bias)
    change = Affine(
        keep=1.0, offset=_offset(mean_part), left=finite_tensor(left), right=finite_tensor(right)
    )
    return _edit(change, layer, site, tokens, regions, heads, neurons)


@checked(direction=ARRAY, layer=RULES["layer"] | Rule("'all'", lambda value: value == "all"))
def project_out(
    direction: ArrayLike | Tensor,
    *,
    layer: Layer | Literal["all"] = "all",
    site: str | None = None,
    tokens: Tokens = "all",
    regions: Regions = None,
    heads: Units = None,
    neurons: Units = None,
) -> Edit:
    """Remove each row's component along a `direction` [width], or along several [n, width].

    At "all" layers, no block is given it and none leaves it in the stream.
    """
    directions = torch.atleast_2d(finite_tensor(direction)).flatten(1)
    if not directions.norm(dim=1).all():
        raise InputError("A direction of length 0 cannot be projected out.")
    units = F.normalize(directions.double(), dim=1).numpy()
    basis = finite_tensor(orth(units.T, rcond=1e-5)).contiguous()
    change = Affine(keep=1.0, offset=_offset(0.0), left=basis, right=basis.T.contiguous())
    return _edit(change, layer, site, tokens, regions, heads, neurons)


@checked(sae=SAE, feature=INDEX, value=NUMBER)
def set_feature(
    sae: object,
    feature: int,
    value: float,
    *,
    layer: Layer,
    site: str = "residual",
    tokens: Tokens = "all",
    regions: Regions = None,
) -> Edit:
    """Set one `feature` of the sparse autoencoder `sae` to `value`, and keep its error."""
    change = SetFeature(Dictionary(sae), feature, float(value))
    return _edit(change, layer, site, tokens, regions, None, None)


@checked(query=RULES["tokens"], key=RULES["tokens"], query_regions=REGIONS, key_regions=REGIONS)
def block_attention(
    *,
    query: Tokens = "all",
    key: Tokens | None = None,
    layers: Layers = None,
    heads: Units = None,
    query_regions: Regions = None,
    key_regions: Regions = None,
) -> Edit:
    """Cut the tokens `query` off from the tokens `key`, or from those that touch `key_regions`.

    `query_regions` makes the queries the tokens of those regions. By default it acts in every head
    of every layer that has softmax attention. A query that is left with no key gets an output of
    zero.
    """
    if (key is None) == (key_regions is None):
        raise InputError("Say what is not to be attended to, as either key or key_regions.")
    chosen = () if layers is None else tuple(choose_layers(layers, range(_MAX_LAYERS)))
    change = Cut(None, "all" if key is None else key, key_regions)
    return _edit(change, chosen or "all", PATTERN, query, query_regions, heads, None)


def _edit(
    change: Change | Cut,
    layer: Layer | Literal["all"] | tuple[Layer, ...],
    site: str | None,
    tokens: Tokens,
    regions: Regions,
    heads: Units,
    neurons: Units,
) -> Edit:
    if heads is not None and neurons is not None:
        raise InputError("An edit acts on heads or on neurons. Make one for each.")
    site = site or ("heads" if heads is not None else "residual" if neurons is None else "neurons")
    if site == PATTERN and not isinstance(change, Cut):
        raise InputError("The site 'pattern' is edited with block_attention.")
    edit = Edit(change, layer=layer, site=site, tokens=tokens, regions=regions)
    return replace(edit, heads=_distinct(heads), neurons=_distinct(neurons))


def _distinct(units: Units) -> list[int] | None:
    return None if units is None else [units] if isinstance(units, int) else [*dict.fromkeys(units)]


@checked()
def random_like(edit: Edit, *, seed: int = 0) -> Edit:
    """A control that moves each token exactly as far as `edit` would, in a random direction."""
    if isinstance(edit.change, Cut):
        raise InputError("This edit has no direction. As a control, block as many other keys.")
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
