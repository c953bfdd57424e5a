"""What a probe has to beat: the same task, learnt from features that need no model."""

from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from interp.cache.raw_features import has_images, most_images, pixels, pixels_in, row_boxes, text_of
from interp.cache.stored_rows import label_column
from interp.errors import InputError
from interp.mazes.task.features import local_features
from interp.probing import learners
from interp.probing.controls import places
from interp.probing.learners import Features
from interp.probing.targets import Labelled, Targets
from interp.probing.tasks import Task

FeaturesOf = Callable[[pd.DataFrame], ArrayLike]
"""From the table of some rows, with a column `text`, one or more numbers for each."""
_PIXEL_SIDE = 8
_LOOK_SIDE = 4
_MAX_ONE_HOT_SIZE = 2**28


def baseline_outputs(task: Task, own: Mapping[str, FeaturesOf], seed: int) -> dict[str, Targets]:
    """The held-out outputs of each baseline that applies, by its column in a curve."""

    def of_all_rows(features_of: Callable[[Labelled], Features]) -> Features:
        return np.concatenate([features_of(part) for part in task.parts], dtype=np.float32)

    outputs = {"majority": learners.constant(task)}
    if (place := _place_features(task)) is not None:
        outputs["position"] = learners.linear(task, place)
    if all(has_images(part.cache) for part in task.parts):
        n_images = max(most_images(part.cache) for part in task.parts)
        values = of_all_rows(lambda rows: pixels(rows.cache, rows.table, _PIXEL_SIDE, n_images))
        outputs["pixels"] = learners.linear(task, values)
        if all(row_boxes(part.cache, part.table) is not None for part in task.parts):
            outputs["place_and_look"] = learners.linear_or_forest(
                task, of_all_rows(_place_and_look), seed
            )
    if all({"maze", "row", "column", "on_path"} <= set(part.table) for part in task.parts):
        outputs["maze"] = learners.linear_or_forest(task, of_all_rows(_maze), seed)
    texts = [text for part in task.parts for text in _texts(part)]
    if len(set(texts)) > 1:
        outputs["words"] = learners.bag_of_words(task, texts)
    for name, features_of in own.items():
        outputs[name] = learners.linear_or_forest(
            task, _own_features(task, name, features_of), seed
        )
    return outputs


def _place_features(task: Task) -> Features | None:
    place = places(task)
    if place is None or len(place) * len(np.unique(place)) > _MAX_ONE_HOT_SIZE:
        return None
    one_hot = place[:, None] == np.unique(place)
    boxes = [box for part in task.parts if (box := row_boxes(part.cache, part.table)) is not None]
    # Places that seldom repeat are told apart by their coordinates.
    coordinates = np.concatenate(boxes) if len(boxes) == len(task.parts) else place[:, None]
    return np.hstack([one_hot, coordinates], dtype=np.float32)


def _place_and_look(rows: Labelled) -> Features:
    """A row's centre and size, its pixels, and the mean colours of the boxes around it."""
    boxes = row_boxes(rows.cache, rows.table)
    assert boxes is not None
    size = boxes[:, 2:] - boxes[:, :2]
    features = [boxes[:, :2] + size / 2, size, pixels(rows.cache, rows.table, _LOOK_SIDE)]
    around = boxes + np.hstack([-size, size])
    return np.hstack([*features, pixels_in(rows.cache, rows.table, around, side=3)])


def _maze(rows: Labelled) -> Features:
    return local_features(rows.table["maze"], rows.table["row"], rows.table["column"])


def _texts(rows: Labelled) -> list[str]:
    """Each row's example as text. For a label of tokens, that token and the stored one before."""
    is_of_tokens = any(rows.targets[0] in record.token_labels for record in rows.cache.examples)
    if not is_of_tokens or rows.covering:
        return _example_texts(rows)
    tokens = rows.table.assign(before=rows.tokens_before)
    return [f"this{t.token_id} after{t.before} {t.token_text}" for t in tokens.itertuples()]


def _example_texts(rows: Labelled) -> list[str]:
    return list(
        rows.table["id"].map({record.id: text_of(record) for record in rows.cache.examples})
    )


def _own_features(task: Task, name: str, features_of: FeaturesOf) -> Features:
    """The function sees all rows at once, but not their targets."""
    tables = [part.table.assign(text=_example_texts(part)) for part in task.parts]
    hidden = [label_column(target) for target in task.parts.train.targets]
    table = pd.concat(tables, ignore_index=True).drop(columns=hidden, errors="ignore")
    values = features_of(table)
    wanted = f"The baseline {name!r} must give finite numbers for each of {len(table):,} rows"
    try:
        features = np.array(values.toarray() if hasattr(values, "toarray") else values, np.float32)
    except (TypeError, ValueError) as error:
        raise InputError(f"{wanted}: {error}.") from None
    if features.shape[:1] != (len(table),) or not features.size or not np.isfinite(features).all():
        raise InputError(f"{wanted}, but gave NaN, infinity or the shape {list(features.shape)}.")
    return features.reshape(len(table), -1)
