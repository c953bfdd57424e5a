"""Logistic and ridge regression for several layers and penalties at once.

Both minimise the mean loss plus `penalty / 2` times the squared weights on standardised features,
which is scikit-learn's objective with C = 1 / (penalty * n) or alpha = penalty * n. Both take
penalties as [penalty] or [layer, penalty], and return weights [layer, penalty, output, d] and
biases [layer, penalty, output] in raw activation units.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from probes.design import Design
from probes.lbfgs import minimise

_Loss = Callable[[Tensor, slice], tuple[Tensor, Tensor]]
"""From outputs [layer, penalty, output, row] and their rows: the summed loss, and its slopes."""


def fit_ridge(design: Design, y: Tensor, penalties: Tensor) -> tuple[Tensor, Tensor]:
    """`y` is [row, output]."""
    mean, spread = y.mean(0), y.std(correction=0).clamp(min=1e-30)
    targets = ((y - mean) / spread).T.contiguous()

    def loss(outputs: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        residual = outputs - targets[:, rows]
        return residual.square().sum((2, 3)) / 2, residual

    weight, bias = _fit(design, loss, y.shape[1], penalties, curvature=1)
    return weight * spread, bias * spread + mean


def fit_logistic(
    design: Design, y: Tensor, penalties: Tensor, *, any_of: bool = False
) -> tuple[Tensor, Tensor]:
    """`y` is target probabilities [row, class].

    With `any_of`, the loss is minus the log of the total probability of the classes whose target
    is above zero. It lets the head favour one of several good answers, and is not convex.
    """
    targets, allowed = y.T.contiguous(), (y.T > 0).log()

    def loss(outputs: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        log_p = outputs.log_softmax(2)
        if any_of:
            good = log_p + allowed[:, rows]
            total, wanted = good.logsumexp(2).sum(-1), good.softmax(2)
        else:
            total, wanted = (log_p * targets[:, rows]).sum((2, 3)), targets[:, rows]
        # The floor keeps denormal numbers, which are very slow, out of the products.
        return -total, log_p.clamp_(min=-40).exp_() - wanted

    # Two softmax rows share what scikit-learn puts in one, so each is penalised twice as much.
    doubled = penalties * (2 if y.shape[1] == 2 else 1)
    return _fit(design, loss, y.shape[1], doubled, curvature=0.03)


def _fit(
    design: Design, loss: _Loss, n_outputs: int, penalties: Tensor, *, curvature: float
) -> tuple[Tensor, Tensor]:
    """`curvature` is a guess at the loss's second derivative. It sets the speed, not the result."""
    n_layers, n_components, width = design.components.shape
    penalty = penalties.expand(n_layers, -1).repeat_interleave(n_outputs, 1)[..., None]
    shape, components = (n_layers, penalty.shape[1], width + 1), design.components
    # The search runs in coordinates where the loss curves about equally in every direction.
    stretch = (curvature * design.variances[:, None] + penalty).rsqrt()
    rest, bias_stretch, exact = stretch[..., :1], curvature**-0.5, n_components == width

    def stretched(x: Tensor) -> Tensor:
        """For wide features, where all that the components miss is stretched like the least."""
        return (x @ components.mT * (stretch - rest)) @ components + rest * x

    def unpack(point: Tensor) -> tuple[Tensor, Tensor]:
        own, bias = point.view(shape).split([width, 1], dim=-1)
        return (own * stretch) @ components if exact else stretched(own), bias * bias_stretch

    def objective(point: Tensor) -> tuple[Tensor, Tensor]:
        weights, bias = unpack(point)
        raw, total = weights * design.scale, torch.zeros(())
        slope, bias_slope = torch.zeros_like(raw), torch.zeros_like(bias)
        for x, rows in design.batches():
            part, residual = loss((raw @ x.mT + bias).unflatten(1, (-1, n_outputs)), rows)
            total, residual = total + part, residual.flatten(1, 2)
            slope.baddbmm_(residual, x)
            bias_slope += residual.sum(-1, keepdim=True)
        slope = slope * design.scale / design.n_rows + penalty * weights
        own = slope @ components.mT * stretch if exact else stretched(slope)
        gradient = torch.cat([own, bias_slope * bias_stretch / design.n_rows], dim=-1)
        squares = (penalty * weights.square()).view(*total.shape, -1).sum(-1)
        return (total / design.n_rows + squares / 2).flatten(), gradient.view(total.numel(), -1)

    start = torch.zeros(shape).view(n_layers * shape[1] // n_outputs, -1)
    weights, bias = unpack(minimise(objective, start))
    weight = weights * design.scale
    bias = bias[..., 0] - (weight * design.mean).sum(-1)
    return weight.unflatten(1, (-1, n_outputs)), bias.unflatten(1, (-1, n_outputs))
