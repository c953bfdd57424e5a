"""Differences in a gap between conditions and between layers, paired by group."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pandas as pd

from interp.layers import Layer
from interp.similarity.controls import Cosines
from interp.similarity.rows import Estimate, Mean, Measure
from probes.intervals import interval

_MAX_PAIRED_CONDITIONS = 4
"""With more, each is compared only with the first."""
_COLUMNS = [
    *("measure", "between", "at", "first", "second", "difference", "low", "high"),
    *("centred", "centred_low", "centred_high", "n_groups", "n_shared_groups"),
]


@dataclass(frozen=True)
class Gap:
    """One difference measure in one condition at one layer."""

    measure: Measure
    condition: str
    layer: Layer
    cosines: Cosines
    groups: pd.Index
    """The names of the condition's groups, in the order of its estimates."""


def differences_table(gaps: Sequence[Gap]) -> pd.DataFrame:
    """The first minus the second: the last layer and the first, and conditions at each layer."""
    by_condition: dict[tuple[Measure, str], list[Gap]] = {}
    by_layer: dict[tuple[Measure, Layer], list[Gap]] = {}
    for gap in gaps:
        by_condition.setdefault((gap.measure, gap.condition), []).append(gap)
        by_layer.setdefault((gap.measure, gap.layer), []).append(gap)
    lines = []
    for shallowest, *_, deepest in (layers for layers in by_condition.values() if len(layers) > 1):
        names = {"at": deepest.condition, "first": deepest.layer, "second": shallowest.layer}
        lines.append({"between": "layers", **names, **_difference(deepest, shallowest)})
    for conditions in by_layer.values():
        for first, second in _pairs(conditions):
            names = {"at": first.layer, "first": first.condition, "second": second.condition}
            lines.append({"between": "conditions", **names, **_difference(first, second)})
    table = pd.DataFrame(lines, columns=_COLUMNS)
    return table.astype({"at": str, "first": str, "second": str})


def _pairs(conditions: Sequence[Gap]) -> Iterator[tuple[Gap, Gap]]:
    if len(conditions) <= _MAX_PAIRED_CONDITIONS:
        return combinations(conditions, 2)
    return ((conditions[0], other) for other in conditions[1:])


def _difference(first: Gap, second: Gap) -> dict[str, object]:
    groups = first.groups.union(second.groups, sort=False)

    def over_all_groups(gap: Gap, mean: Mean) -> Estimate:
        """Leaving out a group that it lacks changes nothing."""
        return mean.estimate[np.append(0, 1 + gap.groups.get_indexer(groups))]

    def paired(a: Mean, b: Mean) -> tuple[float, float, float]:
        return interval(over_all_groups(first, a) - over_all_groups(second, b))

    line: dict[str, object] = {"measure": first.measure.name}
    line["difference"], line["low"], line["high"] = paired(first.cosines.raw, second.cosines.raw)
    if first.cosines.centred and second.cosines.centred:
        centred = paired(first.cosines.centred, second.cosines.centred)
        line["centred"], line["centred_low"], line["centred_high"] = centred
    taking_part = [set(gap.groups[gap.cosines.raw.has_group]) for gap in (first, second)]
    line["n_groups"] = len(set.union(*taking_part))
    line["n_shared_groups"] = len(set.intersection(*taking_part))
    return line
