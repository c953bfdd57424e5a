"""A navigator: linear heads on the tokens of the cells around the agent and the goal."""

import os
import random
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from itertools import permutations
from pathlib import Path

from interp.arguments import COUNT, MAZE, checked, dict_of, list_of
from interp.cache.reading import Cache
from interp.capturing.run import capture
from interp.errors import InputError
from interp.examples import Example
from interp.layers import Layer
from interp.mazes import actions, evaluation, raw_baselines
from interp.mazes.actions import Layout
from interp.mazes.exit_study import head_layers, split_of
from interp.mazes.task.maze import Maze
from interp.mazes.trials import Task, Trial, head_policy, try_gates, try_policy
from interp.models.model import Model, with_random_weights
from interp.probing.fitting import Probes, fit_probes
from interp.probing.gating import best_head, certify_gate, readouts
from interp.text import Json

N_LAYOUTS = {"train": 188, "tune": 50, "calibration": 150, "test": 100}
N_STATES = {"train": 80, "tune": 40, "calibration": 24, "test": 8}
"""For each layout, of the 156 that it has."""
DEPTHS = (1 / 15, 2 / 15, 4 / 15)
"""The early heads' places, as shares of the model's depth."""
PENALTIES = (1e-3, 1e-2)

_ALONE = "layer {layer} alone"
_RANDOM = "random weights, layer {layer}"
_LINEAR = "linear on raw cells"
_MLP = "MLP on the raw grid"


def navigator_layouts(
    episodes: Sequence[Maze], seed: int = 0, n_states: Mapping[str, int] = N_STATES
) -> list[Layout]:
    """All 488 layouts, split once. Each test layout has an episode, the given ones first."""
    mazes = actions.all_layouts()
    given = {maze.name for maze in episodes}
    if not given <= {maze.name for maze in mazes} or len(given) > N_LAYOUTS["test"]:
        raise InputError("The navigator's episodes are at most 100 4x4 grids with three walls.")
    rng = random.Random(seed)
    rng.shuffle(mazes)
    # The given episodes' layouts go last, which is the test split.
    mazes.sort(key=lambda maze: maze.name in given)
    layouts = [Layout("episodes", [maze]) for maze in episodes]
    for split, maze in zip(actions.split_names(N_LAYOUTS), mazes, strict=True):
        ends = rng.sample(list(permutations(sorted(maze.distances), 2)), n_states[split])
        states = [replace(maze, goal=goal, start=start) for goal, start in ends]
        layouts.append(Layout(split, states))
        if split == "test" and maze.name not in given:
            layouts.append(Layout("episodes", [actions.farthest(states[0])]))
    return layouts


def cell_example(state: Maze, split: str | None = None) -> Example:
    """A state's example, with the span "cells" over the cells that the heads read."""
    spans = [
        None if cell is None else actions.cell_characters(state, cell)
        for cell in actions.nearby_cells(state)
    ]
    return replace(actions.state_example(state, split), spans={"cells": spans})


@checked(episodes=list_of(MAZE, "a list of mazes"), n_states=dict_of(COUNT, "a dict of counts"))
def run_navigator(
    model: Model,
    episodes: Sequence[Maze] = (),
    *,
    out: str | os.PathLike[str],
    seed: int = 0,
    n_states: Mapping[str, int] = N_STATES,
    overwrite: bool = False,
) -> evaluation.Outcome:
    """Fit, certify at 5% added error, then score once on the test layouts beside the baselines.

    `episodes` are test layouts of your own. `n_states` is how many states of each layout a split
    has.
    """
    layouts = navigator_layouts(episodes, seed, n_states)
    out = Path(out)
    setup = evaluation.Setup("navigator", model.name, head_layers(model, DEPTHS))
    protocol = evaluation.begin(out, setup, _protocol(layouts, seed, n_states), overwrite=overwrite)

    examples = actions.action_examples(layouts, cell_example)
    cache = _capture_cells(model, examples, setup.layers, out / "cache", overwrite=overwrite)
    probes = _fit_moves(cache)
    _, tune, test = probes.split
    policy = certify_gate(probes, split_of(cache, "calibration"))

    best = policy.heads[best_head(readouts(policy.heads, tune))]
    untrained = with_random_weights(model, seed)
    untrained_cache = _capture_cells(
        untrained, examples, [best.layer], out / "random-cache", overwrite=overwrite
    )
    train_states = actions.states_of(layouts, "train")
    tune_states = actions.states_of(layouts, "tune")
    untrained_head = _fit_moves(untrained_cache).best
    baselines = {
        _ALONE.format(layer=best.layer): head_policy(model, best, cell_example),
        _RANDOM.format(layer=best.layer): head_policy(untrained, untrained_head, cell_example),
        _LINEAR: raw_baselines.linear_policy(
            train_states, tune_states, raw_baselines.raw_cells, penalties=PENALTIES, any_of=True
        ),
        _MLP: raw_baselines.mlp_policy(train_states, tune_states, seed=seed),
    }

    task = Task(
        states=actions.states_of(layouts, "test"),
        episodes=actions.states_of(layouts, "episodes"),
    )
    trials, report = try_gates(model, policy, cell_example, test, task)
    for name, baseline in baselines.items():
        trials[name] = try_policy(baseline, task)
    trials["bfs"] = try_policy(actions.bfs_policy, task)

    certificate = policy.certificate
    assert certificate is not None
    notes = [f"The gate is {report.gate}.", str(certificate), _gains_note(trials, best.layer)]
    return evaluation.finish(
        out,
        setup,
        trials,
        report,
        protocol=protocol,
        cache=cache,
        deployed=policy,
        findings={"certificate": asdict(certificate)},
        notes=notes,
    )


def _protocol(layouts: Sequence[Layout], seed: int, n_states: Mapping[str, int]) -> dict[str, Json]:
    layout_names = {
        split: [layout.states[0].name for layout in layouts if layout.split == split]
        for split in N_LAYOUTS
    }
    return {
        "seed": seed,
        "n_states": dict(n_states),
        "penalties": PENALTIES,
        "any_of": True,
        "splits": layout_names,
        "instructions": actions.INSTRUCTIONS,
    }


def _capture_cells(
    model: Model, examples: list[Example], layers: list[Layer], out: Path, *, overwrite: bool
) -> Cache:
    return capture(
        model, examples, tokens="cells", pool="parts", layers=layers, out=out, overwrite=overwrite
    )


def _fit_moves(cache: Cache) -> Probes:
    return fit_probes(
        cache, "move", pool="concat", penalties=PENALTIES, any_of=True, baselines=False
    )


def _gains_note(trials: Mapping[str, Trial], layer: Layer) -> str:
    goals = {name: trial.counts.goals for name, trial in trials.items()}
    trained = goals[_ALONE.format(layer=layer)]
    untrained = goals[_RANDOM.format(layer=layer)]
    return (
        f"In goals, at the best fixed depth trained weights add {trained - untrained:+} to random "
        f"ones, {trained - goals[_LINEAR]:+} to the same head on raw cells and "
        f"{trained - goals[_MLP]:+} to an MLP on the raw grid. "
        f"The gate adds {goals['early'] - trained:+} to that depth. With "
        f"{trials['early'].counts.episodes} episodes, a few goals either way are noise."
    )
