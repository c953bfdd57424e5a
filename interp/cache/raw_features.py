"""What rows show with no model at all: their pixels and their words."""

import re

import numpy as np
import pandas as pd
from jaxtyping import Float, UInt8
from PIL import Image

from interp.cache.reading import Cache
from interp.cache.records import Record
from interp.cache.tables import relative_boxes

_LEVEL = 17
"""Values are rounded to multiples of this. JPEG's ripples, which come from next door, are less."""


def row_boxes(cache: Cache, table: pd.DataFrame) -> Float[np.ndarray, "row 4"] | None:
    """Each row's box as fractions of its image, if every row has one."""
    if "x0" not in table or table["x0"].isna().any():
        return None
    return relative_boxes(cache, table).clip(0, 1)


def has_images(cache: Cache) -> bool:
    return all(record.images for record in cache.examples)


def most_images(cache: Cache) -> int:
    return max(len(record.images) for record in cache.examples)


def pixels(
    cache: Cache, table: pd.DataFrame, side: int, n_images: int = 1
) -> Float[np.ndarray, "row value"]:
    """What lies inside each row's box, or else in its example's first `n_images`, from -1 to 1."""
    boxes = row_boxes(cache, table)
    if boxes is not None:
        return pixels_in(cache, table, boxes, side)
    whole = np.tile([0.0, 0.0, 1.0, 1.0], (len(table), 1))
    last = table["id"].map({record.id: len(record.images) - 1 for record in cache.examples})
    by_image = (table.assign(image=last.clip(upper=index)) for index in range(n_images))
    return np.hstack([pixels_in(cache, rows, whole, side) for rows in by_image])


def pixels_in(
    cache: Cache, table: pd.DataFrame, boxes: Float[np.ndarray, "row 4"], side: int
) -> Float[np.ndarray, "row side*side*3"]:
    """The same for any boxes on the rows' images, as fractions. Outside the image all is black."""
    values = np.zeros((len(table), side, side, 3), np.uint8)
    for (id, index), rows in table.groupby(["id", "image"]).indices.items():
        values[rows] = _patches(cache.image(id, index), boxes[rows], side)
    rounded = np.round(values.reshape(len(table), -1) / np.float32(_LEVEL)) * _LEVEL
    return np.asarray(rounded / 127.5 - 1)


def _patches(
    image: Image.Image, fractions: Float[np.ndarray, "row 4"], side: int
) -> UInt8[np.ndarray, "row y x rgb"]:
    """Only the pixels that lie wholly in a box, and at least one."""
    corners = fractions * np.tile(image.size, 2)
    top_left = np.minimum(np.ceil(corners[:, :2] - 1e-3), np.subtract(image.size, 1))
    bottom_right = np.maximum(np.floor(corners[:, 2:] + 1e-3), top_left + 1)
    # Rows may share a box, which is then scaled only once.
    boxes, box_of_row = np.unique(np.hstack([top_left, bottom_right]), axis=0, return_inverse=True)
    patches = [image.crop(tuple(box)).resize((side, side), Image.Resampling.BOX) for box in boxes]
    return np.array(patches)[box_of_row.ravel()]


def text_of(record: Record) -> str:
    """All that the model read, without the names of image files."""
    texts = [message["content"] for message in record.messages]
    if record.reply:
        texts.append(record.reply.text)
    text = "\n".join(texts)
    return re.sub(r"\[image(: .*)?\]\n", "", text) if record.images else text
