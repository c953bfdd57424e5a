"""The action study's protocol: heads at each quarter of the depth, its gate, and its guard."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from interp.cache.reading import Cache
from interp.capturing.run import capture
from interp.errors import InputError
from interp.layers import Layer
from interp.mazes import actions, evaluation
from interp.mazes.actions import ACTIONS, Layout
from interp.models.hardware import dtype_name
from interp.models.model import Model
from interp.probing import targets
from interp.probing.fitting import fit_probes
from interp.probing.gating import EarlyExit, exit_heads, readouts
from probes import Gate, Readouts, binomial_upper_bound
from probes.gate import candidate_gates

TUNING = {"accuracy_lost": 0.02, "wrong_among_early": 0.10, "illegal_early": 0, "coverage": 0.10}
GUARD = {"wrong among early exits": 0.10, "new errors": 0.05, "illegal among early exits": 0.05}


def head_layers(model: Model, shares: Sequence[float]) -> list[Layer]:
    """These shares of the depth, and the normed state."""
    layers = sorted(
        {max(1, int(model.n_layers * share + 0.5)) for share in shares} - {model.n_layers}
    )
    if dtype_name(model.dtype) != "float32":
        raise InputError("Both protocols run in float32. Load the model with dtype='float32'.")
    return [*layers, "final"]


def split_of(cache: Cache, name: str) -> Cache:
    return cache.select(lambda record: record.labels["split"] == name)


def run_study(
    model: Model,
    layouts: Sequence[Layout] | None = None,
    *,
    out: str | os.PathLike[str],
    overwrite: bool = False,
) -> evaluation.Outcome:
    """The policy "early" is the candidate gate, reported whether or not the guard accepts it."""
    layouts, out = layouts or actions.study_layouts(), Path(out)
    layers = head_layers(model, (0.25, 0.5, 0.75))
    about = {"protocol": "study", "model": model.name, "layers": layers}
    every = [
        {"split": own.split, "states": [*map(evaluation.describe_maze, own.states)]}
        for own in layouts
    ]
    limits = {"tuning": TUNING, "guard": GUARD, "max_actions": actions.MAX_ACTIONS}
    protocol = about | limits | {"instructions": actions.INSTRUCTIONS, "layouts": every}
    evaluation.begin(out, protocol, overwrite=overwrite)

    examples = actions.action_examples(layouts)
    cache = capture(model, examples, layers=layers, out=out / "cache", overwrite=overwrite)
    heads = exit_heads(fit_probes(cache, "move", baselines=False).heads.values())
    if len(heads[0].classes or ()) < len(ACTIONS):
        raise InputError("Some move is never optimal in the training layouts. Add layouts.")
    tune, calibration = (
        (readouts(heads, part), _legal(part))
        for part in (split_of(cache, "tune"), split_of(cache, "calibration"))
    )
    candidate = EarlyExit(heads, choose_gate(*tune))
    checks = guard(*calibration, candidate.gate)
    accepted = bool(checks["passed"].all())
    EarlyExit(heads, candidate.gate if accepted else Gate()).save(out / "gate")

    states, mazes = (actions.states_of(layouts, split) for split in ("test", "episodes"))
    test = split_of(cache, "test")
    trials, found = evaluation.try_gates(
        model, candidate, actions.state_example, test, states, mazes, batch=1
    )
    trials["bfs"] = evaluation.try_policy(actions.bfs_policy, states, mazes, batch=1)
    found |= about | {
        "guard": checks.to_dict("records"),
        "deployed": "early" if accepted else "full",
    }
    verdict = "accepted it" if accepted else "rejected it, so the saved gate runs at full depth"
    note = f"The candidate is {found['gate']}. The guard {verdict}."
    if candidate.gate.threshold is None:
        note = "No gate met the limits on tuning states, so early runs at full depth."
    caveat = "The guard counts states of one layout as independent, so it is not a guarantee."
    return evaluation.finish(out, trials, found, [note, caveat], {"guard": checks})


def _legal(cache: Cache) -> Tensor:
    return targets.encode([r.labels["legal"] for r in cache.examples], sorted(ACTIONS.values())) > 0


def _counts(rows: Readouts, legal: Tensor, gate: Gate) -> dict[str, int]:
    early, right, full = (
        rows.exits(gate) < len(rows.depths) - 1,
        rows.right(gate),
        rows.right(Gate()),
    )
    allowed = legal[torch.arange(len(legal)), rows.answers(gate)]
    found = {
        "early": early,
        "wrong": early & ~right,
        "illegal": early & ~allowed,
        "new": full & ~right,
    }
    return {name: int(own.sum()) for name, own in found.items()} | {
        "lost": int(full.sum() - right.sum())
    }


def choose_gate(rows: Readouts, legal: Tensor) -> Gate:
    """The lowest mean depth within the TUNING limits, or full depth if no gate is."""

    def allowed(gate: Gate) -> bool:
        n = _counts(rows, legal, gate)
        return (
            n["lost"] <= TUNING["accuracy_lost"] * len(legal)
            and n["wrong"] <= TUNING["wrong_among_early"] * n["early"]
            and n["illegal"] <= TUNING["illegal_early"]
            and n["early"] >= TUNING["coverage"] * len(legal)
        )

    gates = [gate for family in candidate_gates(len(rows.depths)) for gate in family]
    return min(filter(allowed, gates), key=rows.mean_depth, default=Gate())


def guard(rows: Readouts, legal: Tensor, gate: Gate) -> pd.DataFrame:
    """Exact 95% upper bounds against the GUARD limits, and coverage against its floor."""
    n, lines = _counts(rows, legal, gate), []
    tallies = (n["wrong"], n["early"]), (n["new"], len(legal)), (n["illegal"], n["early"])
    for (name, limit), (count, total) in zip(GUARD.items(), tallies, strict=True):
        bound = binomial_upper_bound(count, total)
        lines.append((name, count, total, bound, limit, bound <= limit))
    coverage, floor = n["early"] / len(legal), TUNING["coverage"]
    lines.append(("coverage", n["early"], len(legal), coverage, floor, coverage >= floor))
    columns: list[Any] = ["check", "count", "of", "bound", "limit", "passed"]
    return pd.DataFrame(lines, columns=columns)
