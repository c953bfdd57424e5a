"""Logistic and ridge regression for several layers and penalties at once.

Both minimise the mean loss plus `penalty / 2` times the squared weights on standardised features,
which is scikit-learn's objective with C = 1 / (penalty * n) or alpha = penalty * n. Both return
weights [layer, penalty, output, d] and biases [layer, penalty, output] in raw activation units.
"""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from torch import Tensor

from probes.lbfgs import minimise

_CURVATURE = 0.03
"""A typical p(1 - p) of a fitted head. It sets how fast the fit converges, and not its result."""


class Design:
    """Training features, standardised, with the eigenvectors of their correlations.

    `source` is [layer, row, d], or a function that yields it in batches of rows. The function is
    called once for each pass, so the data need not fit in memory.
    """

    def __init__(self, source: Tensor | Callable[[], Iterable[Tensor]]) -> None:
        self._source = (lambda: [source]) if isinstance(source, Tensor) else source
        self.n_rows, sums = 0, []
        for x in self._source():
            self.n_rows += x.shape[1]
            sums.append(sum(part.sum(1, dtype=torch.float64) for part in x.split(1024, 1)))
        self.mean = (torch.stack(sums).sum(0) / self.n_rows).float()  # type: ignore[arg-type]
        self._centred = [source - self.mean[:, None]] if isinstance(source, Tensor) else None
        covariance = sum(x.mT @ x for x, _ in self.batches()) / self.n_rows
        assert isinstance(covariance, Tensor)
        spread = covariance.diagonal(dim1=1, dim2=2).sqrt()
        # What varies by rounding alone is constant, and must not be scaled up into a feature.
        varies = spread > 1e-5 * self.mean.square().mean(1, keepdim=True).sqrt().maximum(self.mean.abs())
        self.inverse_spread = torch.where(varies, 1 / spread, 0)
        scale = self.inverse_spread[:, None]
        values, vectors = _eigh(covariance * scale * scale.mT)
        self.variances = values[:, -self.n_rows :].clamp(min=0)
        self.basis = vectors[..., -self.n_rows :] * scale.mT
        """[layer, d, component]: centred features times this are uncorrelated."""

    def batches(self) -> Iterator[tuple[Tensor, slice]]:
        """Centred features, and which rows they are."""
        start = 0
        for x in self._centred or (x - self.mean[:, None] for x in self._source()):
            yield x, slice(start, start := start + x.shape[1])

    def raw(self, weights: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        weight = (weights.flatten(1, 2) @ self.basis.mT).unflatten(1, weights.shape[1:3])
        return weight, bias - (weight * self.mean[:, None, None]).sum(-1)


def _eigh(matrices: Tensor) -> tuple[Tensor, Tensor]:
    try:
        values, vectors = torch.linalg.eigh(matrices)
    except torch.linalg.LinAlgError:  # float32 can fail to converge on very many equal values
        values, vectors = torch.linalg.eigh(matrices.double())
    return values.float(), vectors.float()


def fit_ridge(design: Design, y: Tensor, penalties: Tensor) -> tuple[Tensor, Tensor]:
    """`y` is [row, output], and `penalties` [penalty] or [layer, penalty]."""
    mean = y.mean(0)
    cross = sum((y[rows] - mean).T @ x for x, rows in design.batches()) / design.n_rows
    shrunk = design.variances[:, None, None] + penalties[..., None, None]
    return design.raw((cross @ design.basis)[:, None] / shrunk, mean)


def fit_logistic(
    design: Design, y: Tensor, penalties: Tensor, *, any_of: bool = False
) -> tuple[Tensor, Tensor]:
    """`y` is target probabilities [row, class], and `penalties` [penalty] or [layer, penalty].

    With `any_of`, the loss is minus the log of the total probability of the classes whose target
    is above zero. It lets the head favour one of several good answers, and is not convex.
    """
    n_layers, n_classes = len(design.mean), y.shape[1]
    # Two softmax rows share what scikit-learn puts in one, so each is penalised twice as much.
    penalty = penalties.expand(n_layers, -1)[..., None, None] * (2 if n_classes == 2 else 1)
    # In these coordinates the loss curves about equally in every direction.
    stretch = (_CURVATURE * design.variances[:, None, None] + penalty).rsqrt()
    shape = (n_layers, penalty.shape[1], n_classes, stretch.shape[-1] + 1)
    targets, allowed = y.T.contiguous(), (y.T > 0).log()

    def unpack(point: Tensor) -> tuple[Tensor, Tensor]:
        return point.view(shape)[..., :-1] * stretch, point.view(shape)[..., -1:] / _CURVATURE**0.5

    def objective(point: Tensor) -> tuple[Tensor, Tensor]:
        weights, bias = unpack(point)
        raw = weights.flatten(1, 2) @ design.basis.mT
        loss, slope, bias_slope = torch.zeros(shape[:2]), torch.zeros_like(raw), 0 * bias
        for x, rows in design.batches():
            log_p = ((raw @ x.mT).unflatten(1, shape[1:3]) + bias).log_softmax(2)
            if any_of:
                loss -= (log_p + allowed[:, rows]).logsumexp(2).sum(-1)
                wanted = (log_p + allowed[:, rows]).softmax(2)
            else:
                loss -= (log_p * (wanted := targets[:, rows])).sum((2, 3))
            # The floor keeps denormal numbers, which are very slow, out of the products.
            residual = log_p.clamp_(min=-40).exp_() - wanted
            slope.baddbmm_(residual.flatten(1, 2), x)
            bias_slope += residual.sum(-1, keepdim=True)
        slope = (slope @ design.basis).view_as(weights) / design.n_rows + penalty * weights
        loss = loss / design.n_rows + (penalty * weights.square()).sum((2, 3)) / 2
        gradient = torch.cat([slope * stretch, bias_slope / design.n_rows / _CURVATURE**0.5], -1)
        return loss.flatten(), gradient.flatten(2).flatten(0, 1)

    weights, bias = unpack(minimise(objective, torch.zeros(shape).flatten(2).flatten(0, 1)))
    return design.raw(weights, bias[..., 0])


def log_loss(logits: Tensor, y: Tensor, *, any_of: bool = False) -> Tensor:
    """The mean loss of logits [..., row, class]."""
    log_p = logits.log_softmax(-1)
    return -((log_p + (y > 0).log()).logsumexp(-1) if any_of else (log_p * y).sum(-1)).mean(-1)


def fit_temperature(logits: Tensor, y: Tensor, *, any_of: bool = False) -> float:
    """The divisor of the logits, from 1/10 to 10, with the least loss on held-out rows."""

    def loss(log_temperature: float) -> float:
        return float(log_loss(logits.double() / np.exp(log_temperature), y, any_of=any_of))

    return float(np.exp(minimize_scalar(loss, bounds=np.log([0.1, 10])).x))
