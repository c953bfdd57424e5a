"""A head that remembers which model, layer and rows it was fitted on."""

import logging
import math
import os
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Shaped
from torch import Tensor

from caches.manifest import pool_of_format_1
from interp import figures
from interp.arguments import ARRAY, CLASS, SWITCH, checked
from interp.cache.coverage import Covering
from interp.cache.first_tokens import first_token_note
from interp.cache.reading import Cache
from interp.cache.records import Record
from interp.errors import InputError, listed
from interp.layers import Layer
from interp.probing import targets
from interp.probing.origins import Origin, group_key, remember
from interp.probing.targets import Labelled, Targets
from interp.rows.pooling import Pooling
from interp.rows.spec import RowSpec
from interp.text import Json, Label
from probes import LinearHead, ProbeError, metrics
from probes.intervals import RowWeights
from probes.networks import attend

if TYPE_CHECKING:
    from matplotlib.figure import Figure

log = logging.getLogger("interp")
_CHUNK_ROWS = 2**14


class Head(LinearHead):
    """Made by `fit_probes`, or read with `Head.load(folder)`."""

    @property
    def spec(self) -> RowSpec:
        """How the rows that it was fitted on were made."""
        return RowSpec.from_json({**self.source, "pool": self._named(self.source["stored_pool"])})

    @property
    def layer(self) -> Layer:
        """The layer that it reads."""
        return self.source["layer"]

    @property
    def pool(self) -> str | None:
        """How those rows were pooled when they were read from the cache."""
        is_of_tokens = self.source["stored_pool"] is None
        return self._named(self.source["pool"]) if is_of_tokens else self.source["pool"]

    @property
    def leaves_out_first_token(self) -> bool:
        """Whether it was fitted without rows at position 0, and so cannot score them."""
        return self.source.get("leaves_out_first_token", False)

    @property
    def target(self) -> str:
        return self.source["target"]

    @property
    def targets(self) -> list[str]:
        """Its one label, or its several numeric ones."""
        return self.source.get("targets", [self.target])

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

    @checked(x=ARRAY)
    def predict(self, x: Float[Tensor, "row d"]) -> list[Any]:
        """For each row of `x` the most probable class, or the value, in the type of the labels."""
        if self.query is not None:
            raise InputError("An attention probe reads whole examples: use head.outputs(cache).")
        rows = torch.as_tensor(x)
        if rows.ndim < 2 or rows[0].numel() != self.width:
            raise InputError(
                f"x must be rows of width {self.width}, not of shape {tuple(rows.shape)}."
            )
        return super().predict(rows)

    @checked(of=CLASS)
    def direction(self, of: Label | None = None) -> Float[Tensor, " d"]:
        """The gradient in raw units of the target `of`, or of that class against the others."""
        try:
            direction = super().direction(of)
        except ProbeError as error:
            raise InputError(str(error)) from None
        if len(self.targets) > 1:
            if of not in self.targets:
                raise InputError(f"of must name one of the targets {listed(self.targets)}.")
            direction = self.weight[self.targets.index(str(of))].clone()
        if self.seen_groups is not None:
            remember(direction, Origin(self.seen_groups.numpy(), self.spec.site))
        return direction

    @checked()
    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write it as safetensors and JSON."""
        super().save(folder)

    @classmethod
    @checked()
    def load(cls, folder: str | os.PathLike[str]) -> Self:
        """What `save` wrote."""
        try:
            return super().load(folder)
        except ProbeError as error:
            raise InputError(str(error)) from None

    @checked()
    def outputs(
        self, cache: Cache, *, layer: Layer | None = None, transfer: bool = False
    ) -> Float[Tensor, "row output"]:
        """Probabilities or values for every row of `cache.table(pool=head.pool)`.

        Rows of another kind than it was fitted on need `transfer=True`.
        """
        layer = self.layer if layer is None else layer
        if not transfer:
            self._check_source(cache, layer)
        cache = cache.at(self.spec.site)
        pool = self.pool
        if pool == "regions":
            cache = targets.examples_with_regions(cache)
        return torch.cat([self._outputs(chunk, layer) for chunk in cache.chunks(_CHUNK_ROWS)])

    @checked(of=CLASS)
    def draw(self, cache: Cache, id: str, of: Label | None = None) -> "Figure":
        """Its output for the class or target `of` on each of an example's tokens, one by one.

        Whatever rows it was fitted on, the cache must hold tokens, from the same model and layer.
        """
        cache = cache.at(self.spec.site)
        if cache.settings["weights"] != self.spec.weights:
            raise InputError("This cache is of other weights than the head was fitted on.")
        names = list(self.classes or self.targets)
        of = names[-1] if of is None and len(names) <= (2 if self.classes else 1) else of
        if of not in names:
            raise InputError(f"of must be one of {listed(names)}.")
        values = self._apply(cache.read(id, self.layer).flatten(1))[:, names.index(of)]
        legend = f"Probability of {self.target} = {of}" if self.classes else f"Predicted {of}"
        legend += f", layer {self.layer}"
        return figures.token_values(
            cache, id, values, legend=legend, limits=(0, 1) if self.classes else None
        )

    def _outputs(self, cache: Cache, layer: Layer) -> Float[Tensor, "row output"]:
        if self.query is None:
            return self._apply(cache.vectors(layer, pool=self.pool).flatten(1))
        self._check_width(math.prod(cache.shape_at(layer)))
        return self(attend(targets.sequences_of(cache, layer), self.query))

    @checked(strict=SWITCH)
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
        regions, each example weighs the same. Rows that the head was fitted on are scored apart.
        Rows of another kind (model, layer, tokens, rendering) need `transfer=True`. If `strict`, it
        is an error when over a tenth of the labels are classes that it lacks.

        Columns:
            by, n: "row" or "example", and how many. Those that it was fitted on stand apart.
            accuracy, r2, low, high: The score, with a 95% interval over groups.
            auroc: The mean over classes of the area under the ROC curve.
        """
        layer = self.layer if layer is None else layer
        if not transfer:
            self._check_source(cache, layer)
        rows = self.rows_of(cache, target)
        if rows.leaves_out_first_token and rows.n_at_first_token:
            if not len(rows):
                raise InputError("All rows are at position 0, unlike any that the head has seen.")
            log.warning(first_token_note(rows.n_at_first_token))
        is_seen = self.has_seen(rows)
        table = []
        for suffix, unwanted in (("", is_seen), (" (fitted on)", ~is_seen)):
            if not unwanted.all() or not len(rows):
                table += self._scores(rows.without(unwanted), layer, suffix, strict)
        return pd.DataFrame(table).set_index("by")

    def rows_of(self, cache: Cache, target: str | None = None) -> Labelled:
        """A cache's labelled rows, chosen as its training rows were."""
        covering = self.source.get("covering")
        rows = targets.labelled(
            cache.at(self.spec.site),
            target or self.targets,
            self.pool,
            covering and Covering(*covering),
        )
        return replace(rows, leaves_out_first_token=self.leaves_out_first_token)

    def has_seen(self, rows: Labelled) -> Bool[np.ndarray, " row"]:
        """Which of the rows it was trained or tuned on, as far as that was recorded."""
        by_entry = self.source.get("ids_by_entry", True)
        if self.seen_rows is None or not (by_entry or rows.cache.has_row_ids):
            return np.zeros(len(rows), bool)
        return np.isin(rows.row_ids(by_entry=by_entry), self.seen_rows.numpy())

    def has_seen_group(self, record: Record) -> bool:
        """Whether it was trained or tuned on this example's group, as far as that was recorded."""
        return group_key(record.group) in self._seen_group_keys

    def held_out(self, cache: Cache) -> Cache:
        """The examples that are of no group that it has seen, and no copy of one that is."""
        unseen = cache.select(lambda record: not self.has_seen_group(record))
        labelled = unseen.select(
            lambda r: {*self.targets} <= {*r.labels, *r.region_labels, *r.token_labels}
        )
        if not len(labelled):
            return unseen
        rows = self.rows_of(labelled)
        is_copy = pd.Series(self.has_seen(rows)).groupby(rows.table["id"]).all()
        return unseen.select(lambda record: not is_copy.get(record.id, False))

    @cached_property
    def _seen_group_keys(self) -> set[int]:
        return set() if self.seen_groups is None else set(self.seen_groups.tolist())

    def outputs_for(self, rows: Labelled, layer: Layer) -> Float[Tensor, "row output"]:
        if self.query is None:
            return torch.cat([self._apply(x) for (x,) in rows.batches([layer])])
        self._check_width(rows.width(layer))
        return self(attend(rows.sequences(layer), self.query))

    def _scores(
        self, rows: Labelled, layer: Layer, suffix: str, strict: bool
    ) -> list[dict[str, object]]:
        y = rows.encoded_for(self.classes, strict=strict)
        by_row = _Predictions(self.outputs_for(rows, layer), y, rows.groups)
        by_example = _by_example(by_row, rows)
        classify = self.classes is not None
        n_examples = rows.table["id"].nunique()
        return [
            {"by": f"row{suffix}", "n": len(y), **by_row.scores(classify)},
            {"by": f"example{suffix}", "n": n_examples, **by_example.scores(classify)},
        ]

    def _named(self, pool: str | None) -> str | None:
        """A head in format 1, which has no rendering, goes on getting the means that it knows."""
        return pool if "rendering" in self.source else pool_of_format_1(pool, self.source["tokens"])

    def _apply(self, x: Float[Tensor, "row d"]) -> Float[Tensor, "row output"]:
        self._check_width(x.shape[1])
        return self(x)

    def _check_width(self, width: int) -> None:
        if width != self.width:
            raise InputError(f"The head takes rows of width {self.width}, not {width}.")

    def differences(self, cache: Cache) -> list[str]:
        """How a cache's rows are of another kind than those that it was fitted on."""
        at_site = cache.at(self.spec.site) if self.spec.site in cache.sites else cache
        theirs = at_site.row_spec(at_site.layers[0])
        return self.spec.differences(replace(theirs, layer=self.layer))

    def _check_source(self, cache: Cache, layer: Layer) -> None:
        """Rows in another dtype are the same rows, rounded, so only a certificate refuses those."""
        changes = [phrase for phrase in self.differences(cache) if not phrase.startswith("dtype")]
        if layer != self.layer:
            changes.append(f"layer (was {self.layer}, now {layer})")
        if changes:
            raise InputError(
                f"The head was fitted on rows of {self.model_name} with other "
                f"{'; '.join(changes)}. Pass transfer=True to apply it anyway."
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
        auroc = metrics.auroc(self.outputs, self.y, self.groups, self.weights).value
        return {"accuracy": score.value, "low": score.low, "high": score.high, "auroc": auroc}


def _by_example(by_row: _Predictions, rows: Labelled) -> _Predictions:
    """The predictions with each example counting once. An example's rows are consecutive."""
    n_rows = rows.table.groupby("id", sort=False).size().to_numpy()
    if any({*r.region_labels, *r.token_labels} & {*rows.targets} for r in rows.cache.examples):
        return replace(by_row, weights=np.repeat(1 / n_rows, n_rows))
    # Around the first value, because pooling is in float32 and a target may be a timestamp.
    origin = by_row.outputs[:1]
    means = origin + Pooling.means(n_rows.tolist())(by_row.outputs - origin)
    first_rows = np.cumsum(n_rows) - n_rows
    return _Predictions(means, by_row.y[first_rows], by_row.groups[first_rows])


def source_of(rows: Labelled, layer: Layer, *, ids_by_entry: bool) -> dict[str, Json]:
    """What a head that is fitted on these rows keeps as its `source`."""
    cache = rows.cache
    spec = cache.row_spec(layer)
    return {
        **spec.to_json(),
        "stored_pool": spec.pool,
        "pool": rows.pool,
        "leaves_out_first_token": rows.leaves_out_first_token,
        "ids_by_entry": ids_by_entry,
        "target": rows.target,
        "targets": rows.targets,
        "covering": rows.covering,
        "model": cache.model_name,
        "n_layers": cache.info["n_layers"],
    }
