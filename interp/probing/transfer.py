"""How well a probe that is fitted on one data set does on others."""

from __future__ import annotations

from collections.abc import Mapping, Set
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, get_args

import pandas as pd

from interp import figures
from interp.arguments import CACHE, checked, dict_of, one_of
from interp.cache.reading import Cache
from interp.cache.sources import Source, sources
from interp.errors import InputError, about
from interp.layers import Layer
from interp.probing.fitting import fit_probes
from interp.probing.heads import Head
from interp.probing.methods import Method
from interp.probing.result import Probes
from interp.probing.targets import Labelled
from interp.results.provenance import Provenance, cache_sources, subset_option
from interp.results.result import Contents, Result
from interp.text import Json
from probes import metrics

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False)
class Transfer(Result):
    """How well a probe that is fitted on each data set does on each.

    Columns:
        train, test: The data set that it is fitted on, and the one that it is tested on.
        score, low, high: Held-out accuracy or R², with a 95% interval over groups.
        majority: The score of the best constant on the test set.
        auroc*: The area under the ROC curve, which depends on no threshold, and its interval.
        n_rows, n_groups: How many were tested.
    """

    table: pd.DataFrame
    """A line for each `train` and `test` set: `score`, `low`, `high`, `majority` and more."""
    target: str
    metric: str
    layer: Layer
    provenance: Provenance

    @property
    def matrix(self) -> pd.DataFrame:
        """Training sets down, and test sets across."""
        return self._matrix("score")

    def contents(self) -> Contents:
        across = self.table[self.table["train"] != self.table["test"]]
        note = (
            f"In {(across['low'] > across['majority']).sum()} of {len(across)} transfers between "
            f"data sets, the {self.metric} for {self.target} at layer {self.layer} is above "
            "that of the best constant on the test set, at 95%."
        )
        if "auroc" in across and (n_reversed := (across["auroc_high"] < 0.5).sum()):
            note += (
                f" In {n_reversed} the AUROC is below 0.5, so there the probe points the wrong way."
            )
        drawings = {"transfer": partial(self._draw, "score", self.metric)}
        if "auroc" in self.table:
            drawings["auroc"] = partial(self._draw, "auroc", "AUROC")
        return Contents(
            f"Transfer of {self.target}", [note], {"transfer": self.table}, {}, drawings
        )

    def _matrix(self, column: str) -> pd.DataFrame:
        names = self.table["train"].unique()
        return pd.DataFrame(self.table[column].to_numpy().reshape(len(names), -1), names, names)

    def _draw(self, column: str, name: str) -> Figure:
        legend = f"Held-out {name} for {self.target}, at layer {self.layer}"
        return figures.matrix(self._matrix(column), x="Tested on", y="Fitted on", legend=legend)


@checked(caches=dict_of(CACHE, "a dict of caches by name"), method=one_of(*get_args(Method)))
def transfer_matrix(
    caches: Mapping[str, Cache],
    target: str,
    *,
    layer: Layer,
    method: Method = "logistic",
    pool: str | None = None,
    seed: int = 0,
) -> Transfer:
    """Fit a probe on each cache, and score it on each one's rows and groups that it has not seen.

    An image, or a text in another template, counts as seen. On its own cache, that is the score of
    `fit_probes`. `caches` is a dict by name, all of one model and site. `method` is as in
    `fit_probes`.
    """
    if len(caches) < 2:
        raise InputError("caches must have two or more to transfer between.")
    if len({(cache.settings["weights"], cache.site) for cache in caches.values()}) > 1:
        raise InputError("A direction means nothing in another model or site. Use `alignment`.")
    source_of = dict(zip(caches, sources(list(caches.values())), strict=True))
    lines = []
    for name, cache in caches.items():
        with about(f"The cache {name!r}"):
            probes = fit_probes(
                cache, target, layers=[layer], method=method, pool=pool, baselines=False, seed=seed
            )
        fitted_on = [*probes.split.train.examples, *probes.split.tune.examples]
        seen = {source_of[name][record.id] for record in fitted_on}
        for other_name, other in caches.items():
            with about(f"From {name!r} to {other_name!r}"):
                if other_name == name:
                    scores = _own_scores(probes, cache)
                else:
                    scores = _scores_elsewhere(probes.best, other, source_of[other_name], seen)
            lines.append({"train": name, "test": other_name, **scores})
    options: dict[str, Json] = {"target": target, "layer": layer, "method": method, "pool": pool}
    options |= {"seed": seed, "examples": {name: subset_option(c) for name, c in caches.items()}}
    provenance = Provenance("transfer", options, cache_sources(caches.values()))
    metric = probes.curve["metric"][0]
    return Transfer(pd.DataFrame(lines), probes.best.target, metric, layer, provenance)


def _own_scores(probes: Probes, cache: Cache) -> dict[str, float]:
    tested = cache if probes.n_folds > 1 else probes.split.test
    scores = _scores(probes.best, probes.best.rows_of(tested))
    return scores | dict(probes.curve.iloc[0].filter(scores))


def _scores_elsewhere(
    head: Head, cache: Cache, source_of: Mapping[str, Source], seen: Set[Source]
) -> dict[str, float]:
    seen_groups = {
        r.group for r in cache.examples if source_of[r.id] in seen or head.has_seen_group(r)
    }
    unseen = cache.select(lambda record: record.group not in seen_groups)
    if not len(unseen):
        raise InputError("All its groups were fitted on. Give independent examples other groups.")
    rows = head.rows_of(unseen)
    return _scores(head, rows.without(head.has_seen(rows)))


def _scores(head: Head, rows: Labelled) -> dict[str, float]:
    y = rows.encoded_for(head.classes)
    outputs = head.outputs_for(rows, head.layer)
    score = metrics.score(outputs, y, rows.groups, classify=head.classes is not None)
    scores = {"score": score.value, "low": score.low, "high": score.high, "majority": 0.0}
    if head.classes:
        scores["majority"] = float((y > 0).float().mean(0).max())
        auroc = metrics.auroc(outputs, y, rows.groups)
        scores |= {"auroc": auroc.value, "auroc_low": auroc.low, "auroc_high": auroc.high}
    return scores | {"n_rows": len(y), "n_groups": len(set(rows.groups))}
