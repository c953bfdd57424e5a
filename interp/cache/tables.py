"""A cache in other shapes: a table of rows, shuffled batches, a TransformerLens cache."""

import warnings
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from interp.cache.reading import Cache
from interp.errors import InputError, listed
from interp.layers import Layer
from interp.text import plain_name

BOX = ["x0", "y0", "x1", "y1"]
_OWN = ("id", "group", "position", "token_id", "region", "image", *BOX)


def row_table(cache: Cache, pool: str | None) -> pd.DataFrame:
    """A label named like one of the table's own columns gets "label_" in front."""
    records, store = cache.examples, cache.store
    by_region = "regions" in (pool, pool or cache.settings["pool"])
    columns: dict[str, Any] = {}
    if by_region:
        keys = [record.regions[0] for record in records if record.regions]
        counts = [store.n_rows(record.regions[0]) if record.regions else 0 for record in records]
        columns["region"] = np.concatenate([np.arange(count) for count in counts])
    elif pool is None:
        keys, counts = [record.rows for record in records], cache.n_rows
        columns = {name: store.read(keys, name).numpy() for name in ("position", "token_id")}
    else:
        keys, counts = [], [1] * len(records)
    if keys:
        columns["image"] = store.read(keys, "image").numpy()
        columns.update(zip(BOX, store.read(keys, "box").numpy().T, strict=True))
    lines = [
        {"id": r.id, "group": r.group, **{_column(name): value for name, value in r.labels.items()}}
        for r in records
    ]
    table = pd.DataFrame(lines).iloc[np.repeat(range(len(records)), counts)].reset_index(drop=True)
    for name in dict.fromkeys(name for r in records for name in r.region_labels if by_region):
        own = zip(records, counts, strict=True)
        columns[_column(name)] = [v for r, n in own for v in r.region_labels.get(name, [None] * n)]
    return table.assign(**columns)


def relative_boxes(cache: Cache, table: pd.DataFrame) -> np.ndarray:
    """Each row's box as fractions of its image."""
    owners = zip(table["id"], table["image"], strict=True)
    sizes = [cache.example(id).images[image]["size"] for id, image in owners]
    return np.asarray(table[BOX].to_numpy(float) / np.tile(sizes, 2))


def _column(label: str) -> str:
    return f"label_{label}" if label in _OWN else label


def find_label(cache: Cache, name: str) -> tuple[str, bool]:
    """The table's column for a label, and whether regions carry it."""
    label, of_regions = label_name(cache, name)
    return _column(label), of_regions


def label_name(cache: Cache, name: str) -> tuple[str, bool]:
    """A label as it is stored, given in any letter case, and whether regions carry it."""
    of_regions = {label for record in cache.examples for label in record.region_labels}
    known = of_regions | {label for record in cache.examples for label in record.labels}
    matches = [name] if name in known else [k for k in known if plain_name(k) == plain_name(name)]
    if len(matches) != 1:
        raise InputError(f"The cache has no label {name!r}. It has {listed(sorted(known))}.")
    return matches[0], matches[0] in of_regions


def check_classes(name: str, classes: list[Any]) -> None:
    spellings = {str(value).strip().casefold(): value for value in classes}
    if twins := [value for value in classes if value not in spellings.values()]:
        other = spellings[str(twins[0]).strip().casefold()]
        warnings.warn(
            f"The label {name!r} has both {twins[0]!r} and {other!r}, which count as two classes.",
            stacklevel=3,
        )


def shuffled_batches(
    cache: Cache, layer: Layer, batch_size: int, pool: str | None, seed: int
) -> Iterator[tuple[Tensor, pd.DataFrame]]:
    if batch_size < 1:
        raise InputError(f"A batch needs at least one row, not {batch_size}.")
    rng = np.random.default_rng(seed)
    usable = [record.id for record in cache.examples if record.regions or pool != "regions"]
    shuffled = cache.select(rng.permutation(usable).tolist())
    left: list[tuple[Tensor, pd.DataFrame]] = []
    for chunk in shuffled.chunks(16 * max(batch_size, *cache.n_rows)):
        vectors, tables = zip(*left, chunk.read_layer(layer, pool=pool), strict=True)
        x, table = torch.cat(vectors), pd.concat(tables, ignore_index=True)
        order = rng.permutation(len(x))
        *whole, rest = np.split(order, range(batch_size, len(x) + 1, batch_size))
        yield from ((x[rows], table.iloc[rows].reset_index(drop=True)) for rows in whole)
        left = [(x[rest], table.iloc[rest].reset_index(drop=True))] if len(rest) else []
    yield from left


def activation_cache(cache: Cache) -> Any:
    try:
        from transformer_lens import ActivationCache
    except ImportError:
        raise InputError(
            "This needs TransformerLens: in interp's clone, pip install '.[lens]'."
        ) from None
    if len(set(cache.n_rows)) > 1 or cache.site == "vision":
        raise InputError(
            "An ActivationCache holds a decoder's layers, with equally many rows for each "
            "example. Use cache.select([id]).to_transformer_lens() for one at a time."
        )
    n_layers, tensors = cache.info["n_layers"], {}
    for site in cache.sites:
        for layer in cache.at(site).layers:
            values = cache.at(site).vectors(layer).unflatten(0, (len(cache), -1))
            tensors.update(dict.fromkeys(_hook_names(site, layer, n_layers), values))
    return ActivationCache(tensors, SimpleNamespace(cfg=SimpleNamespace(n_layers=n_layers)))


def _hook_names(site: str, layer: Layer, n_layers: int) -> list[str]:
    if layer == "final":
        return ["ln_final.hook_out"]
    if site != "residual":
        return [f"blocks.{layer}.hook_{'attn' if site == 'attention' else 'mlp'}_out"]
    before = [f"blocks.{layer}.hook_resid_pre"] * (layer < n_layers)
    return before + [f"blocks.{layer - 1}.hook_resid_post"] * (layer > 0)


def tile_tokens(table: pd.DataFrame) -> np.ndarray:
    """The rows that are visual tokens. A thumbnail's come last, and are larger than the first."""
    area = (table["x1"] - table["x0"]) * (table["y1"] - table["y0"])
    return np.flatnonzero(
        area < 1.5 * area.groupby([table["id"], table["image"]]).transform("first")
    )
