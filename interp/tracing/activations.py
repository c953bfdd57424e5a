"""What a pass returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from interp.layers import Tap
from interp.tracing.mixers import on_device
from interp.tracing.plan import Nodes

Activations = dict[Tap, Float[Tensor, "row *shape"]]
"""A tensor for each site and layer, in that site's shape. That of a pattern is [head, key], with
keys by their position, and zeros after a row's last."""


@dataclass(frozen=True)
class Finished:
    """Some requests, by their numbers, and their rows end to end on the model's device."""

    requests: list[int]
    rows: Activations


@dataclass(frozen=True)
class NodeRows:
    """The rows that were read at some nodes of the tree."""

    nodes: Nodes = field(default_factory=lambda: np.empty(0, np.int64))
    """In ascending order."""
    rows: Activations = field(default_factory=dict)

    def followed_by(self, later: "NodeRows") -> "NodeRows":
        if not len(self.nodes):
            return later
        nodes = np.concatenate([self.nodes, later.nodes])
        return NodeRows(nodes, concatenated([self.rows, later.rows]))

    def at(self, nodes: Nodes) -> Activations:
        if np.array_equal(nodes, self.nodes):
            return self.rows
        index = on_device(self.nodes.searchsorted(nodes), next(iter(self.rows.values())).device)
        return {tap: rows.index_select(0, index) for tap, rows in self.rows.items()}

    def among(self, nodes: Nodes) -> "NodeRows":
        kept = self.nodes[np.isin(self.nodes, nodes)]
        return NodeRows(kept, self.at(kept) if len(kept) else {})


def concatenated(parts: Sequence[Activations]) -> Activations:
    return {tap: _joined([part[tap] for part in parts]) for tap in parts[0]}


def _joined(parts: Sequence[Tensor]) -> Tensor:
    n_keys = max(part.shape[-1] for part in parts)
    return torch.cat([with_n_keys(part, n_keys) for part in parts])


def with_n_keys(pattern: Float[Tensor, "... key"], n_keys: int) -> Float[Tensor, "... n_keys"]:
    """A pattern that is cut, or filled up with zeros."""
    n_lacking = n_keys - pattern.shape[-1]
    return F.pad(pattern, (0, n_lacking)) if n_lacking else pattern
