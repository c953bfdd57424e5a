"""Softmax attention on a stretch of the prefix tree: a few padded batches, and their trunks."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from jaxtyping import Bool, Int64
from torch import Tensor

from interp.tracing.attention_plan import AttentionPlan, Group
from interp.tracing.kernels import Attended, Scoring, attention
from interp.tracing.mixers import Heads, Rows, on_device, padded, rows_at, size_class, taken
from interp.tracing.plan import Nodes

_MAX_BATCH_KEYS = 2**14


@dataclass(frozen=True)
class _Batch:
    """Groups of like size, as rows of the pass's queries and of its keys, group after group."""

    n_groups: int
    queries: Rows
    keys: Rows
    mask: Bool[Tensor, "group 1 query key"] | None
    output_rows: Int64[Tensor, " group*query"]
    """Outputs that are not used go to one row more than the pass has."""


class TreeAttention:
    def __init__(
        self, plan: AttentionPlan, query_nodes: Nodes, key_nodes: Nodes, device: torch.device
    ) -> None:
        self._query_nodes = query_nodes
        self._key_nodes = key_nodes
        self._device = device
        first = int(query_nodes[0])
        self._trunks = [
            (slice(trunk.queries.start - first, trunk.queries.stop - first), self._keys(trunk.keys))
            for trunk in plan.trunks
        ]
        alike: dict[tuple[bool, int, int], list[Group]] = defaultdict(list)
        for group in plan.groups:
            sizes = size_class(len(group.queries)), size_class(len(group.keys))
            alike[group.visible is None, *sizes].append(group)
        self._batches: list[_Batch] = []
        for groups in alike.values():
            n_at_once = max(_MAX_BATCH_KEYS // len(groups[0].keys), 1)
            for start in range(0, len(groups), n_at_once):
                self._batches.append(self._batch(groups[start : start + n_at_once]))

    def __call__(self, q: Heads, k: Heads, v: Heads, scoring: Scoring) -> Heads:
        output = q.new_empty(len(q) + 1, q.shape[1], v.shape[2])
        log_totals = q.new_empty(output.shape[:2], dtype=torch.float32)
        for batch in self._batches:
            attended = _attend(
                taken(q, batch.queries),
                taken(k, batch.keys),
                taken(v, batch.keys),
                batch.n_groups,
                mask=batch.mask,
                scoring=scoring,
                causal=batch.mask is None,
            )
            output.index_copy_(0, batch.output_rows, attended.output)
            if self._trunks:
                log_totals.index_copy_(0, batch.output_rows, attended.log_total.float())
        without_sinks = replace(scoring, sinks=None)  # the groups have counted them
        for rows, keys in self._trunks:
            inputs = q[rows], taken(k, keys), taken(v, keys)
            trunk = _attend(*inputs, 1, mask=None, scoring=without_sinks, causal=False)
            # Of a softmax over both sets of keys, this share goes to the trunk's.
            share = (trunk.log_total - log_totals[rows]).sigmoid_()
            output[rows].lerp_(trunk.output, share[..., None].to(output.dtype))
        return output[:-1]

    def _keys(self, nodes: Nodes) -> Rows:
        return rows_at(self._key_nodes.searchsorted(nodes), self._device)

    def _batch(self, groups: Sequence[Group]) -> _Batch:
        queries = padded([group.queries for group in groups]) - self._query_nodes[0]
        keys = padded([group.keys for group in groups])
        own = np.array([(group.n_repeated, len(group.queries)) for group in groups])
        places = np.arange(queries.shape[1])
        is_own = (places >= own[:, :1]) & (places < own[:, 1:])
        output_rows = np.where(is_own, queries, len(self._query_nodes))
        mask = None
        if groups[0].visible is not None:
            visible = np.zeros((len(groups), queries.shape[1], keys.shape[1]), bool)
            for line, group in zip(visible, groups, strict=True):
                line[: len(group.queries), : len(group.keys)] = group.visible
            visible[~is_own, 0] = True  # a padding query that saw nothing would be NaN
            mask = on_device(visible[:, None], self._device)
        return _Batch(
            len(groups),
            # A repeated query may lie before the pass. Any row will do, as its output is not used.
            rows_at(queries.ravel().clip(min=0), self._device),
            self._keys(keys.ravel()),
            mask,
            on_device(output_rows.ravel(), self._device),
        )


def _attend(
    q: Heads,
    k: Heads,
    v: Heads,
    n_groups: int,
    *,
    mask: Bool[Tensor, "group 1 query key"] | None,
    scoring: Scoring,
    causal: bool,
) -> Attended:
    """On groups that lie end to end, and with tokens first."""

    def by_group(x: Heads) -> Tensor:
        return x.unflatten(0, (n_groups, -1)).transpose(1, 2)

    attended = attention(*map(by_group, (q, k, v)), mask=mask, scoring=scoring, causal=causal)
    return Attended(*(x.transpose(1, 2).flatten(0, 1) for x in attended))
