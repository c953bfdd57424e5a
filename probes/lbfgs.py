"""L-BFGS for many independent problems at once, with one pass over the data for each step."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

Vectors = Float[Tensor, "problem d"]
Scalars = Float[Tensor, " problem"]
_HISTORY = 12


class Evaluation(NamedTuple):
    loss: Scalars
    gradient: Vectors


class _Correction(NamedTuple):
    """What one step showed about the Hessian: s, y and 1 / (s·y) in the usual notation."""

    step: Vectors
    gradient_change: Vectors
    inverse_curvature: Scalars
    """Zero for a problem that learnt nothing from this step."""


def minimise(
    objective: Callable[[Vectors], Evaluation],
    x: Vectors,
    *,
    tolerance: float = 1e-7,
    max_steps: int = 2000,
) -> Vectors:
    """The minimum of each problem, searched for from `x`.

    A problem whose step fails to descend halves it in the next pass, while the others move on.
    It is done when the quadratic model promises less than `tolerance`.
    """
    loss, gradient = objective(x)
    history: deque[_Correction] = deque(maxlen=_HISTORY)
    initial_scale = torch.ones_like(loss)
    step_size = torch.ones_like(loss)
    for _ in range(max_steps):
        step = -step_size[:, None] * _inverse_hessian_times(gradient, history, initial_scale)
        promised = -_dot(gradient, step)
        unfinished = promised > tolerance
        if not unfinished.any():
            break
        trial = objective(x + step)
        accepted = unfinished & (trial.loss <= loss - 1e-4 * promised)  # Armijo's condition

        change = trial.gradient - gradient
        curvature = _dot(step, change)
        informative = accepted & (curvature > 1e-3 * tolerance)
        history.append(_Correction(step, change, torch.where(informative, 1 / curvature, 0)))
        initial_scale = torch.where(informative, curvature / _dot(change, change), initial_scale)

        step_size = torch.where(accepted, 1, step_size / 2)
        x = torch.where(accepted[:, None], x + step, x)
        loss = torch.where(accepted, trial.loss, loss)
        gradient = torch.where(accepted[:, None], trial.gradient, gradient)
    return x


def _inverse_hessian_times(
    gradient: Vectors, history: Sequence[_Correction], initial_scale: Scalars
) -> Vectors:
    """The two-loop recursion, starting from `initial_scale` times the identity."""
    result = gradient.clone()
    alphas = []
    for correction in reversed(history):
        alpha = correction.inverse_curvature * _dot(correction.step, result)
        result.addcmul_(alpha[:, None], correction.gradient_change, value=-1)
        alphas.append(alpha)
    result *= initial_scale[:, None]
    for correction, alpha in zip(history, reversed(alphas), strict=True):
        beta = correction.inverse_curvature * _dot(correction.gradient_change, result)
        result.addcmul_((alpha - beta)[:, None], correction.step)
    return result


def _dot(a: Vectors, b: Vectors) -> Scalars:
    return (a * b).sum(1)
