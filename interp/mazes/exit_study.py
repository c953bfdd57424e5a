"""The action study's protocol: heads at each quarter of the depth, its gate, and its guard."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import pandas as pd
import torch
from jaxtyping import Bool
from torch import Tensor

from interp.arguments import checked, list_of, of_class
from interp.cache.reading import Cache
from interp.capturing.run import capture
from interp.defaults import TEXT_MODEL, is_study_model
from interp.errors import InputError
from interp.layers import Layer
from interp.mazes import actions, evaluation, raw_baselines
from interp.mazes.actions import CLASSES, Layout, Policy
from interp.mazes.trials import Task, Trial, head_policy, try_gates, try_policy
from interp.models.hardware import dtype_name
from interp.models.model import Model, with_random_weights
from interp.probing import targets
from interp.probing.fitting import fit_probes
from interp.probing.gating import EarlyExit, exit_heads, readouts
from interp.text import Json
from probes import Gate, Readouts, binomial_upper_bound
from probes.gate import candidate_gates
from probes.intervals import group_mean, interval


@dataclass(frozen=True)
class TuningLimits:
    """What a gate must meet on the tuning states to become the candidate."""

    accuracy_lost: float
    """At most this share of states, net, against full depth."""
    wrong_among_early: float
    """At most this share of the early exits."""
    illegal_early: int
    """At most this many early exits."""
    coverage: float
    """At least this share of states exit early."""


TUNING = TuningLimits(accuracy_lost=0.02, wrong_among_early=0.10, illegal_early=0, coverage=0.10)
GUARD = {"wrong among early exits": 0.10, "new errors": 0.05, "illegal among early exits": 0.05}
"""The most that each rate's upper bound may be on the calibration states."""
PUBLISHED = [
    {
        "policy": "full",
        "optimal": 83,
        "legal": 110,
        "goals": 0,
        "legal_actions": 85,
        "actions": 200,
    },
    {
        "policy": "early",
        "optimal": 87,
        "legal": 112,
        "goals": 0,
        "legal_actions": 85,
        "actions": 200,
    },
    {
        "policy": "bfs",
        "optimal": 128,
        "legal": 128,
        "goals": 10,
        "legal_actions": 59,
        "actions": 59,
    },
]
"""The study's counts for Qwen2.5-0.5B-Instruct, on its own layouts and prompt."""
_CAVEAT = "The guard counts states of one layout as independent, so it is not a guarantee."


def head_layers(model: Model, shares: Sequence[float]) -> list[Layer]:
    """These shares of the depth, and the normed state."""
    if dtype_name(model.dtype) != "float32":
        raise InputError("Both protocols run in float32. Load the model with dtype='float32'.")
    layers = {max(1, int(model.n_layers * share + 0.5)) for share in shares}
    return [*sorted(layers - {model.n_layers}), "final"]


def split_of(cache: Cache, name: str) -> Cache:
    return cache.select(lambda record: record.labels["split"] == name)


@checked(layouts=list_of(of_class("Layout", "a Layout"), "a list of layouts"))
def run_study(
    model: Model,
    layouts: Sequence[Layout] | None = None,
    *,
    out: str | os.PathLike[str],
    seed: int = 0,
    overwrite: bool = False,
) -> evaluation.Outcome:
    """The policy "early" is the candidate gate, reported whether or not the guard accepts it.

    `seed` draws the `layouts` if none are given, the random moves and the random weights.
    """
    layouts = layouts or actions.study_layouts(seed)
    out = Path(out)
    setup = evaluation.Setup("study", model.name, head_layers(model, (0.25, 0.5, 0.75)))
    protocol = evaluation.begin(
        out, setup, {**_protocol(layouts), "seed": seed}, overwrite=overwrite
    )

    examples = actions.action_examples(layouts)
    cache = capture(model, examples, layers=setup.layers, out=out / "cache", overwrite=overwrite)
    heads = exit_heads(fit_probes(cache, "move", baselines=False).heads.values())
    if len(heads[0].classes or ()) < len(CLASSES):
        raise InputError("Some move is never optimal in the training layouts. Add layouts.")

    tune = split_of(cache, "tune")
    calibration = split_of(cache, "calibration")
    candidate = choose_gate(readouts(heads, tune), _legal_actions(tune))
    checks = guard(readouts(heads, calibration), _legal_actions(calibration), candidate)
    accepted = bool(checks["passed"].all())
    deployed = EarlyExit(heads, candidate if accepted else Gate())

    task = Task(
        states=actions.states_of(layouts, "test"),
        episodes=actions.states_of(layouts, "episodes"),
    )
    trials, report = try_gates(
        model, EarlyExit(heads, candidate), actions.state_example, split_of(cache, "test"), task
    )
    baselines = _baselines(model, layouts, out / "random-cache", seed=seed, overwrite=overwrite)
    trials |= {name: try_policy(policy, task) for name, policy in baselines.items()}
    trials["bfs"] = try_policy(actions.bfs_policy, task)

    if candidate.threshold is None:
        note = "No gate met the limits on tuning states, so early runs at full depth."
    else:
        verdict = "accepted it" if accepted else "rejected it, so the saved gate runs at full depth"
        note = f"The candidate is {report.gate}. The guard {verdict}."
    tables = {"guard": checks}
    if is_study_model(TEXT_MODEL, model.identifying_facts()):
        tables["published"] = pd.DataFrame(PUBLISHED)
    return evaluation.finish(
        out,
        setup,
        trials,
        report,
        protocol=protocol,
        cache=cache,
        deployed=deployed,
        findings={"guard": checks.to_dict("records"), "deployed": "early" if accepted else "full"},
        notes=[note, _CAVEAT, _baselines_note(trials)],
        tables=tables,
    )


def _baselines(
    model: Model, layouts: Sequence[Layout], out: Path, *, seed: int, overwrite: bool
) -> dict[str, Policy]:
    """What gives right moves without anything that the model has learnt."""
    train = actions.states_of(layouts, "train")
    tune = actions.states_of(layouts, "tune")
    untrained = with_random_weights(model, seed)
    examples = actions.action_examples(layouts)
    cache = capture(untrained, examples, layers="final", out=out, overwrite=overwrite)
    head = fit_probes(cache, "move", baselines=False).best
    return {
        "chance": raw_baselines.chance_policy(seed),
        "constant move": raw_baselines.constant_policy(train),
        "linear on the raw grid": raw_baselines.linear_policy(train, tune, raw_baselines.flat_grid),
        "random weights": head_policy(untrained, head, actions.state_example),
    }


def _baselines_note(trials: Mapping[str, Trial]) -> str:
    full = trials["full"]
    layouts = [state.name for state in full.states]
    gains = []
    for name in ("random weights", "linear on the raw grid"):
        gain = interval(group_mean(full.optimal.astype(int) - trials[name].optimal, layouts))
        gains.append(f"{gain.value:+.3f} ({gain.low:+.3f} to {gain.high:+.3f}) over {name}")
    return f"In the share of optimal moves, full depth gains {', and '.join(gains)}."


def _protocol(layouts: Sequence[Layout]) -> dict[str, Json]:
    return {
        "tuning": asdict(TUNING),
        "guard": GUARD,
        "max_actions": actions.MAX_ACTIONS,
        "instructions": actions.INSTRUCTIONS,
        "layouts": [_describe_layout(layout) for layout in layouts],
    }


def _describe_layout(layout: Layout) -> dict[str, Json]:
    states = [evaluation.describe_maze(state) for state in layout.states]
    return {"split": layout.split, "states": states}


def _legal_actions(cache: Cache) -> Bool[Tensor, "state action"]:
    return targets.encode([record.labels["legal"] for record in cache.examples], CLASSES) > 0


@dataclass(frozen=True)
class _Tally:
    """What a gate does on some states."""

    n_states: int
    n_early: int
    n_wrong_early: int
    n_illegal_early: int
    n_new_errors: int
    """Wrong with the gate, and right at full depth."""
    n_lost: int
    """The new errors, less those that the gate corrects."""


def _tally(rows: Readouts, legal: Bool[Tensor, "state action"], gate: Gate) -> _Tally:
    is_early = rows.exits(gate) < len(rows.depths) - 1
    is_right = rows.right(gate)
    is_right_at_full_depth = rows.right(Gate())
    is_legal = legal[torch.arange(len(legal)), rows.answers(gate)]
    return _Tally(
        n_states=len(legal),
        n_early=int(is_early.sum()),
        n_wrong_early=int((is_early & ~is_right).sum()),
        n_illegal_early=int((is_early & ~is_legal).sum()),
        n_new_errors=int((is_right_at_full_depth & ~is_right).sum()),
        n_lost=int(is_right_at_full_depth.sum() - is_right.sum()),
    )


def choose_gate(rows: Readouts, legal: Bool[Tensor, "state action"]) -> Gate:
    """The lowest mean depth within the TUNING limits, or full depth if no gate is."""

    def is_within_limits(gate: Gate) -> bool:
        tally = _tally(rows, legal, gate)
        return (
            tally.n_lost <= TUNING.accuracy_lost * tally.n_states
            and tally.n_wrong_early <= TUNING.wrong_among_early * tally.n_early
            and tally.n_illegal_early <= TUNING.illegal_early
            and tally.n_early >= TUNING.coverage * tally.n_states
        )

    gates = [gate for family in candidate_gates(len(rows.depths)) for gate in family]
    return min(filter(is_within_limits, gates), key=rows.mean_depth, default=Gate())


@dataclass(frozen=True)
class _Check:
    """A row of the guard's table."""

    check: str
    count: int
    of: int
    bound: float
    limit: float
    passed: bool


def guard(rows: Readouts, legal: Bool[Tensor, "state action"], gate: Gate) -> pd.DataFrame:
    """Exact 95% upper bounds against the GUARD limits, and coverage against its floor."""
    tally = _tally(rows, legal, gate)
    checks = [
        _check_rate("wrong among early exits", tally.n_wrong_early, of=tally.n_early),
        _check_rate("new errors", tally.n_new_errors, of=tally.n_states),
        _check_rate("illegal among early exits", tally.n_illegal_early, of=tally.n_early),
        _check_coverage(tally.n_early, of=tally.n_states),
    ]
    return pd.DataFrame(checks)


def _check_rate(name: str, count: int, *, of: int) -> _Check:
    bound = binomial_upper_bound(count, of)
    return _Check(name, count, of, bound, GUARD[name], passed=bound <= GUARD[name])


def _check_coverage(count: int, *, of: int) -> _Check:
    share = count / of
    return _Check("coverage", count, of, share, TUNING.coverage, passed=share >= TUNING.coverage)
