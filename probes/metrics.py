"""How good a head's outputs are: accuracy, balanced accuracy, AUROC and R², over groups."""

import numpy as np
import torch
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from torch import Tensor

from probes.intervals import (
    Estimate,
    Interval,
    RowWeights,
    bounded_interval,
    group_mean,
    group_numbers,
    interval,
    ratio,
)

Outputs = Float[Tensor, "row output"]
"""Class probabilities, or a column for each numeric target. Targets have the same form."""


def score(
    outputs: Outputs,
    y: Outputs,
    groups: ArrayLike,
    *,
    classify: bool,
    weights: RowWeights | None = None,
) -> Interval:
    """Accuracy or R², with a 95% interval over groups that stays within its range."""
    estimate = score_estimate(outputs, y, groups, classify=classify, weights=weights)
    if classify:
        return bounded_interval(estimate, groups, weights)
    # The unexplained share is positive and skewed, so its interval is found on a log scale.
    _, low, high = interval(np.log(np.maximum(1 - estimate, 1e-12)))
    with np.errstate(over="ignore"):
        return Interval(float(estimate[0]), 1 - np.exp(high), 1 - np.exp(low))


def score_estimate(
    outputs: Outputs,
    y: Outputs,
    groups: ArrayLike,
    *,
    classify: bool,
    weights: RowWeights | None = None,
) -> Estimate:
    """Accuracy, or the mean R² of the targets."""
    if classify:
        return group_mean(_is_right(outputs, y), groups, weights)
    pairs = zip(outputs.numpy().T, y.double().numpy().T, strict=True)
    return np.mean([_r_squared(*pair, groups, weights) for pair in pairs], axis=0)


def _is_right(outputs: Outputs, y: Outputs) -> np.ndarray:
    return (y[torch.arange(len(y)), outputs.argmax(1)] > 0).numpy()


def _r_squared(
    predicted: Float[np.ndarray, " row"],
    truth: Float[np.ndarray, " row"],
    groups: ArrayLike,
    weights: RowWeights | None,
) -> Estimate:
    """1 - mean squared error / variance, and NaN where the truth is constant."""
    squared_error = group_mean((predicted - truth) ** 2, groups, weights)
    centred = truth - truth.mean()
    mean = group_mean(centred, groups, weights)
    mean_square = group_mean(centred**2, groups, weights)
    variance = mean_square - mean**2
    variance = np.where(variance > 1e-12 * mean_square, variance, np.nan)
    return 1 - squared_error / variance


def balanced_accuracy(outputs: Outputs, y: Outputs, groups: ArrayLike) -> Interval:
    """The mean, over the classes that occur, of the accuracy on their rows."""
    group = group_numbers(groups)
    is_right = _is_right(outputs, y)
    recalls = [_mean(is_right, shares, group) for shares in y.numpy().T if shares.any()]
    return _mean_of_classes(recalls, group)


def auroc(
    probabilities: Outputs,
    y: Outputs,
    groups: ArrayLike,
    weights: RowWeights | None = None,
    *,
    folds: Int[np.ndarray, " row"] | None = None,
) -> Interval:
    """The mean over classes of one against the rest, where both occur.

    Its variance is DeLong's, with groups as the units (Obuchowski, 1997). With the `folds` of a
    cross-validation, whose heads are not on one scale, rows are compared only within a fold.
    """
    group = group_numbers(groups)
    weights = np.ones(len(y)) if weights is None else weights
    folds = np.zeros(len(y), int) if folds is None else folds
    areas = []
    for in_class, scores in zip((y > 0).numpy().T, probabilities.numpy().T, strict=True):
        positive = weights * in_class
        negative = weights * ~in_class
        wins = np.zeros(len(y))
        has_rivals = np.zeros(len(y), bool)
        for fold in (folds == number for number in np.unique(folds)):
            if in_class[fold].any() and not in_class[fold].all():
                _, rank = np.unique(scores[fold], return_inverse=True)
                over_negatives = _share_below(rank, negative[fold])
                wins[fold] = np.where(
                    in_class[fold], over_negatives, 1 - _share_below(rank, positive[fold])
                )
                has_rivals[fold] = True
        if has_rivals.any():
            of_positives = _mean(wins, positive * has_rivals, group)
            of_negatives = _mean(wins, negative * has_rivals, group)
            area = of_positives + of_negatives - of_negatives[0]
            areas.append(area[0] + (area - area[0]) * _dependence(len(np.unique(folds))))
    return _mean_of_classes(areas, group)


def _dependence(n_folds: int) -> float:
    """The most by which a standard error grows because folds train each other's heads."""
    return float(np.sqrt(1 + (n_folds - 3) / (n_folds - 2))) if n_folds > 3 else 1.0


def _share_below(rank: np.ndarray, weights: RowWeights) -> Float[np.ndarray, " row"]:
    """For each row, the share of the weight that ranks lower. Ties count half."""
    at_rank = np.bincount(rank, weights)
    return np.asarray(((at_rank.cumsum() - at_rank / 2) / at_rank.sum())[rank])


def _mean(values: np.ndarray, weights: RowWeights, group: np.ndarray) -> Estimate:
    """Without the only group that has any weight, it is taken to stay as it is."""
    estimate = ratio(np.bincount(group, weights * values), np.bincount(group, weights))
    return np.where(np.isnan(estimate), estimate[0], estimate)


def _mean_of_classes(estimates: list[Estimate], group: np.ndarray) -> Interval:
    if not estimates:
        return Interval(np.nan, np.nan, np.nan)
    estimate = np.mean(estimates, axis=0)
    estimate[0] = estimate[0].clip(0, 1)  # rounding may leave it a hair outside
    return bounded_interval(estimate, group)
