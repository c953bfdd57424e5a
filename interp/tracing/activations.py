"""What a pass returns."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from interp.layers import Tap

Activations = dict[Tap, Float[Tensor, "row *shape"]]
"""A tensor for each site and layer, in that site's shape."""


@dataclass(frozen=True)
class Finished:
    """Some requests, by their numbers, and their rows end to end on the model's device."""

    requests: list[int]
    rows: Activations


def concatenated(parts: Sequence[Activations]) -> Activations:
    return {tap: torch.cat([part[tap] for part in parts]) for tap in parts[0]}
