"""L-BFGS for many independent problems at once, with one pass over the data for each step."""

from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

_HISTORY = 12


def minimise(
    objective: Callable[[Tensor], tuple[Tensor, Tensor]],
    x: Tensor,
    *,
    tolerance: float = 1e-7,
    max_steps: int = 2000,
) -> Tensor:
    """`objective` maps points [problem, d] to their losses [problem] and gradients.

    A problem whose step fails to descend halves it in the next pass, while the others move on.
    It is done when the quadratic model promises less than `tolerance`.
    """
    loss, gradient = objective(x)
    history: deque[tuple[Tensor, Tensor, Tensor]] = deque(maxlen=_HISTORY)
    scale, size = torch.ones_like(loss), torch.ones_like(loss)
    for _ in range(max_steps):
        step = -size[:, None] * _inverse_hessian_times(gradient, history, scale)
        promised = -_dot(gradient, step)
        going = promised > tolerance
        if not going.any():
            break
        new_loss, new_gradient = objective(x + step)
        moved = going & (new_loss <= loss - 1e-4 * promised)
        change = new_gradient - gradient
        curvature = _dot(step, change)
        learnt = moved & (curvature > 1e-3 * tolerance)
        history.append((step, change, torch.where(learnt, 1 / curvature, 0)))
        scale = torch.where(learnt, curvature / _dot(change, change), scale)
        size = torch.where(moved, 1, size / 2)
        x, loss = torch.where(moved[:, None], x + step, x), torch.where(moved, new_loss, loss)
        gradient = torch.where(moved[:, None], new_gradient, gradient)
    return x


def _inverse_hessian_times(
    gradient: Tensor, history: deque[tuple[Tensor, Tensor, Tensor]], scale: Tensor
) -> Tensor:
    result, shares = gradient.clone(), []
    for step, change, weight in reversed(history):
        shares.append(weight * _dot(step, result))
        result.addcmul_(shares[-1][:, None], change, value=-1)
    result *= scale[:, None]
    for (step, change, weight), share in zip(history, reversed(shares), strict=True):
        result.addcmul_((share - weight * _dot(change, result))[:, None], step)
    return result


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(1)
