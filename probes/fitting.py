"""Logistic and ridge regression for several layers and penalties at once.

Both minimise the mean loss plus `penalty / 2` times the squared weights on standardised features,
which is scikit-learn's objective with C = 1 / (penalty * n) or alpha = penalty * n.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from probes.design import Design, with_rows
from probes.lbfgs import Curvature, Evaluation, Vectors, minimise

Penalties = Float[Tensor, "*layer penalty"]
"""The same for every layer, or each layer's own."""
_Outputs = Float[Tensor, "layer penalty output row"]
_Points = Float[Tensor, "layer penalty output d+1"]
"""Weights on standardised features, and then the bias."""
_OUTPUTS_AT_ONCE = 2**20
_LEAST_CURVATURE = 1e-7


class Coefficients(NamedTuple):
    """In raw activation units."""

    weight: Float[Tensor, "layer penalty output d"]
    bias: Float[Tensor, "layer penalty output"]


class _BatchLoss(NamedTuple):
    """Sums over some rows, and the gradient of each."""

    total: Float[Tensor, "layer penalty"]
    gradient: _Outputs
    curvature: Float[Tensor, "layer penalty output"]


_Loss = Callable[[_Outputs, slice], _BatchLoss]
"""Takes a batch's outputs, and which rows they are."""


def fit_ridge(design: Design, y: Float[Tensor, "row output"], penalties: Penalties) -> Coefficients:
    """Least squares. Biases have the dtype of `y`: timestamps, say, need float64."""
    mean = y.mean(0)
    spread = y.std(0, correction=0).clamp(min=1e-30)
    targets = ((y - mean) / spread).float().T.contiguous().to(design.device)

    def loss(outputs: _Outputs, rows: slice) -> _BatchLoss:
        residual = outputs - targets[:, rows]
        curvature = outputs.new_full(outputs.shape[:3], outputs.shape[3])
        return _BatchLoss(residual.square().sum((2, 3)) / 2, residual, curvature)

    problems = _Problems(design, loss, penalties, y.shape[1], is_softmax=False)
    standardised = problems.solve(problems.zeros(), roughly=False)
    return Coefficients(
        (standardised.weight * spread[:, None]).float(), standardised.bias.to(y) * spread + mean
    )


def fit_logistic(
    design: Design,
    y: Float[Tensor, "row class"],
    penalties: Penalties,
    *,
    any_of: bool = False,
    start: Coefficients | None = None,
    roughly: bool = False,
) -> Coefficients:
    """Softmax regression on the target probabilities `y`, searched for from `start`.

    With `any_of`, the loss is minus the log of the total probability of the classes whose target
    is above zero. It lets the head favour one of several good answers, and is not convex.
    """
    n_classes = y.shape[1]
    targets = y.T.contiguous().to(design.device)
    log_is_good = (targets > 0).log() if any_of else None

    def loss(outputs: _Outputs, rows: slice) -> _BatchLoss:
        log_p = outputs.log_softmax(2)
        if log_is_good is not None:
            log_p_good = log_p + log_is_good[:, rows]
            wanted = log_p_good.softmax(2)
            log_likelihood = log_p_good.logsumexp(2).sum(-1)
        else:
            wanted = targets[:, rows]
            log_likelihood = (log_p * wanted).sum((2, 3))
        # The floor keeps denormal numbers, which are very slow, out of the products.
        p = log_p.clamp_(min=-40).exp_()
        curvature = torch.addcmul(p, p, p, value=-1).sum(3)
        return _BatchLoss(-log_likelihood, p.sub_(wanted), curvature)

    if n_classes == 2:
        # Two softmax rows share what scikit-learn puts in one, so each is penalised twice as much.
        penalties = penalties * 2
    problems = _Problems(design, loss, penalties, n_classes, is_softmax=True)
    if start is not None:
        return problems.solve(problems.standardised(start), roughly=roughly)
    points = problems.zeros()
    log_prior = targets.mean(1).clamp(min=_LEAST_CURVATURE).log()
    points[..., -1] = log_prior - log_prior.mean()
    return problems.solve(points, roughly=roughly)


class _Problems:
    """One for each layer and penalty. All those of a layer share each matrix product."""

    def __init__(
        self, design: Design, loss: _Loss, penalties: Penalties, n_outputs: int, *, is_softmax: bool
    ) -> None:
        n_layers = len(design.mean)
        self._design = design
        self._loss = loss
        self._is_softmax = is_softmax
        self._penalty = penalties.to(design.mean).expand(n_layers, -1)[..., None, None]
        self._shape = (*self._penalty.shape[:2], n_outputs, design.n_features + 1)

    def zeros(self) -> _Points:
        return self._design.mean.new_zeros(self._shape)

    def standardised(self, raw: Coefficients) -> _Points:
        weight, bias = (x.to(self._design.device) for x in raw)
        centred_bias = bias + (weight * self._design.mean[:, None]).sum(-1)
        scaled = self._design.from_raw(weight.flatten(1, 2)).unflatten(1, self._shape[1:3])
        return torch.cat([scaled, centred_bias[..., None]], -1)

    def solve(self, start: _Points, *, roughly: bool) -> Coefficients:
        """The result is on the CPU."""
        flat = start.flatten(0, 1).flatten(1)
        best = minimise(self._objective, self._precondition, flat, roughly=roughly)
        best = best.view(self._shape)
        weight = self._design.to_raw(best[..., :-1].flatten(1, 2)).unflatten(1, self._shape[1:3])
        bias = best[..., -1] - (weight * self._design.mean[:, None]).sum(-1)
        return Coefficients(weight.cpu(), bias.cpu())

    def _objective(self, points: Vectors) -> Evaluation:
        """One pass over the features."""
        weight, bias = points.view(self._shape).tensor_split([-1], dim=-1)
        scaled = self._design.scaled(weight.flatten(1, 2))
        total = weight.new_zeros(self._shape[:2])
        curvature = weight.new_zeros(self._shape[:3])
        bias_gradient = torch.zeros_like(bias)
        weight_gradient = torch.zeros_like(scaled)
        n_at_once = max(_OUTPUTS_AT_ONCE // bias.numel(), 512)
        pieces = (x for batch in self._design.batches() for x in batch.x.split(n_at_once, dim=1))
        for x, rows in with_rows(pieces):
            of_batch = self._loss((scaled @ x.mT).unflatten(1, self._shape[1:3]).add_(bias), rows)
            total += of_batch.total
            curvature += of_batch.curvature
            weight_gradient.baddbmm_(of_batch.gradient.flatten(1, 2), x)
            bias_gradient += of_batch.gradient.sum(-1, keepdim=True)

        n_rows = self._design.n_rows
        shrinking = self._penalty * weight
        loss = total / n_rows + (shrinking * weight).sum((2, 3)) / 2
        by_data = self._design.scaled(weight_gradient).view_as(weight)
        by_weight = shrinking.add_(by_data, alpha=1 / n_rows)
        gradient = torch.cat([by_weight, bias_gradient / n_rows], -1)
        return Evaluation(
            loss.flatten(), gradient.view_as(points), curvature.flatten(0, 1) / n_rows
        )

    def _precondition(self, vectors: Tensor, curvature: Curvature) -> Tensor:
        """As if each output's loss curved equally at every row."""
        n_layers, n_penalties, n_outputs, _ = self._shape
        components = self._design.components
        of_weight, of_bias = vectors.view(n_layers, n_penalties, -1, *self._shape[2:]).tensor_split(
            [-1], dim=-1
        )
        by_output = curvature.view(n_layers, n_penalties, 1, n_outputs, 1).clamp(
            min=_LEAST_CURVATURE
        )
        if self._is_softmax:  # there a few rows have most of the curvature
            by_output = by_output / 2
        variances = self._design.variances[:, None, None, None]
        stretch = 1 / (by_output * variances + self._penalty[..., None])

        def along_components(x: Tensor, factors: Tensor) -> Tensor:
            coordinates = (x.flatten(1, 3) @ components.mT).unflatten(1, x.shape[1:4])
            return ((coordinates * factors).flatten(1, 3) @ components).view(x.shape)

        if self._design.is_rotated:
            of_weight = of_weight * stretch
        else:
            # What the components miss is stretched like the weakest of them. As the square of a
            # symmetric map, that stays positive definite under rounding.
            root = stretch.sqrt()
            for _ in range(2):
                of_weight = (
                    along_components(of_weight, root - root[..., :1]) + root[..., :1] * of_weight
                )
        result = torch.cat([of_weight, of_bias / by_output], -1)
        if self._is_softmax:  # adding the same to every class changes nothing
            result -= result.mean(3, keepdim=True)
        return result.view_as(vectors)
