"""Heads whose penalty and temperature are chosen on held-out rows."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from scipy.optimize import minimize_scalar
from torch import Tensor

from probes.design import Design, Source, batches_of
from probes.fitting import Coefficients, Penalties, fit_logistic, fit_ridge
from probes.head import Classes, LinearHead

PENALTIES = (1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0)
_CLEAR_RISE = 1.05


class TunedHead(NamedTuple):
    head: LinearHead
    tune_loss: float


class Trial(NamedTuple):
    """How the head of one penalty does on the tuning rows."""

    loss: float
    temperature: float = 1.0


def fit_heads(
    design: Design,
    y: Float[Tensor, "row output"],
    tune: Source,
    y_tune: Float[Tensor, "tune_row output"],
    *,
    classes: Classes | None,
    penalties: Sequence[float] | Penalties = PENALTIES,
    any_of: bool = False,
    roughly: bool = False,
) -> list[TunedHead]:
    """For each layer, the head with the least tuning loss.

    Targets are class probabilities, or columns of values if `classes` is None. `roughly` stops
    short of the optimum, for a control whose weights are not kept.
    """
    n_layers = len(design.mean)
    grid = torch.as_tensor(penalties, dtype=torch.float32).expand(n_layers, -1)

    def tried(fitted: Coefficients, fitted_with: Penalties) -> list[list[TunedHead]]:
        """By layer and penalty."""
        weight = fitted.weight.to(design.device)
        products = [torch.einsum("lnd,lpkd->lpnk", x, weight) for x in batches_of(tune)]
        outputs = torch.cat(products, 2).cpu() + fitted.bias[:, :, None]
        heads: list[list[TunedHead]] = [[] for _ in range(n_layers)]
        for at in np.ndindex(*fitted_with.shape):
            trial = try_outputs(outputs[at], y, y_tune, classes, any_of)
            head = LinearHead(
                fitted.weight[at].clone(),
                fitted.bias[at].clone(),
                classes,
                temperature=trial.temperature,
                penalty=float(f"{fitted_with[at]:.6g}"),  # 0.1, not float32's 0.10000000149
            )
            heads[at[0]].append(TunedHead(head, trial.loss))
        return heads

    if classes is None:
        return [*map(_least_loss, tried(fit_ridge(design, y, grid), grid))]
    fit = partial(fit_logistic, design, y, any_of=any_of)
    start = None
    if grid.shape[1] > 1:
        chosen = [tuned.head for tuned in _along_the_path(fit, tried, grid)]
        grid = torch.tensor([[head.penalty] for head in chosen])
        weights = torch.stack([head.weight for head in chosen])
        start = Coefficients(weights[:, None], torch.stack([head.bias for head in chosen])[:, None])
    return [tuned for (tuned,) in tried(fit(grid, start=start, roughly=roughly), grid)]


def _along_the_path(
    fit: Callable[..., Coefficients],
    tried: Callable[[Coefficients, Penalties], list[list[TunedHead]]],
    grid: Float[Tensor, "layer penalty"],
) -> list[TunedHead]:
    """Each layer's best rough fit, from the strongest penalty on and each from the one before.

    Weak penalties take the longest, so a layer stops once its tuning loss has clearly risen.
    """
    by_layer: list[list[TunedHead]] = [[] for _ in grid]
    is_overfitted = [False] * len(grid)
    fitted = None
    for penalty in grid.sort(descending=True).values.split(1, dim=1):
        fitted = fit(penalty, start=fitted, roughly=True)
        for layer, (tuned,) in enumerate(tried(fitted, penalty)):
            if not is_overfitted[layer]:
                by_layer[layer].append(tuned)
                least = _least_loss(by_layer[layer]).tune_loss
                is_overfitted[layer] = tuned.tune_loss > _CLEAR_RISE * least
        if all(is_overfitted):
            break
    return [*map(_least_loss, by_layer)]


def _least_loss(heads: Sequence[TunedHead]) -> TunedHead:
    return min(heads, key=lambda tuned: tuned.tune_loss)


def try_outputs(
    outputs: Float[Tensor, "tune_row output"],
    y_train: Float[Tensor, "row output"],
    y_tune: Float[Tensor, "tune_row output"],
    classes: Classes | None,
    any_of: bool,
) -> Trial:
    """The tuning loss of logits at their best temperature, or the squared error of values."""
    if classes is not None:
        return _best_temperature(outputs, y_tune, any_of)
    errors = (outputs - y_tune).square().mean(0)
    if len(errors) > 1:  # each target counts alike, whatever its unit
        errors = errors / y_train.var(0).clamp(min=1e-30)
    return Trial(float(errors.mean()))


def log_loss(
    logits: Float[Tensor, "row class"], y: Float[Tensor, "row class"], *, any_of: bool = False
) -> Float[Tensor, ""]:
    """The mean loss that `fit_logistic` minimises, without its penalty."""
    log_p = logits.T.log_softmax(0)
    if any_of:
        log_p_good = log_p + (y.T > 0).log()
        return -log_p_good.logsumexp(0).mean()
    return -(log_p * y.T).sum() / len(y)


def _best_temperature(
    logits: Float[Tensor, "row class"], y: Float[Tensor, "row class"], any_of: bool
) -> Trial:
    """The temperature from 1/5 to 10 with the least log loss."""
    has_known_class = y.sum(1) > 0
    # With classes first, a softmax over a few of them is several times faster.
    logits = logits[has_known_class].T.contiguous().T
    y = y[has_known_class].T.contiguous().T

    def loss(log_temperature: float) -> float:
        return float(log_loss(logits / np.exp(log_temperature), y, any_of=any_of))

    minimum = minimize_scalar(loss, bounds=np.log([0.2, 10]), options={"xatol": 0.01})
    return Trial(float(minimum.fun), float(np.exp(minimum.x)))
