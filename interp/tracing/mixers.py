"""Mixers: how the tokens of a packed row reach their own ancestors, and no others.

Everything in a block but attention and recurrence treats tokens one by one, so it runs on the
packed row as it is. Those two call a mixer.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import ceil, log
from typing import NamedTuple, Protocol

import numpy as np
import torch
from jaxtyping import Bool, Float, Int64
from torch import Tensor

from interp.tracing.kernels import Scoring
from interp.tracing.plan import Nodes

Heads = Float[Tensor, "token head d"]
State = tuple[Tensor, ...]
"""Of a recurrence. Each part has a leading axis for the batch, except in a Memory."""
Recurrence = Callable[
    [Float[Tensor, "line token d_in"], Int64[Tensor, " line"], State | None],
    tuple[Float[Tensor, "line token ..."], State],
]
"""From padded lines, their lengths and the state before: the outputs and the state after."""
UNSEEN = -1
_SIZE_RATIO = 1.4


class KeysAndValues(NamedTuple):
    keys: Tensor
    values: Tensor


class KeyPositions(NamedTuple):
    """What some tokens of a pass see."""

    keys: Int64[np.ndarray, " key"]
    """Those in their sequences, as indices into all the keys."""
    positions: Int64[np.ndarray, "row key"]
    """Of each of those keys in a row's own sequence, or UNSEEN."""


class Mixer(Protocol):
    def attend(self, layer: int, q: Heads, k: Heads, v: Heads, scoring: Scoring) -> Heads:
        """Softmax attention."""

    def all_keys(self, layer: int, k: Heads, v: Heads) -> KeysAndValues:
        """After `attend`: those that any token of the pass may see, each [key, head, d]."""

    def key_positions(self, rows: Int64[np.ndarray, " row"], window: int | None) -> KeyPositions:
        """For these tokens of the pass."""

    def recur(
        self, layer: int, x: Float[Tensor, "token d_in"], step: Recurrence
    ) -> Float[Tensor, "token ..."]:
        """A recurrence, in which each token continues from its parent's state."""


@dataclass
class Memory:
    """What earlier passes leave for later ones."""

    nodes: Nodes = field(default_factory=lambda: np.empty(0, np.int64))
    kv_cache: dict[int, KeysAndValues] = field(default_factory=dict)
    """By layer, each [node, head, d]."""
    states: dict[int, dict[int, State]] = field(default_factory=dict)
    """By layer and node: the recurrent state just after that node."""


def in_batch(
    visible: Bool[np.ndarray, "row position"], line: Int64[np.ndarray, " row"]
) -> KeyPositions:
    """For rows that each see only their own line of a batch, whose keys lie end to end."""
    n_rows, length = visible.shape
    lines, line_of_row = np.unique(line, return_inverse=True)
    positions = np.full((n_rows, len(lines), length), UNSEEN)
    positions[np.arange(n_rows), line_of_row] = np.where(visible, np.arange(length), UNSEEN)
    keys = np.add.outer(lines * length, np.arange(length))
    return KeyPositions(keys.ravel(), positions.reshape(n_rows, -1))


def stacked(states: Sequence[State]) -> State:
    """The states of single sequences as one batch."""
    return tuple(torch.stack(parts) for parts in zip(*states, strict=True))


def size_class(length: int) -> int:
    """Lengths of one class are near enough to be padded into one batch."""
    return ceil(log(length, _SIZE_RATIO))


def padded(rows: Sequence[Int64[np.ndarray, " _"]]) -> Int64[np.ndarray, "row longest"]:
    """Rows made equally long by repeating their last entries."""
    table = np.empty((len(rows), max(map(len, rows))), np.int64)
    for target, row in zip(table, rows, strict=True):
        target[: len(row)] = row
        target[len(row) :] = row[-1]
    return table


def on_device(array: np.ndarray, device: torch.device) -> Tensor:
    # Only CUDA has finished reading the host's memory when such a copy returns.
    return torch.from_numpy(array).to(device, non_blocking=device.type == "cuda")
