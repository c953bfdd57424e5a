"""How good a head's outputs are: accuracy, R² and AUROC."""

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import ArrayLike
from torch import Tensor

from probes.intervals import Interval, RowWeights, group_mean, interval, share_interval


def score(
    outputs: Float[Tensor, "row output"],
    y: Float[Tensor, "row output"],
    groups: ArrayLike,
    *,
    classify: bool,
    weights: RowWeights | None = None,
) -> Interval:
    """Accuracy or R², with its 95% interval over groups."""
    if classify:
        right = y[torch.arange(len(y)), outputs.argmax(1)] > 0
        return share_interval(right.numpy(), groups, weights)
    return _r_squared(outputs[:, 0].numpy(), y[:, 0].double().numpy(), groups, weights)


def _r_squared(
    predicted: Float[np.ndarray, " row"],
    truth: Float[np.ndarray, " row"],
    groups: ArrayLike,
    weights: RowWeights | None,
) -> Interval:
    """1 - mean squared error / variance, and NaN where the truth is constant."""
    squared_error = group_mean((predicted - truth) ** 2, groups, weights)
    centred = truth - truth.mean()
    mean = group_mean(centred, groups, weights)
    mean_square = group_mean(centred**2, groups, weights)
    variance = mean_square - mean**2
    variance = np.where(variance > 1e-12 * mean_square, variance, np.nan)
    return interval(1 - squared_error / variance)


def auroc(
    probabilities: Float[Tensor, "row class"],
    y: Float[Tensor, "row class"],
    weights: RowWeights | None = None,
) -> float:
    """The mean over classes of one against the rest, where both occur."""
    from sklearn.metrics import roc_auc_score

    scores = [
        roc_auc_score(in_class, probability, sample_weight=weights)
        for in_class, probability in zip((y > 0).T, probabilities.T, strict=True)
        if in_class.any() and not in_class.all()
    ]
    return float(np.mean(scores)) if scores else np.nan
