"""Mixers: how the tokens of a packed row reach their own ancestors, and no others.

Everything in a block but attention and recurrence treats tokens one by one, so it runs on the
packed row as it is. Those two call a mixer.
"""

import threading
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
Rows = slice | Int64[Tensor, " row"]
"""Rows that lie side by side are a slice, which takes them without a copy."""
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
    is_complete: bool = True
    """Until it is, a pass in another lane is filling it, layer by layer."""
    _changed: threading.Condition = field(default_factory=threading.Condition, repr=False)

    def wait_for(self, layer: int) -> None:
        with self._changed:
            self._changed.wait_for(
                lambda: self.is_complete or layer in self.kv_cache or layer in self.states
            )

    def announce(self, *, is_complete: bool = False) -> None:
        """Wake the pass that waits for a layer."""
        with self._changed:
            self.is_complete = is_complete
            self._changed.notify_all()

    def among(self, nodes: Nodes) -> "Memory":
        kept = set(nodes.tolist())
        rows = self.nodes.searchsorted(nodes)
        kv_cache = {
            layer: KeysAndValues(*(x[rows] for x in cached))
            for layer, cached in self.kv_cache.items()
        }
        states = {
            layer: {node: state for node, state in by_node.items() if node in kept}
            for layer, by_node in self.states.items()
        }
        return Memory(nodes, kv_cache, states)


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
    lengths = np.array([len(row) for row in rows])
    places = np.minimum(np.arange(lengths.max()), lengths[:, None] - 1)
    return np.asarray(np.concatenate(rows)[places + (lengths.cumsum() - lengths)[:, None]])


def rows_at(indices: Int64[np.ndarray, " row"], device: torch.device) -> Rows:
    if len(indices) and (np.diff(indices) == 1).all():
        return slice(int(indices[0]), int(indices[-1]) + 1)
    return on_device(indices, device)


def taken(x: Tensor, rows: Rows) -> Tensor:
    return x[rows] if isinstance(rows, slice) else x.index_select(0, rows)


def on_device(array: np.ndarray, device: torch.device) -> Tensor:
    # Only CUDA has finished reading the host's memory when such a copy returns.
    return torch.from_numpy(array).to(device, non_blocking=device.type == "cuda")
