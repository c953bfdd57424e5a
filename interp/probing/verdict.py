"""Whether a probe beats its baselines: paired over groups, and corrected for the layers tried."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import pandas as pd

from interp.display import layer_names
from interp.layers import describe
from interp.probing.tasks import Task
from probes.intervals import Estimate, Interval, gain_interval, interval

MIN_GROUPS = 10
"""With fewer test groups there is no verdict."""
BY_TARGET = "beats_baselines_"
"""With a target's name, the column that says so for that one of several."""


def margins(
    probes: Sequence[Estimate], baselines: Mapping[str, Estimate], task: Task
) -> pd.DataFrame:
    """A line for each layer: its margin over the best baseline, and whether it beats them all.

    The intervals hold for all layers at once at 95% (Bonferroni).
    """
    confidence = 1 - 0.05 / len(probes)
    of_margin = partial(gain_interval, n_rows=len(task.tested)) if task.classes else interval
    has_groups = task.n_tested_groups >= MIN_GROUPS
    best = max(baselines, key=lambda name: np.nan_to_num(baselines[name][0], nan=-np.inf))
    lines = []
    for probe in probes:
        over = {
            name: of_margin(probe - other, confidence=confidence)
            for name, other in baselines.items()
        }
        lines.append(
            {
                "best_baseline": best,
                "margin": over[best].value,
                "margin_low": over[best].low,
                "margin_high": over[best].high,
                "beats_baselines": has_groups and all(m.low > 0 for m in over.values()),
            }
        )
    return pd.DataFrame(lines)


def verdict(curve: pd.DataFrame, chosen: Interval, n_folds: int) -> str:
    """`chosen` is the score at the layer that tuning groups chose."""
    first = curve.iloc[0]
    of_each = curve.filter(like=BY_TARGET)
    metric = f"the mean {first.metric}" if curve.filter(regex="^r2_").size else first.metric
    opening = f"{metric} is {chosen.value:.3f} ({chosen.low:.3f} to {chosen.high:.3f})"
    opening = f"For {first.target}, {opening} on {first.n_groups:,} test groups"
    if len(curve) > 1:
        opening += f", at the layer that {'each fold' if n_folds > 1 else 'tuning'} chose"
    if "beats_baselines" not in curve:
        return f"{opening}. No baselines were fitted, so there is no verdict."
    if first.n_groups < MIN_GROUPS:
        return (
            f"{opening}: too few groups to say whether that beats its baselines. That takes "
            f"{MIN_GROUPS} test groups."
        )
    rival = f"the best is {first.best_baseline}, at {first.score - first.margin:.3f}"
    alone = [name.removeprefix(BY_TARGET) for name in of_each if of_each[name].any()]
    if alone and not curve["beats_baselines"].any():
        return (
            f"{opening}. No layer beats every baseline for all of them, but some do for "
            f"{', '.join(alone)}."
        )
    if not curve["beats_baselines"].any():
        return (
            f"{opening}. No layer is shown to beat every baseline ({rival}), so this is no "
            f"evidence that the model represents {first.target} beyond what they capture."
        )
    names = layer_names(curve[curve["beats_baselines"]])
    layers = describe([int(name) if name.isdecimal() else "final" for name in names])
    return (
        f"{opening}. The probe beats every baseline ({rival}) at {len(names)} of {len(curve)} "
        f"layers, corrected for their number: {layers}."
    )
