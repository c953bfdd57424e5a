"""Probes at every layer, split by group, and tested against their baselines."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np
import pandas as pd
import torch
from tqdm.auto import tqdm

from interp.arguments import (
    CACHE,
    CACHE_OR_FOLDER,
    CLASS,
    COUNT,
    FUNCTION,
    NAMES,
    POSITIVE,
    SWITCH,
    TEXT,
    checked,
    dict_of,
    list_of,
    one_of,
)
from interp.cache.coverage import Covering
from interp.cache.first_tokens import first_token_note
from interp.cache.naming import model_and_data
from interp.cache.reading import Cache, open_cache
from interp.devices import analysis_device
from interp.errors import InputError
from interp.figures.annotations import SUBJECT
from interp.layers import Layer, Layers, choose_layers
from interp.probing import learners, targets
from interp.probing.baselines import FeaturesOf, baseline_outputs
from interp.probing.controls import control_targets
from interp.probing.curves import chosen_outputs, curve_of, predictions_table
from interp.probing.folds import Plan, make_plan
from interp.probing.heads import Head, source_of
from interp.probing.methods import Fitter, LayerFits, Method, held_out_outputs
from interp.probing.origins import group_keys
from interp.probing.result import Probes
from interp.probing.tasks import Task, make_task
from interp.probing.verdict import BY_TARGET, margins
from interp.results.provenance import Provenance, cache_sources, subset_option
from interp.rows.pooling import EXAMPLE_POOLS
from interp.text import Json, Label
from probes.tuning import PENALTIES

_OTHER_COLUMNS = (
    *("majority", "position", "pixels", "place_and_look", "maze", "words", "chance"),
    *("best_baseline", "margin", "margin_low", "margin_high", "beats_baselines"),
)


@dataclass(frozen=True)
class _Request:
    """What is asked of the cache, and alike of each one beside it."""

    target: str | Sequence[str]
    pool: str | None
    covering: Covering | None
    layers: Layers
    method: Method
    task: str
    any_of: bool
    penalties: Sequence[float]
    seed: int
    device: torch.device
    progress: bool

    def rows_of(self, cache: Cache) -> targets.Labelled:
        return targets.rows_to_fit(cache, self.target, self.pool, self.covering)

    def fit(self, cache: Cache, plan: Plan, *, with_controls: bool) -> "_Fitted":
        task = make_task(plan, self.rows_of(cache), self.task, any_of=self.any_of)
        _check_held_out_classes(task)
        controls = control_targets(task, self.seed) if with_controls else {}
        fitter = Fitter(task, self.method, self.penalties, controls, self.seed, self.device)
        batches = fitter.layer_batches(choose_layers(self.layers, cache.layers))
        bar = tqdm(batches, "Probing", disable=not self.progress or len(batches) == 1, delay=1)
        fits = [of_layer for batch in bar for of_layer in fitter.fit(batch)]
        return _Fitted(task, fits, curve_of(task, fits, controls))


@dataclass(frozen=True)
class _Fitted:
    task: Task
    fits: list[LayerFits]
    curve: pd.DataFrame


@checked(
    cache=CACHE_OR_FOLDER,
    target=NAMES,
    split=list_of(CACHE, "three caches, (train, tune, test)", n=3),
    folds=COUNT,
    method=one_of(*get_args(Method)),
    background=CLASS,
    task=TEXT,
    any_of=SWITCH,
    penalties=list_of(POSITIVE, "a list of numbers above 0"),
    baselines=SWITCH | dict_of(FUNCTION, "a dict of functions by name"),
    beside=dict_of(CACHE_OR_FOLDER, "a dict of caches by name"),
)
def fit_probes(
    cache: Cache | str | os.PathLike[str],
    target: str | Sequence[str],
    *,
    method: Method = "logistic",
    split: Sequence[Cache] | None = None,
    folds: int | None = None,
    layers: Layers = None,
    pool: str | None = None,
    background: Label | None = None,
    task: str = "auto",
    any_of: bool = False,
    penalties: Sequence[float] = PENALTIES,
    baselines: bool | Mapping[str, FeaturesOf] = True,
    beside: Mapping[str, Cache | str | os.PathLike[str]] | None = None,
    seed: int = 0,
    device: str | torch.device = "auto",
    progress: bool = True,
) -> Probes:
    """Fit a head at every layer for the label `target`, or for several that are numbers.

    `method` is "logistic" (ridge for numbers), "means", "component", "mlp" or "attention". The
    first is fitted on `device`, and the others on the CPU. Tuning groups choose among the L2
    `penalties`.

    `split` is (train, tune, test). By default it follows a label named "split", or else gives them
    60%, 20% and 20% of the groups. With under 100 groups the scores come from five `folds` of
    cross-validation instead, and the heads from the first. Rows without the label are left out, as
    are stray rows at position 0 and held-out rows that equal a fitted one.

    A label of examples applies to each stored row, unless `pool` is "mean", "last" or "concat". For
    a label of regions, `pool="tokens"` gives a row to each visual token that they cover, and to the
    others if `background` names their class. A list as a label names equally good answers: the
    target is uniform over them, or with `any_of` their total probability. The `task` "auto" is a
    "regression" for floats, and for integers of over 20 values, and else a "classification".

    `baselines` may add functions by name, each from the table of rows, with a column `text`, to
    their features. The caches `beside` are probed alike and drawn alongside, and those of random
    weights are baselines too.
    """
    cache = open_cache(cache)
    if not target or not penalties:
        raise InputError("target needs the name of a label, and penalties a number at least.")
    if background is not None and pool != "tokens":
        raise InputError("background is the class of uncovered tokens, so it needs pool='tokens'.")
    if method == "attention" and (pool or cache.settings["pool"] in EXAMPLE_POOLS):
        raise InputError(
            "The attention probe pools an example's tokens itself. Capture several tokens of each, "
            "and give no pool, either then or here."
        )
    covering = Covering(background) if pool == "tokens" else None
    rows_pool = "mean" if method == "attention" else None if covering else pool
    request = _Request(
        target,
        rows_pool,
        covering,
        layers,
        method,
        task,
        any_of,
        penalties,
        seed,
        analysis_device(device),
        progress,
    )
    rows = request.rows_of(cache)
    classify = not split and targets.find_classes(rows, task, warn=False) is not None
    plan = make_plan(cache, rows, split, folds, classify=classify, seed=seed)
    own = baselines if isinstance(baselines, Mapping) else {}
    with_baselines = baselines is not False
    others = {name: open_cache(other).at(cache.site) for name, other in (beside or {}).items()}

    fitted = request.fit(cache, plan, with_controls=with_baselines)
    alongside = {
        name: request.fit(other, plan.for_cache(other), with_controls=False)
        for name, other in others.items()
    }
    curve = fitted.curve
    if with_baselines:
        random = {name: alongside[name] for name in others if others[name].info["random_weights"]}
        curve = _with_baselines(fitted, own, random, seed)
    curve.attrs[SUBJECT] = model_and_data(cache)
    heads = _heads(fitted, plan)
    best = min(fitted.fits, key=lambda of_layer: of_layer.probe[0].tune_loss)
    left_out = list(fitted.task.notes)
    if rows.n_unlabelled:
        left_out.append(f"{rows.n_unlabelled:,} examples without the label are left out.")
    if rows.leaves_out_first_token and rows.n_at_first_token:
        left_out.append(first_token_note(rows.n_at_first_token))

    options: dict[str, Json] = {
        "target": rows.target,
        "site": cache.site,
        "layers": list(heads),
        "method": method,
        "folds": plan.n_folds,
        "pool": pool,
        "background": background,
        "task": task,
        "any_of": any_of,
        "penalties": penalties,
        "baselines": list(own) or with_baselines,
        "seed": seed,
        "examples": [subset_option(part) for part in split or [cache]],
        "beside": list(others),
    }
    return Probes(
        curve=curve,
        heads=heads,
        best=heads[best.layer],
        chosen=fitted.task.score(chosen_outputs(fitted.fits)),
        predictions=predictions_table(fitted.task, chosen_outputs(fitted.fits)),
        split=plan.split,
        n_folds=plan.n_folds,
        left_out=left_out,
        beside={name: other.curve for name, other in alongside.items()},
        provenance=Provenance(
            "probe", options, cache_sources([*(split or [cache]), *others.values()])
        ),
    )


def _check_held_out_classes(task: Task) -> None:
    target = task.parts.train.target
    if task.classes and not task.y[task.folds[0].tune].any():
        raise InputError(f"No tuning row has a class of {target!r} that training saw. Add groups.")
    if task.classes and len(task.y[task.tested].unique(dim=0)) == 1:
        warnings.warn(f"All test rows have the same {target}, so scores say little.", stacklevel=4)


def _with_baselines(
    fitted: _Fitted, own: Mapping[str, FeaturesOf], random: Mapping[str, _Fitted], seed: int
) -> pd.DataFrame:
    task = fitted.task
    if taken := set(own) & {*fitted.curve, *_OTHER_COLUMNS}:
        raise InputError(f"A curve has a column {min(taken)!r} already. Rename that baseline.")
    for name, other in random.items():
        if set(other.task.groups[other.task.tested]) != set(task.groups[task.tested]):
            raise InputError(
                f"The cache {name!r} has rows in other groups, so it cannot be paired."
            )
    rivals = {name: (task, outputs) for name, outputs in baseline_outputs(task, own, seed).items()}
    for name, other in random.items():
        rivals[f"random weights ({name})"] = (other.task, chosen_outputs(other.fits))
    columns = {name: of.estimate(outputs)[0] for name, (of, outputs) in rivals.items()}
    # Across folds the training majority can do worse than any one constant, so that is tried too.
    rivals["chance"] = (task, learners.best_constant(task, task.tested, len(task.tested)))

    def margins_on(outputs: slice) -> pd.DataFrame:
        probes = [task.estimate(held_out_outputs(of.probe), outputs) for of in fitted.fits]
        estimates = {name: of.estimate(values, outputs) for name, (of, values) in rivals.items()}
        return margins(probes, estimates, task)

    curve = fitted.curve.assign(**columns).join(margins_on(slice(None)))
    targets = task.parts.train.targets
    for index, target in enumerate(targets if len(targets) > 1 else ()):
        curve[BY_TARGET + target] = margins_on(slice(index, index + 1))["beats_baselines"]
        curve["beats_baselines"] &= curve[BY_TARGET + target]
    curve.attrs["baselines"] = [*curve.filter(["shuffled", "control"]), *columns]
    return curve


def _heads(fitted: _Fitted, plan: Plan) -> dict[Layer, Head]:
    """Those of the first fold."""
    task = fitted.task
    fold = task.folds[0]
    seen_rows = torch.from_numpy(np.unique(task.row_ids[np.concatenate([fold.train, fold.tune])]))
    seen_groups = torch.from_numpy(
        group_keys([*plan.split.train.examples, *plan.split.tune.examples])
    )
    heads = {}
    for of_layer in fitted.fits:
        source = source_of(task.parts.train, of_layer.layer, ids_by_entry=task.ids_by_entry)
        head = replace(
            of_layer.probe[0].head, source=source, seen_rows=seen_rows, seen_groups=seen_groups
        )
        heads[of_layer.layer] = Head(**vars(head))
    return heads
