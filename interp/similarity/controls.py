"""A layer's measures with their intervals, beside the null and centred and standardised cosine."""

from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from interp.similarity.pairs import Pairs
from interp.similarity.reading import LayerVectors
from interp.similarity.rows import Estimate, Estimates, Measure, value_of
from probes.intervals import interval

Columns: TypeAlias = dict[str, float]
"""One measure's numbers at one layer, by their columns in the curves."""
_BLOCK_ROWS = 256


class _Cosines(NamedTuple):
    """Every measure in three kinds of cosine. The mean and spread are over the condition's rows."""

    raw: Estimates
    centred: Estimates
    """Of x - mean."""
    standardised: Estimates
    """Of (x - mean) / spread."""


def measure_plain(pairs: Pairs, vectors: LayerVectors) -> dict[Measure, Columns]:
    estimates = pairs.measure(vectors.real)
    return {measure: _value_columns(estimate) for measure, estimate in estimates.items()}


def measure_with_controls(pairs: Pairs, vectors: LayerVectors) -> dict[Measure, Columns]:
    """Overwrites the vectors. With no shuffled ones, the columns that need a null are NaN."""
    real = _measure_cosines(pairs, vectors.real)
    if vectors.shuffled is None:
        unknown = {measure: np.full_like(value, np.nan) for measure, value in real.raw.items()}
        null = _Cosines(raw=unknown, centred=unknown, standardised=unknown)
    else:
        null = _measure_cosines(pairs, vectors.shuffled)
    return {measure: _controlled_columns(measure, real, null) for measure in real.raw}


def _measure_cosines(pairs: Pairs, x: Float[Tensor, "row d"]) -> _Cosines:
    """Centres and then standardises `x` in place."""
    raw = pairs.measure(x)

    mean = x.mean(dim=0)
    x.sub_(mean)
    sum_of_squares = sum(block.square().sum(dim=0) for block in x.split(_BLOCK_ROWS))
    spread = (sum_of_squares / len(x)) ** 0.5
    # A dimension that differs by rounding alone must not be blown up into a direction.
    magnitude = torch.maximum(mean.abs(), mean.square().mean().sqrt())
    varies = spread > 1e-5 * magnitude
    x.mul_(varies)
    centred = pairs.measure(x)

    x.div_(torch.where(varies, spread, 1))
    standardised = pairs.measure(x)
    return _Cosines(raw, centred, standardised)


def _controlled_columns(measure: Measure, real: _Cosines, null: _Cosines) -> Columns:
    return {
        **_value_columns(real.raw[measure]),
        "null": value_of(null.raw[measure]),
        **_interval_columns("excess", real.raw[measure] - null.raw[measure]),
        **_interval_columns("centred", real.centred[measure]),
        "centred_null": value_of(null.centred[measure]),
        **_interval_columns("standardised", real.standardised[measure]),
        "standardised_null": value_of(null.standardised[measure]),
    }


def _value_columns(estimate: Estimate) -> Columns:
    value, low, high = interval(estimate)
    return {"value": value, "low": low, "high": high}


def _interval_columns(name: str, estimate: Estimate) -> Columns:
    value, low, high = interval(estimate)
    return {name: value, f"{name}_low": low, f"{name}_high": high}
