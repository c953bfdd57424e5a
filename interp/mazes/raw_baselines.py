"""Baselines that need no model: chance, and policies fitted on one-hot grids."""

import random
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from einops import einsum
from jaxtyping import Float
from torch import Tensor, nn

from interp.mazes.actions import CLASSES, Policy, nearby_cells, optimal_actions
from interp.mazes.task.maze import TYPES, Maze
from interp.probing import targets
from probes import Design, fit_heads
from probes.tuning import PENALTIES, log_loss

_MLP_WIDTH = 256
_N_EPOCHS = 60
_BATCH_SIZE = 256


def chance_policy(seed: int) -> Policy:
    rng = random.Random(seed)
    return lambda states: rng.choices(CLASSES, k=len(states))


def constant_policy(train: Sequence[Maze]) -> Policy:
    """Always the move that is optimal in the most training states."""
    move = CLASSES[int((_targets(train) > 0).sum(0).argmax())]
    return lambda states: [move] * len(states)


def linear_policy(
    train: Sequence[Maze],
    tune: Sequence[Maze],
    features: Callable[[Sequence[Maze]], Float[Tensor, "state feature"]],
    *,
    penalties: Sequence[float] = PENALTIES,
    any_of: bool = False,
) -> Policy:
    """A probe's kind of head, on `flat_grid` or `raw_cells`."""
    # fit_heads fits a head for each layer, so the features get a layer axis of one.
    ((head, _),) = fit_heads(
        Design(features(train)[None]),
        _targets(train),
        features(tune)[None],
        _targets(tune),
        classes=CLASSES,
        penalties=penalties,
        any_of=any_of,
    )
    return lambda states: head.predict(features(states))


def mlp_policy(train: Sequence[Maze], tune: Sequence[Maze], *, seed: int) -> Policy:
    """A small MLP on the whole raw grid."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        mlp = _fit_mlp(flat_grid(train), _targets(train), flat_grid(tune), _targets(tune))
    return lambda states: [CLASSES[index] for index in mlp(flat_grid(states)).argmax(1)]


def _targets(states: Sequence[Maze]) -> Float[Tensor, "state action"]:
    return targets.encode([optimal_actions(state) for state in states], CLASSES)


def _one_hot_grid(states: Sequence[Maze]) -> Float[Tensor, "state cell type"]:
    types = [[TYPES.index(state.type(cell)) for cell in state.cells] for state in states]
    return F.one_hot(torch.tensor(types), len(TYPES)).float()


def flat_grid(states: Sequence[Maze]) -> Float[Tensor, "state feature"]:
    return _one_hot_grid(states).flatten(1)


def raw_cells(states: Sequence[Maze]) -> Float[Tensor, "state feature"]:
    """For each cell that the heads read, its place and type as one one-hot vector."""
    places = torch.tensor([_one_hot_places(state) for state in states]).float()
    features = einsum(
        places,
        _one_hot_grid(states),
        "state nearby cell, state cell type -> state nearby cell type",
    )
    return features.flatten(1)


def _one_hot_places(state: Maze) -> list[list[bool]]:
    cells = state.cells
    return [[cell == nearby for cell in cells] for nearby in nearby_cells(state)]


@torch.enable_grad()
def _fit_mlp(
    x: Float[Tensor, "train feature"],
    y: Float[Tensor, "train action"],
    x_tune: Float[Tensor, "tune feature"],
    y_tune: Float[Tensor, "tune action"],
) -> nn.Module:
    """Two hidden layers, kept from the epoch with the least tuning loss."""
    mlp = nn.Sequential(
        nn.Linear(x.shape[1], _MLP_WIDTH),
        nn.ReLU(),
        nn.Linear(_MLP_WIDTH, _MLP_WIDTH),
        nn.ReLU(),
        nn.Linear(_MLP_WIDTH, y.shape[1]),
    )
    optimiser = torch.optim.AdamW(mlp.parameters(), lr=2e-3, weight_decay=0.1)
    best_loss = torch.inf
    best_weights: dict[str, Tensor] = {}
    for _ in range(_N_EPOCHS):
        for rows in torch.randperm(len(x)).split(_BATCH_SIZE):
            optimiser.zero_grad()
            log_loss(mlp(x[rows]), y[rows], any_of=True).backward()
            optimiser.step()
        tune_loss = log_loss(mlp(x_tune), y_tune, any_of=True).item()
        if tune_loss < best_loss:
            best_loss = tune_loss
            best_weights = {name: value.clone() for name, value in mlp.state_dict().items()}
    mlp.load_state_dict(best_weights)
    return mlp.requires_grad_(False)
