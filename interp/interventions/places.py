"""The places that a sweep edits in turn: tokens, spans or regions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from interp.encoding.encoder import Encoder
from interp.encoding.prompts import Positions, Prompt
from interp.encoding.regions import region_positions, regions_of
from interp.encoding.selection import select
from interp.errors import InputError, about
from interp.examples import Example

Over = str | Sequence[str | int] | None
"""What is edited in turn: "regions", "tokens", "spans", or span names and region numbers."""


@dataclass(frozen=True)
class Place:
    kind: Literal["token", "span", "region"]
    name: str | int
    """A position, a span's name or a region's number."""


def default_over(example: Example) -> str:
    if example.regions is not None:
        return "regions"
    return "spans" if example.spans else "tokens"


def find_places(
    encoder: Encoder, prompt: Prompt, over: str | Sequence[str | int]
) -> dict[Place, Positions]:
    """Each place, and its tokens in this prompt."""
    if isinstance(over, str) and over == "tokens":
        return {Place("token", n): np.array([n]) for n in range(len(prompt.ids))}
    with about(prompt.example.title):
        places = {}
        for name in _names(prompt, over):
            if isinstance(name, str):
                places[Place("span", name)] = select(encoder, prompt, name)
            else:
                places[Place("region", int(name))] = region_positions(prompt, name)
        return places


def _names(prompt: Prompt, over: str | Sequence[str | int]) -> Sequence[str | int]:
    if not isinstance(over, str):
        return over
    if over == "regions":
        return range(len(regions_of(prompt)))
    if over != "spans":
        return [over]
    if not prompt.example.spans:
        raise InputError("It has no spans. Give it some, or sweep over 'tokens'.")
    return list(prompt.example.spans)
