"""Logistic and ridge regression for several layers and penalties at once.

Both minimise the mean loss plus `penalty / 2` times the squared weights on standardised features,
which is scikit-learn's objective with C = 1 / (penalty * n) or alpha = penalty * n.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from probes.design import Design
from probes.lbfgs import Evaluation, Vectors, minimise

Penalties = Float[Tensor, "*layer penalty"]
"""The same for every layer, or each layer's own."""
_Outputs = Float[Tensor, "layer penalty output row"]
# A unit is one output under one penalty. All units of a layer share one matrix product.
_Weights = Float[Tensor, "layer unit d"]
_PerUnit = Float[Tensor, "layer unit 1"]


class Coefficients(NamedTuple):
    """In raw activation units."""

    weight: Float[Tensor, "layer penalty output d"]
    bias: Float[Tensor, "layer penalty output"]


class _BatchLoss(NamedTuple):
    total: Float[Tensor, "layer penalty"]
    gradient: _Outputs


_Loss = Callable[[_Outputs, slice], _BatchLoss]
"""Takes a batch's outputs, and which rows they are."""


def fit_ridge(design: Design, y: Float[Tensor, "row output"], penalties: Penalties) -> Coefficients:
    """Least squares. Biases have the dtype of `y`: timestamps, say, need float64."""
    mean = y.mean(0)
    spread = y.std(0, correction=0).clamp(min=1e-30)
    targets = ((y - mean) / spread).float().T.contiguous()

    def loss(outputs: _Outputs, rows: slice) -> _BatchLoss:
        residual = outputs - targets[:, rows]
        return _BatchLoss(residual.square().sum((2, 3)) / 2, residual)

    standardised = _fit(design, loss, y.shape[1], penalties, curvature=1)
    return Coefficients(
        (standardised.weight * spread[:, None]).float(), standardised.bias.to(y) * spread + mean
    )


def fit_logistic(
    design: Design, y: Float[Tensor, "row class"], penalties: Penalties, *, any_of: bool = False
) -> Coefficients:
    """Softmax regression on the target probabilities `y`.

    With `any_of`, the loss is minus the log of the total probability of the classes whose target
    is above zero. It lets the head favour one of several good answers, and is not convex.
    """
    n_classes = y.shape[1]
    targets = y.T.contiguous()
    log_is_good = (y.T > 0).log()

    def loss(outputs: _Outputs, rows: slice) -> _BatchLoss:
        log_p = outputs.log_softmax(2)
        if any_of:
            log_p_good = log_p + log_is_good[:, rows]
            wanted = log_p_good.softmax(2)
            log_likelihood = log_p_good.logsumexp(2).sum(-1)
        else:
            wanted = targets[:, rows]
            log_likelihood = (log_p * wanted).sum((2, 3))
        # The floor keeps denormal numbers, which are very slow, out of the products.
        probabilities = log_p.clamp_(min=-40).exp_()
        return _BatchLoss(-log_likelihood, probabilities - wanted)

    if n_classes == 2:
        # Two softmax rows share what scikit-learn puts in one, so each is penalised twice as much.
        penalties = penalties * 2
    return _fit(design, loss, n_classes, penalties, curvature=0.03)


class _Parameters(NamedTuple):
    """On standardised features. Their gradient has the same form."""

    weight: _Weights
    bias: _PerUnit


class _Preconditioner:
    """Coordinates for the search, in which the loss curves about equally in every direction.

    `curvature` is a guess at the loss's second derivative. It sets the speed, not the result.
    """

    def __init__(self, design: Design, penalty: _PerUnit, curvature: float) -> None:
        _, n_components, width = design.components.shape
        self._components = design.components
        self._has_all_components = n_components == width
        self._stretch = (curvature * design.variances[:, None] + penalty).rsqrt()
        self._bias_stretch = curvature**-0.5
        self._n_rows = design.n_rows

    def parameters(self, point: Float[Tensor, "layer unit d+1"]) -> _Parameters:
        """The weights and biases at a point of the search."""
        coordinates = point[..., :-1]
        if self._has_all_components:
            weight = (coordinates * self._stretch) @ self._components
        else:
            weight = self._stretched(coordinates)
        return _Parameters(weight, point[..., -1:] * self._bias_stretch)

    def gradient(
        self, weight_gradient: _Weights, summed_bias_gradient: _PerUnit
    ) -> Float[Tensor, "layer unit d+1"]:
        """The chain rule through `parameters`. The bias's gradient comes as a sum over rows."""
        if self._has_all_components:
            by_weight = weight_gradient @ self._components.mT * self._stretch
        else:
            by_weight = self._stretched(weight_gradient)
        by_bias = summed_bias_gradient * self._bias_stretch / self._n_rows
        return torch.cat([by_weight, by_bias], dim=-1)

    def _stretched(self, x: _Weights) -> _Weights:
        """For wide features: what the components miss is stretched like the weakest of them."""
        weakest = self._stretch[..., :1]
        along_components = x @ self._components.mT * (self._stretch - weakest)
        return along_components @ self._components + weakest * x


def _fit(
    design: Design, loss: _Loss, n_outputs: int, penalties: Penalties, *, curvature: float
) -> Coefficients:
    """One L-BFGS problem for each layer and penalty."""
    n_layers, _, width = design.mean.shape
    penalties = penalties.expand(n_layers, -1)
    n_problems = penalties.numel()
    penalty: _PerUnit = penalties.repeat_interleave(n_outputs, 1)[..., None]
    preconditioner = _Preconditioner(design, penalty, curvature)

    def parameters_at(points: Vectors) -> _Parameters:
        return preconditioner.parameters(points.view(n_layers, -1, width + 1))

    def objective(points: Vectors) -> Evaluation:
        parameters = parameters_at(points)
        total, gradient = _sum_over_rows(design, loss, parameters, n_outputs)
        penalty_term = (penalty * parameters.weight.square()).view(*total.shape, -1).sum(-1) / 2
        penalised_loss = total / design.n_rows + penalty_term
        weight_gradient = gradient.weight / design.n_rows + penalty * parameters.weight
        search_gradient = preconditioner.gradient(weight_gradient, gradient.bias)
        return Evaluation(penalised_loss.flatten(), search_gradient.view(n_problems, -1))

    start = torch.zeros(n_problems, n_outputs * (width + 1))
    best = parameters_at(minimise(objective, start))
    weight = best.weight * design.scale
    bias = best.bias[..., 0] - (weight * design.mean).sum(-1)
    return Coefficients(weight.unflatten(1, (-1, n_outputs)), bias.unflatten(1, (-1, n_outputs)))


def _sum_over_rows(
    design: Design, loss: _Loss, parameters: _Parameters, n_outputs: int
) -> tuple[Float[Tensor, "layer penalty"], _Parameters]:
    """The loss and its gradient, without the penalty, in one pass over the features."""
    # Scaling the weights is the same as standardising the features, and much cheaper.
    weight = parameters.weight * design.scale
    total = torch.zeros(())
    weight_gradient = torch.zeros_like(weight)
    bias_gradient = torch.zeros_like(parameters.bias)
    for x, rows in design.batches():
        outputs = (weight @ x.mT + parameters.bias).unflatten(1, (-1, n_outputs))
        batch_loss = loss(outputs, rows)
        total = total + batch_loss.total
        unit_gradient = batch_loss.gradient.flatten(1, 2)
        weight_gradient.baddbmm_(unit_gradient, x)
        bias_gradient += unit_gradient.sum(-1, keepdim=True)
    return total, _Parameters(weight_gradient * design.scale, bias_gradient)
