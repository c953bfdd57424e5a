"""Naming what is read: a site, and a layer of it."""

import operator
from collections.abc import Iterable
from typing import Any, Literal

from interp.errors import InputError

Layer = int | Literal["final"]
Layers = int | str | Iterable[int | str] | None
"""One layer or several, as numbers, their digits or "final". None is all that there are."""
Tap = tuple[str, Layer]
"""A site and a layer."""
FINAL: list[Tap] = [("residual", "final")]
"""All that the vocabulary head needs."""
SITES = ("residual", "attention", "mlp", "vision")


def site_layers(site: str, n_blocks: int) -> list[Layer]:
    """Streams have a layer before and after each block; attention and MLP one for each block."""
    if site not in SITES:
        raise InputError(f"There is no site {site!r}. Use one of {', '.join(SITES)}.")
    layers: list[Layer] = [*range(n_blocks + (site in ("residual", "vision")))]
    return [*layers, "final"] if site == "residual" else layers


def choose_layers(wanted: Any, available: list[Layer]) -> list[Layer]:
    """The wanted layers, once each and in order of depth. None is all of them."""
    if wanted is None:
        return list(available)
    several = isinstance(wanted, Iterable) and not isinstance(wanted, str)
    chosen = {_as_layer(layer) for layer in (wanted if several else [wanted])}
    if not chosen or not chosen <= set(available):
        missing = ", ".join(sorted(map(repr, chosen - set(available)))) or "in the list"
        raise InputError(f"There is no layer {missing}. Choose from {describe(available)}.")
    return [layer for layer in available if layer in chosen]


def _as_layer(layer: Any) -> Any:
    if isinstance(layer, str):
        return int(layer) if layer.isdecimal() else layer.lower()
    return operator.index(layer) if hasattr(layer, "__index__") else layer


def describe(layers: list[Layer]) -> str:
    numbers = [layer for layer in layers if isinstance(layer, int)]
    unbroken = len(numbers) > 2 and numbers[-1] - numbers[0] == len(numbers) - 1
    names = [f"{numbers[0]} to {numbers[-1]}"] if unbroken else [*map(str, numbers)]
    return ", ".join(names + ["'final'"] * ("final" in layers))


def depth(layer: Layer, n_blocks: int) -> int:
    """How many blocks have run at a layer of the residual stream."""
    return n_blocks if layer == "final" else int(layer)
