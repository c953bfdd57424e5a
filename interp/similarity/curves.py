"""Cosine similarity by layer, with its controls. docs/methods.md defines every measure."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from tqdm.auto import tqdm

from interp.cache.reading import Cache, Record, open_cache
from interp.cache.tables import BOX, check_classes, find_label, relative_boxes, tile_tokens
from interp.errors import InputError, listed
from interp.layers import Layer, choose_layers, depth
from interp.similarity.pairs import Estimates, Pairs
from probes.intervals import interval

log = logging.getLogger("interp")
Contrast = Callable[[Record], np.ndarray | None]
"""A centred regressor [region, region] for one example. Similarity's slope on it is reported."""
MAX_REGIONS = 8192
_CHUNK_BYTES = 8 * 2**20
CONTROLS = ("null", "excess", "excess_low", "excess_high")


def similarity_curves(
    cache: Cache | str | os.PathLike[str],
    label: str | None = None,
    *,
    by: str | None = None,
    classes: Sequence[Any] = (),
    layers: Any = None,
    controls: bool = True,
    contrasts: Mapping[str, Contrast] | None = None,
    seed: int = 0,
    progress: bool = True,
) -> pd.DataFrame:
    """A line for each condition, measure and layer, with a 95% interval over groups.

    A region label compares regions, and an example label the means of examples' rows. The default
    is the first region label, or else the only example label. `by` names the example label whose
    values are analysed apart: by default "condition", if there is one. `classes` sets their order
    in the measures' names. `controls` adds the token-shuffle null, and centred and standardised
    cosine.
    """
    cache = open_cache(cache)
    has_condition = any("condition" in record.labels for record in cache.examples)
    label = label or _default_label(cache, by or "condition")
    by = by or ("condition" if has_condition and label != "condition" else None)
    chosen, lines = choose_layers(layers, cache.layers), []
    column, spatial = find_label(cache, label) if label else (None, True)
    order = _classes(cache, column, spatial, classes)
    if controls and (cache.settings["pool"] or not spatial):
        cause = "this cache was pooled before storage" if spatial else "examples are compared whole"
        log.info("The token-shuffle null is left empty, because %s.", cause)
    parts = _conditions(cache, by)
    steps = tqdm(desc="Similarity", total=len(parts) * len(chosen), disable=not progress, delay=1)
    for condition, part in parts.items():
        rows = _Rows(part, column, order, spatial, seed if controls else None)
        pairs = Pairs(rows.table, order, {n: rows.bound(c) for n, c in (contrasts or {}).items()})
        for layer in chosen:
            place = {"layer": depth(layer, cache.info["n_layers"]), "normed": layer == "final"}
            for (kind, name), values in _measure(pairs, rows.read(layer), controls).items():
                lines.append(
                    {"condition": condition, "measure": name, **place, **values, "kind": kind}
                )
            steps.update()
    steps.close()
    if not lines:
        raise InputError(
            "There are no pairs to compare: it takes examples from two or more groups."
        )
    return pd.DataFrame(lines)


def _measure(pairs: Pairs, x: Tensor, controls: bool) -> dict[tuple[str, str], dict[str, float]]:
    found = dict(_variants(pairs, x[0], controls))
    nulls = dict(_variants(pairs, x[1], controls)) if len(x) > 1 else {}
    lines = {}
    for name, raw in found["raw"].items():
        line = dict(zip(("value", "low", "high"), interval(raw), strict=True))
        if controls:
            null = nulls["raw"][name] if nulls else np.nan * raw
            line.update(zip(CONTROLS, (null[0], *interval(raw - null)), strict=True))
        for variant in list(found)[1:]:
            columns = (variant, f"{variant}_low", f"{variant}_high")
            line.update(zip(columns, interval(found[variant][name]), strict=True))
            line[f"{variant}_null"] = nulls[variant][name][0] if nulls else np.nan
        lines[name] = line
    return lines


def _variants(pairs: Pairs, x: Tensor, controls: bool) -> Iterator[tuple[str, Estimates]]:
    yield "raw", pairs.measure(x)
    if controls:
        mean = x.mean(0)
        centred = x.sub_(mean)
        spread = (sum(part.square().sum(0) for part in centred.split(256)) / len(x)) ** 0.5
        # A dimension that differs by rounding alone must not be blown up into a direction.
        varies = spread > 1e-5 * mean.abs().maximum(mean.square().mean().sqrt())
        yield "centred", pairs.measure(centred.mul_(varies))
        yield "standardised", pairs.measure(centred.div_(torch.where(varies, spread, 1)))


class _Rows:
    """What is compared in one condition: regions, or else visual tokens, or whole examples."""

    def __init__(
        self, cache: Cache, column: str | None, classes: list[Any], spatial: bool, seed: int | None
    ) -> None:
        has_regions = bool(column) or cache.has_region_vectors
        self._cache, self._pool = cache, ("regions" if has_regions else None) if spatial else "mean"
        table = cache.table(pool=self._pool)
        table = table.iloc[tile_tokens(table)] if self._pool is None else table
        if table.empty:
            raise InputError(
                "There are no regions, visual tokens or labels to compare. Name a label."
            )
        example, self._ids = pd.factorize(table["id"])
        if np.bincount(example).max() > MAX_REGIONS:
            raise InputError(f"An example has over {MAX_REGIONS:,} regions or tokens. Use a grid.")
        values = table[column] if column in table else pd.Series(None, table.index, object)
        kind = pd.Index(classes).get_indexer(values) if column else 0 * example
        if kind.max() < 0:
            raise InputError(f"One of the conditions has no rows with the label {column!r}.")
        groups = pd.factorize(table["group"])[0]
        self.table = pd.DataFrame({"example": example, "group": groups, "class": kind})
        if spatial:
            relative = (relative_boxes(cache, table) + 1e-6 / 3).round(3)
            self.table[[*BOX, "image"]] = table[[*BOX, "image"]].to_numpy()
            self.table["place"] = np.unique(relative, axis=0, return_inverse=True)[1]
        shuffles = spatial and seed is not None and not cache.settings["pool"]
        rng, self._chunks = np.random.default_rng(seed), []
        for chunk in cache.select(self._ids).chunks(_CHUNK_BYTES // (4 * cache.info["width"])):
            rows = chunk.table() if shuffles or self._pool is None else table[:0]
            kept = tile_tokens(rows) if self._pool is None else None
            self._chunks.append((chunk, kept, _shuffle(rows, rng) if shuffles else None))
        self._vectors = torch.empty(1 + shuffles, len(table), cache.info["width"])

    def bound(self, contrast: Contrast) -> Callable[[int], np.ndarray | None]:
        return lambda index: contrast(self._cache.example(self._ids[index]))

    def read(self, layer: Layer) -> Tensor:
        """The vectors, then if there is a null those from shuffled tokens. The memory is reused."""
        start = 0
        for chunk, kept, order in self._chunks:
            rows = chunk.vectors(layer, pool=self._pool if order is None else None)
            if kept is not None:
                found = [rows[kept]] if order is None else [rows[kept], rows[order[kept]]]
            else:
                found = (
                    [rows]
                    if order is None
                    else [chunk.pool_regions(rows, o) for o in (None, order)]
                )
            own = slice(start, start := start + len(found[0]))
            for target, vectors in zip(self._vectors, found, strict=True):
                target[own] = vectors
        return self._vectors


def _shuffle(table: pd.DataFrame, rng: np.random.Generator) -> Tensor:
    """An order of the rows that permutes each image's tokens on their own."""
    order, tokens = np.arange(len(table)), tile_tokens(table)
    for own in table.iloc[tokens].groupby(["id", "image"], sort=False).indices.values():
        order[tokens[own]] = rng.permutation(tokens[own])
    return torch.from_numpy(order)


def _default_label(cache: Cache, by: str) -> str | None:
    if of_regions := next((name for r in cache.examples for name in r.region_labels), None):
        return of_regions
    names = {name for record in cache.examples for name in record.labels}
    names = names - {by} or names
    visual = cache.settings["tokens"] == "image" and cache.settings["pool"] != "mean"
    if len(names) > 1 and not visual:
        raise InputError(f"Say which label to compare: one of {listed(sorted(names))}.")
    return names.pop() if len(names) == 1 else None


def _classes(cache: Cache, column: str | None, spatial: bool, first: Sequence[Any]) -> list[Any]:
    if column is None:
        return []
    values = cache.table(pool="regions" if spatial else "mean")[column].dropna()
    if any(isinstance(value, list | dict) for value in values):
        raise InputError(f"The label {column!r} holds lists, but each row needs a single class.")
    found = (
        values.value_counts(sort=False).sort_values(ascending=False, kind="stable").index.tolist()
    )
    if not spatial and not 1 < len(found) < len(values):
        raise InputError(
            f"The label {column!r} has {len(found)} classes among {len(values)} examples. "
            "It needs two or more, and one that repeats."
        )
    check_classes(column, found)
    return [name for name in first if name in found] + [name for name in found if name not in first]


def _conditions(cache: Cache, by: str | None) -> dict[str, Cache]:
    if by is None:
        return {"all": cache}
    column, of_regions = find_label(cache, by)
    if of_regions:
        raise InputError(f"Conditions come from a label of examples, but {by!r} is of regions.")
    table = cache.table(pool="mean")
    parts = table.groupby([*map(str, table[column])], sort=False)
    return {str(name): cache.select(part["id"]) for name, part in parts}


def headline(curves: pd.DataFrame) -> pd.DataFrame:
    """Every measure at the deepest layer."""
    deepest = curves[curves["layer"] == curves["layer"].max()]
    deepest = deepest[deepest["normed"] == deepest["normed"].max()]
    shown = ["condition", "measure", "value", "low", "high", *CONTROLS, "centred", "standardised"]
    return deepest.filter(shown).dropna(axis=1, how="all").reset_index(drop=True)
