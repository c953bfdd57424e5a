"""A layer's measures in raw, centred and standardised cosine, as the columns of the curves."""

from typing import NamedTuple, TypeAlias

import numpy as np
import torch

from interp.similarity.pairs import Pairs
from interp.similarity.reading import LayerVectors
from interp.similarity.rows import Estimate, Mean, Means, Measure
from probes.intervals import Interval, interval

Columns: TypeAlias = dict[str, float | bool | None]
"""One measure's numbers at one layer, by their columns in the curves."""
_BLOCK_ROWS = 256
_NEGLIGIBLE = 1e-5
"""A difference in cosine that rounding can give."""


class Cosines(NamedTuple):
    """One measure in three kinds of cosine. The mean and spread are over the condition's rows."""

    raw: Mean
    centred: Mean | None = None
    """Of x - mean."""
    standardised: Mean | None = None
    """Of (x - mean) / spread."""


class RawInputs(NamedTuple):
    """The same measures with no model."""

    by_name: dict[str, Means]
    """Of "pixels" and of "words"."""
    of_tokens: Means
    """With each visual token's pixels in place of its activations, where tokens are pooled."""


def measure_plain(pairs: Pairs, vectors: LayerVectors) -> dict[Measure, Cosines]:
    return {measure: Cosines(mean) for measure, mean in pairs.measure(*vectors).items()}


def measure_with_controls(pairs: Pairs, vectors: LayerVectors) -> dict[Measure, Cosines]:
    """Centres and then standardises the vectors in place."""
    x = vectors.rows
    tokens = [] if vectors.tokens is None else [vectors.tokens]
    raw = pairs.measure(*vectors)

    mean = x.mean(dim=0)
    for values in (x, *tokens):
        values.sub_(mean)
    sum_of_squares = sum(block.square().sum(dim=0) for block in x.split(_BLOCK_ROWS))
    spread = (sum_of_squares / len(x)) ** 0.5
    # A dimension that differs by rounding alone must not be blown up into a direction.
    magnitude = torch.maximum(mean.abs(), mean.square().mean().sqrt())
    varies = spread > 1e-5 * magnitude
    for values in (x, *tokens):
        values.mul_(varies)
    centred = pairs.measure(*vectors)

    for values in (x, *tokens):
        values.div_(torch.where(varies, spread, 1))
    standardised = pairs.measure(*vectors)
    return {
        measure: Cosines(raw[measure], centred[measure], standardised[measure]) for measure in raw
    }


def columns_of(measure: Measure, cosines: Cosines, raw_inputs: RawInputs) -> Columns:
    raw, centred, standardised = cosines
    limit = np.inf if measure.is_difference else 1
    value, low, high = _within(limit, raw.estimate)
    columns: Columns = {"value": value, "low": low, "high": high}
    if centred is None or standardised is None:
        return columns
    columns |= {
        "null": raw.null_value,
        **_named("excess", interval(raw.excess)),
        **_named("centred", _within(limit, centred.estimate)),
        "centred_null": centred.null_value,
        **_named("standardised", _within(limit, standardised.estimate)),
        "standardised_null": standardised.null_value,
    }
    without_model = []
    for name, means in raw_inputs.by_name.items():
        without_model.append(means[measure].estimate)
        columns |= _named(name, _within(limit, without_model[-1]))
    if raw_inputs.of_tokens and measure.is_difference:
        without_model.append(raw_inputs.of_tokens[measure].excess)
        columns |= _named("token_pixels", interval(without_model[-1]))
    is_beyond = _is_beyond_controls(measure, raw, without_model) if measure.is_difference else None
    return columns | {"beyond_controls": is_beyond}


def _is_beyond_controls(measure: Measure, mean: Mean, without_model: list[Estimate]) -> bool:
    """Whether a difference exceeds its null, and the input itself does not show it.

    Cosines of pixels and of activations have different scales, so a smaller gap in the pixels
    could still be the whole cause. A slope counts in either direction.
    """
    sign = -1 if measure.kind == "slope" and mean.excess[0] < 0 else 1

    def is_positive(estimate: Estimate) -> bool:
        return bool(interval(sign * estimate).low > _NEGLIGIBLE)

    return is_positive(mean.excess) and all(
        is_positive(mean.estimate - estimate) and not is_positive(estimate)
        for estimate in without_model
    )


def _within(limit: float, estimate: Estimate) -> Interval:
    value, low, high = interval(estimate)
    return Interval(value, float(np.maximum(low, -limit)), float(np.minimum(high, limit)))


def _named(name: str, values: Interval) -> Columns:
    return {name: values.value, f"{name}_low": values.low, f"{name}_high": values.high}
