"""A LEACE eraser that remembers its site."""

from dataclasses import dataclass

from concept_erasure import LeaceEraser


@dataclass(frozen=True)
class Eraser(LeaceEraser):
    site: str
    """Where its rows came from, and so where `edits.erase` applies it by default."""
