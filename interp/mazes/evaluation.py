"""Scoring policies on held-out states and in episodes, for both early-exit protocols."""

import json
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from interp import display
from interp.cache.reading import Cache
from interp.errors import InputError
from interp.examples import Example
from interp.inference.predicting import Predictor
from interp.mazes.actions import ACTIONS, Episode, Policy, play, step
from interp.mazes.drawings import draw_episodes
from interp.mazes.task.maze import Maze
from interp.models.model import Model
from interp.probing.gating import EarlyExit, readouts
from interp.results import files as results
from probes import Gate


@dataclass
class LivePolicy:
    """A gate as a policy, which keeps the trace of every action that it gives."""

    predictor: Predictor
    make: Callable[[Maze], Example]
    traces: list[dict[str, Any]] = field(default_factory=list)

    def __call__(self, states: list[Maze]) -> list[str]:
        found = self.predictor(
            [replace(e, id=f"{e.id}#{n}") for n, e in enumerate(map(self.make, states))]
        )
        self.traces += found.to_dict("records")
        return list(found["prediction"])


@dataclass(frozen=True)
class Trial:
    """How one policy did."""

    states: Sequence[Maze]
    actions: list[str]
    milliseconds: list[float]
    episodes: list[Episode]
    traces: list[dict[str, Any]]
    """For a live policy: those of the states, then those of the episodes."""

    @property
    def optimal(self) -> np.ndarray:
        pairs = zip(self.states, self.actions, strict=True)
        return np.array([action[0] in state.optimal_moves(state.start) for state, action in pairs])

    @property
    def counts(self) -> dict[str, int]:
        pairs = zip(self.states, self.actions, strict=True)
        return {
            "states": len(self.states),
            "optimal": int(self.optimal.sum()),
            "legal": sum(step(state, action) != state for state, action in pairs),
            "episodes": len(self.episodes),
            "goals": sum(episode.reached for episode in self.episodes),
            "actions": sum(len(episode.actions) for episode in self.episodes),
        }

    def depths(self, n_layers: int) -> dict[str, Any]:
        """Exits by layer and the share of blocks skipped, from the blocks that really ran."""
        parts = {
            "states": self.traces[: len(self.states)],
            "episodes": self.traces[len(self.states) :],
        }
        return {
            name: {
                "exits": dict(sorted(Counter(len(trace["blocks"]) for trace in own).items())),
                "skipped": 1 - sum(len(trace["blocks"]) for trace in own) / (n_layers * len(own)),
            }
            for name, own in parts.items()
        }


def try_policy(
    policy: Policy, states: Sequence[Maze], mazes: Sequence[Maze], *, batch: int
) -> Trial:
    actions: list[str] = []
    milliseconds = []
    for start in range(0, len(states), batch):
        own, began = list(states[start : start + batch]), time.perf_counter()
        actions += policy(own)
        milliseconds.append(1000 * (time.perf_counter() - began) / len(own))
    episodes = play(policy, mazes)
    return Trial(states, actions, milliseconds, episodes, getattr(policy, "traces", []))


def try_gates(
    model: Model,
    policy: EarlyExit,
    make: Callable[[Maze], Example],
    test: Cache,
    states: Sequence[Maze],
    mazes: Sequence[Maze],
    *,
    batch: int,
) -> tuple[dict[str, Trial], dict[str, Any]]:
    """Live trials at full depth and with the gate, each answer checked against the cache's."""
    cached, trials, n_same = readouts(policy.heads, test), {}, {}
    for name, gate in (("full", Gate()), ("early", policy.gate)):
        live = LivePolicy(Predictor(model, replace(policy, gate=gate)), make)
        trials[name] = trial = try_policy(live, states, mazes, batch=batch)
        n_same[name] = 0
        expected = zip(cached.exits(gate).tolist(), cached.answers(gate).tolist(), strict=True)
        for row, (trace, (head, answer)) in enumerate(zip(trial.traces, expected, strict=False)):
            ran = list(cached.depths).index(len(trace["blocks"]))
            # Rounding may tip a tie or a threshold, but never moves a probability this far.
            if abs(float(cached.probabilities[ran, row].max()) - trace["confidence"]) > 1e-2:
                raise RuntimeError(f"The live pass on {trace['id']} disagrees with the cache.")
            n_same[name] += ran == head and trace["prediction"] == sorted(ACTIONS.values())[answer]
    full, early = trials["full"].optimal, trials["early"].optimal
    fixed = [cached.right(Gate(0.0, head)) for head in range(len(policy.heads))]
    return trials, {
        "gate": asdict(policy.gate) | {"earliest_layer": policy.heads[policy.gate.earliest].layer},
        "fixed_depth": {
            str(h.layer): int(right.sum()) for h, right in zip(policy.heads, fixed, strict=True)
        },
        "head_parameters": policy.heads[0].weight.numel() + len(policy.heads[0].bias),
        "early": trials["early"].depths(model.n_layers),
        "errors_added": int((full & ~early).sum()),
        "errors_corrected": int((early & ~full).sum()),
        "live_equals_cached": n_same,
    }


def begin(out: Path, protocol: dict[str, Any], *, overwrite: bool) -> None:
    """Write the protocol before the model runs, unless that would replace a finished result."""
    if (out / "result.json").exists() and not overwrite:
        raise InputError(f"{out} holds a finished result. Choose another folder, or overwrite it.")
    for name in ("result.json", results.ABOUT):
        (out / name).unlink(missing_ok=True)
    results.write_json(protocol, out / "protocol.json")


def describe_maze(maze: Maze) -> dict[str, Any]:
    return {
        "size": maze.n_rows,
        "walls": sorted(maze.walls),
        "goal": maze.goal,
        "start": maze.start,
    }


@dataclass(frozen=True)
class Outcome:
    result: dict[str, Any]
    """What result.json holds."""
    tables: dict[str, pd.DataFrame]
    notes: list[str]

    def __str__(self) -> str:
        return "\n\n".join([*map(display.as_text, self.tables.values()), "\n".join(self.notes)])


def finish(
    out: Path,
    trials: dict[str, Trial],
    found: dict[str, Any],
    notes: list[str],
    tables: dict[str, pd.DataFrame] | None = None,
) -> Outcome:
    counts = {name: trial.counts for name, trial in trials.items()}
    extra = {
        name: {
            "legal_actions": sum(episode.n_legal for episode in trial.episodes),
            "mean_ms": float(np.mean(trial.milliseconds)),
            "median_ms": float(np.median(trial.milliseconds)),
        }
        for name, trial in trials.items()
    }
    policies = {name: counts.pop(name) for name in ("full", "early", "bfs")}
    result = {"policies": policies, "baselines": counts, "details": extra, **found}
    rows = [{"policy": name, **trial.counts, **extra[name]} for name, trial in trials.items()]
    depths = [{"head_layer": k, "optimal": n} for k, n in found["fixed_depth"].items()]
    tables = {"policies": pd.DataFrame(rows), "fixed-depth": pd.DataFrame(depths), **(tables or {})}
    for name, own in found["early"].items():
        exits = ", ".join(f"{count} at layer {blocks}" for blocks, count in own["exits"].items())
        notes.append(f"Exits on {name}: {exits}; {own['skipped']:.1%} of blocks skipped.")
    notes.append(
        f"The gate added {found['errors_added']} errors and corrected {found['errors_corrected']}. "
        f"{found['live_equals_cached']['early']} of its {policies['early']['states']} live answers "
        "equal the cached readout. Times are for one action, with the shared prefix warm."
    )
    episodes = {
        name: [
            describe_maze(e.maze) | {"actions": e.actions, "cells": e.cells} for e in trial.episodes
        ]
        for name, trial in trials.items()
    }
    results.write_json(episodes, out / "episodes.json")
    results.write_json({n: t.traces for n, t in trials.items() if t.traces}, out / "traces.json")
    drawn = draw_episodes({name: trials[name].episodes[:10] for name in policies})
    title = f"Early exit: the {found['protocol']} protocol on {found['model']}"
    results.publish(out, title, tables, {"episodes": drawn}, notes=notes)
    results.write_json(result, out / "result.json")
    return Outcome(json.loads(json.dumps(result)), tables, notes)
