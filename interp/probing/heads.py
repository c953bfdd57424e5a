"""A linear head that remembers which model, layer and rows it was fitted on."""

import warnings
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from interp.cache.reading import Cache
from interp.errors import InputError
from interp.layers import Layer
from interp.probing import targets
from interp.probing.targets import Labelled, Targets
from interp.rows.pooling import Pooling
from interp.rows.spec import RowSpec
from interp.text import Json
from probes import LinearHead, metrics
from probes.intervals import RowWeights

_CHUNK_ROWS = 2**14


class Head(LinearHead):
    """Made by `fit_probes`, or read with `Head.load(folder)`."""

    @property
    def spec(self) -> RowSpec:
        """How the rows that it was fitted on were made."""
        return RowSpec.from_json({**self.source, "pool": self.source["stored_pool"]})

    @property
    def layer(self) -> Layer:
        return self.source["layer"]

    @property
    def pool(self) -> str | None:
        """How those rows were pooled when they were read from the cache."""
        return self.source["pool"]

    @property
    def target(self) -> str:
        return self.source["target"]

    @property
    def model_name(self) -> str:
        return self.source["model"]

    @property
    def n_layers(self) -> int:
        """The depth of that model."""
        return self.source["n_layers"]

    def __repr__(self) -> str:
        kind = f"{len(self.classes)} classes" if self.classes else "regression"
        return f"Head({self.target!r}, {kind}, layer {self.layer} of {self.model_name})"

    def outputs(
        self, cache: Cache, *, layer: Layer | None = None, transfer: bool = False
    ) -> Float[Tensor, "row output"]:
        """Probabilities or values for every row of `cache.table(pool=head.pool)`."""
        layer = self.layer if layer is None else layer
        if not transfer:
            self._check_source(cache, layer)
        cache = cache.at(self.spec.site)
        pool = self.pool
        if pool == "regions":
            cache = targets.examples_with_regions(cache)
        chunks = cache.chunks(_CHUNK_ROWS)
        return torch.cat(
            [self._apply(chunk.vectors(layer, pool=pool).flatten(1)) for chunk in chunks]
        )

    def score(
        self,
        cache: Cache,
        target: str | None = None,
        *,
        layer: Layer | None = None,
        transfer: bool = False,
        strict: bool = True,
    ) -> pd.DataFrame:
        """Accuracy and AUROC, or R², by row and by example, with 95% intervals over groups.

        For a label of examples, an example's prediction is the mean over its rows. For a label of
        regions, each example weighs the same. Another model or layer needs `transfer=True`.
        If `strict`, it is an error when over a tenth of the labels are classes that it lacks.
        """
        layer = self.layer if layer is None else layer
        if not transfer:
            self._check_source(cache, layer)
        cache = cache.at(self.spec.site)
        rows = targets.labelled(cache, target or self.target, self.pool)
        y = rows.encoded_for(self.classes, strict=strict)
        outputs = torch.cat([self._apply(x) for (x,) in rows.batches([layer])])

        by_row = _Predictions(outputs, y, rows.groups)
        by_example = _by_example(by_row, rows)
        classify = self.classes is not None
        table = [
            {"by": "row", "n": len(y), **by_row.scores(classify)},
            {"by": "example", "n": rows.table["id"].nunique(), **by_example.scores(classify)},
        ]
        return pd.DataFrame(table).set_index("by")

    def _apply(self, x: Float[Tensor, "row d"]) -> Float[Tensor, "row output"]:
        width = self.weight.shape[1]
        if x.shape[1] != width:
            raise InputError(f"The head takes rows of width {width}, not {x.shape[1]}.")
        return self(x)

    def _check_source(self, cache: Cache, layer: Layer) -> None:
        """Refuse another model or layer, and warn of other tokens."""
        weights = cache.settings["weights"]
        tokens = cache.settings["tokens"]
        if weights != self.spec.weights:
            raise InputError(
                f"The head was fitted on other weights ({self.model_name}, "
                f"{self.spec.weights:.8}) than this cache's ({cache.model_name}, "
                f"{weights:.8}). Pass transfer=True to apply it anyway."
            )
        if layer != self.layer:
            raise InputError(
                f"The head was fitted at layer {self.layer}, not {layer}. "
                "Pass transfer=True to apply it anyway."
            )
        if tokens != self.spec.tokens:
            warnings.warn(
                f"The head was fitted on the tokens {self.spec.tokens!r}, not {tokens!r}.",
                stacklevel=3,
            )


@dataclass(frozen=True)
class _Predictions:
    outputs: Float[Tensor, "row output"]
    y: Targets
    groups: Shaped[np.ndarray, " row"]
    weights: RowWeights | None = None

    def scores(self, classify: bool) -> dict[str, float]:
        score = metrics.score(
            self.outputs, self.y, self.groups, classify=classify, weights=self.weights
        )
        if not classify:
            return {"r2": score.value, "low": score.low, "high": score.high}
        auroc = metrics.auroc(self.outputs, self.y, self.weights)
        return {"accuracy": score.value, "low": score.low, "high": score.high, "auroc": auroc}


def _by_example(by_row: _Predictions, rows: Labelled) -> _Predictions:
    """The predictions with each example counting once. An example's rows are consecutive."""
    n_rows = rows.table.groupby("id", sort=False).size().to_numpy()
    if any(rows.target in record.region_labels for record in rows.cache.examples):
        return replace(by_row, weights=np.repeat(1 / n_rows, n_rows))
    means = Pooling.means(n_rows.tolist())(by_row.outputs)
    first_rows = np.cumsum(n_rows) - n_rows
    return _Predictions(means, by_row.y[first_rows], by_row.groups[first_rows])


def source_of(rows: Labelled, layer: Layer) -> dict[str, Json]:
    """What a head that is fitted on these rows keeps as its `source`."""
    cache = rows.cache
    spec = cache.row_spec(layer)
    return {
        **spec.to_json(),
        "stored_pool": spec.pool,
        "pool": rows.pool,
        "target": rows.target,
        "model": cache.model_name,
        "n_layers": cache.info["n_layers"],
    }
