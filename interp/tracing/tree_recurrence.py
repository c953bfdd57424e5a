"""A recurrence on a stretch of the prefix tree: each line runs from the state where it forks."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int64
from torch import Tensor

from interp.tracing.mixers import Recurrence, State, on_device, padded, size_class, stacked
from interp.tracing.plan import ROOT, Branch, Nodes


@dataclass(frozen=True)
class _Line:
    """Nodes with no fork between them."""

    parent: int
    nodes: Nodes
    depth: int
    """A line can run once those of lesser depth have. Lines from the root have depth 0."""


@dataclass(frozen=True)
class _Batch:
    """Lines of one depth and of like length."""

    lines: list[_Line]
    rows: Int64[Tensor, "line token"]
    lengths: Int64[Tensor, " line"]


class TreeRecurrence:
    def __init__(self, branches: Sequence[Branch], forks: set[int], device: torch.device) -> None:
        self._forks = forks
        alike: dict[tuple[int, int], list[_Line]] = defaultdict(list)
        for line in _lines(branches, forks):
            alike[line.depth, size_class(len(line.nodes))].append(line)
        first_node = branches[0].new[0]
        self._batches: list[_Batch] = []
        for key in sorted(alike):
            lines = alike[key]
            rows = padded([line.nodes for line in lines]) - first_node
            lengths = np.array([len(line.nodes) for line in lines])
            self._batches.append(_Batch(lines, on_device(rows, device), on_device(lengths, device)))
        as_run = np.concatenate([line.nodes for batch in self._batches for line in batch.lines])
        self._output_rows = on_device(as_run.argsort(), device)

    def __call__(
        self, x: Float[Tensor, "token d_in"], step: Recurrence, states: dict[int, State]
    ) -> Float[Tensor, "token ..."]:
        """`states` has those after earlier forks, and gains those after the forks of this pass."""
        outputs = []
        for batch in self._batches:
            from_root = batch.lines[0].parent == ROOT
            before = None if from_root else stacked([states[line.parent] for line in batch.lines])
            output, after = step(x[batch.rows], batch.lengths, before)
            for row, line in enumerate(batch.lines):
                outputs.append(output[row, : len(line.nodes)])
                last = int(line.nodes[-1])
                if last in self._forks:
                    states[last] = tuple(part[row].clone() for part in after)
        return torch.cat(outputs)[self._output_rows]


def _lines(branches: Sequence[Branch], forks: set[int]) -> Iterator[_Line]:
    depth_after = {ROOT: 0}
    for branch in branches:
        parent = branch.parent
        cuts = [n for n, node in enumerate(branch.new[:-1].tolist(), 1) if node in forks]
        for nodes in np.split(branch.new, cuts):
            depth = depth_after.get(parent, 1)  # a parent from an earlier pass is ready at once
            yield _Line(parent, nodes, depth)
            parent = int(nodes[-1])
            depth_after[parent] = depth + 1
