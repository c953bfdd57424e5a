"""What a model says about cells, beside what a probe reads from their activations."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from interp.cache.reading import Cache
from interp.capturing.run import capture
from interp.figures.maps import five_layers
from interp.mazes.behaviour.questions import Question
from interp.mazes.behaviour.tables import by_condition, count_text, interval_over_mazes
from interp.mazes.image_study import cell_labels
from interp.mazes.task.maze import Cell, Maze
from interp.mazes.task.pictures import cell_boxes
from interp.models.model import Model
from interp.probing.fitting import fit_probes
from interp.text import Label

_N_FOLDS = 4
MIN_MAZES = _N_FOLDS


def spoken_and_probed(
    model: Model,
    questions: Sequence[Question],
    prompts: Mapping[str, str],
    marks: pd.DataFrame,
    *,
    out: Path,
    overwrite: bool,
) -> pd.DataFrame:
    """The cells that lookup asked about, read by a probe trained and tuned on other mazes."""
    lookups = [question for question in questions if question.experiment == "lookup"]
    cache = _capture_cells(model, lookups, prompts, out=out / "cache", overwrite=overwrite)
    probed_types = _probed_types(cache, {question.id: question.maze for question in lookups})
    marks = marks[marks["experiment"] == "lookup"]
    # A lookup mark's condition is the true type of its cell.
    correct = [probed_types[mark.id][mark.asked] == mark.condition for mark in marks.itertuples()]
    return _table(marks.assign(spoken=marks["correct"], probe=correct))


def _capture_cells(
    model: Model,
    questions: Sequence[Question],
    prompts: Mapping[str, str],
    *,
    out: Path,
    overwrite: bool,
) -> Cache:
    examples = [
        replace(
            question.example(prompts),
            regions=cell_boxes(question.maze, axes=True),
            region_labels=cell_labels(question.maze),
        )
        for question in questions
    ]
    layers = five_layers([*range(model.n_layers + 1), "final"])
    return capture(model, examples, layers=layers, pool="regions", out=out, overwrite=overwrite)


def _probed_types(cache: Cache, mazes: Mapping[str, Maze]) -> dict[str, dict[Cell, str]]:
    """By question id and cell: the type that a probe gives when that maze is held out."""
    ids = list(mazes)
    types = {}
    for fold in range(_N_FOLDS):
        test_ids = ids[fold::_N_FOLDS]
        train, tune = cache.select(id for id in ids if id not in test_ids).split(3, 1)
        test = cache.select(test_ids)
        probes = fit_probes(
            cache, "type", split=(train, tune, test), baselines=False, progress=False
        )
        probe = probes.best
        for record in test.examples:
            predicted = probe.predict(cache.regions(record.id, probe.layer))
            types[record.id] = dict(zip(mazes[record.id].cells, predicted, strict=True))
    return types


def _table(marks: pd.DataFrame) -> pd.DataFrame:
    rows = []
    for condition, chosen in by_condition("lookup", marks):
        row: dict[str, Label] = {"cells": condition}
        for source in ("spoken", "probe"):
            row[source] = count_text(chosen[source])
            row[f"{source}_low"], row[f"{source}_high"] = interval_over_mazes(chosen, source)
        rows.append(row)
    return pd.DataFrame(rows)
