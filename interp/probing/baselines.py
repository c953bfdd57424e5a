"""Features that need no model, and labels that mean nothing: what a probe has to beat."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int, UInt8
from PIL import Image
from torch import Tensor

from interp.cache.tables import relative_boxes
from interp.probing.splits import Split
from interp.probing.targets import Labelled, Targets
from interp.probing.tasks import Task
from probes import Design

_GRID_SIDE = 32
_PATCH_SIDE = 8
_MAX_ONE_HOT_SIZE = 2**28
_Features = Float[Tensor, "row d"]


def control_tasks(task: Task, seed: int) -> dict[str, Task]:
    """The task with meaningless targets, under the names of their columns in a curve."""
    rng = torch.Generator().manual_seed(seed)
    order = torch.randperm(len(task.y.train), generator=rng)
    shuffled = task.y._replace(train=task.y.train[order])
    tasks = {"shuffled": replace(task, y=shuffled)}
    control = _control_targets(task, seed)
    if control is not None:
        tasks["control"] = replace(task, y=control)
    return tasks


def scores_without_a_model(task: Task, penalties: Sequence[float]) -> dict[str, float]:
    """The test scores of a constant, and of heads on each row's position or pixels."""
    scores = {"majority": _constant_score(task)}
    for name, features_of in (("position", _position_features), ("pixels", _pixel_features)):
        features = features_of(task.rows)
        if features is not None:
            one_layer = features.map(lambda x: x[None])
            (fit,) = task.fit(Design(one_layer.train), one_layer, penalties)
            scores[name] = fit.test.value
    return scores


def _constant_score(task: Task) -> float:
    """Of the class that is most often a good answer in training, or of the training mean."""
    y = task.y.train > 0 if task.classes else task.y.train
    constant = y.to(task.y.train.dtype).mean(0)
    return task.test_score(constant.expand(len(task.y.test), -1)).value


def _control_targets(task: Task, seed: int) -> Split[Targets] | None:
    """The control task of Hewitt and Liang (2019): a random training label for each kind of row.

    A kind is a place in the image, or a token id. Rows that are all of one kind have no control.
    """
    has_boxes = _relative_boxes(task.rows.train) is not None
    kinds = _if_complete(task.rows.map(_places if has_boxes else _token_ids))
    if kinds is None or len(np.unique(kinds.train)) < 2:
        return None
    kind_of_row, distinct_kinds = pd.factorize(np.concatenate(kinds))
    drawn_rows = np.random.default_rng(seed).integers(len(task.y.train), size=len(distinct_kinds))
    target_of_kind = task.y.train[drawn_rows]
    return Split(*target_of_kind[kind_of_row].split([len(part) for part in kinds]))


def _if_complete(split: Split[np.ndarray | None]) -> Split[np.ndarray] | None:
    if split.train is None or split.tune is None or split.test is None:
        return None
    return Split(split.train, split.tune, split.test)


def _token_ids(rows: Labelled) -> Int[np.ndarray, " row"] | None:
    return rows.table["token_id"].to_numpy() if "token_id" in rows.table else None


def _relative_boxes(rows: Labelled) -> Float[np.ndarray, "row 4"] | None:
    """Each row's box as fractions of its image, if every row has one."""
    table = rows.table
    if "x0" not in table or table["x0"].isna().any():
        return None
    return relative_boxes(rows.cache, table).clip(0, 1)


def _places(rows: Labelled) -> Int[np.ndarray, " row"] | None:
    """Where each row is: a square of a 32x32 grid over its image, or a position up to 1023."""
    boxes = _relative_boxes(rows)
    if boxes is not None:
        centres = (boxes[:, :2] + boxes[:, 2:]) / 2
        x, y = (centres * _GRID_SIDE).astype(int).clip(max=_GRID_SIDE - 1).T
        return y * _GRID_SIDE + x
    if "position" in rows.table and (rows.table["position"] >= 0).all():
        return rows.table["position"].to_numpy().clip(max=_GRID_SIDE**2 - 1)
    return None


def _position_features(rows: Split[Labelled]) -> Split[_Features] | None:
    """One-hot over the places that training rows have."""
    places = _if_complete(rows.map(_places))
    if places is None:
        return None
    seen = np.unique(places.train)
    if len(places.train) * len(seen) > _MAX_ONE_HOT_SIZE:
        return None
    return places.map(lambda part: torch.from_numpy(part[:, None] == seen).float())


def _pixel_features(rows: Split[Labelled]) -> Split[_Features] | None:
    if not all(record.images for part in rows for record in part.cache.examples):
        return None
    return rows.map(_pixels)


def _pixels(rows: Labelled) -> _Features:
    """Each row's box, or else its example's first image, scaled to 8x8 RGB."""
    table = rows.table
    boxes = _relative_boxes(rows)
    if boxes is None:
        boxes = np.tile([0, 0, 1, 1], (len(table), 1))
        table = table.assign(image=0)
    pixels = np.zeros((len(table), _PATCH_SIDE, _PATCH_SIDE, 3), np.uint8)
    for (id, index), rows_of_image in table.groupby(["id", "image"]).indices.items():
        pixels[rows_of_image] = _patches(rows.cache.image(id, index), boxes[rows_of_image])
    return torch.from_numpy(pixels).flatten(1).float()


def _patches(
    image: Image.Image, fractions: Float[np.ndarray, "row 4"]
) -> list[UInt8[np.ndarray, "y x rgb"]]:
    boxes = [tuple(box) for box in fractions * np.tile(image.size, 2)]
    size = (_PATCH_SIDE, _PATCH_SIDE)
    # Rows may share a box, which is then scaled only once.
    patch_of = {
        box: np.asarray(image.resize(size, Image.Resampling.BILINEAR, box)) for box in set(boxes)
    }
    return [patch_of[box] for box in boxes]
