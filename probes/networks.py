"""Heads that are trained by gradient steps: a small MLP, and attention over an example's tokens.

Both keep the step with the least loss on the tuning rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int64
from torch import Tensor

from probes.head import Classes, LinearHead
from probes.tuning import TunedHead, log_loss, try_outputs

HIDDEN_WIDTH = 64
_MAX_STEPS = 3000
_STEPS_BETWEEN_CHECKS = 10
_PATIENCE = 20
"""In checks."""
_Targets = Float[Tensor, "row output"]


@dataclass(frozen=True)
class Sequences:
    """Examples with any number of tokens each."""

    tokens: Float[Tensor, "token d"]
    lengths: Int64[Tensor, " example"]

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, examples: Int64[Tensor, " chosen"]) -> "Sequences":
        lengths = self.lengths[examples]
        shifts = self.lengths.cumsum(0)[examples] - lengths.cumsum(0)
        tokens = shifts.repeat_interleave(lengths) + torch.arange(int(lengths.sum()))
        return Sequences(self.tokens[tokens], lengths)


def attend(sequences: Sequences, query: Float[Tensor, " d"]) -> Float[Tensor, "example d"]:
    """Each example's tokens, averaged with the weights softmax(token . query)."""
    tokens = sequences.tokens.float()
    return _softmax_mean(tokens @ query, tokens, sequences.lengths)


def _softmax_mean(
    scores: Float[Tensor, " token"], values: Float[Tensor, "token k"], lengths: Int64[Tensor, " n"]
) -> Float[Tensor, "n k"]:
    example = torch.repeat_interleave(lengths)
    highest = torch.segment_reduce(scores.detach(), "max", lengths=lengths)
    weights = (scores - highest[example]).exp()[:, None]
    totals = weights.new_zeros(len(lengths), 1).index_add(0, example, weights)
    sums = values.new_zeros(len(lengths), values.shape[1]).index_add(0, example, weights * values)
    return sums / totals


@dataclass(frozen=True)
class _Scaling:
    """What is subtracted from each column, and what it is then divided by."""

    mean: Tensor
    spread: Tensor

    @classmethod
    def of(cls, values: Float[Tensor, "row column"]) -> "_Scaling":
        mean = values.mean(0)
        spread = values.std(0, correction=0)
        # What varies by rounding alone is constant, and must not be scaled up into a feature.
        size = mean.abs().maximum(mean.square().mean().sqrt())
        precision = 100 * torch.finfo(values.dtype).eps
        return cls(mean, spread.where(spread > precision * size, torch.inf))

    def __call__(self, values: Float[Tensor, "row column"]) -> Float[Tensor, "row column"]:
        return ((values - self.mean) / self.spread).float()


class _Problem:
    """The targets as a network is trained on them."""

    def __init__(
        self, y: _Targets, y_tune: _Targets, classes: Classes | None, any_of: bool
    ) -> None:
        self._y = y
        self._y_tune = y_tune
        self._classes = classes
        self._any_of = any_of
        self._scaling = _Scaling.of(y) if classes is None else None
        self.train, self.tune = (self._scaling(v) if self._scaling else v for v in (y, y_tune))

    def loss(self, outputs: _Targets, y: _Targets) -> Float[Tensor, ""]:
        if self._classes is None:
            return F.mse_loss(outputs, y)
        has_known_class = y.sum(1) > 0
        return log_loss(outputs[has_known_class], y[has_known_class], any_of=self._any_of)

    def tuned(self, head: LinearHead, x_tune: Float[Tensor, "row d"]) -> TunedHead:
        """With its outputs in the targets' own units, or at their best temperature."""
        head = replace(head, classes=self._classes)
        if self._scaling:
            spread = self._scaling.spread.nan_to_num(posinf=0)
            weight = (head.weight * spread[:, None]).float()
            head = replace(head, weight=weight, bias=head.bias * spread + self._scaling.mean)
        trial = try_outputs(head.logits(x_tune), self._y, self._y_tune, self._classes, self._any_of)
        return TunedHead(replace(head, temperature=trial.temperature), trial.loss)


def fit_mlp(
    x: Float[Tensor, "row d"],
    y: _Targets,
    x_tune: Float[Tensor, "tune_row d"],
    y_tune: _Targets,
    classes: Classes | None,
    *,
    any_of: bool = False,
    seed: int = 0,
) -> TunedHead:
    """One hidden layer with ReLU, on standardised features."""
    problem = _Problem(y, y_tune, classes, any_of)
    scaling = _Scaling.of(x)
    train = scaling(x)
    tune = scaling(x_tune)
    generator = torch.Generator().manual_seed(seed)
    width = x.shape[1]
    hidden_weight = torch.randn(HIDDEN_WIDTH, width, generator=generator) / (3 * width) ** 0.5
    hidden_bias = torch.zeros(HIDDEN_WIDTH)
    weight = torch.randn(y.shape[1], HIDDEN_WIDTH, generator=generator) / (3 * HIDDEN_WIDTH) ** 0.5
    bias = torch.zeros(y.shape[1])

    def outputs(rows: Float[Tensor, "n d"]) -> _Targets:
        return F.linear(F.linear(rows, hidden_weight, hidden_bias).relu(), weight, bias)

    def batch_loss() -> Tensor:
        rows = torch.randint(len(train), (256,), generator=generator)
        return problem.loss(outputs(train[rows]), problem.train[rows])

    parameters = [hidden_weight, hidden_bias, weight, bias]
    _train(parameters, batch_loss, lambda: problem.loss(outputs(tune), problem.tune), width)
    raw_weight = hidden_weight / scaling.spread
    raw_bias = hidden_bias - raw_weight @ scaling.mean
    return problem.tuned(
        LinearHead(weight, bias, hidden_weight=raw_weight, hidden_bias=raw_bias), x_tune
    )


def fit_attention(
    x: Sequences,
    y: _Targets,
    x_tune: Sequences,
    y_tune: _Targets,
    classes: Classes | None,
    *,
    any_of: bool = False,
    seed: int = 0,
) -> TunedHead:
    """One learnt query pools the tokens for a linear head. It starts as their mean."""
    problem = _Problem(y, y_tune, classes, any_of)
    scaling = _Scaling.of(x.tokens)
    train, tune = (Sequences(scaling(part.tokens), part.lengths) for part in (x, x_tune))
    generator = torch.Generator().manual_seed(seed)
    width = x.tokens.shape[1]
    query = torch.zeros(width)
    weight = torch.zeros(y.shape[1], width)
    bias = torch.zeros(y.shape[1])

    def outputs(batch: Sequences) -> _Targets:
        return _softmax_mean(batch.tokens @ query, batch.tokens @ weight.T, batch.lengths) + bias

    def batch_loss() -> Tensor:
        examples = torch.randint(len(train), (64,), generator=generator)
        return problem.loss(outputs(train[examples]), problem.train[examples])

    _train(
        [query, weight, bias], batch_loss, lambda: problem.loss(outputs(tune), problem.tune), width
    )
    raw_query = query / scaling.spread  # the mean shifts all of an example's scores alike
    raw_weight = weight / scaling.spread
    head = LinearHead(raw_weight, bias - raw_weight @ scaling.mean, query=raw_query)
    return problem.tuned(head, attend(x_tune, raw_query))


def _train(
    parameters: Sequence[Tensor],
    batch_loss: Callable[[], Tensor],
    tune_loss: Callable[[], Tensor],
    width: int,
) -> None:
    """In place, with AdamW. A step moves every weight about alike, so wide layers take less."""
    for parameter in parameters:
        parameter.requires_grad_(True)
    optimiser = torch.optim.AdamW(parameters, lr=min(0.02, 1 / width), weight_decay=0.1, fused=True)
    best_loss = torch.inf
    best = [parameter.detach().clone() for parameter in parameters]
    n_checks_since_best = 0
    for _ in range(_MAX_STEPS // _STEPS_BETWEEN_CHECKS):
        with torch.enable_grad():
            for _ in range(_STEPS_BETWEEN_CHECKS):
                optimiser.zero_grad()
                batch_loss().backward()
                optimiser.step()
        with torch.no_grad():
            loss = float(tune_loss())
        n_checks_since_best += 1
        if loss < best_loss - 1e-4:
            best_loss = loss
            best = [parameter.detach().clone() for parameter in parameters]
            n_checks_since_best = 0
        if n_checks_since_best == _PATIENCE:
            break
    for parameter, value in zip(parameters, best, strict=True):
        parameter.requires_grad_(False).copy_(value)
