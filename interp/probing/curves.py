"""From the fits of every layer and fold to the table of a probe's scores."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from interp.cache.tables import BOX
from interp.probing.methods import LayerFits, held_out_outputs
from interp.probing.targets import Targets
from interp.probing.tasks import Task
from probes import metrics
from probes.intervals import Interval


def chosen_outputs(fits: Sequence[LayerFits]) -> Targets:
    """In each fold, those of the layer with the least loss on that fold's tuning rows."""
    by_fold = zip(*(of_layer.probe for of_layer in fits), strict=True)
    return torch.cat([min(layers, key=lambda fit: fit.tune_loss).outputs for layers in by_fold])


def curve_of(
    task: Task, fits: Sequence[LayerFits], controls: Mapping[str, Sequence[Targets]]
) -> pd.DataFrame:
    lines = []
    for of_layer in fits:
        outputs = held_out_outputs(of_layer.probe)
        score = task.score(outputs)
        line = {
            "layer": task.parts.train.cache.depth_of(of_layer.layer),
            "normed": of_layer.layer == "final",
            "score": score.value,
            "low": score.low,
            "high": score.high,
        }
        for name, control_fits in of_layer.controls.items():
            # In every fold a control's test rows have the same targets.
            control_task = replace(task, y=controls[name][0]) if name == "control" else task
            line[name] = control_task.score(held_out_outputs(control_fits)).value
        line["tune_loss"] = float(np.mean([fit.tune_loss for fit in of_layer.probe]))
        line["penalty"] = of_layer.probe[0].head.penalty
        lines.append(line | _more_scores(task, outputs))
    curve = pd.DataFrame(lines)
    if "control" in curve:  # an R² below 0 is no skill, and not less than none
        curve["selectivity"] = curve["score"].clip(lower=0) - curve["control"].clip(lower=0)
    return curve.assign(
        target=task.parts.train.target,
        metric="accuracy" if task.classes else "R²",
        n_rows=len(task.tested),
        n_groups=task.n_tested_groups,
    )


def predictions_table(task: Task, outputs: Targets) -> pd.DataFrame:
    """The tested rows, in their order in the cache's parts, with their held-out outputs."""
    table = pd.concat([part.table for part in task.parts], ignore_index=True).iloc[task.tested]
    if "x0" in table and table["x0"].isna().all():
        table = table.drop(columns=["image", "thumbnail", *BOX], errors="ignore")
    if task.classes:
        probability, best = outputs.max(1)
        columns = {
            "predicted": [task.classes[index] for index in best.tolist()],
            "predicted_probability": probability.numpy(),
            "predicted_rightly": (task.y[task.tested, best] > 0).numpy(),
        }
    else:
        columns = {}
        for index, name in enumerate(task.parts.train.targets):
            columns[f"true_{name}"] = task.y[task.tested, index].numpy()
            columns[f"predicted_{name}"] = outputs[:, index].numpy()
    if table["id"].is_unique:
        text_of = {r.id: r.messages[-1]["content"] for p in task.parts for r in p.cache.examples}
        columns["text"] = table["id"].map(text_of).tolist()
    table = table.rename(columns={name: f"label_{name}" for name in columns})
    return table.assign(**columns).sort_index().reset_index(drop=True)


def _more_scores(task: Task, outputs: Targets) -> dict[str, float]:
    y = task.y[task.tested]
    groups = task.tested_groups
    scores: dict[str, Interval] = {}
    if task.classes:
        folds = np.repeat(range(len(task.folds)), [len(fold.test) for fold in task.folds])
        scores["auroc"] = metrics.auroc(outputs, y, groups, folds=folds)
        scores["balanced_accuracy"] = metrics.balanced_accuracy(outputs, y, groups)
    elif y.shape[1] > 1:
        for column, name in enumerate(task.parts.train.targets):
            scores[f"r2_{name}"] = metrics.score(
                outputs[:, [column]], y[:, [column]], groups, classify=False
            )
    return {
        f"{name}{suffix}": value
        for name, values in scores.items()
        for suffix, value in zip(("", "_low", "_high"), values, strict=True)
    }
