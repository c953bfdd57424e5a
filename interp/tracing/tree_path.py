"""The plain path's optimisation: each distinct prefix runs once, and nothing is padded."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from math import ceil

import numpy as np

from interp.layers import Tap
from interp.tracing import packing
from interp.tracing.activations import Finished, NodeRows
from interp.tracing.engine import Engine
from interp.tracing.lanes import Lanes
from interp.tracing.mixers import Memory, on_device
from interp.tracing.packing import Stretch
from interp.tracing.plan import Branch, Keys, Nodes, n_common, n_new_tokens, plan, staggered
from interp.tracing.relay import Prefix, Relay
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
class _Pass:
    branches: list[Branch]
    tree: Tree
    inputs: dict[str, object]
    visit: Visit
    read_nodes: Nodes


@dataclass(frozen=True)
class _Traced:
    branches: list[Branch]
    rows: NodeRows
    after: Memory


@dataclass(frozen=True)
class _HandedOn:
    """The prefix that a relay takes to the next run."""

    keys: Keys
    nodes: Nodes
    forks: set[int]
    """Where upcoming requests leave it."""


class TreeRun:
    """The passes of one plan. `warm` holds the tokens that have run already, or else `relay`."""

    def __init__(
        self,
        engine: Engine,
        requests: Sequence[Request],
        taps: Sequence[Tap],
        *,
        max_tokens: int,
        lanes: Lanes,
        tower: Tower | None = None,
        start: int = 0,
        warm: Memory | None = None,
        kept: KeptState | None = None,
        relay: Relay | None = None,
    ) -> None:
        architecture = engine.architecture
        self._engine = engine
        self._lanes = lanes
        self._tower = tower if start < architecture.n_image_blocks else None
        self._requests = requests
        self._taps = taps
        self._start = start
        self._max_tokens = max_tokens
        self._kept = kept
        self._relay = relay or Relay()
        prefix = self._relay.prefix
        self._warm = warm or prefix.memory
        keys = [token_keys(architecture, request) for request in requests]
        if warm:
            known = [warm.nodes if r.known is None else r.known for r in requests]
        else:
            known = [
                prefix.known_nodes(k, r.positions) for k, r in zip(keys, requests, strict=True)
            ]
        passes = plan(
            keys,
            budget=max_tokens,
            fork_cost=_FORK_TOKENS if architecture.is_recurrent else 0,
            known=known,
            n_warm=int(self._warm.nodes.max(initial=-1)) + 1,
        )
        self._stages = list(self._in_stages(passes))
        self._passes = [branches for stage in self._stages for branches in stage]
        branches = [branch for branches in self._passes for branch in branches]
        whole = [branch for branch in branches if not branch.n_later]
        self._wanted = np.unique(self._read_nodes(whole))
        self._handed_on = self._to_hand_on(keys, whole)
        self._forks: set[int] = set()
        if architecture.is_recurrent:
            self._forks = {branch.parent for branch in branches if branch.start and len(branch.new)}
            self._forks |= self._handed_on.forks
            if kept:
                self._forks |= {int(branch.path[-1]) for branch in branches}

    def __iter__(self) -> Iterator[Finished]:
        # Rows of a shared prefix are held for as long as later sequences descend from it.
        held = self._relay.prefix.rows
        for traced in self._traced_passes():
            held = held.followed_by(traced.rows)
            memory = traced.after
            whole = [branch for branch in traced.branches if not branch.n_later]
            if self._kept:
                self._kept.memory = memory
                self._kept.paths.update({branch.index: branch.path for branch in whole})
            for group in self._output_groups(whole):
                indices = [branch.index for branch in group]
                yield Finished(indices, held.at(self._read_nodes(group)))
            held = held.among(memory.nodes)
        nodes = self._handed_on.nodes
        self._relay.prefix = Prefix()
        if len(nodes):
            self._relay.prefix = Prefix(
                self._handed_on.keys, memory.among(nodes), held.among(nodes)
            )

    def _in_stages(self, passes: list[list[Branch]]) -> Iterator[list[list[Branch]]]:
        """The passes of a stage may run side by side. One that is over the budget runs alone."""
        n_lanes = self._lanes.n_lanes
        for is_long, run in groupby(passes, lambda p: n_new_tokens(p) > self._max_tokens):
            stage = list(run)
            if is_long or n_lanes == 1 or len(stage) == 1:
                yield from ([branches] for branches in stage)
            else:
                yield staggered(stage, ceil((len(stage) + 1) / n_lanes) * n_lanes)

    def _to_hand_on(self, keys: Sequence[Keys], branches: Sequence[Branch]) -> _HandedOn:
        upcoming = [token_keys(self._engine.architecture, r) for r in self._relay.upcoming]
        if not upcoming:
            return _HandedOn(keys[0][:0], branches[0].path[:0], set())
        nearest = max(branches, key=lambda branch: n_common(keys[branch.index], upcoming[0]))
        depths = [n_common(keys[nearest.index], later) for later in upcoming]
        forks = {int(nearest.path[depth - 1]) for depth in depths if depth}
        return _HandedOn(keys[nearest.index][: max(depths)], nearest.path[: max(depths)], forks)

    def _traced_passes(self) -> Iterator[_Traced]:
        prepared = self._prepared_passes()
        for stage in self._stages:
            yield from self._lanes.map(_trace, prepared, len(stage))

    def _prepared_passes(self) -> Iterator[_Pass]:
        memory = self._warm
        for index, branches in enumerate(self._passes):
            self._prefetch_images(index)
            tree = self._tree(index, memory)
            memory = tree.after
            yield self._prepared(branches, tree)

    def _tree(self, index: int, before: Memory) -> Tree:
        running = [branch for branch in self._passes[index] if len(branch.path) > branch.start]
        horizons = {}
        for branch in running:
            last_seen = horizon(self._engine.architecture, self._requests[branch.index].prompt)
            if last_seen is not None:
                horizons[branch.index] = last_seen
        last_node = running[-1].path[-1]
        keep = self._handed_on.nodes[self._handed_on.nodes <= last_node]
        if self._kept:
            keep = np.arange(last_node + 1)
        elif index + 1 < len(self._passes):
            following = self._passes[index + 1][0]
            needed = [keep, self._warm.nodes, following.path[: following.start]]
            keep = np.unique(np.concatenate(needed))
        return Tree(running, before, keep=keep, forks=self._forks, horizons=horizons)

    def _prepared(self, branches: list[Branch], tree: Tree) -> _Pass:
        stretches = self._stretches(tree.branches)
        first, stop = self._wanted.searchsorted([tree.new[0], tree.new[-1] + 1])
        nodes = self._wanted[first:stop]
        visit = Visit(
            n_tokens=len(tree.new),
            taps=self._taps,
            rows=on_device(nodes - tree.new[0], self._engine.twin.device),
            edits=packing.pass_edits(stretches),
        )
        if self._start:
            visit = replace(visit, start=self._start, resume=packing.resumed_stream(stretches))
        inputs = packing.decoder_inputs(self._engine, self._tower, stretches)
        return _Pass(branches, tree, inputs, visit, nodes)

    def _stretches(self, branches: Sequence[Branch]) -> list[Stretch]:
        stretches = []
        offset = 0
        for branch in branches:
            stop = len(branch.path)
            if stop > branch.start:
                request = self._requests[branch.index]
                stretches.append(Stretch(request, branch.start, stop, offset, branch.n_later))
                offset += stop - branch.start
        return stretches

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
            if group and n_rows + n_own_rows > 2 * self._max_tokens:
                yield group
                group = []
                n_rows = 0
            group.append(branch)
            n_rows += n_own_rows
        if group:
            yield group


def _trace(engine: Engine, prepared: _Pass) -> _Traced:
    tree = prepared.tree
    try:
        rows = engine.trace(engine.decoder, {**prepared.inputs, "mixer": tree}, prepared.visit)
    finally:
        tree.after.announce(is_complete=True)  # after an error too, or the next would wait forever
    return _Traced(prepared.branches, NodeRows(prepared.read_nodes, rows), tree.after)
