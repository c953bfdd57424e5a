"""A navigator: linear heads on the tokens of the cells around the agent and the goal."""

import os
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import permutations, product
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from interp.capturing.run import capture
from interp.errors import InputError
from interp.examples import Example
from interp.inference.predicting import Predictor
from interp.mazes import actions, evaluation
from interp.mazes.actions import ACTIONS, INSTRUCTIONS, Layout, Policy
from interp.mazes.exit_study import head_layers, split_of
from interp.mazes.task.maze import TYPES, Cell, Maze
from interp.models.model import Model
from interp.probing import targets
from interp.probing.fitting import fit_probes
from interp.probing.gating import EarlyExit, certify_gate, readouts
from interp.probing.heads import Head
from probes import Design, Gate, fit_heads
from probes.tuning import log_loss

N_LAYOUTS = {"train": 188, "tune": 50, "calibration": 150, "test": 100}
N_STATES = {"train": 80, "tune": 40, "calibration": 24, "test": 8}
"""For each layout, of the 156 that it has."""
DEPTHS = (1 / 15, 2 / 15, 4 / 15)
TRAINING: dict[str, Any] = {"penalties": (1e-3, 1e-2), "any_of": True}
_CLASSES = sorted(ACTIONS.values())


def navigator_layouts(
    episodes: Sequence[Maze], seed: int = 0, n_states: Mapping[str, int] = N_STATES
) -> list[Layout]:
    """All 488 layouts, split once. Each test layout has an episode, the given ones first."""
    rng, every = random.Random(seed), actions.all_layouts()
    given = {maze.name for maze in episodes}
    if not given <= {maze.name for maze in every} or len(given) > N_LAYOUTS["test"]:
        raise InputError("The navigator's episodes are at most 100 4x4 grids with three walls.")
    rng.shuffle(every)
    every.sort(key=lambda maze: maze.name in given)
    splits = [split for split, count in N_LAYOUTS.items() for _ in range(count)]
    layouts = [Layout("episodes", [maze]) for maze in episodes]
    for split, maze in zip(splits, every, strict=True):
        ends = rng.sample([*permutations(sorted(maze.distances), 2)], n_states[split])
        layouts.append(
            Layout(split, [replace(maze, goal=goal, start=start) for goal, start in ends])
        )
        if split == "test" and maze.name not in given:
            layouts.append(Layout("episodes", [actions.farthest(layouts[-1].states[0])]))
    return layouts


def read_cells(state: Maze) -> list[Cell | None]:
    """The cells within two steps of A, then those within one of G. None lies off the grid."""
    cells = [
        (row + down, column + right)
        for (row, column), reach in ((state.start, 2), (state.goal, 1))
        for down, right in product(range(-reach, reach + 1), repeat=2)
        if abs(down) + abs(right) <= reach
    ]
    return [cell if state.contains(cell) else None for cell in cells]


def cell_example(state: Maze, split: str | None = None) -> Example:
    def characters(cell: Cell) -> tuple[int, int]:
        at = len(INSTRUCTIONS) + cell[0] * (2 * state.n_columns + 1) + 2 * cell[1] + 1
        return at, at + 1

    spans = {"cells": [cell and characters(cell) for cell in read_cells(state)]}
    return replace(actions.state_example(state, split), spans=spans)


def run_navigator(
    model: Model,
    episodes: Sequence[Maze] = (),
    *,
    out: str | os.PathLike[str],
    seed: int = 0,
    n_states: Mapping[str, int] = N_STATES,
    overwrite: bool = False,
) -> evaluation.Outcome:
    """Fit, certify at 5% added error, then score once on the test layouts beside the baselines."""
    layouts, out = navigator_layouts(episodes, seed, n_states), Path(out)
    layers = head_layers(model, DEPTHS)
    about = {"protocol": "navigator", "model": model.name, "layers": layers}
    splits = {
        name: [own.states[0].name for own in layouts if own.split == name] for name in N_LAYOUTS
    }
    protocol = {"seed": seed, "n_states": dict(n_states), **TRAINING, "splits": splits}
    evaluation.begin(out, about | protocol | {"instructions": INSTRUCTIONS}, overwrite=overwrite)

    examples = actions.action_examples(layouts, cell_example)
    store = partial(capture, examples=examples, tokens="cells", pool="parts", overwrite=overwrite)
    fit = partial(fit_probes, target="move", pool="concat", baselines=False, **TRAINING)
    cache = store(model, layers=layers, out=out / "cache")
    probes = fit(cache=cache)
    policy = certify_gate(probes, split_of(cache, "calibration"))
    policy.save(out / "gate")
    tune = readouts(policy.heads, probes.split[1])
    best = policy.heads[max(range(len(layers)), key=lambda n: int(tune.right(Gate(0.0, n)).sum()))]
    others: dict[str, Policy] = {f"layer {best.layer} alone": _live(model, best)}
    untrained = Model(replace(model.recipe, random_seed=seed), processor=model.processor)
    head = fit(cache=store(untrained, layers=[best.layer], out=out / "random-cache")).best
    others[f"random weights, layer {best.layer}"] = _live(untrained, head)
    others |= _without_a_model(
        actions.states_of(layouts, "train"), actions.states_of(layouts, "tune"), seed
    )

    states, mazes = (actions.states_of(layouts, split) for split in ("test", "episodes"))
    trials, found = evaluation.try_gates(
        model, policy, cell_example, probes.split[2], states, mazes, batch=200
    )
    for name, other in (others | {"bfs": actions.bfs_policy}).items():
        trials[name] = evaluation.try_policy(other, states, mazes, batch=200)
    assert policy.certificate
    found |= about | {"certificate": asdict(policy.certificate)}
    goals = [trials[name].counts["goals"] for name in ("early", *others)]
    adds = (
        "In goals, at the best fixed depth trained weights add {:+} to random ones, {:+} to the "
        "same head on raw cells and {:+} to an MLP on the raw grid. "
        "The gate adds {:+} to that depth."
    ).format(*(goals[1] - other for other in goals[2:]), goals[0] - goals[1])
    return evaluation.finish(
        out, trials, found, [f"The gate is {found['gate']}.", str(policy.certificate), adds]
    )


def _live(model: Model, head: Head) -> Policy:
    return evaluation.LivePolicy(Predictor(model, EarlyExit([head], Gate())), cell_example)


def _raw_grid(states: Sequence[Maze]) -> Tensor:
    """One-hot [state, cell, type]."""
    kinds = [[TYPES.index(state.type(cell)) for cell in state.cells] for state in states]
    return F.one_hot(torch.tensor(kinds), len(TYPES)).float()


def _raw_cells(states: Sequence[Maze]) -> Tensor:
    """For each cell that the heads read, its place and type as one one-hot vector."""
    chosen = [[[cell == own for cell in s.cells] for own in read_cells(s)] for s in states]
    return (torch.tensor(chosen)[..., None] * _raw_grid(states)[:, None]).flatten(1)


def _without_a_model(train: Sequence[Maze], tune: Sequence[Maze], seed: int) -> dict[str, Policy]:
    """The same head on raw cells, and a small MLP on the whole raw grid, on the same states."""
    y, y_tune = (
        targets.encode([[ACTIONS[m] for m in s.optimal_moves(s.start)] for s in states], _CLASSES)
        for states in (train, tune)
    )
    design, held_out = Design(_raw_cells(train)[None]), _raw_cells(tune)[None]
    ((head, _),) = fit_heads(design, y, held_out, y_tune, classes=_CLASSES, **TRAINING)
    mlp = _fit_mlp(_raw_grid(train).flatten(1), y, _raw_grid(tune).flatten(1), y_tune, seed)
    return {
        "linear on raw cells": lambda states: head.predict(_raw_cells(states)),
        "MLP on the raw grid": lambda states: [
            _CLASSES[n] for n in mlp(_raw_grid(states).flatten(1)).argmax(1)
        ],
    }


@torch.enable_grad()
def _fit_mlp(
    x: Tensor, y: Tensor, x_tune: Tensor, y_tune: Tensor, seed: int
) -> Callable[[Tensor], Tensor]:
    """Two hidden layers of 256, kept from the epoch with the least tuning loss."""
    nn, best = torch.nn, (torch.inf, {})  # type: ignore[var-annotated]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        hidden = [nn.Linear(x.shape[1], 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()]
        mlp = nn.Sequential(*hidden, nn.Linear(256, y.shape[1]))
        optimiser = torch.optim.AdamW(mlp.parameters(), 2e-3, weight_decay=0.1)
        for _ in range(60):
            for rows in torch.randperm(len(x)).split(256):
                optimiser.zero_grad()
                log_loss(mlp(x[rows]), y[rows], any_of=True).backward()
                optimiser.step()
            if (loss := log_loss(mlp(x_tune), y_tune, any_of=True).item()) < best[0]:
                best = loss, {name: value.clone() for name, value in mlp.state_dict().items()}
    mlp.load_state_dict(best[1])
    return mlp.requires_grad_(False)
