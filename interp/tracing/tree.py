"""The mixer of one pass over a stretch of the prefix tree."""

from collections.abc import Mapping

import numpy as np
import torch
from jaxtyping import Float, Int64
from torch import Tensor

from interp.encoding.prompts import Positions
from interp.tracing.attention_plan import plan_attention, sees
from interp.tracing.kernels import Scoring, gives_totals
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
from interp.tracing.tree_attention import TreeAttention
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
        self.new = np.arange(branches[0].new[0], branches[-1].new[-1] + 1)
        self.after = Memory(keep, is_complete=False)
        """Filled in as the pass goes through the layers."""
        self._before = before
        self._nodes = np.concatenate([before.nodes, self.new])
        self._keeps_the_same = np.array_equal(keep, before.nodes)
        self._forks = forks
        self._horizons = horizons
        # Layers are alike, so what follows is worked out once for each device that they are on.
        self._attentions: dict[tuple[torch.device, int | None], TreeAttention] = {}
        self._recurrences: dict[torch.device, TreeRecurrence] = {}
        self._kept_rows: dict[torch.device, Int64[Tensor, " node"]] = {}

    def attend(self, layer: int, q: Heads, k: Heads, v: Heads, scoring: Scoring) -> Heads:
        k, v = self.all_keys(layer, k, v)
        if len(self.after.nodes):
            self.after.kv_cache[layer] = self._kept(layer, k, v)
            self.after.announce()
        return self._attention(q.device, scoring.window)(q, k, v, scoring)

    def all_keys(self, layer: int, k: Heads, v: Heads) -> KeysAndValues:
        if not len(self._before.nodes):
            return KeysAndValues(k, v)
        self._before.wait_for(layer)
        past = self._before.kv_cache[layer]
        return KeysAndValues(torch.cat([past.keys, k]), torch.cat([past.values, v]))

    def key_positions(self, rows: Int64[np.ndarray, " row"], window: int | None) -> KeyPositions:
        first_rows = np.array([branch.new[0] for branch in self.branches]) - self.new[0]
        branch_of_row = first_rows.searchsorted(rows, side="right") - 1
        numbers = np.unique(branch_of_row)
        nodes = np.unique(np.concatenate([self.branches[number].path for number in numbers]))
        positions = np.full((len(rows), len(nodes)), UNSEEN)
        for number in numbers:
            branch = self.branches[number]
            chosen = np.flatnonzero(branch_of_row == number)
            queries = rows[chosen] - first_rows[number] + branch.start
            in_line = np.arange(len(branch.path))
            last_seen = self._horizons.get(branch.index, in_line)[queries]
            visible = sees(queries, last_seen, in_line, window)
            keys = nodes.searchsorted(branch.path)
            positions[chosen[:, None], keys] = np.where(visible, in_line, UNSEEN)
        return KeyPositions(self._nodes.searchsorted(nodes), positions)

    def recur(
        self, layer: int, x: Float[Tensor, "token d_in"], step: Recurrence
    ) -> Float[Tensor, "token ..."]:
        if x.device not in self._recurrences:
            self._recurrences[x.device] = TreeRecurrence(self.branches, self._forks, x.device)
        if len(self._before.nodes):
            self._before.wait_for(layer)
        states = dict(self._before.states.get(layer, {}))
        output = self._recurrences[x.device](x, step, states)
        kept = set(self.after.nodes.tolist())
        self.after.states[layer] = {node: state for node, state in states.items() if node in kept}
        self.after.announce()
        return output

    def _attention(self, device: torch.device, window: int | None) -> TreeAttention:
        if (device, window) not in self._attentions:
            with_trunks = gives_totals(device)
            plan = plan_attention(self.branches, self._horizons, window, with_trunks=with_trunks)
            self._attentions[device, window] = TreeAttention(plan, self.new, self._nodes, device)
        return self._attentions[device, window]

    def _kept(self, layer: int, k: Heads, v: Heads) -> KeysAndValues:
        if self._keeps_the_same:
            return self._before.kv_cache[layer]
        if k.device not in self._kept_rows:
            rows = self._nodes.searchsorted(self.after.nodes)
            self._kept_rows[k.device] = on_device(rows, k.device)
        return KeysAndValues(*(x.index_select(0, self._kept_rows[k.device]) for x in (k, v)))
