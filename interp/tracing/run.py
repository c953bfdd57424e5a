"""Carrying out the plan: requests in, their rows out, a pass at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from interp.encoding.prompts import Encoder
from interp.errors import OUT_OF_MEMORY, InputError
from interp.layers import Tap
from interp.tracing import packing
from interp.tracing.engine import Visit, engine_of
from interp.tracing.plan import Branch, plan
from interp.tracing.requests import Request, horizon, token_keys
from interp.tracing.tree import Memory, Tree
from interp.tracing.unshared import run_unshared
from interp.tracing.vision import Tower

Finished = tuple[list[int], Tensor]
"""Which requests a pass finished, and their rows end to end as [tap, row, d], on the device."""
_CPU_TOKENS = 1024
_GPU_TOKENS = 8192
_FORK_TOKENS = 16


@dataclass
class Kept:
    """Asks a run to keep all of its state, for tokens that will follow."""

    memory: Memory = field(default_factory=Memory)
    paths: dict[int, np.ndarray] = field(default_factory=dict)


class Runner:
    def __init__(self, encoder: Encoder) -> None:
        self.encoder, self.model = encoder, encoder.model
        self.engine = engine_of(self.model)
        # glibc keeps freed blocks up to the largest that it has seen freed, at most 32 MB. Without
        # this, every activation of every block is mapped, zeroed and unmapped anew.
        torch.empty(31 * 2**20, dtype=torch.uint8)
        self.tower = Tower(self.engine, encoder)
        self.budget = _CPU_TOKENS if self.model.device.type == "cpu" else _GPU_TOKENS
        recurrent = "linear_attention" in (getattr(self.model.text_config, "layer_types", ()) or ())
        self._fork_cost = _FORK_TOKENS if recurrent else 0

    def read(self, requests: Sequence[Request], taps: Sequence[Tap], **how: Any) -> list[Tensor]:
        """Each request's rows as [tap, row, d], in the order asked."""
        found: dict[int, Tensor] = {}
        for done, rows in self.run(requests, taps, **how):
            parts = rows.split([len(requests[index].rows) for index in done], dim=1)
            found.update(zip(done, parts, strict=True))
        return [found[index] for index in range(len(requests))]

    def run(
        self,
        requests: Sequence[Request],
        taps: Sequence[Tap],
        *,
        start: int = 0,
        warm: Memory | None = None,
        kept: Kept | None = None,
    ) -> Iterator[Finished]:
        """Yield rows as they are finished. A pass that runs out of memory is split and retried.

        With `start`, earlier blocks are skipped and each request resumes from its own stream.
        `warm` holds a prefix that all the requests begin with, and want no rows of.
        """
        left = list(range(len(requests)))
        while left:
            now, finished = [requests[index] for index in left], set()
            if self.engine.branches:
                passes = self._run_tree(now, taps, start, warm or Memory(), kept)
            else:
                passes = run_unshared(self.encoder, self.engine, now, taps, self.budget)
            try:
                for done, rows in passes:
                    finished.update(done)
                    yield [left[index] for index in done], rows
            except torch.OutOfMemoryError:
                if self.budget == 1 and self.tower.n_at_once == 1:
                    raise InputError(OUT_OF_MEMORY) from None
                self.budget = max(self.budget // 2, 1)
                self.tower.n_at_once = max(self.tower.n_at_once // 2, 1)
                if kept:
                    raise
            left = [index for at, index in enumerate(left) if at not in finished]

    def _run_tree(
        self,
        requests: Sequence[Request],
        taps: Sequence[Tap],
        start: int,
        memory: Memory,
        kept: Kept | None,
    ) -> Iterator[Finished]:
        model, engine, device = self.model, self.engine, self.model.device
        keys = [token_keys(model, request) for request in requests]
        passes = plan(keys, budget=self.budget, fork_cost=self._fork_cost, n_warm=len(memory.nodes))
        every = [branch for branches in passes for branch in branches]
        forks = {int(b.path[b.start - 1]) for b in every if b.start and len(b.new)}
        forks |= {int(branch.path[-1]) for branch in every} if kept else set()
        wanted = np.unique(np.concatenate([b.path[requests[b.index].rows] for b in every]))
        works = [[(requests[b.index], b) for b in branches if len(b.new)] for branches in passes]
        # Image features enter at layer 0, and in some families again after the first few blocks.
        deep = getattr(getattr(model.config, "vision_config", None), "deepstack_visual_indexes", ())
        tower = self.tower if start < max(len(deep), 1) else None
        held_nodes, held = wanted[:0], None
        for number, (branches, work) in enumerate(zip(passes, works, strict=True)):
            for soon in works[number : number + 2] if tower else ():
                self.tower.prefetch(picture for picture, *_ in packing.needed_views(soon))
            first, last = int(work[0][1].new[0]), int(work[-1][1].new[-1])
            keep = np.arange(last + 1) if kept else _needed_next(passes, number)
            ahead = {b.index: h for r, b in work if (h := horizon(model, r.prompt)) is not None}
            tree = Tree(branches, memory, keep=keep, forks=forks, horizons=ahead)
            own = wanted[wanted.searchsorted(first) : wanted.searchsorted(last, "right")]
            visit = Visit(
                taps, torch.from_numpy(own - first).to(device), packing.changes(work, first)
            )
            if start:
                visit.start, visit.resume = start, packing.resumed(work)
            inputs = packing.decoder_inputs(model, engine, tower, work, first)
            rows = engine.trace(engine.decoder, {**inputs, "mixer": tree}, visit)
            # Rows of a shared prefix are held for as long as later sequences descend from it.
            nodes = np.concatenate([held_nodes, own])
            rows = torch.cat([held, rows], dim=1) if held is not None and len(held_nodes) else rows
            memory, still = tree.after, np.isin(nodes, keep)
            held_nodes, held = nodes[still], rows[:, np.flatnonzero(still)]
            if kept:
                kept.memory = memory
                kept.paths.update({branch.index: branch.path for branch in branches})
            for part in _within_budget(branches, requests, self.budget):
                asked = np.concatenate([b.path[requests[b.index].rows] for b in part])
                out = rows if np.array_equal(asked, nodes) else rows[:, nodes.searchsorted(asked)]
                yield [branch.index for branch in part], out


def _within_budget(
    branches: list[Branch], requests: Sequence[Request], budget: int
) -> list[list[Branch]]:
    """Each sequence gets its own copy of a shared prefix's rows, so few may leave at once."""
    part = (np.cumsum([len(requests[branch.index].rows) for branch in branches]) - 1) // budget
    return [[branches[n] for n in np.flatnonzero(part == own)] for own in np.unique(part)]


def _needed_next(passes: list[list[Branch]], number: int) -> np.ndarray:
    following = passes[number + 1][0] if number + 1 < len(passes) else None
    return following.path[: following.start] if following else np.empty(0, np.int64)
