"""Heads whose penalty and temperature are chosen on held-out rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from scipy.optimize import minimize_scalar
from torch import Tensor

from probes.design import Design, Source, batches_of
from probes.fitting import Penalties, fit_logistic, fit_ridge
from probes.head import Classes, LinearHead

PENALTIES = (1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0)


class TunedHead(NamedTuple):
    head: LinearHead
    tune_loss: float


class Trial(NamedTuple):
    """How the head of one penalty does on the tuning rows."""

    loss: float
    temperature: float = 1.0


def fit_heads(
    design: Design,
    y: Float[Tensor, "row output"],
    tune: Source,
    y_tune: Float[Tensor, "tune_row output"],
    *,
    classes: Classes | None,
    penalties: Sequence[float] | Penalties = PENALTIES,
    any_of: bool = False,
) -> list[TunedHead]:
    """For each layer, the head with the least tuning loss.

    Targets are class probabilities, or columns of values if `classes` is None.
    """
    n_layers = len(design.mean)
    grid = torch.as_tensor(penalties, dtype=torch.float32).expand(n_layers, -1)
    if classes is None:
        weight, bias = fit_ridge(design, y, grid)
    else:
        weight, bias = fit_logistic(design, y, grid, any_of=any_of)
    products = [torch.einsum("lnd,lpkd->lpnk", x, weight) for x in batches_of(tune)]
    outputs: Float[Tensor, "layer penalty row output"] = torch.cat(products, 2) + bias[:, :, None]

    heads = []
    for layer in range(n_layers):
        trials = [try_outputs(values, y, y_tune, classes, any_of) for values in outputs[layer]]
        best = int(np.argmin([trial.loss for trial in trials]))
        head = LinearHead(
            weight[layer, best].clone(),
            bias[layer, best].clone(),
            classes,
            temperature=trials[best].temperature,
            penalty=float(f"{grid[layer, best]:.6g}"),  # 0.1, not float32's 0.10000000149
        )
        heads.append(TunedHead(head, trials[best].loss))
    return heads


def try_outputs(
    outputs: Float[Tensor, "tune_row output"],
    y_train: Float[Tensor, "row output"],
    y_tune: Float[Tensor, "tune_row output"],
    classes: Classes | None,
    any_of: bool,
) -> Trial:
    """The tuning loss of logits at their best temperature, or the squared error of values."""
    if classes is not None:
        return _best_temperature(outputs, y_tune, any_of)
    errors = (outputs - y_tune).square().mean(0)
    if len(errors) > 1:  # each target counts alike, whatever its unit
        errors = errors / y_train.var(0).clamp(min=1e-30)
    return Trial(float(errors.mean()))


def log_loss(
    logits: Float[Tensor, "row class"], y: Float[Tensor, "row class"], *, any_of: bool = False
) -> Float[Tensor, ""]:
    """The mean loss that `fit_logistic` minimises, without its penalty."""
    log_p = logits.log_softmax(1)
    if any_of:
        log_p_good = log_p + (y > 0).log()
        return -log_p_good.logsumexp(1).mean()
    return -(log_p * y).sum(1).mean()


def _best_temperature(
    logits: Float[Tensor, "row class"], y: Float[Tensor, "row class"], any_of: bool
) -> Trial:
    """The temperature from 1/5 to 10 with the least log loss."""
    has_known_class = y.sum(1) > 0
    logits = logits[has_known_class]
    y = y[has_known_class]

    def loss(log_temperature: float) -> float:
        return float(log_loss(logits / np.exp(log_temperature), y, any_of=any_of))

    minimum = minimize_scalar(loss, bounds=np.log([0.2, 10]), options={"xatol": 0.01})
    return Trial(float(minimum.fun), float(np.exp(minimum.x)))
