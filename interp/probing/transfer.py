"""How well a probe that is fitted on one data set does on others."""

from __future__ import annotations

from collections.abc import Mapping, Set
from dataclasses import dataclass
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
    table: pd.DataFrame
    """A line for each `train` and `test` set: `score`, `low`, `high`, `majority` and more."""
    target: str
    metric: str
    provenance: Provenance

    @property
    def matrix(self) -> pd.DataFrame:
        """Training sets down, and test sets across."""
        names = self.table["train"].unique()
        return pd.DataFrame(self.table["score"].to_numpy().reshape(len(names), -1), names, names)

    @property
    def figure(self) -> Figure:
        legend = f"Held-out {self.metric} for {self.target}"
        return figures.matrix(self.matrix, x="Tested on", y="Fitted on", legend=legend)

    def contents(self) -> Contents:
        across = self.table[self.table["train"] != self.table["test"]]
        note = (
            f"Held-out {self.metric} for {self.target}, with 95% intervals over groups. In "
            f"{(across['low'] > across['majority']).sum()} of {len(across)} transfers the interval "
            "lies above majority, the best constant on the test set."
        )
        drawings = {"transfer": lambda: self.figure}
        return Contents(
            f"Transfer of {self.target}", [note], {"transfer": self.table}, {}, drawings
        )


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
    `fit_probes`. The caches are of one model and site.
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
    return Transfer(pd.DataFrame(lines), probes.best.target, probes.curve["metric"][0], provenance)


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
        scores["auroc"] = metrics.auroc(outputs, y, rows.groups).value
    return scores | {"n_rows": len(y), "n_groups": len(set(rows.groups))}
