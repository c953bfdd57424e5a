"""What both early-exit protocols write: the protocol first, and the results at the end."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import pandas as pd

from caches import digest
from interp import display
from interp.cache.reading import Cache
from interp.errors import InputError
from interp.layers import Layer
from interp.mazes.episode_figure import draw_episodes
from interp.mazes.replay import replay
from interp.mazes.task.maze import Maze
from interp.mazes.trials import GateReport, Trial
from interp.probing.gating import EarlyExit
from interp.results.files import write_json
from interp.results.folder import set_aside
from interp.results.provenance import Provenance, cache_sources
from interp.results.result import Contents, Result
from interp.text import Json

_POLICIES = ("full", "early", "bfs")
"""The trials that both protocols have. Any other is a baseline."""
_N_EPISODES_DRAWN = 10
_PROTOCOL = "protocol.json"
_RESULT = "result.json"


@dataclass(frozen=True)
class Setup:
    """What both protocol.json and result.json say about a run."""

    protocol: str
    model: str
    layers: list[Layer]


@dataclass(frozen=True, repr=False)
class Outcome(Result):
    result: dict[str, Json]
    """What result.json holds."""
    tables: dict[str, pd.DataFrame]
    notes: list[str]
    setup: Setup
    protocol: Mapping[str, Json]
    deployed: EarlyExit
    trials: Mapping[str, Trial]
    provenance: Provenance

    def contents(self) -> Contents:
        drawn = {name: self.trials[name] for name in _POLICIES}
        traces = {name: trial.traces for name, trial in self.trials.items() if trial.traces}
        return Contents(
            f"Early exit: the {self.setup.protocol} protocol on {self.setup.model}",
            self.notes,
            self.tables,
            figures={"episodes": partial(draw_episodes, drawn, _N_EPISODES_DRAWN)},
            attachments={
                _PROTOCOL: partial(write_json, self.protocol),
                _RESULT: partial(write_json, self.result),
                "episodes.json": partial(write_json, _described_episodes(self.trials)),
                "states.json": partial(write_json, _described_states(self.trials)),
                "traces.json": partial(write_json, traces),
                "gate": self.deployed.save,
            },
        )

    def __repr__(self) -> str:
        return "\n\n".join([*map(display.as_text, self.tables.values()), "\n".join(self.notes)])


def describe_maze(maze: Maze) -> dict[str, Json]:
    return {
        "size": maze.n_rows,
        "walls": sorted(maze.walls),
        "goal": maze.goal,
        "start": maze.start,
    }


def begin(
    out: Path, setup: Setup, details: Mapping[str, Json], *, overwrite: bool
) -> dict[str, Json]:
    """Write the protocol before the model runs, and return it. An earlier result is kept apart."""
    if (out / _RESULT).exists():
        if not overwrite:
            raise InputError(
                f"{out} holds a finished result. Choose another folder, or overwrite it."
            )
        moved_to = set_aside(
            out, also=[_PROTOCOL, _RESULT, "episodes.json", "states.json", "traces.json", "gate"]
        )
        logging.getLogger("interp").warning("The earlier result is now in %s.", moved_to)
    protocol = {**asdict(setup), **details}
    write_json(protocol, out / _PROTOCOL)
    return protocol


def finish(
    out: Path,
    setup: Setup,
    trials: Mapping[str, Trial],
    report: GateReport,
    *,
    protocol: Mapping[str, Json],
    cache: Cache,
    deployed: EarlyExit,
    findings: Mapping[str, Json],
    notes: Sequence[str],
    tables: Mapping[str, pd.DataFrame] | None = None,
) -> Outcome:
    """Save the results, with a protocol's own `findings`, `notes` and `tables` among them."""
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
    # Through JSON, so that the replay sees just what the files will hold.
    records = [_described_states(trials), _described_episodes(trials), counts, details]
    n_replayed = replay(*json.loads(json.dumps(records)))
    notes = [
        *notes,
        *_gate_notes(report, n_states=len(trials["early"].states)),
        f"A separate replay of all {n_replayed:,} recorded moves gives the same counts.",
    ]

    options = {"protocol": setup.protocol, "layers": setup.layers, "details": digest(protocol)[:8]}
    outcome = Outcome(
        json.loads(json.dumps(result)),
        tables,
        notes,
        setup,
        protocol,
        deployed,
        trials,
        Provenance("early-exit", options, cache_sources([cache])),
    )
    outcome.save(out)
    return outcome


def _gate_notes(report: GateReport, *, n_states: int) -> list[str]:
    notes = []
    for part, depths in report.early.items():
        exits = ", ".join(f"{count} at layer {layer}" for layer, count in depths.exits.items())
        notes.append(f"Exits on {part}: {exits}; {depths.skipped:.1%} of blocks skipped.")
    notes.append(
        f"The gate added {report.errors_added} errors and corrected {report.errors_corrected}. "
        f"{report.live_equals_cached['early']} of its {n_states} live answers "
        "equal the cached readout. Times are for one action asked for alone, with the shared "
        "prefix warm."
    )
    return notes


def _described_episodes(trials: Mapping[str, Trial]) -> dict[str, Json]:
    return {
        name: [
            {**describe_maze(e.maze), "actions": e.actions, "cells": e.cells, "blocks": depths}
            for e, depths in zip(trial.episodes, trial.episode_depths, strict=True)
        ]
        for name, trial in trials.items()
    }


def _described_states(trials: Mapping[str, Trial]) -> list[Json]:
    """Each held-out state, with every policy's action."""
    return [
        {**describe_maze(state), "actions": {name: t.actions[index] for name, t in trials.items()}}
        for index, state in enumerate(trials["full"].states)
    ]
