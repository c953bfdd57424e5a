"""What one pass reads and edits, and the reading and editing of one module's value."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import prod

from jaxtyping import Float, Int64
from nnsight import Envoy
from torch import Tensor

from interp.edits import Edit
from interp.errors import InputError
from interp.layers import Tap
from interp.models.sites import Side


@dataclass(frozen=True)
class PassEdit:
    """An edit within one pass. Tokens, or the tower's patches, count over the flattened batch."""

    edit: Edit
    tokens: Int64[Tensor, " edited"]
    chosen: Int64[Tensor, " edited"]
    """Which of the edit's own tokens these are."""


@dataclass(frozen=True)
class Visit:
    n_tokens: int
    """In the flattened batch, with any padding."""
    taps: Sequence[Tap]
    rows: Int64[Tensor, " row"]
    """The tokens to read."""
    edits: Sequence[PassEdit] = ()
    """Those at one tap apply in this order."""
    start: int = 0
    """The first block to run."""
    resume: Float[Tensor, "token width"] | None = None
    """The stream that enters that block."""
    differentiated: dict[Tap, Tensor | None] = field(default_factory=dict)
    """The pass records gradients from the first of these taps on, and puts their values here."""

    @cached_property
    def edits_at(self) -> dict[Tap, list[PassEdit]]:
        by_tap: dict[Tap, list[PassEdit]] = {}
        for step in self.edits:
            by_tap.setdefault(step.edit.tap, []).append(step)
        return by_tap


@dataclass(frozen=True)
class Point:
    """Where a tap is in the traced model. Its methods work only inside a trace."""

    tap: Tap
    envoy: Envoy
    side: Side
    row_shape: tuple[int, ...]
    in_tower: bool

    def read(self, n_tokens: int | None) -> Float[Tensor, "token *shape"]:
        """The live value, with a row for each token of the flattened batch."""
        tensor = self.tensor()
        n_tokens = n_tokens or tensor.numel() // prod(self.row_shape)
        tokens_lead = n_tokens in (tensor.shape[0], tensor.shape[:2].numel())
        if not tokens_lead or tensor.numel() != n_tokens * prod(self.row_shape):
            raise InputError(
                f"At {self.tap} the model has a value of shape {list(tensor.shape)}, which is not "
                f"a row of shape {list(self.row_shape)} for each of its {n_tokens} tokens."
            )
        return tensor.reshape(n_tokens, *self.row_shape)

    def write(self, rows: Float[Tensor, "token *shape"]) -> None:
        """Replace the value, keeping whatever else the module returns beside it."""
        value = getattr(self.envoy, self.side)
        stock = self.tensor()
        tensor = rows.to(stock).reshape(stock.shape)
        if isinstance(value, Tensor):
            setattr(self.envoy, self.side, tensor)
        elif isinstance(value, dict):  # a ModelOutput
            value[next(iter(value))] = tensor
        else:
            setattr(self.envoy, self.side, (tensor, *value[1:]))

    def tensor(self) -> Tensor:
        value = getattr(self.envoy, self.side)
        return value if isinstance(value, Tensor) else value[0]


def edited(
    rows: Float[Tensor, "token *shape"], edits: Sequence[PassEdit]
) -> Float[Tensor, "token *shape"]:
    rows = rows.clone()
    for step in edits:
        rows[step.tokens] = step.edit.apply(rows[step.tokens], step.chosen)
    return rows
