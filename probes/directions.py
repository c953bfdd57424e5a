"""Heads along directions that are not fitted to the loss: class means, and the first component."""

from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from probes.design import Design
from probes.head import Classes, LinearHead
from probes.tuning import TunedHead, fit_heads, try_outputs

_Rows = Float[Tensor, "row d"]
_Targets = Float[Tensor, "row output"]
_WEAK_PENALTY = (1e-4,)


def fit_means(
    x: _Rows, y: _Targets, x_tune: _Rows, y_tune: _Targets, classes: Classes | None
) -> TunedHead:
    """The nearest class mean. For a number: a line along the rows' covariance with it."""
    mean = x.mean(0)
    centred = x - mean
    if classes is None:
        deviations = y - y.mean(0)
        directions = deviations.T.float() @ centred
        projections = centred @ directions.T
        slopes = (projections * deviations).sum(0) / projections.square().sum(0).clamp(min=1e-30)
        weight = (slopes[:, None] * directions).float()
        bias = y.mean(0) - weight @ mean
    else:
        n_rows = y.sum(0)
        means = y.T @ centred / n_rows[:, None].clamp(min=1e-30)
        # As logits of classes with equal, round spreads. The temperature does the rest.
        variance = (centred @ means.T).var(0).mean() / means.square().sum(1).mean().clamp(min=1e-30)
        weight = means / variance.clamp(min=1e-30)
        bias = -(weight * (mean + means / 2)).sum(1)
        bias[n_rows == 0] = -1e4
    head = LinearHead(weight, bias, classes)
    trial = try_outputs(head.logits(x_tune), y, y_tune, classes, any_of=False)
    return TunedHead(replace(head, temperature=trial.temperature), trial.loss)


def fit_component(
    x: _Rows, y: _Targets, x_tune: _Rows, y_tune: _Targets, classes: Classes | None
) -> TunedHead:
    """A head on the first principal component alone, which is found without the labels."""
    mean = x.mean(0)
    centred = x - mean
    if len(x) < x.shape[1]:
        left = torch.linalg.eigh(centred @ centred.T).eigenvectors[:, -1]
        axis = torch.nn.functional.normalize(left @ centred, dim=0)
    else:
        axis = torch.linalg.eigh(centred.T @ centred).eigenvectors[:, -1]
    train, tune = (((rows - mean) @ axis)[None, :, None] for rows in (x, x_tune))
    ((head, loss),) = fit_heads(
        Design(train), y, tune, y_tune, classes=classes, penalties=_WEAK_PENALTY
    )
    weight = head.weight * axis
    return TunedHead(replace(head, weight=weight, bias=head.bias - weight @ mean), loss)
