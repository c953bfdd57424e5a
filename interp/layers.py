"""Naming what is read or edited: a layer of a site, and some tokens."""

import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, SupportsIndex

from interp.errors import InputError

Layer = int | Literal["final"]
Layers = int | str | Iterable[int | str] | None
"""One layer or several, as numbers, their digits or "final". None is all that there are."""
Tokens = str | int | Sequence[int] | slice
"""A selection such as "last", a span's name, positions, or a slice, which may be text: "1:"."""
Regions = int | str | Sequence[int | str] | Mapping[str, str | int | float] | None
"""Numbers of an example's regions, values of their labels, or labels with the values to have."""
StackName = Literal["decoder", "tower"]
"""A stack of blocks. A row of the decoder is a token, and one of the vision tower a patch."""


class Tap(NamedTuple):
    """One layer of one site."""

    site: str
    layer: Layer

    def __str__(self) -> str:
        return f"{self.site}/{self.layer}"


FINAL = Tap("residual", "final")
"""All that the vocabulary head needs."""
CLASS_TOKEN = "class"
"""The selection of an encoder's first token, in which it sums up its input."""
PATTERN = "pattern"
"""The site of attention's weights. A row has one for each head and key, so its length varies."""


def as_slice(tokens: Tokens) -> slice | None:
    if isinstance(tokens, str) and re.fullmatch(r"(-?\d+)?:(-?\d+)?(:[1-9]\d*)?", tokens):
        return slice(*(int(bound) if bound else None for bound in tokens.split(":")))
    return tokens if isinstance(tokens, slice) else None


def is_named(tokens: Tokens) -> bool:
    """Whether tokens are chosen by what they are, and not by their positions."""
    return isinstance(tokens, str) and as_slice(tokens) is None


def names_position_0(tokens: Tokens) -> bool:
    """Whether the first token is chosen by its own number, and so is certainly meant."""
    if (stretch := as_slice(tokens)) is not None:
        return bool(stretch.start == 0)
    positions = stored_tokens(tokens)
    return 0 in positions if isinstance(positions, list) else positions == CLASS_TOKEN


def stored_tokens(tokens: Tokens) -> str | list[int]:
    """A selection as JSON holds it."""
    if isinstance(tokens, slice):
        bounds = [tokens.start, tokens.stop, *([tokens.step] if tokens.step else [])]
        return ":".join("" if bound is None else str(bound) for bound in bounds)
    if isinstance(tokens, str):
        return tokens
    if not isinstance(tokens, Iterable):
        return [int(tokens)]
    return [int(position) for item in tokens for position in stored_tokens(item)]


def choose_layers(wanted: Layers, available: Sequence[Layer]) -> list[Layer]:
    """The wanted layers, once each and in order of depth."""
    if wanted is None:
        return list(available)
    if isinstance(wanted, str) or not isinstance(wanted, Iterable):
        wanted = [wanted]
    chosen = {_normalised(layer) for layer in wanted}
    if not chosen or not chosen <= set(available):
        missing = ", ".join(sorted(map(repr, chosen - set(available)))) or "in the list"
        raise InputError(f"There is no layer {missing}. Choose from {describe(available)}.")
    return [layer for layer in available if layer in chosen]


def _normalised(layer: object) -> object:
    if isinstance(layer, str):
        return int(layer) if layer.isdecimal() else layer.lower()
    return operator.index(layer) if isinstance(layer, SupportsIndex) else layer


def by_depth(layers: Iterable[Layer]) -> list[Layer]:
    """Each layer once, from the shallowest to "final"."""
    distinct = set(layers)
    ordered: list[Layer] = [*sorted(layer for layer in distinct if layer != "final")]
    return [*ordered, "final"] if "final" in distinct else ordered


def describe(layers: Sequence[Layer]) -> str:
    numbers = [layer for layer in layers if isinstance(layer, int)]
    if len(numbers) > 2 and numbers[-1] - numbers[0] == len(numbers) - 1:
        names = [f"{numbers[0]} to {numbers[-1]}"]
    else:
        names = [str(number) for number in numbers]
    if "final" in layers:
        names.append("'final'")
    return ", ".join(names)


def depth(layer: Layer, n_blocks: int) -> int:
    """How many blocks have run at a layer of the residual stream."""
    return n_blocks if layer == "final" else int(layer)
