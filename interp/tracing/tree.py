"""The mixer of one pass over a stretch of the prefix tree."""

from collections.abc import Mapping

import numpy as np
import torch
from jaxtyping import Float, Int64
from torch import Tensor

from interp.encoding.prompts import Positions
from interp.tracing.kernels import Scoring
from interp.tracing.mixers import (
    UNSEEN,
    Heads,
    KeyPositions,
    KeysAndValues,
    Memory,
    Recurrence,
    on_device,
)
from interp.tracing.plan import Branch, Nodes
from interp.tracing.tree_attention import TreeAttention, visible_keys
from interp.tracing.tree_recurrence import TreeRecurrence


class Tree:
    def __init__(
        self,
        branches: list[Branch],
        before: Memory,
        *,
        keep: Nodes,
        forks: set[int],
        horizons: Mapping[int, Positions],
    ) -> None:
        """Each of `branches` has new tokens.

        `keep` is the nodes that later passes need, and `forks` those that branches leave from.
        `horizons` has, for sequences that look ahead, the last position that each token sees.
        """
        self.branches = branches
        self.new = np.concatenate([branch.new for branch in branches])
        self.after = Memory(keep)
        """Filled in as the pass goes through the layers."""
        self._before = before
        self._nodes = np.concatenate([before.nodes, self.new])
        self._first_rows = np.array([branch.new[0] for branch in branches]) - self.new[0]
        self._forks = forks
        self._horizons = horizons
        # Layers are alike, so what follows is worked out once for each device that they are on.
        self._attentions: dict[tuple[torch.device, int | None], TreeAttention] = {}
        self._recurrences: dict[torch.device, TreeRecurrence] = {}
        self._kept_rows: dict[torch.device, Int64[Tensor, " node"]] = {}

    def attend(self, layer: int, q: Heads, k: Heads, v: Heads, scoring: Scoring) -> Heads:
        window = scoring.window
        k, v = self.all_keys(layer, k, v)
        if len(self.after.nodes):
            kept = self._rows_to_keep(k.device)
            self.after.kv_cache[layer] = KeysAndValues(
                k.index_select(0, kept), v.index_select(0, kept)
            )
        if (q.device, window) not in self._attentions:
            self._attentions[q.device, window] = TreeAttention(
                self.branches, self._nodes, self._horizons, window, q.device
            )
        return self._attentions[q.device, window](q, k, v, scoring)

    def all_keys(self, layer: int, k: Heads, v: Heads) -> KeysAndValues:
        if not len(self._before.nodes):
            return KeysAndValues(k, v)
        past = self._before.kv_cache[layer]
        return KeysAndValues(torch.cat([past.keys, k]), torch.cat([past.values, v]))

    def key_positions(self, rows: Int64[np.ndarray, " row"], window: int | None) -> KeyPositions:
        branch_of_row = self._first_rows.searchsorted(rows, side="right") - 1
        numbers = np.unique(branch_of_row)
        nodes = np.unique(np.concatenate([self.branches[number].path for number in numbers]))
        positions = np.full((len(rows), len(nodes)), UNSEEN)
        for number in numbers:
            branch = self.branches[number]
            chosen = np.flatnonzero(branch_of_row == number)
            queries = rows[chosen] - self._first_rows[number] + branch.start
            visible = visible_keys(branch, queries, self._horizons, window)
            keys = nodes.searchsorted(branch.path)
            positions[chosen[:, None], keys] = np.where(visible, np.arange(len(keys)), UNSEEN)
        return KeyPositions(self._nodes.searchsorted(nodes), positions)

    def recur(
        self, layer: int, x: Float[Tensor, "token d_in"], step: Recurrence
    ) -> Float[Tensor, "token ..."]:
        if x.device not in self._recurrences:
            self._recurrences[x.device] = TreeRecurrence(self.branches, self._forks, x.device)
        states = dict(self._before.states.get(layer, {}))
        output = self._recurrences[x.device](x, step, states)
        kept = set(self.after.nodes.tolist())
        self.after.states[layer] = {node: state for node, state in states.items() if node in kept}
        return output

    def _rows_to_keep(self, device: torch.device) -> Int64[Tensor, " node"]:
        if device not in self._kept_rows:
            self._kept_rows[device] = on_device(self._nodes.searchsorted(self.after.nodes), device)
        return self._kept_rows[device]
