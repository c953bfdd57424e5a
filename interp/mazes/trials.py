"""Scoring policies on held-out states and in episodes, for both early-exit protocols."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import TypedDict

import numpy as np
from jaxtyping import Bool

from interp.cache.reading import Cache
from interp.examples import Example
from interp.inference.predicting import Predictor
from interp.layers import Layer
from interp.mazes.actions import CLASSES, MAX_ACTIONS, Episode, Policy, optimal_actions, play, step
from interp.mazes.task.maze import Maze
from interp.models.model import Model
from interp.probing.gating import EarlyExit, readouts
from interp.probing.heads import Head
from interp.text import Json
from probes import Gate, Readouts
from probes.gate import fixed_depth

_N_TIMED = 32
_BATCH_SIZE = 200


class Trace(TypedDict):
    """How a gate came to one action: a row of a `Predictor`'s table."""

    id: str
    prediction: str
    confidence: float
    layer: Layer
    blocks: list[int]
    """Those that really ran."""


@dataclass
class LivePolicy:
    """A gate as a policy, which keeps the trace of every action that it gives."""

    predictor: Predictor
    make_example: Callable[[Maze], Example]
    traces: list[Trace] = field(default_factory=list)

    def __call__(self, states: list[Maze]) -> list[str]:
        # Two episodes can be in the same state, and ids must differ.
        examples = [
            replace(example, id=f"{example.id}#{number}")
            for number, example in enumerate(map(self.make_example, states))
        ]
        predictions = self.predictor(examples)
        self.traces += predictions.to_dict("records")
        return list(predictions["prediction"])


@dataclass(frozen=True)
class Task:
    """What every policy is tried on."""

    states: Sequence[Maze]
    """Held-out states, each to be given one action."""
    episodes: Sequence[Maze]
    """Mazes to be played from their start."""


@dataclass(frozen=True)
class Counts:
    """A policy's entry in result.json."""

    states: int
    optimal: int
    """States that it gave an optimal action."""
    legal: int
    episodes: int
    goals: int
    """Episodes in which it reached the goal."""
    actions: int
    """In all episodes together."""


@dataclass(frozen=True)
class Details:
    legal_actions: int
    """In all episodes together."""
    detours: int
    """In the episodes that reached the goal: actions beyond those of a shortest path."""
    mean_ms: float
    median_ms: float


@dataclass(frozen=True)
class Trial:
    """How one policy did."""

    states: Sequence[Maze]
    actions: list[str]
    milliseconds: list[float]
    """For each action that was asked for alone."""
    episodes: list[Episode]
    traces: list[Trace]
    """For a live policy: those of the states, then those of the episodes."""

    @property
    def optimal(self) -> Bool[np.ndarray, " state"]:
        pairs = zip(self.states, self.actions, strict=True)
        return np.array([action in optimal_actions(state) for state, action in pairs])

    @property
    def counts(self) -> Counts:
        pairs = zip(self.states, self.actions, strict=True)
        return Counts(
            states=len(self.states),
            optimal=int(self.optimal.sum()),
            legal=sum(step(state, action) != state for state, action in pairs),
            episodes=len(self.episodes),
            goals=sum(episode.reached for episode in self.episodes),
            actions=sum(len(episode.actions) for episode in self.episodes),
        )

    @property
    def details(self) -> Details:
        return Details(
            legal_actions=sum(episode.n_legal for episode in self.episodes),
            detours=sum(len(e.actions) - len(e.maze.solution) for e in self.episodes if e.reached),
            mean_ms=float(np.mean(self.milliseconds)),
            median_ms=float(np.median(self.milliseconds)),
        )

    @property
    def state_traces(self) -> list[Trace]:
        return self.traces[: len(self.states)]

    @property
    def episode_traces(self) -> list[Trace]:
        return self.traces[len(self.states) :]

    @property
    def episode_depths(self) -> list[list[int]]:
        """For a live policy: the blocks that ran for each action of each episode."""
        depths: list[list[int]] = [[] for _ in self.episodes]
        traces = iter(self.episode_traces)
        # Episodes are played side by side, so the traces come turn by turn.
        for turn in range(MAX_ACTIONS if self.traces else 0):
            for episode, of_episode in zip(self.episodes, depths, strict=True):
                if turn < len(episode.actions):
                    of_episode.append(len(next(traces)["blocks"]))
        return depths


def try_policy(policy: Policy, task: Task) -> Trial:
    """The first few states are given one at a time, and timed. The rest come in batches."""
    actions: list[str] = []
    milliseconds = []
    for state in task.states[:_N_TIMED]:
        began = time.perf_counter()
        actions += policy([state])
        milliseconds.append(1000 * (time.perf_counter() - began))
    for start in range(_N_TIMED, len(task.states), _BATCH_SIZE):
        actions += policy(list(task.states[start : start + _BATCH_SIZE]))
    episodes = play(policy, task.episodes)
    traces = policy.traces if isinstance(policy, LivePolicy) else []
    return Trial(task.states, actions, milliseconds, episodes, traces)


def head_policy(model: Model, head: Head, make_example: Callable[[Maze], Example]) -> Policy:
    """One head always answers."""
    return LivePolicy(Predictor(model, EarlyExit([head], Gate())), make_example)


@dataclass(frozen=True)
class Depths:
    exits: dict[int, int]
    """The number of actions that were given after each number of blocks."""
    skipped: float
    """The share of blocks that did not run."""


@dataclass(frozen=True)
class GateReport:
    """How a gate compares with full depth. The fields are keys of result.json."""

    gate: dict[str, Json]
    """Its settings, and the layer of its earliest head."""
    fixed_depth: dict[str, int]
    """By layer: the states on which that layer's head alone is optimal."""
    head_parameters: int
    early: dict[str, Depths]
    """On "states" and on "episodes"."""
    errors_added: int
    errors_corrected: int
    live_equals_cached: dict[str, int]
    """For "full" and "early": the states with the same exit and action as the cache gives."""


def try_gates(
    model: Model,
    policy: EarlyExit,
    make_example: Callable[[Maze], Example],
    test: Cache,
    task: Task,
) -> tuple[dict[str, Trial], GateReport]:
    """The live trials "full" and "early", each answer checked against the cache `test`."""
    heads = policy.heads
    cached = readouts(heads, test)
    trials = {}
    n_same = {}
    for name, gate in (("full", Gate()), ("early", policy.gate)):
        predictor = Predictor(model, replace(policy, gate=gate))
        trials[name] = try_policy(LivePolicy(predictor, make_example), task)
        n_same[name] = _check_against_cache(trials[name].state_traces, cached, gate)

    full = trials["full"]
    early = trials["early"]
    layers = [str(head.layer) for head in heads]
    report = GateReport(
        gate=asdict(policy.gate) | {"earliest_layer": heads[policy.gate.earliest].layer},
        fixed_depth=dict(zip(layers, n_right_by_head(cached), strict=True)),
        head_parameters=heads[0].weight.numel() + len(heads[0].bias),
        early={
            "states": _depths(early.state_traces, model.n_layers),
            "episodes": _depths(early.episode_traces, model.n_layers),
        },
        errors_added=int((full.optimal & ~early.optimal).sum()),
        errors_corrected=int((early.optimal & ~full.optimal).sum()),
        live_equals_cached=n_same,
    )
    return trials, report


def n_right_by_head(rows: Readouts) -> list[int]:
    """How many rows each head gets right when every row exits there."""
    return [int(rows.right(fixed_depth(head)).sum()) for head in range(len(rows.depths))]


def _check_against_cache(traces: Sequence[Trace], cached: Readouts, gate: Gate) -> int:
    """The number of live answers with the cache's exit and action. A real mismatch raises."""
    exits = cached.exits(gate).tolist()
    actions = [CLASSES[answer] for answer in cached.answers(gate).tolist()]
    n_same = 0
    for row, trace in enumerate(traces):
        head = cached.depths.index(len(trace["blocks"]))
        cached_confidence = float(cached.probabilities[head, row].max())
        # Rounding may tip a tie or a threshold, but never moves a probability this far.
        if abs(cached_confidence - trace["confidence"]) > 1e-2:
            raise RuntimeError(f"The live pass on {trace['id']} disagrees with the cache.")
        if head == exits[row] and trace["prediction"] == actions[row]:
            n_same += 1
    return n_same


def _depths(traces: Sequence[Trace], n_layers: int) -> Depths:
    n_blocks = [len(trace["blocks"]) for trace in traces]
    return Depths(
        exits=dict(sorted(Counter(n_blocks).items())),
        skipped=1 - sum(n_blocks) / (n_layers * len(traces)),
    )
