"""Targets that mean nothing, for a probe to be fitted to as a control."""

import numpy as np
import pandas as pd
from jaxtyping import Int

from interp.cache.raw_features import row_boxes
from interp.probing.targets import Labelled, Targets
from interp.probing.tasks import Task

_GRID_SIDE = 32


def control_targets(task: Task, seed: int) -> dict[str, list[Targets]]:
    """By their columns in a curve: for each fold, targets for all the task's rows."""
    rng = np.random.default_rng(seed)
    shuffled = []
    for fold in task.folds:
        order = np.arange(len(task.y))
        order[fold.train] = rng.permutation(fold.train)
        shuffled.append(task.y[order])
    kinds = _kinds(task)
    if kinds is None:
        return {"shuffled": shuffled}
    # The control task of Hewitt and Liang (2019): a random label for each kind of row.
    control = task.y[rng.choice(task.folds[0].train, kinds.max() + 1)[kinds]]
    return {"shuffled": shuffled, "control": [control] * len(task.folds)}


def _kinds(task: Task) -> Int[np.ndarray, " row"] | None:
    """A place in the image, or a token id. Rows that are all of one kind have no control."""
    train = task.parts.train
    if row_boxes(train.cache, train.table) is not None:
        kinds = places(task)
    elif all("token_id" in part.table for part in task.parts):
        kinds = np.concatenate([part.table["token_id"] for part in task.parts])
    else:
        kinds = None
    return None if kinds is None or len(np.unique(kinds)) < 2 else pd.factorize(kinds)[0]


def places(task: Task) -> Int[np.ndarray, " row"] | None:
    """Where each row is: a square of a 32x32 grid over its image, or a position up to 1023."""
    by_part = [values for values in map(_places, task.parts) if values is not None]
    return np.concatenate(by_part) if len(by_part) == len(task.parts) else None


def _places(rows: Labelled) -> Int[np.ndarray, " row"] | None:
    boxes = row_boxes(rows.cache, rows.table)
    if boxes is not None:
        centres = (boxes[:, :2] + boxes[:, 2:]) / 2
        x, y = (centres * _GRID_SIDE).astype(int).clip(max=_GRID_SIDE - 1).T
        return y * _GRID_SIDE + x
    if "position" in rows.table and (rows.table["position"] >= 0).all():
        return rows.table["position"].to_numpy().clip(max=_GRID_SIDE**2 - 1)
    return None
