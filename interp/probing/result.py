"""What `fit_probes` returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from interp import figures
from interp.cache.reading import Cache
from interp.display import as_text
from interp.layers import Layer
from interp.probing.heads import Head
from interp.probing.splits import Split
from interp.probing.verdict import verdict
from interp.results.provenance import Provenance
from interp.results.result import Contents, Result
from interp.rows.pooling import EXAMPLE_POOLS
from probes.intervals import Interval

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SHOWN = ("layer", "normed", "score", "low", "high", "auroc", "balanced_accuracy")


@dataclass(frozen=True, repr=False)
class Probes(Result):
    """A head for each layer, and how well each does.

    Columns:
        layer, normed: The layer. "final" has the last layer's number, with `normed` true.
        score, low, high: Accuracy or R² on test groups, with a 95% interval over groups.
        auroc*: The mean over classes of the area under the ROC curve, with its interval.
        balanced_accuracy*: The mean over classes of their accuracy, with its interval.
        r2*: The R² of each target, with its interval.
        tune_loss, penalty: The loss on tuning groups, and the L2 penalty that they chose.
        selectivity: The score minus `control`.
        best_baseline, margin*: The best baseline, and the score minus its score. That interval
            holds for all layers at once.
        beats_baselines*: Whether the margin over every baseline is above 0 at 95%.
        target, metric: The label, and "accuracy" or "R²".
        n_rows, n_groups, n: How many were tested.
        by, accuracy: Whether rows or whole examples count alike, and the best head's accuracy.

    Terms:
        majority: A baseline: the commonest class in training, or the mean.
        shuffled: The same probe, trained on labels in a random order.
        control: The same probe, trained on a random label for each place or token.
        position: A baseline: a linear model of the row's place alone.
        pixels: A baseline: a linear model of the region's or image's own pixels.
        place_and_look: A baseline: trees on a box's place and size, and the colours in and near it.
        maze: A baseline: trees on a cell's place, the walls near it and its distance to the goal.
        words: A baseline: a linear model of the text's words and letters.
    """

    curve: pd.DataFrame
    """A row for each layer: the test score with its interval, and the baselines."""
    heads: dict[Layer, Head]
    """By layer."""
    best: Head
    """The head with the least loss on the tuning groups. Test rows have no say."""
    chosen: Interval
    """The test score at the layer that tuning groups chose, in each fold anew."""
    predictions: pd.DataFrame
    """The table of the tested rows, with those outputs: `predicted`, `predicted_probability` and
    `predicted_rightly`, or `true_NAME` and `predicted_NAME` for each numeric target."""
    split: Split[Cache]
    """That of the heads, which in a cross-validation is its first fold."""
    n_folds: int
    left_out: Sequence[str]
    """Sentences on rows that were left out, and on groups that count as one."""
    beside: Mapping[str, pd.DataFrame]
    """The curves of other caches, on the same split."""
    provenance: Provenance

    @property
    def verdict(self) -> str:
        """Whether it beats its baselines, in a sentence or two."""
        return verdict(self.curve, self.chosen, self.n_folds)

    def contents(self) -> Contents:
        tables = {"probe": self.curve, "best": self._best_scores}
        if self.beside:
            tables["beside"] = pd.concat(self.beside, names=["cache"]).reset_index(level=0)
        drawings = {"probe": self._draw}
        if not self.best.classes:
            drawings["predictions"] = partial(
                figures.predictions, self.predictions, self.best.targets
            )
        return Contents(
            f"Probe for {self.best.target}",
            self._notes,
            tables,
            {"predictions": self.predictions},
            drawings,
            attachments={"heads": self._save_heads},
        )

    def _draw(self) -> Figure:
        return figures.probe(self.curve, beside=self.beside)

    def __repr__(self) -> str:
        names = self.curve.attrs.get("baselines", [])
        of_layers = [name for name in names if name in ("shuffled", "control")]
        r_squared = [f"r2_{name}" for name in self.best.targets]
        shown = self.curve.filter([*_SHOWN, *r_squared, *of_layers, "margin", "beats_baselines"])
        for name, curve in self.beside.items():
            scores = curve[["layer", "normed", "score"]]
            shown = shown.merge(scores.rename(columns={"score": f"score in {name}"}), how="left")
        heading = f"Test {self.curve['metric'].iloc[0]} for {self.best.target}:"
        others = [f"{n} {self.curve[n].iloc[0]:z.3f}" for n in names if n not in of_layers]
        baselines = [f"Baselines: {', '.join(others)}."] if others else []
        return "\n".join([heading, as_text(shown), "", *baselines, *self._notes])

    @cached_property
    def _best_scores(self) -> pd.DataFrame:
        return self.best.score(self.split.test, strict=False).loc[["row", "example"]].reset_index()

    @property
    def _notes(self) -> list[str]:
        n_groups = self.split.map(lambda part: len(set(part.joined_groups.values())))
        rows = self.best.pool or self.best.spec.pool or "tokens"
        counts = (
            f"{n_groups.train} groups to train, {n_groups.tune} to tune and {n_groups.test} to test"
        )
        how = f"Layer {self.best.layer} was chosen on tuning groups, with {counts}."
        if self.n_folds > 1:
            how = (
                f"Scores are from {self.n_folds} folds, each with its own choice of penalty and "
                f"layer. The saved probes are the first fold's, with {counts}; it chose layer "
                f"{self.best.layer}."
            )
        return [
            self.verdict,
            how,
            f"The probe reads {'whole examples' if rows in EXAMPLE_POOLS else f'single {rows}'}.",
            *self.left_out,
        ]

    def _save_heads(self, folder: Path) -> None:
        for layer, head in self.heads.items():
            head.save(folder / str(layer))
