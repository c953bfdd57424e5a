"""Labels of visual tokens, from the boxes or masks that cover them."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float

from interp.cache.reading import Cache
from interp.cache.records import Record
from interp.errors import InputError
from interp.geometry import overlaps
from interp.text import Label

_MIN_SHARE = 0.5
_MAX_BACKGROUND_SHARE = 0.1


class Covering(NamedTuple):
    """A token has the value whose regions cover most of it, if that is at least half."""

    background: Label | None
    """The value of tokens of which regions cover under a tenth."""


def with_covering_labels(cache: Cache, label: str, covering: Covering) -> Cache:
    """The examples with regions, in which `label` has become a label of tokens."""
    if cache.settings["pool"] or not cache.has_region_vectors:
        raise InputError("Tokens as rows need a cache of the image's tokens, with no pool.")
    records = []
    for record in cache.examples:
        if record.regions and label in record.region_labels:
            values = _token_values(cache, record, label, covering.background)
            records.append(replace(record, region_labels={}, token_labels={label: values}))
    return cache.with_records(records)


def _token_values(
    cache: Cache, record: Record, label: str, background: Label | None
) -> list[Label | None]:
    shares, is_on_tile = _covered_shares(cache, record)
    by_value: dict[Label, np.ndarray] = defaultdict(lambda: np.zeros(shares.shape[1]))
    for value, of_region in zip(record.region_labels[label], shares, strict=True):
        if isinstance(value, list | dict):
            raise InputError(f"Tokens as rows need one value of {label!r} for each region.")
        if value is not None:
            by_value[value] += of_region
    values: list[Label | None] = [None] * shares.shape[1]
    for token in np.flatnonzero(is_on_tile & (shares.sum(0) < _MAX_BACKGROUND_SHARE)):
        values[token] = background
    if by_value:
        names = list(by_value)
        totals = np.stack(list(by_value.values())).clip(max=1).round(4)
        # A token that two classes cover alike, as where their regions overlap, has neither.
        is_clear = (totals == totals.max(0)).sum(0) == 1
        for token in np.flatnonzero(is_clear & (totals.max(0) >= _MIN_SHARE)):
            values[token] = names[totals[:, token].argmax()]
    return values


def _covered_shares(
    cache: Cache, record: Record
) -> tuple[Float[np.ndarray, "region row"], np.ndarray]:
    """How much of each stored token each region covers, and which rows are tokens of a tile."""
    keys = record.keys(cache.stack)
    terms = cache.store.entries([str(keys.weights)])
    region, row, weight = (terms.read(name) for name in ("region", "row", "weight"))
    tokens = cache.select([record.id]).table()
    boxes = torch.tensor(tokens[["x0", "y0", "x1", "y1"]].to_numpy())
    region_boxes = cache.region_boxes(record.id)
    in_box = overlaps(region_boxes, boxes.nan_to_num())[region, row]
    box_area = torch.zeros(len(region_boxes), dtype=in_box.dtype).index_add(0, region, in_box)[
        region
    ]
    if terms.have("area"):
        areas = (weight * terms.read("area")).minimum(in_box)
    elif torch.allclose(weight.double() * box_area, in_box, rtol=1e-3, atol=1e-2):
        areas = in_box
    else:
        raise InputError(
            "This cache does not record the areas of its masks. Run its capture again, which adds "
            "them without running the model."
        )
    shares = np.zeros((len(region_boxes), len(tokens)))
    shares[region.numpy(), row.numpy()] = areas / (boxes[:, 2:] - boxes[:, :2]).prod(1)[row]
    return shares, (tokens["x0"].notna() & ~tokens["thumbnail"]).to_numpy()
