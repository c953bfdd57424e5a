"""From each example's scores under each edit to a steering sweep's table and findings."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Float, Shaped
from scipy import special

from interp.display import with_interval
from probes.intervals import Interval, group_mean, interval


@dataclass(frozen=True)
class Run:
    """The model under one edit, or none."""

    probability: Float[np.ndarray, " example"]
    """Of the first answer: among the answers, if there are several."""
    on_answers: Float[np.ndarray, " example"]
    """The probability of any of the answers."""
    kl: Float[np.ndarray, " example"]


def table_line(
    unedited: Run, steered: Run, random: list[Run], scale: float, groups: Shaped[np.ndarray, " n"]
) -> dict[str, object]:
    """One layer at one scale."""
    change = steered.probability - unedited.probability
    effect = interval(group_mean(change, groups))
    kl = interval(group_mean(steered.kl, groups))
    line: dict[str, object] = {
        "probability": steered.probability.mean(),
        "effect": effect.value,
        "low": np.clip(effect.low, -1, 1),
        "high": np.clip(effect.high, -1, 1),
        "wrong_way": (np.sign(scale) * change < 0).mean(),
        "on_answers": steered.on_answers.mean(),
        "kl": kl.value,
        "kl_low": np.maximum(kl.low, 0),
        "kl_high": kl.high,
    }
    if not random:
        return line
    control = _range_of_another([(run.probability - unedited.probability).mean() for run in random])
    above = effect.low > 0 and effect.value > control.high
    below = effect.high < 0 and effect.value < control.low
    return line | {
        "random": control.value,
        "random_low": control.low,
        "random_high": control.high,
        "random_kl": np.mean([run.kl for run in random]),
        "beats_random": bool(above if scale > 0 else below),
    }


def _range_of_another(effects: list[float]) -> Interval:
    """The mean effect of random directions, and the 95% prediction interval for one more.

    Any one direction moves all examples alike, so an interval over groups would not show this.
    """
    mean = float(np.mean(effects))
    n = len(effects)
    if n < 2:
        return Interval(mean, np.nan, np.nan)
    half_width = special.stdtrit(n - 1, 0.975) * np.std(effects, ddof=1) * np.sqrt(1 + 1 / n)
    return Interval(mean, max(mean - half_width, -1), min(mean + half_width, 1))


def strongest(table: pd.DataFrame) -> pd.Series:
    """The line with the largest effect in the direction of its scale."""
    steered = table[table["scale"] != 0]
    return steered.loc[(steered["effect"] * np.sign(steered["scale"])).idxmax()]


def finding(table: pd.DataFrame, n_random: int) -> str:
    """`table` has the layers by the names that options take."""
    steered = table[table["scale"] != 0]
    best = strongest(table)
    if best.effect * best.scale <= 0:
        return "No layer and scale moves the first answer the way that its sign intends."
    sentence = (
        f"The largest intended change is {with_interval(best.effect, best.low, best.high)}, at "
        f"layer {best.layer} and scale {best.scale:g}, for a KL divergence of {best.kl:.3g}; "
        f"{best.wrong_way:.0%} of examples move the wrong way there."
    )
    if n_random < 2 or np.isnan(best.low):
        return sentence
    return (
        f"{sentence} {steered['beats_random'].sum()} of {len(steered)} settings move the answer "
        f"the intended way and further than {n_random} random directions would; about 1 in 40 "
        "would by chance."
    )
