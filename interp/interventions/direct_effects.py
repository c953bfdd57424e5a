"""Direct logit attribution: what each head and MLP writes straight into an answer's logit."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from tqdm.auto import tqdm

from interp import figures
from interp.arguments import checked
from interp.encoding.encoder import Encoder
from interp.errors import InputError
from interp.inputs import Inputs
from interp.interventions.cases import (
    SWEEP_ANSWERS,
    Case,
    SweepAnswers,
    given_examples,
    make_cases,
    what_is_measured,
)
from interp.layers import FINAL, Tap
from interp.models.model import Model
from interp.results.model_sources import examples_source, model_options, model_source
from interp.results.provenance import Provenance
from interp.results.result import Contents, Result
from interp.tracing.activations import Activations
from interp.tracing.run import Runner
from probes.intervals import column_means, group_numbers

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_Rows = Float[Tensor, "case width"]
_Part = tuple[str, int | None, int | None]
"""A component, its layer and its head."""
_N_LARGEST = 10
_TOLERANCE = {torch.float32: 0.01}
_HALF_TOLERANCE = 0.1


@dataclass(frozen=True, repr=False)
class LogitAttribution(Result):
    """What each component adds to the logit difference directly.

    Columns:
        component, layer, head: "embedding", "head", "mlp" or "biases", and which one.
        effect, low, high: Its mean part of the logit difference, with a 95% interval over groups.
        n_groups: How many groups there are.
    """

    table: pd.DataFrame
    """A line for the embedding, each head, each MLP, and the biases. `effect` sums to the total."""
    note: str
    title: str
    provenance: Provenance

    @property
    def largest(self) -> pd.DataFrame:
        return self.table.loc[self.table["effect"].abs().nlargest(_N_LARGEST).index]

    def contents(self) -> Contents:
        name = "logit-attribution"
        return Contents(
            self.title,
            [self.note],
            {"largest": self.largest},
            {name: self.table},
            {name: self._draw},
        )

    def _draw(self) -> Figure:
        in_blocks = self.table.dropna(subset="layer").astype({"head": object})
        by_layer = in_blocks.fillna({"head": "MLP"}).pivot_table(
            "effect", "layer", "head", sort=False
        )
        by_layer["MLP"] = by_layer.pop("MLP")
        return figures.matrix(
            by_layer, x="Head", y="Layer", legend="Part of the logit difference", signed=True
        )


@checked(answers=SWEEP_ANSWERS)
def logit_attribution(
    model: Model, examples: Inputs, answers: SweepAnswers, *, progress: bool = True
) -> LogitAttribution:
    """Split the logit difference of two answers into what each component adds at the last token.

    Norms keep the scale that they had in the run, which makes them linear. This counts only the
    direct path, and nothing that a component does through later ones. The right answer comes first.
    """
    runner = Runner(Encoder(model))
    cases = make_cases(runner, given_examples(examples, answers), None, answers, "logit_difference")
    sites = ("heads", "attention", "mlp")
    taps = [Tap(site, layer) for site in sites for layer in range(model.n_layers)]
    taps += [Tap("residual", 0), Tap("residual", model.n_layers), FINAL]
    effects: dict[int, np.ndarray] = {}
    with tqdm(desc="Attributing", total=len(cases), disable=not progress, delay=1) as bar:
        for finished in runner.run([case.request for case in cases], taps):
            parts = dict(_parts(runner, [cases[n] for n in finished.requests], finished.rows))
            by_case = torch.stack(list(parts.values()), dim=1).cpu().numpy()
            effects.update(zip(finished.requests, by_case, strict=True))
            bar.update(len(by_case))
    values = np.stack([effects[number] for number in range(len(cases))])
    means = column_means(values, group_numbers([case.group for case in cases]))
    table = pd.DataFrame(list(parts), columns=["component", "layer", "head"])
    table = table.astype({"layer": "Int64", "head": "Int64"})
    table = table.assign(
        effect=means.value, low=means.low, high=means.high, n_groups=means.n_groups
    )

    shares = table.groupby("component", sort=False)["effect"].sum()
    note = (
        f"{what_is_measured(runner.encoder, cases, 'logit_difference')} is {shares.sum():+.2f} on "
        f"{len(cases):,} "
        f"examples{', before the soft cap' if model.architecture.logit_cap else ''}: "
        f"{shares['head']:+.2f} from heads, {shares['mlp']:+.2f} from MLPs, and "
        f"{shares['embedding'] + shares['biases']:+.2f} from the embedding and biases."
    )
    sources = [model_source(model), examples_source([case.prompt for case in cases])]
    provenance = Provenance(
        "logit-attribution", {"answers": answers, **model_options(model)}, sources
    )
    return LogitAttribution(table, note, "Direct logit attribution", provenance)


@torch.no_grad()
def _parts(
    runner: Runner, cases: Sequence[Case], rows: Activations
) -> Iterator[tuple[_Part, Float[Tensor, " case"]]]:
    engine = runner.engine
    n_blocks = engine.architecture.decoder.n_blocks
    token_ids = [id for case in cases for id in case.token_ids]
    index = torch.arange(len(cases))

    def logit_difference(final: _Rows) -> Float[Tensor, " case"]:
        logits = runner.logits(final, token_ids)
        if cap := engine.architecture.logit_cap:
            logits = (logits / cap).atanh() * cap
        return logits[index, 2 * index] - logits[index, 2 * index + 1]

    final = rows[FINAL]
    stream = rows[Tap("residual", n_blocks)]
    direction = _through_norm(runner.normed, stream, _gradient(logit_difference, final, 1))
    unexplained = logit_difference(final)
    parts: dict[_Part, Tensor] = {
        ("embedding", None, None): _dot(rows[Tap("residual", 0)], direction)
    }
    for layer in range(n_blocks):
        by_head = _by_head(runner, layer, rows, direction)
        parts |= {("head", layer, head): values for head, values in enumerate(by_head.T)}
        parts["mlp", layer, None] = _dot(rows[Tap("mlp", layer)], direction)
    yield from parts.items()
    yield ("biases", None, None), unexplained - sum(parts.values())


def _by_head(
    runner: Runner, layer: int, rows: Activations, direction: _Rows
) -> Float[Tensor, "case head"]:
    heads = rows[Tap("heads", layer)]
    project = runner.engine.module_at(Tap("heads", layer))
    projected = project(heads.flatten(1))
    written = rows[Tap("attention", layer)]
    if not _agree(projected, written):  # a norm follows, as in Gemma 2 and OLMo 2
        norm = runner.engine.module_at(Tap("attention", layer))
        if [*norm.children()] or not _agree(norm(projected), written):
            raise InputError(
                "This model's attention is not a sum over its heads, so it is not split."
            )
        direction = _through_norm(norm, projected, direction)
    return _dot(heads, _gradient(project, heads.flatten(1), direction).view(heads.shape))


def _through_norm(norm: Callable[[_Rows], _Rows], x: _Rows, direction: _Rows) -> _Rows:
    """A direction after a LayerNorm or an RMSNorm as one before it, at the scale of x."""
    bias = norm(torch.zeros_like(x)).float()
    signs = 1 - 2 * (torch.arange(x.shape[1], device=x.device) % 2)
    gain = (norm(100 * signs.to(x).expand_as(x)) - bias) * signs
    subtracts_mean = (norm(torch.ones_like(x)) - bias).norm() < 0.1 * gain.norm()

    def centred(values: _Rows) -> _Rows:
        return values - values.mean(1, keepdim=True) if subtracts_mean else values

    unscaled = centred(x.float()) * gain
    scale = _dot(norm(x) - bias, unscaled) / _dot(unscaled, unscaled)
    if not _agree(norm(x), unscaled * scale[:, None] + bias):
        raise InputError("This model has a norm that is not linear at a fixed scale.")
    return centred(direction * gain) * scale[:, None]


@torch.enable_grad()
def _gradient(function: Callable[[Tensor], Tensor], x: Tensor, weights: Tensor | float) -> Tensor:
    x = x.detach().requires_grad_()
    (gradient,) = torch.autograd.grad((function(x) * weights).sum(), x)
    return gradient.float()


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return torch.linalg.vecdot(a.float(), b.float())


def _agree(ours: Tensor, own: Tensor) -> bool:
    tolerance = _TOLERANCE.get(ours.dtype, _HALF_TOLERANCE)
    return bool((ours - own).float().norm() <= tolerance * own.float().norm())
