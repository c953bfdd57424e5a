"""The plain path's optimisation: each distinct prefix runs once, and nothing is padded."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from interp.layers import Tap
from interp.tracing import packing
from interp.tracing.activations import Activations, Finished, concatenated
from interp.tracing.engine import Engine
from interp.tracing.mixers import Memory
from interp.tracing.packing import Stretch
from interp.tracing.plan import Branch, Nodes, plan
from interp.tracing.requests import Request, horizon, token_keys
from interp.tracing.tree import Tree
from interp.tracing.vision import Tower
from interp.tracing.visit import Visit

_FORK_TOKENS = 16
"""What it costs a recurrent model to stop and keep its state at a fork, in tokens."""


@dataclass
class KeptState:
    """Given to a run, it receives the state of every token, for tokens that will follow."""

    memory: Memory = field(default_factory=Memory)
    paths: dict[int, Nodes] = field(default_factory=dict)
    """The nodes of each request's tokens."""


@dataclass(frozen=True)
class _NodeRows:
    """The rows that were read at some nodes of the tree."""

    nodes: Nodes
    """In ascending order."""
    rows: Activations

    def followed_by(self, later: "_NodeRows") -> "_NodeRows":
        if not len(self.nodes):
            return later
        nodes = np.concatenate([self.nodes, later.nodes])
        return _NodeRows(nodes, concatenated([self.rows, later.rows]))

    def at(self, nodes: Nodes) -> Activations:
        if np.array_equal(nodes, self.nodes):
            return self.rows
        device = next(iter(self.rows.values())).device
        index = torch.from_numpy(self.nodes.searchsorted(nodes)).to(device)
        return {tap: rows.index_select(0, index) for tap, rows in self.rows.items()}

    def among(self, nodes: Nodes) -> "_NodeRows":
        kept = self.nodes[np.isin(self.nodes, nodes)]
        return _NodeRows(kept, self.at(kept) if len(kept) else {})


class TreeRun:
    """The passes of one plan. `warm` holds the tokens that have run already."""

    def __init__(
        self,
        engine: Engine,
        tower: Tower | None,
        requests: Sequence[Request],
        taps: Sequence[Tap],
        *,
        start: int,
        max_tokens: int,
        warm: Memory,
        kept: KeptState | None,
    ) -> None:
        architecture = engine.architecture
        self._engine = engine
        self._tower = tower if start < architecture.n_image_blocks else None
        self._requests = requests
        self._taps = taps
        self._start = start
        self._max_tokens = max_tokens
        self._warm = warm
        self._kept = kept
        self._passes = plan(
            [token_keys(architecture, request) for request in requests],
            budget=max_tokens,
            fork_cost=_FORK_TOKENS if architecture.is_recurrent else 0,
            known=[warm.nodes if r.known is None else r.known for r in requests],
            n_warm=len(warm.nodes),
        )
        branches = [branch for branches in self._passes for branch in branches]
        self._wanted = np.unique(self._read_nodes(branches))
        self._forks = {branch.parent for branch in branches if branch.start and len(branch.new)}
        if kept:
            self._forks |= {int(branch.path[-1]) for branch in branches}

    def __iter__(self) -> Iterator[Finished]:
        memory = self._warm
        # Rows of a shared prefix are held for as long as later sequences descend from it.
        held = _NodeRows(np.empty(0, np.int64), {})
        for index, branches in enumerate(self._passes):
            self._prefetch_images(index)
            tree = self._tree(index, memory)
            held = held.followed_by(self._run_pass(tree))
            memory = tree.after
            if self._kept:
                self._kept.memory = memory
                self._kept.paths.update({branch.index: branch.path for branch in branches})
            for group in self._output_groups(branches):
                indices = [branch.index for branch in group]
                yield Finished(indices, held.at(self._read_nodes(group)))
            held = held.among(memory.nodes)

    def _tree(self, index: int, before: Memory) -> Tree:
        running = [branch for branch in self._passes[index] if len(branch.new)]
        horizons = {}
        for branch in running:
            last_seen = horizon(self._engine.architecture, self._requests[branch.index].prompt)
            if last_seen is not None:
                horizons[branch.index] = last_seen
        if self._kept:
            keep = np.arange(running[-1].new[-1] + 1)
        elif index + 1 < len(self._passes):
            following = self._passes[index + 1][0]
            keep = np.union1d(self._warm.nodes, following.path[: following.start])
        else:
            keep = np.empty(0, np.int64)
        return Tree(running, before, keep=keep, forks=self._forks, horizons=horizons)

    def _run_pass(self, tree: Tree) -> _NodeRows:
        engine = self._engine
        stretches = self._stretches(tree.branches)
        first, stop = self._wanted.searchsorted([tree.new[0], tree.new[-1] + 1])
        nodes = self._wanted[first:stop]
        visit = Visit(
            n_tokens=len(tree.new),
            taps=self._taps,
            rows=torch.from_numpy(nodes - tree.new[0]).to(engine.twin.device),
            edits=packing.pass_edits(stretches),
        )
        if self._start:
            visit = replace(visit, start=self._start, resume=packing.resumed_stream(stretches))
        inputs = packing.decoder_inputs(engine, self._tower, stretches)
        return _NodeRows(nodes, engine.trace(engine.decoder, {**inputs, "mixer": tree}, visit))

    def _stretches(self, branches: Sequence[Branch]) -> list[Stretch]:
        running = [branch for branch in branches if len(branch.new)]
        first_node = running[0].new[0]
        return [
            Stretch(self._requests[b.index], b.start, len(b.path), int(b.new[0] - first_node))
            for b in running
        ]

    def _prefetch_images(self, index: int) -> None:
        """Those of this pass and the next."""
        if self._tower and self._engine.architecture.sees:
            for branches in self._passes[index : index + 2]:
                self._tower.prefetch(packing.needed_pictures(self._stretches(branches)))

    def _read_nodes(self, branches: Sequence[Branch]) -> Nodes:
        """The nodes of the wanted rows, sequence after sequence."""
        return np.concatenate([b.path[self._requests[b.index].positions] for b in branches])

    def _output_groups(self, branches: Sequence[Branch]) -> Iterator[list[Branch]]:
        """Each sequence gets its own copy of a shared prefix's rows, so few may leave at once."""
        group: list[Branch] = []
        n_rows = 0
        for branch in branches:
            n_own_rows = len(self._requests[branch.index].positions)
            if group and n_rows + n_own_rows > self._max_tokens:
                yield group
                group = []
                n_rows = 0
            group.append(branch)
            n_rows += n_own_rows
        yield group
