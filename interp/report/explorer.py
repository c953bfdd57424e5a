"""What the report's explorer needs: pictures, regions, and their similarities at one byte each."""

import base64
from collections.abc import Sequence
from typing import TypedDict

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from interp.cache.reading import Cache, Record
from interp.cache.tables import BOX, tile_tokens
from interp.layers import Layer

_BUDGET_BYTES = 4_500_000
MAX_REGIONS = 2048


class LayerCosines(TypedDict):
    """The cosines between an image's regions at one layer."""

    name: str
    low: float
    """The least cosine."""
    steps: str
    """The lower triangle, row by row, in 255 steps from `low` to 1, as base64."""


class Item(TypedDict):
    """One image of one example, as explorer.js reads it."""

    id: str
    text: str
    size: Sequence[int]
    jpeg: str
    """As base64."""
    regions: list[list[float]]
    """A box for each region."""
    names: list[str]
    """The labels of each region."""
    tokens: list[list[float]]
    """A box for each visual token."""
    layers: list[LayerCosines]
    note: str
    """What was left out, if anything."""


class ExplorerData(TypedDict):
    cache: str
    """The name of its folder."""
    items: list[Item]


def explorer_data(cache: Cache, n_images: int) -> ExplorerData | None:
    """Examples spread evenly through the cache. Without regions, the visual tokens stand in."""
    usable = _usable_examples(cache)
    n_items = min(n_images, len(usable))
    if n_items < 1:
        return None
    indices = np.linspace(0, len(usable) - 1, n_items).round().astype(int)
    items = [_item(cache, usable[index], _BUDGET_BYTES // n_items) for index in indices]
    return ExplorerData(cache=cache.folder.name, items=items)


def _usable_examples(cache: Cache) -> list[Record]:
    if cache.has_region_vectors:
        return [record for record in cache.examples if record.regions]
    if cache.settings["pool"] or cache.settings["tokens"] not in ("image", "all"):
        return []
    return [record for record in cache.examples if record.images and record.images[0]["tiles"]]


def _item(cache: Cache, record: Record, budget_bytes: int) -> Item:
    """The first of the example's images that has regions, or else visual tokens."""
    example = cache.select([record.id])
    tokens = _visual_tokens(example)
    by_region = cache.has_region_vectors
    pool = "regions" if by_region else None
    regions = example.table(pool=pool) if by_region else tokens

    image_index = int(regions["image"].iloc[0])
    image = record.images[image_index]
    on_image = regions[regions["image"] == image_index]
    shown = on_image.iloc[:MAX_REGIONS]
    rows = shown.index.tolist()
    layers = _layers_within(budget_bytes, cache.layers, n_regions=len(rows))

    limits = []
    if len(shown) < len(on_image):
        limits.append(f"the first {len(shown)} of {len(on_image)} regions")
    if len(layers) < len(cache.layers):
        limits.append(f"{len(layers)} of {len(cache.layers)} layers")
    return Item(
        id=record.id,
        text="\n\n".join(f"{turn['role']}: {turn['content']}" for turn in record.messages),
        size=image["size"],
        jpeg=_base64(cache.jpeg(record.id, image_index)),
        regions=_boxes(shown),
        names=[_region_name(record, row) if by_region else "" for row in rows],
        tokens=_boxes(tokens[tokens["image"] == image_index]),
        layers=[_cosines(layer, example.vectors(layer, pool=pool)[rows]) for layer in layers],
        note=f"To keep the file small, this shows {' and '.join(limits)}." if limits else "",
    )


def _visual_tokens(example: Cache) -> pd.DataFrame:
    """Their rows of the table, indexed as the stored rows are. None survive pooling."""
    if example.settings["pool"]:
        return pd.DataFrame(columns=["image", *BOX])
    table = example.table()
    return table.iloc[tile_tokens(table)]


def _layers_within(budget_bytes: int, layers: Sequence[Layer], n_regions: int) -> list[Layer]:
    """As many evenly spaced layers as fit, and always the last."""
    layer_bytes = n_regions * (n_regions + 1) // 2
    n_layers = np.clip(budget_bytes // layer_bytes, 1, len(layers))
    last_to_first = np.linspace(len(layers) - 1, 0, n_layers).round().astype(int)
    return [layers[index] for index in reversed(last_to_first)]


def _region_name(record: Record, region: int) -> str:
    labels = {name: values[region] for name, values in record.region_labels.items()}
    return ", ".join(f"{name} {value}" for name, value in labels.items() if value is not None)


def _boxes(table: pd.DataFrame) -> list[list[float]]:
    return table[BOX].to_numpy(float).round(1).tolist()


def _cosines(layer: Layer, x: Float[Tensor, "region d"]) -> LayerCosines:
    unit = F.normalize(x.flatten(1), dim=1)
    rows, columns = torch.tril_indices(len(x), len(x))
    cosines = (unit @ unit.T)[rows, columns]
    low = min(float(cosines.min()), 1 - 1e-6)
    fractions = (cosines - low) / (1 - low)
    steps = (fractions * 255).round().clamp(0, 255).to(torch.uint8)
    return LayerCosines(name=str(layer), low=low, steps=_base64(steps.numpy().tobytes()))


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
