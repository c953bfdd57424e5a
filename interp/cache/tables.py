"""Finding labels and places in a cache's table of rows."""

import warnings
from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int64

from interp.cache.reading import Cache
from interp.cache.stored_rows import BOX as BOX
from interp.cache.stored_rows import label_column
from interp.errors import InputError, listed
from interp.geometry import overlaps
from interp.text import spellings_of


def relative_boxes(cache: Cache, table: pd.DataFrame) -> Float[np.ndarray, "row 4"]:
    """Each row's box as fractions of its image."""
    images = zip(table["id"], table["image"], strict=True)
    sizes = [cache.example(id).images[image]["size"] for id, image in images]
    return np.asarray(table[BOX].to_numpy(float) / np.tile(sizes, 2))


def tile_tokens(table: pd.DataFrame) -> Int64[np.ndarray, " token"]:
    """The rows that are visual tokens with a box, apart from a thumbnail's."""
    return np.flatnonzero(table["x0"].notna() & ~table["thumbnail"])


def thumbnails_onto_tiles(
    tokens: pd.DataFrame, weights: Float[np.ndarray, "... token"]
) -> Float[np.ndarray, "... token"]:
    """Attention, with that on a thumbnail's tokens shared out by area among the tiles' tokens."""
    moved = weights.copy()
    for _, of_image in tokens[tokens["x0"].notna()].groupby("image"):
        tiles, coarse = (of_image[of_image["thumbnail"] == kind] for kind in (False, True))
        if len(coarse):
            boxes = (torch.tensor(rows[BOX].to_numpy()) for rows in (coarse, tiles))
            areas = overlaps(*boxes).numpy()
            shares = areas / areas.sum(1, keepdims=True)
            moved[..., tiles.index] += weights[..., coarse.index] @ shares
            moved[..., coarse.index] = 0
    return moved


def find_label(cache: Cache, name: str) -> tuple[str, bool]:
    """The table's column for a label, and whether regions carry it."""
    label, of_regions = label_name(cache, name)
    if any(label in record.token_labels for record in cache.examples):
        raise InputError(f"{label!r} is a label of tokens. Name one of examples or of regions.")
    return label_column(label), of_regions


def label_name(cache: Cache, name: str) -> tuple[str, bool]:
    """A label as it is stored, given in any letter case, and whether regions carry it."""
    of_regions = {label for record in cache.examples for label in record.region_labels}
    known = of_regions | {n for r in cache.examples for n in (*r.labels, *r.token_labels)}
    matches = spellings_of(name, known)
    if len(matches) != 1:
        raise InputError(f"The cache has no label {name!r}. It has {listed(sorted(known))}.")
    return matches[0], matches[0] in of_regions


def check_classes(name: str, classes: Sequence[object]) -> None:
    """Warn of two classes that differ only in letter case or in spaces around them."""
    by_spelling: dict[str, object] = {}
    for value in classes:
        first = by_spelling.setdefault(str(value).strip().casefold(), value)
        if first is not value:
            warnings.warn(
                f"The label {name!r} has both {first!r} and {value!r}, which count as two classes.",
                stacklevel=3,
            )
            return
