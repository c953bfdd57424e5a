"""What a probe is to predict, and one fit of it: trained, tuned, then scored on the test rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from interp.probing.splits import Split
from interp.probing.targets import Labelled, Targets
from probes import Design, LinearHead, fit_heads, metrics
from probes.design import Source, batches_of
from probes.fitting import Penalties
from probes.head import Classes
from probes.intervals import Interval


@dataclass(frozen=True)
class Fit:
    head: LinearHead
    tune_loss: float
    test: Interval
    """Accuracy or R²."""


@dataclass(frozen=True)
class Task:
    """The targets of a split's rows, to be predicted from any features of those rows."""

    rows: Split[Labelled]
    y: Split[Targets]
    classes: Classes | None
    """None for a regression."""
    any_of: bool

    def fit(
        self, design: Design, x: Split[Source], penalties: Sequence[float] | Penalties
    ) -> list[Fit]:
        """One fit for each layer of `x`. `design` is that of `x.train`, which tasks can share."""
        tuned = fit_heads(
            design,
            self.y.train,
            x.tune,
            self.y.tune,
            classes=self.classes,
            penalties=penalties,
            any_of=self.any_of,
        )
        test_outputs = _outputs([head for head, _ in tuned], x.test)
        return [
            Fit(head, tune_loss, self.test_score(outputs))
            for (head, tune_loss), outputs in zip(tuned, test_outputs, strict=True)
        ]

    def test_score(self, outputs: Float[Tensor, "row output"]) -> Interval:
        classify = self.classes is not None
        return metrics.score(outputs, self.y.test, self.rows.test.groups, classify=classify)


def _outputs(heads: list[LinearHead], source: Source) -> list[Float[Tensor, "row output"]]:
    """Each head's outputs on its own layer, in one pass over the features."""
    batches_by_layer: list[list[Tensor]] = [[] for _ in heads]
    for x in batches_of(source):
        for layer, head in enumerate(heads):
            batches_by_layer[layer].append(head(x[layer]))
    return [torch.cat(batches) for batches in batches_by_layer]
