"""What both early-exit protocols write: the protocol first, and the results at the end."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import pandas as pd

from interp import display
from interp.errors import InputError
from interp.layers import Layer
from interp.mazes.actions import Episode
from interp.mazes.drawings import draw_episodes
from interp.mazes.task.maze import Maze
from interp.mazes.trials import GateReport, Trial
from interp.results import files as results
from interp.text import Json

_POLICIES = ("full", "early", "bfs")
"""The trials that both protocols have. Any other is a baseline."""
_N_EPISODES_DRAWN = 10


@dataclass(frozen=True)
class Setup:
    """What both protocol.json and result.json say about a run."""

    protocol: str
    model: str
    layers: list[Layer]


@dataclass(frozen=True)
class Outcome:
    result: dict[str, Json]
    """What result.json holds."""
    tables: dict[str, pd.DataFrame]
    notes: list[str]

    def __str__(self) -> str:
        return "\n\n".join([*map(display.as_text, self.tables.values()), "\n".join(self.notes)])


def describe_maze(maze: Maze) -> dict[str, Json]:
    return {
        "size": maze.n_rows,
        "walls": sorted(maze.walls),
        "goal": maze.goal,
        "start": maze.start,
    }


def begin(out: Path, setup: Setup, protocol: Mapping[str, Json], *, overwrite: bool) -> None:
    """Write the protocol before the model runs, unless that would replace a finished result."""
    if (out / "result.json").exists() and not overwrite:
        raise InputError(f"{out} holds a finished result. Choose another folder, or overwrite it.")
    for name in ("result.json", results.ABOUT):
        (out / name).unlink(missing_ok=True)
    results.write_json({**asdict(setup), **protocol}, out / "protocol.json")


def finish(
    out: Path,
    setup: Setup,
    trials: Mapping[str, Trial],
    report: GateReport,
    *,
    findings: Mapping[str, Json],
    notes: Sequence[str],
    tables: Mapping[str, pd.DataFrame] | None = None,
) -> Outcome:
    """Write the results, with a protocol's own `findings`, `notes` and `tables` among them."""
    counts = {name: asdict(trial.counts) for name, trial in trials.items()}
    details = {name: asdict(trial.details) for name, trial in trials.items()}
    result = {
        "policies": {name: counts[name] for name in _POLICIES},
        "baselines": {name: counts[name] for name in trials if name not in _POLICIES},
        "details": details,
        **asdict(report),
        **asdict(setup),
        **findings,
    }
    policy_rows = [{"policy": name, **counts[name], **details[name]} for name in trials]
    depth_rows = [
        {"head_layer": layer, "optimal": n_optimal}
        for layer, n_optimal in report.fixed_depth.items()
    ]
    tables = {
        "policies": pd.DataFrame(policy_rows),
        "fixed-depth": pd.DataFrame(depth_rows),
        **(tables or {}),
    }
    notes = [*notes, *_gate_notes(report, n_states=len(trials["early"].states))]

    _write_episodes_and_traces(trials, out)
    drawn = draw_episodes({name: trials[name].episodes[:_N_EPISODES_DRAWN] for name in _POLICIES})
    title = f"Early exit: the {setup.protocol} protocol on {setup.model}"
    results.publish(out, title, tables, {"episodes": drawn}, notes=notes)
    # Last, because this file marks the run as finished.
    results.write_json(result, out / "result.json")
    return Outcome(json.loads(json.dumps(result)), tables, notes)


def _gate_notes(report: GateReport, *, n_states: int) -> list[str]:
    notes = []
    for part, depths in report.early.items():
        exits = ", ".join(f"{count} at layer {layer}" for layer, count in depths.exits.items())
        notes.append(f"Exits on {part}: {exits}; {depths.skipped:.1%} of blocks skipped.")
    notes.append(
        f"The gate added {report.errors_added} errors and corrected {report.errors_corrected}. "
        f"{report.live_equals_cached['early']} of its {n_states} live answers "
        "equal the cached readout. Times are for one action, with the shared prefix warm."
    )
    return notes


def _write_episodes_and_traces(trials: Mapping[str, Trial], out: Path) -> None:
    episodes = {
        name: [_describe_episode(episode) for episode in trial.episodes]
        for name, trial in trials.items()
    }
    results.write_json(episodes, out / "episodes.json")
    traces = {name: trial.traces for name, trial in trials.items() if trial.traces}
    results.write_json(traces, out / "traces.json")


def _describe_episode(episode: Episode) -> dict[str, Json]:
    return {**describe_maze(episode.maze), "actions": episode.actions, "cells": episode.cells}
