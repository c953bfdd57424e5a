"""Heads whose penalty and temperature are chosen on held-out rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from torch import Tensor

from probes.design import Design, Source, batches_of
from probes.fitting import fit_logistic, fit_ridge
from probes.head import LinearHead

PENALTIES = (1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0)


def fit_heads(
    design: Design,
    y: Tensor,
    tune: Source,
    y_tune: Tensor,
    *,
    classes: list[Any] | None,
    penalties: Sequence[float] | Tensor = PENALTIES,
    any_of: bool = False,
) -> list[tuple[LinearHead, float]]:
    """For each layer the head with the least tuning loss, and that loss.

    Targets are probabilities [row, class], or values [row, 1] if `classes` is None.
    """
    grid = torch.as_tensor(penalties, dtype=torch.float32).expand(len(design.mean), -1)
    if classes is None:
        weight, bias = fit_ridge(design, y, grid)
    else:
        weight, bias = fit_logistic(design, y, grid, any_of=any_of)
    parts = [torch.einsum("lnd,lpkd->lpnk", x, weight) for x in batches_of(tune)]
    heads = []
    for layer, outputs in enumerate(torch.cat(parts, dim=2) + bias[:, :, None]):
        if classes is None:
            trials = [(float((own - y_tune).square().mean()), 1.0) for own in outputs]
        else:
            trials = [_tempered(own, y_tune, any_of) for own in outputs]
        best = int(np.argmin([loss for loss, _ in trials]))
        own = weight[layer, best].clone(), bias[layer, best].clone()
        penalty = float(f"{grid[layer, best]:.6g}")
        heads.append((LinearHead(*own, classes, trials[best][1], penalty), trials[best][0]))
    return heads


def log_loss(logits: Tensor, y: Tensor, *, any_of: bool = False) -> Tensor:
    """The mean loss that `fit_logistic` minimises, without its penalty."""
    log_p = logits.log_softmax(1)
    return -((log_p + (y > 0).log()).logsumexp(1) if any_of else (log_p * y).sum(1)).mean()


def _tempered(logits: Tensor, y: Tensor, any_of: bool) -> tuple[float, float]:
    """The least log loss at a temperature from 1/5 to 10, and that temperature."""
    known = y.sum(1) > 0
    logits, y = logits[known], y[known]
    found = minimize_scalar(
        lambda log_t: float(log_loss(logits / np.exp(log_t), y, any_of=any_of)),
        bounds=np.log([0.2, 10]),
        options={"xatol": 0.01},
    )
    return float(found.fun), float(np.exp(found.x))
