"""What one run on the tree hands on to the next, so that a prefix which they share runs once."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from interp.encoding.prompts import Positions
from interp.tracing.activations import NodeRows
from interp.tracing.mixers import Memory
from interp.tracing.plan import Keys, Nodes, n_common
from interp.tracing.requests import Request


@dataclass(frozen=True)
class Prefix:
    """Tokens that have run. The nodes of its memory are theirs, in order."""

    keys: Keys = field(default_factory=lambda: np.empty(0, np.int64))
    memory: Memory = field(default_factory=Memory)
    rows: NodeRows = field(default_factory=NodeRows)
    """Those that were read among them."""

    def known_nodes(self, keys: Keys, wanted: Positions) -> Nodes:
        """As much of it as a sequence can go on from, which is never all of that sequence."""
        nodes = self.memory.nodes
        if not len(nodes):
            return nodes
        nodes = nodes[: n_common(self.keys, keys[:-1])]
        if len(nodes) > wanted[0]:
            among = wanted[wanted < len(nodes)]
            unread = among[~np.isin(nodes[among], self.rows.nodes)]
            nodes = nodes[: unread.min(initial=len(nodes))]
        if self.memory.states:  # a recurrence goes on only from where its state was kept
            forks = next(iter(self.memory.states.values()))
            nodes = nodes[nodes <= max((fork for fork in forks if fork in nodes), default=-1)]
        return nodes


@dataclass
class Relay:
    """Given to one run after another, with the same taps."""

    upcoming: Sequence[Request] = ()
    """Some requests of later runs. What any of them shares with this run is handed on."""
    prefix: Prefix = field(default_factory=Prefix)
