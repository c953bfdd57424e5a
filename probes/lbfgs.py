"""L-BFGS for many independent problems at once, with one pass over the data for each step."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

Vectors = Float[Tensor, "problem d"]
Scalars = Float[Tensor, " problem"]
Curvature = Float[Tensor, "problem output"]
Preconditioner = Callable[[Float[Tensor, "problem n d"], Curvature], Float[Tensor, "problem n d"]]
"""A guess at the inverse Hessian, applied to n vectors. It sets the speed, not the result."""
_TOLERANCE = 1e-7
_ROUGH_SHARE = 5e-4
_HISTORY = 20


class Evaluation(NamedTuple):
    loss: Scalars
    gradient: Vectors
    curvature: Curvature
    """For the preconditioner."""


def minimise(
    objective: Callable[[Vectors], Evaluation],
    precondition: Preconditioner,
    x: Vectors,
    *,
    roughly: bool = False,
    max_steps: int = 2000,
) -> Vectors:
    """The minimum of each problem, searched for from `x`.

    A problem whose step fails to descend halves it in the next pass, while the others move on.
    It is done when the quadratic model promises almost no gain, or if `roughly` will do, a small
    share of the loss.
    """
    loss, gradient, curvature = objective(x)
    history = _History(x)
    step_size = torch.ones_like(loss)
    unfinished = torch.ones_like(loss, dtype=torch.bool)
    for _ in range(max_steps):
        direction = history.inverse_hessian_times(gradient, precondition, curvature)
        step = direction.mul_(-step_size[:, None])
        promised = -_dot(gradient, step)
        unfinished &= promised > (
            (_ROUGH_SHARE * loss).clamp(min=_TOLERANCE) if roughly else _TOLERANCE
        )
        if not unfinished.any():
            break
        moved = x + step
        trial = objective(moved)
        accepted = unfinished & (trial.loss <= loss - 1e-4 * promised)  # Armijo's condition

        change = trial.gradient - gradient
        history.add(
            step, change, is_informative=accepted & (_dot(step, change) > 1e-3 * _TOLERANCE)
        )
        step_size = torch.where(accepted, 1, step_size / 2)
        loss = torch.where(accepted, trial.loss, loss)
        x = torch.where(accepted[:, None], moved, x)
        gradient = torch.where(accepted[:, None], trial.gradient, gradient)
        curvature = torch.where(accepted[:, None], trial.curvature, curvature)
    return x


class _History:
    """The last steps s and changes y of the gradient, in the compact form of Byrd et al. (1994)."""

    def __init__(self, like: Vectors) -> None:
        n_problems, d = like.shape
        self._steps = like.new_zeros(n_problems, _HISTORY, d)
        self._changes = torch.zeros_like(self._steps)
        """Both are rings, with zeros where a problem learnt nothing from a step."""
        self._oldest = 0
        self._products = torch.eye(_HISTORY, device=like.device).repeat(n_problems, 1, 1)
        """s_i . y_j for i <= j, from the oldest on."""
        self._last_change = torch.zeros_like(like)
        self._last_product = like.new_zeros(n_problems)

    def add(self, step: Vectors, change: Vectors, *, is_informative: Tensor) -> None:
        slot = self._oldest
        self._oldest = (slot + 1) % _HISTORY
        self._steps[:, slot] = step.where(is_informative[:, None], 0)
        self._changes[:, slot] = change.where(is_informative[:, None], 0)
        column = self._by_age(self._changes[:, slot, None] @ self._steps.mT)[:, 0]
        self._last_change = torch.where(is_informative[:, None], change, self._last_change)
        self._last_product = torch.where(is_informative, column[:, -1], self._last_product)
        self._products = self._products.roll((-1, -1), (1, 2))
        self._products[:, :, -1] = column
        self._products[:, -1, -1] += ~is_informative

    def inverse_hessian_times(
        self, gradient: Vectors, precondition: Preconditioner, curvature: Curvature
    ) -> Vectors:
        """What the two-loop recursion gives, as two triangular solves. Vectors are rows."""
        g = gradient[:, None]
        along_steps = self._by_age(g @ self._steps.mT)
        alpha = torch.linalg.solve_triangular(self._products, along_steps.mT, upper=True).mT
        rest = g - self._by_slot(alpha) @ self._changes

        both = precondition(torch.cat([rest, self._last_change[:, None]], 1), curvature)
        scale = self._last_product / _dot(self._last_change, both[:, 1])
        result = both[:, :1] * scale.where(self._last_product > 0, 1)[:, None, None]

        diagonal = self._products.diagonal(dim1=1, dim2=2)[:, None]
        lacking = diagonal * alpha - self._by_age(result @ self._changes.mT)
        weights = torch.linalg.solve_triangular(self._products, lacking, upper=True, left=False)
        return result.baddbmm_(self._by_slot(weights), self._steps)[:, 0]

    def _by_age(self, values: Tensor) -> Tensor:
        return values.roll(-self._oldest, -1)

    def _by_slot(self, values: Tensor) -> Tensor:
        return values.roll(self._oldest, -1)


def _dot(a: Vectors, b: Vectors) -> Scalars:
    return (a * b).sum(1)
