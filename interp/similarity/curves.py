"""Cosine similarity by layer, with its controls. docs/methods.md defines every measure."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import pandas as pd
import torch
from tqdm.auto import tqdm

from interp.arguments import CACHE_OR_FOLDER, checked
from interp.cache.first_tokens import without_stray_first_tokens
from interp.cache.naming import model_and_data
from interp.cache.reading import Cache, Record, open_cache
from interp.devices import analysis_device
from interp.errors import InputError, listed
from interp.figures.annotations import SUBJECT
from interp.layers import Layers, choose_layers
from interp.similarity.controls import RawInputs, columns_of, measure_plain, measure_with_controls
from interp.similarity.differences import Gap
from interp.similarity.labels import choose_comparison, default_by, default_label, split_conditions
from interp.similarity.pairs import Pairs
from interp.similarity.reading import RowReader
from interp.similarity.within import ContrastMatrix
from interp.text import Label

Contrast: TypeAlias = Callable[[Record], ContrastMatrix | None]
"""A centred regressor for one example's pairs. Similarity's slope on it is reported."""


class Measured(NamedTuple):
    curves: pd.DataFrame
    gaps: list[Gap]
    """Its differences, with what it takes to compare them."""


@checked(cache=CACHE_OR_FOLDER)
def similarity_curves(
    cache: Cache | str | os.PathLike[str],
    label: str | None = None,
    *,
    by: str | None = None,
    classes: Sequence[Label] = (),
    leave_out: Sequence[Label] = (),
    layers: Layers = None,
    controls: bool = True,
    contrasts: Mapping[str, Contrast] | None = None,
    seed: int = 0,
    device: str | torch.device = "auto",
    progress: bool = True,
) -> pd.DataFrame:
    """A row for each condition, measure and layer, with a 95% interval over groups.

    A region label compares regions, and an example label the means of examples' rows. The default
    is the first region label, or else the only example label. `by` names the example label whose
    values are analysed apart: by default "condition", if there is one. `classes` sets their order
    in the measures' names, and those in `leave_out` take no part in `separation`. `controls` adds
    each difference's null, the same measures on raw pixels or words, and centred and standardised
    cosine. Nothing is drawn at random, so `seed` changes nothing.

    `contrasts` adds slopes by name: each function gives a centred regressor for an example's pairs.

    Columns:
        condition, kind, measure: The part of the data, and which pairs are compared.
        layer, normed: The layer. "final" has the last layer's number, with `normed` true.
        value, low, high: The mean cosine or the difference, with a 95% interval over groups.
        excess*: The value minus its null, with its interval.
        pixels*, words*: The same measure on raw pixels or on word counts, with no model.
        token_pixels*: The excess that there would be if each token held only its own pixels.
        centred*, standardised*: The same measure in those cosines, with its interval and null.
        beyond_controls: Whether the difference exceeds its null, and the input does not show it.
        n_groups, n_pairs: What the line rests on.

    Terms:
        separation: Within an image, the cosine of two regions of one class minus that of two
            classes.
        class-gap: Across groups, the cosine of two rows of one class minus that of two classes.
        coordinate-gap: Across images, the cosine of regions at one place minus that at two places.
        distance-gap: Within an image, the cosine of neighbours minus that of distant regions.
        corridor-slope: In a maze, the change in cosine for each step along the corridors, at equal
            straight-line distance.
        null: What a difference would be anyway, from shared tokens or from where classes lie.
        centred: After subtracting the mean of all rows.
        standardised: After also dividing each dimension by its spread.
    """
    cache = open_cache(cache)
    label = label or default_label(cache, by or "condition")
    return measure_curves(
        cache,
        label,
        by=by or default_by(cache, label),
        classes=classes,
        leave_out=leave_out,
        layers=layers,
        controls=controls,
        contrasts=contrasts or {},
        device=analysis_device(device),
        progress=progress,
    ).curves


def measure_curves(
    cache: Cache,
    label: str | None,
    *,
    by: str | None,
    classes: Sequence[Label],
    leave_out: Sequence[Label],
    layers: Layers,
    controls: bool,
    contrasts: Mapping[str, Contrast],
    device: torch.device,
    progress: bool,
) -> Measured:
    chosen_layers = choose_layers(layers, cache.layers)
    comparison = choose_comparison(cache, label, first=classes)
    if unknown := [name for name in leave_out if name not in comparison.classes]:
        raise InputError(
            f"leave_out has {listed(unknown)}, but the classes are {listed(comparison.classes)}."
        )
    left_out = [comparison.classes.index(name) for name in leave_out]
    if comparison.whole_examples:
        cache = without_stray_first_tokens(cache)
    measure_layer = measure_with_controls if controls else measure_plain
    conditions = split_conditions(cache, by)

    lines = []
    gaps = []
    n_steps = len(conditions) * len(chosen_layers)
    with tqdm(desc="Similarity", total=n_steps, disable=not progress, delay=1) as bar:
        for condition, examples in conditions.items():
            reader = RowReader(examples, comparison, with_tokens=controls, device=device)
            pairs = Pairs(reader.rows, _matrices(reader, contrasts), left_out, with_nulls=controls)
            raw_inputs = _measure_raw_inputs(reader, pairs) if controls else RawInputs({}, {})
            for layer in chosen_layers:
                for measure, cosines in measure_layer(pairs, reader.read(layer)).items():
                    lines.append(
                        {
                            "condition": condition,
                            "measure": measure.name,
                            "layer": cache.depth_of(layer),
                            "normed": layer == "final",
                            **columns_of(measure, cosines, raw_inputs),
                            "kind": measure.kind,
                            "n_groups": int(cosines.raw.has_group.sum()),
                            "n_pairs": cosines.raw.n_pairs,
                        }
                    )
                    if measure.is_difference:
                        gaps.append(
                            Gap(measure, condition, layer, cosines, reader.rows.group_names)
                        )
                bar.update()
    if not lines:
        raise InputError(
            "There are no pairs to compare: it takes examples from two or more groups."
        )
    curves = pd.DataFrame(lines)
    curves.attrs[SUBJECT] = model_and_data(cache)
    return Measured(curves, gaps)


def _matrices(
    reader: RowReader, contrasts: Mapping[str, Contrast]
) -> dict[str, list[ContrastMatrix | None]]:
    if reader.rows.geometry is None:  # a whole example has no pairs inside it, and so no slope
        return {}
    return {name: [*map(contrast, reader.examples)] for name, contrast in contrasts.items()}


def _measure_raw_inputs(reader: RowReader, pairs: Pairs) -> RawInputs:
    by_name = {name: pairs.measure(x, None) for name, x in reader.raw_inputs().items()}
    tokens = reader.token_pixels()
    return RawInputs(by_name, pairs.measure(*tokens) if tokens else {})
