"""Features that need no model, and labels that mean nothing: what a probe has to beat."""

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor

from interp.cache.tables import relative_boxes
from interp.probing.targets import Labelled

_PLACES = 32
_PIXELS = 8


def _relative_boxes(rows: Labelled) -> np.ndarray | None:
    """Each row's box as fractions of its image, if every row has one."""
    table = rows.table
    if "x0" not in table or table["x0"].isna().any():
        return None
    return relative_boxes(rows.cache, table).clip(0, 1)


def places(rows: Labelled) -> np.ndarray | None:
    """Where each row is: a square of a 32x32 grid over its image, or a position up to 1023."""
    if (boxes := _relative_boxes(rows)) is not None:
        x, y = ((boxes[:, :2] + boxes[:, 2:]) / 2 * _PLACES).astype(int).clip(max=_PLACES - 1).T
        return np.asarray(y * _PLACES + x)
    has_positions = "position" in rows.table and (rows.table["position"] >= 0).all()
    return rows.table["position"].to_numpy().clip(max=_PLACES**2 - 1) if has_positions else None


def position_features(parts: list[Labelled]) -> list[Tensor] | None:
    """One-hot places. The first part says which places there are."""
    found = [own for part in parts if (own := places(part)) is not None]
    if len(found) < len(parts) or len(found[0]) * len(seen := np.unique(found[0])) > 2**28:
        return None
    return [torch.from_numpy(own[:, None] == seen).float() for own in found]


def pixel_features(parts: list[Labelled]) -> list[Tensor] | None:
    """Each row's box, or else its example's first image, scaled to 8x8 RGB."""
    if not all(record.images for part in parts for record in part.cache.examples):
        return None
    features = []
    for part in parts:
        boxes, table = _relative_boxes(part), part.table
        if boxes is None:
            boxes, table = np.tile([0, 0, 1, 1], (len(table), 1)), table.assign(image=0)
        pixels = np.zeros((len(table), _PIXELS, _PIXELS, 3), np.uint8)
        for (id, index), own in table.groupby(["id", "image"]).indices.items():
            image, seen = part.cache.image(id, index), {}
            for row in own:
                if (box := tuple(boxes[row] * np.tile(image.size, 2))) not in seen:
                    seen[box] = image.resize((_PIXELS,) * 2, Image.Resampling.BILINEAR, box)
                pixels[row] = np.asarray(seen[box])
        features.append(torch.from_numpy(pixels).flatten(1).float())
    return features


def control_targets(parts: list[Labelled], y: Tensor, seed: int) -> list[Tensor] | None:
    """The control task of Hewitt and Liang (2019): a random training label for each kind of row.

    A kind is a place in the image, or a token id. Rows that are all of one kind have no control.
    """
    spatial = _relative_boxes(parts[0]) is not None
    kinds = [places(part) if spatial else part.table.get("token_id") for part in parts]
    if any(own is None for own in kinds) or len(np.unique(kinds[0])) < 2:  # type: ignore[arg-type]
        return None
    codes, names = pd.factorize(np.concatenate(kinds))  # type: ignore[arg-type]
    labels = y[np.random.default_rng(seed).integers(len(y), size=len(names))]
    return list(labels[codes].split([len(part.table) for part in parts]))
