"""Intervals that count groups, by leaving out one group at a time.

An estimate is an array: its value on all groups, then its value without each. Sums and
differences of estimates are estimates. A bootstrap would pair a group with its own copy.
"""

import numpy as np
from numpy.typing import ArrayLike
from scipy import special


def ratio(sums: np.ndarray, counts: np.ndarray, *, n_ends: int = 1) -> np.ndarray:
    """A mean, from the sum and the count of all terms that involve each group.

    `n_ends` is how many groups each term involves: 2 for pairs across groups.
    """
    top, bottom = (x.sum() / n_ends - np.append(0, x) for x in (sums, counts))
    usable = bottom > 1e-9 * max(counts.sum(), 1e-300)
    estimate = np.divide(top, bottom, out=np.full(len(top), np.nan), where=usable)
    return np.asarray(estimate)


def interval(estimate: np.ndarray) -> tuple[float, float, float]:
    """The value, and its 95% jackknife interval. That is NaN if one group is indispensable."""
    value, left_out = float(estimate[0]), estimate[1:]
    # A group that changes nothing had no part in this estimate, and says nothing of its error.
    if (left_out != value).any():
        left_out = left_out[left_out != value]
    if len(left_out) < 2:
        return value, np.nan, np.nan
    half = special.stdtrit(len(left_out) - 1, 0.975) * np.sqrt((len(left_out) - 1) * left_out.var())
    return value, value - half, value + half


def group_mean(
    values: ArrayLike, groups: ArrayLike, weights: np.ndarray | None = None
) -> np.ndarray:
    """The estimate of a mean over rows."""
    group = np.unique(groups, return_inverse=True)[1]
    weights = np.ones(len(group)) if weights is None else weights
    return ratio(np.bincount(group, weights * np.asarray(values)), np.bincount(group, weights))


def share_interval(
    values: np.ndarray, groups: ArrayLike, weights: np.ndarray | None = None
) -> tuple[float, float, float]:
    """The share of true rows, with a Wilson interval that stays wide when all or none are true.

    Its sample size is the number of independent rows that would vary as much as these groups do.
    """
    estimate = group_mean(values, groups, weights)
    n_groups = len(estimate) - 1
    share, variance = float(estimate[0]), (n_groups - 1) * estimate[1:].var()
    sizes = np.bincount(np.unique(groups, return_inverse=True)[1], weights)
    fewest = sizes.sum() ** 2 / (sizes**2).sum()  # Kish's count, if each group were of one mind
    n = np.clip(share * (1 - share) / variance, fewest, len(values)) if variance > 1e-12 else fewest
    # With few groups the variance is itself uncertain, which Student's t allows for.
    z = special.stdtrit(max(fewest - 1, 1), 0.975) if n > fewest else special.ndtri(0.975)
    centre, half = share + z**2 / (2 * n), z * np.sqrt(share * (1 - share) / n + z**2 / (4 * n**2))
    low, high = (centre + np.array([-half, half])) / (1 + z**2 / n)
    return share, float(np.clip(low, 0, share)), float(np.clip(high, share, 1))
