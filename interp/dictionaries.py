"""A sparse autoencoder from any library, as far as it is used here: `encode` and `decode`.

SAELens' `encode` gives a value for every feature. sparsify's gives the largest values and their
indices, and its `decode` takes both.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from math import prod
from types import ModuleType
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int64
from torch import Tensor

from caches import digest
from interp.arguments import Rule
from interp.errors import InputError, first_line

SAE = Rule(
    "an object with encode and decode",
    lambda value: all(callable(getattr(value, name, None)) for name in ("encode", "decode")),
    as_given=True,
)
_MAX_DEPTH = 8
_Rows = Float[Tensor, "row width"]


@dataclass(frozen=True, eq=False)
class Dictionary:
    sae: Any

    def fingerprint(self, width: int) -> str:
        """Of its weights and settings, or if no weights are to be found, of what it does."""
        held = self._held
        if not any(isinstance(value, Tensor) for value in held):
            rows = torch.randn(64, width, generator=torch.Generator().manual_seed(0))
            rows *= torch.logspace(-2, 3, len(rows))[:, None]
            held = [*held, self.features(rows), self.reconstruction(rows)]
        on_host = (x.detach().cpu().contiguous() if isinstance(x, Tensor) else x for x in held)
        return digest(type(self.sae).__name__, *on_host)

    def check_width(self, width: int) -> None:
        try:
            shape = self.reconstruction(torch.ones(1, width)).shape
        except RuntimeError as error:
            raise InputError(
                f"The sae does not take rows of width {width}: {first_line(error)}."
            ) from None
        if shape != (1, width):
            raise InputError(f"The sae gives back {shape[-1]} values for a row of width {width}.")

    @torch.no_grad()
    def features(self, rows: _Rows) -> Float[Tensor, "row feature"]:
        encoded = self._encode(rows)
        if isinstance(encoded, Tensor):
            return encoded.float()
        values, indices, *_ = encoded
        dense = values.new_zeros(len(rows), self.sae.num_latents)
        return dense.scatter_(1, indices, values).float()

    @torch.no_grad()
    def reconstruction(self, rows: _Rows) -> _Rows:
        encoded = self._encode(rows)
        parts = [encoded] if isinstance(encoded, Tensor) else encoded[:2]
        return self.sae.decode(*parts).to(rows)

    @torch.no_grad()
    def change_by_setting(self, rows: _Rows, feature: int, value: float) -> _Rows:
        """How the reconstruction changes. Some keep a state from `encode` for the next `decode`."""
        encoded = self._encode(rows)
        if isinstance(encoded, Tensor):
            after = self.sae.decode(
                encoded.index_fill(1, torch.tensor([feature], device=encoded.device), value)
            )
            return after.to(rows) - self.reconstruction(rows)
        values, indices, *_ = encoded
        before = (values * (indices == feature)).sum(1, keepdim=True)
        index = torch.full_like(indices[:, :1], feature)
        after = torch.full_like(before, value)
        return (self.sae.decode(after, index) - self.sae.decode(before, index)).to(rows)

    def _encode(self, rows: _Rows) -> Any:
        like = next(
            (x for x in self._held if isinstance(x, Tensor) and x.is_floating_point()), rows
        )
        return self.sae.encode(rows.to(like))

    @cached_property
    def _held(self) -> list[object]:
        return list(_contents(self.sae, _MAX_DEPTH))


def _contents(value: object, depth: int) -> Iterator[object]:
    """The tensors and plain settings in an object, and in any that it wraps."""
    if isinstance(value, Tensor | str | int | float):
        yield value
    elif isinstance(value, np.ndarray):
        yield value.tobytes()
    elif depth and not isinstance(value, type | ModuleType):
        parts = (
            value if isinstance(value, Mapping | list | tuple) else getattr(value, "__dict__", ())
        )
        for part in parts.values() if isinstance(parts, Mapping) else parts:
            yield from _contents(part, depth - 1)


@dataclass(frozen=True, eq=False)
class SetFeature:
    """An edit's change. What the dictionary does not reconstruct stays as it is."""

    dictionary: Dictionary
    feature: int
    value: float

    def __repr__(self) -> str:
        return f"set feature {self.feature} to {self.value}"

    def __call__(
        self, rows: Float[Tensor, "token *shape"], chosen: Int64[Tensor, " token"]
    ) -> Float[Tensor, "token *shape"]:
        change = self.dictionary.change_by_setting(rows.flatten(1), self.feature, self.value)
        return rows + change.view(rows.shape)

    def n_tokens(self, row_shape: tuple[int, ...]) -> None:
        width = prod(row_shape)
        if width not in self._fingerprints:
            self.dictionary.check_width(width)
            n_features = self.dictionary.features(torch.ones(1, width)).shape[1]
            if self.feature >= n_features:
                raise InputError(
                    f"The sae has {n_features:,} features, so no feature {self.feature}."
                )
            self._fingerprints[width] = self.dictionary.fingerprint(width)

    @cached_property
    def _fingerprints(self) -> dict[int, str]:
        """By the width of rows that it has been checked on, as it is before any use."""
        return {}

    @property
    def parameters(self) -> tuple[object, ...]:
        return *self._fingerprints.values(), self.feature, self.value
