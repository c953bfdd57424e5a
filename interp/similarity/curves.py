"""Cosine similarity by layer, with its controls. docs/methods.md defines every measure."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import pandas as pd
from tqdm.auto import tqdm

from interp.arguments import CACHE_OR_FOLDER, checked
from interp.cache.first_tokens import without_stray_first_tokens
from interp.cache.reading import Cache, Record, open_cache
from interp.errors import InputError
from interp.layers import Layers, choose_layers, depth
from interp.similarity.controls import measure_plain, measure_with_controls
from interp.similarity.labels import choose_comparison, default_by, default_label, split_conditions
from interp.similarity.pairs import Pairs
from interp.similarity.reading import RowReader, why_no_null
from interp.similarity.within import ContrastMatrix
from interp.text import Label

log = logging.getLogger("interp")
Contrast: TypeAlias = Callable[[Record], ContrastMatrix | None]
"""A centred regressor for one example's pairs. Similarity's slope on it is reported."""
_HEADLINE_COLUMNS = (
    "condition",
    "measure",
    "value",
    "low",
    "high",
    "null",
    "excess",
    "excess_low",
    "excess_high",
    "centred",
    "standardised",
)


@checked(cache=CACHE_OR_FOLDER)
def similarity_curves(
    cache: Cache | str | os.PathLike[str],
    label: str | None = None,
    *,
    by: str | None = None,
    classes: Sequence[Label] = (),
    layers: Layers = None,
    controls: bool = True,
    contrasts: Mapping[str, Contrast] | None = None,
    seed: int = 0,
    progress: bool = True,
) -> pd.DataFrame:
    """A row for each condition, measure and layer, with a 95% interval over groups.

    A region label compares regions, and an example label the means of examples' rows. The default
    is the first region label, or else the only example label. `by` names the example label whose
    values are analysed apart: by default "condition", if there is one. `classes` sets their order
    in the measures' names. `controls` adds the token-shuffle null, and centred and standardised
    cosine.
    """
    cache = open_cache(cache)
    label = label or default_label(cache, by or "condition")
    chosen_layers = choose_layers(layers, cache.layers)
    comparison = choose_comparison(cache, label, first=classes)
    if comparison.whole_examples:
        cache = without_stray_first_tokens(cache)
    obstacle = why_no_null(cache, comparison)
    if controls and obstacle:
        log.info("The token-shuffle null is left empty, because %s.", obstacle)
    shuffle_seed = seed if controls and not obstacle else None
    measure_layer = measure_with_controls if controls else measure_plain
    conditions = split_conditions(cache, by or default_by(cache, label))

    results = []
    n_steps = len(conditions) * len(chosen_layers)
    with tqdm(desc="Similarity", total=n_steps, disable=not progress, delay=1) as bar:
        for condition, examples in conditions.items():
            reader = RowReader(examples, comparison, shuffle_seed)
            pairs = _prepare_pairs(reader, contrasts or {})
            for layer in chosen_layers:
                results += [
                    {
                        "condition": condition,
                        "measure": measure.name,
                        "layer": depth(layer, cache.info["n_layers"]),
                        "normed": layer == "final",
                        **columns,
                        "kind": measure.kind,
                    }
                    for measure, columns in measure_layer(pairs, reader.read(layer)).items()
                ]
                bar.update()
    if not results:
        raise InputError(
            "There are no pairs to compare: it takes examples from two or more groups."
        )
    return pd.DataFrame(results)


def _prepare_pairs(reader: RowReader, contrasts: Mapping[str, Contrast]) -> Pairs:
    if reader.rows.geometry is None:
        # A whole example has no pairs inside it, and so no slope.
        return Pairs(reader.rows, contrasts={})
    matrices = {
        name: [contrast(record) for record in reader.examples]
        for name, contrast in contrasts.items()
    }
    return Pairs(reader.rows, matrices)


def headline(curves: pd.DataFrame) -> pd.DataFrame:
    """Every measure at the deepest layer."""
    deepest = curves[curves["layer"] == curves["layer"].max()]
    deepest = deepest[deepest["normed"] == deepest["normed"].max()]
    shown = deepest.filter(_HEADLINE_COLUMNS).dropna(axis=1, how="all")
    return shown.reset_index(drop=True)
