"""Linear probes at every layer, split by group, with their baselines."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import pandas as pd
import torch
from tqdm.auto import tqdm

from interp.arguments import (
    CACHE,
    CACHE_OR_FOLDER,
    POSITIVE,
    SWITCH,
    TEXT,
    checked,
    dict_of,
    list_of,
)
from interp.cache.first_tokens import first_token_note
from interp.cache.reading import Cache, open_cache
from interp.errors import InputError
from interp.layers import Layer, Layers, choose_layers, depth
from interp.probing import targets
from interp.probing.baselines import control_tasks, scores_without_a_model
from interp.probing.heads import Head, source_of
from interp.probing.held_out import HeldOut, without_seen_rows
from interp.probing.origins import group_keys
from interp.probing.result import Probes
from interp.probing.splits import Split, checked_split, default_split
from interp.probing.tasks import Fit, Task
from interp.results.provenance import Provenance, cache_sources, subset_option
from probes import Design
from probes.design import EXACT_WIDTH, Source
from probes.tuning import PENALTIES

MEMORY_BYTES = 2**30
"""A layer's rows are held in memory up to this size, and streamed beyond it."""
_TOGETHER_BYTES = 24 * 2**20
"""Layers are fitted together while their training rows and eigenvectors fit in this size."""


@dataclass(frozen=True)
class _LayerFit:
    layer: Layer
    probe: Fit
    controls: dict[str, Fit]
    """The same features and penalty, fitted to meaningless targets."""


@checked(
    cache=CACHE_OR_FOLDER,
    split=list_of(CACHE, "three caches, (train, tune, test)", n=3),
    task=TEXT,
    any_of=SWITCH,
    penalties=list_of(POSITIVE, "a list of numbers above 0"),
    baselines=SWITCH,
    beside=dict_of(CACHE_OR_FOLDER, "a dict of caches by name"),
)
def fit_probes(
    cache: Cache | str | os.PathLike[str],
    target: str,
    *,
    split: Sequence[Cache] | None = None,
    layers: Layers = None,
    pool: str | None = None,
    task: str = "auto",
    any_of: bool = False,
    penalties: Sequence[float] = PENALTIES,
    baselines: bool = True,
    beside: Mapping[str, Cache | str | os.PathLike[str]] | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Probes:
    """Fit a head for the label `target` at every layer. Rows without that label are left out.

    So are stray rows at position 0, and held-out rows that equal one that the head was fitted on.
    The result's `left_out` says how many.

    `split` is (train, tune, test). By default it follows a label named "split", or else gives
    them 60%, 20% and 20% of the groups. A label of examples applies to each stored row, unless
    `pool` is "mean", "last" or "concat". A list as a label names equally good answers: the target
    is uniform over them, or with `any_of` their total probability. The task is a regression for
    floats, and for integers of over 20 values. The caches `beside`, such as one of random
    weights, are probed on the same split and drawn alongside.
    """
    cache = open_cache(cache)
    chosen_layers = choose_layers(layers, cache.layers)
    all_rows = targets.rows_to_fit(cache, target, pool)
    others = {name: open_cache(other).at(cache.site) for name, other in (beside or {}).items()}
    provenance = Provenance(
        "probe",
        options={
            "target": all_rows.target,
            "site": cache.site,
            "layers": chosen_layers,
            "pool": pool,
            "task": task,
            "any_of": any_of,
            "penalties": penalties,
            "baselines": baselines,
            "seed": seed,
            "examples": [subset_option(part) for part in split or [cache]],
            "beside": list(others),
        },
        sources=cache_sources([*(split or [cache]), *others.values()]),
    )
    if not split:
        labelled_examples = all_rows.cache.select(all_rows.table["id"].unique())
        split = default_split(labelled_examples, seed)
    caches = checked_split(split)

    held_out = without_seen_rows(caches, all_rows)
    rows = held_out.rows
    classes = targets.find_classes(rows.train, task)
    y = rows.map(lambda part: targets.encode(part.values, classes))
    probe_task = Task(rows, y, classes, any_of)
    if classes:
        _check_held_out_classes(probe_task, target)

    controls = control_tasks(probe_task, seed) if baselines else {}
    layer_batches = _layer_batches(chosen_layers, probe_task)
    hide_progress = not progress or len(layer_batches) == 1
    fits = []
    for batch in tqdm(layer_batches, "Probing", disable=hide_progress, delay=1):
        fits += _fit_layers(batch, probe_task, controls, penalties)

    baseline_scores = scores_without_a_model(probe_task, penalties) if baselines else {}
    curve = _curve(fits, baseline_scores, cache.info["n_layers"])
    curve = curve.assign(target=all_rows.target, metric="accuracy" if classes else "R²")
    seen_groups = torch.from_numpy(group_keys([*caches.train.examples, *caches.tune.examples]))
    heads = {fit.layer: replace(_head(fit, held_out), seen_groups=seen_groups) for fit in fits}
    best_layer = chosen_layers[curve["tune_loss"].argmin()]
    other_curves = {
        name: fit_probes(
            other,
            target,
            split=[other.select(record.id for record in part.examples) for part in caches],
            layers=layers,
            pool=pool,
            task=task,
            any_of=any_of,
            penalties=penalties,
            baselines=False,
            seed=seed,
            progress=progress,
        ).curve
        for name, other in others.items()
    }
    left_out = list(held_out.notes)
    if all_rows.leaves_out_first_token and all_rows.n_at_first_token:
        left_out.append(first_token_note(all_rows.n_at_first_token))
    return Probes(curve, heads, heads[best_layer], caches, left_out, other_curves, provenance)


def _check_held_out_classes(task: Task, target: str) -> None:
    if not task.y.tune.any():
        raise InputError(f"No tuning row has a class of {target!r} that training saw. Add groups.")
    if len({str(value) for value in task.rows.test.values}) == 1:
        warnings.warn(f"All test rows have the same {target}, so scores say little.", stacklevel=3)


def _layer_batches(layers: list[Layer], task: Task) -> list[list[Layer]]:
    """The layers that are fitted together."""
    width = task.rows.train.width
    n_floats = len(task.y.train) * width + min(width, EXACT_WIDTH) ** 2
    n_together = max(1, _TOGETHER_BYTES // (n_floats * torch.float32.itemsize))
    return [layers[start : start + n_together] for start in range(0, len(layers), n_together)]


def _activations(layers: list[Layer], task: Task) -> Split[Source]:
    """In memory if they fit, or else as functions that read them anew for each pass."""
    n_floats = sum(len(y) for y in task.y) * task.rows.train.width
    if n_floats * torch.float32.itemsize <= MEMORY_BYTES:
        return task.rows.map(lambda part: torch.cat(list(part.batches(layers)), dim=1))
    return task.rows.map(lambda part: partial(part.batches, layers))


def _fit_layers(
    layers: list[Layer], task: Task, controls: Mapping[str, Task], penalties: Sequence[float]
) -> list[_LayerFit]:
    x = _activations(layers, task)
    design = Design(x.train)
    probes = task.fit(design, x, penalties)
    chosen_penalties = torch.tensor([[probe.head.penalty] for probe in probes])
    control_fits = {
        name: control.fit(design, x, chosen_penalties) for name, control in controls.items()
    }
    return [
        _LayerFit(layer, probes[index], {name: fits[index] for name, fits in control_fits.items()})
        for index, layer in enumerate(layers)
    ]


def _head(fit: _LayerFit, held_out: HeldOut) -> Head:
    source = source_of(held_out.rows.train, fit.layer, ids_by_entry=held_out.ids_by_entry)
    with_source = replace(fit.probe.head, source=source, seen_rows=held_out.seen_rows)
    return Head(**vars(with_source))


def _curve(
    fits: list[_LayerFit], baseline_scores: Mapping[str, float], n_layers: int
) -> pd.DataFrame:
    rows = [
        {
            "layer": depth(fit.layer, n_layers),
            "normed": fit.layer == "final",
            "score": fit.probe.test.value,
            "low": fit.probe.test.low,
            "high": fit.probe.test.high,
            **{name: control.test.value for name, control in fit.controls.items()},
            "tune_loss": fit.probe.tune_loss,
            "penalty": fit.probe.head.penalty,
            **baseline_scores,
        }
        for fit in fits
    ]
    curve = pd.DataFrame(rows)
    if "control" in curve:
        curve["selectivity"] = curve["score"] - curve["control"]
    return curve
