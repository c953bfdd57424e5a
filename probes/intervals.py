"""Intervals that count groups, by leaving out one group at a time (the jackknife).

A bootstrap would pair a group with its own copy.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, Shaped
from numpy.typing import ArrayLike
from scipy import special
from scipy.sparse import csr_array

Estimate = Float[np.ndarray, " 1+group"]
"""A value on all groups, then without each. Sums and differences of estimates are estimates."""
RowWeights = Float[np.ndarray, " row"]


class Interval(NamedTuple):
    """A value, and the ends of its 95% confidence interval."""

    value: float
    low: float
    high: float


def ratio(
    sums: Float[np.ndarray, " group"], counts: Shaped[np.ndarray, " group"], *, n_ends: int = 1
) -> Estimate:
    """A mean, from the sum and the count of all terms that involve each group.

    `n_ends` is how many groups each term involves: 2 for pairs across groups.
    """
    numerator = sums.sum() / n_ends - np.append(0, sums)
    denominator = counts.sum() / n_ends - np.append(0, counts)
    has_terms = denominator > 1e-9 * max(counts.sum(), 1e-300)
    estimate = np.full(len(numerator), np.nan)
    np.divide(numerator, denominator, out=estimate, where=has_terms)
    return estimate


def interval(estimate: Estimate, confidence: float = 0.95) -> Interval:
    """The value with its jackknife interval, which is NaN if one group is indispensable."""
    value = float(estimate[0])
    left_out = estimate[1:]
    # A group that changes nothing had no part in this estimate, and says nothing of its error.
    took_part = left_out != value
    if took_part.any():
        left_out = left_out[took_part]
    n_groups = len(left_out)
    if n_groups < 2:
        return Interval(value, np.nan, np.nan)
    standard_error = np.sqrt((n_groups - 1) * left_out.var())
    half_width = special.stdtrit(n_groups - 1, (1 + confidence) / 2) * standard_error
    return Interval(value, value - half_width, value + half_width)


def gain_interval(estimate: Estimate, n_rows: int, confidence: float = 0.95) -> Interval:
    """For a difference between two shares of the same rows.

    Half a row more is counted on which each is the better (Agresti and Min, 2005). Otherwise a
    few wins and no loss would seem certain.
    """
    value, _, high = interval(estimate, confidence)
    half_width = np.hypot(high - value, special.ndtri((1 + confidence) / 2) / n_rows)
    return Interval(value, np.maximum(value - half_width, -1), np.minimum(value + half_width, 1))


def group_numbers(groups: ArrayLike) -> Int[np.ndarray, " row"]:
    """Each row's group as a number from 0, in the sorted order of the groups."""
    _, numbers = np.unique(groups, return_inverse=True)
    return numbers


def group_mean(values: ArrayLike, groups: ArrayLike, weights: RowWeights | None = None) -> Estimate:
    """The estimate of a mean over rows."""
    group = group_numbers(groups)
    if weights is None:
        weights = np.ones(len(group))
    sums = np.bincount(group, weights * np.asarray(values))
    counts = np.bincount(group, weights)
    return ratio(sums, counts)


class ColumnMeans(NamedTuple):
    value: Float[np.ndarray, " column"]
    low: Float[np.ndarray, " column"]
    high: Float[np.ndarray, " column"]
    n_groups: Int[np.ndarray, " column"]


def column_means(
    values: Float[np.ndarray, "row column"], group: Int[np.ndarray, " row"]
) -> ColumnMeans:
    """The `interval` of each column's `group_mean`, all at once. NaN is a missing value."""
    in_group = csr_array((np.ones(len(group)), (group, np.arange(len(group)))))
    sums = in_group @ np.nan_to_num(values)
    counts = in_group @ np.isfinite(values)
    takes_part = counts > 0
    n_groups = takes_part.sum(0)
    with np.errstate(invalid="ignore", divide="ignore"):
        value = sums.sum(0) / counts.sum(0)
        left_out = (sums.sum(0) - sums) / (counts.sum(0) - counts)
        deviations = (left_out - (left_out * takes_part).sum(0) / n_groups) * takes_part
        standard_error = np.sqrt((n_groups - 1) / n_groups * (deviations**2).sum(0))
    half_width = special.stdtrit(n_groups - 1, 0.975) * standard_error
    return ColumnMeans(value, value - half_width, value + half_width, n_groups)


def share_interval(
    values: Shaped[np.ndarray, " row"], groups: ArrayLike, weights: RowWeights | None = None
) -> Interval:
    """The share of true rows, with a Wilson interval that stays wide when all or none are true."""
    return bounded_interval(group_mean(values, groups, weights), groups, weights)


def bounded_interval(
    estimate: Estimate, groups: ArrayLike, weights: RowWeights | None = None
) -> Interval:
    """Wilson's interval for any score from 0 to 1. `groups` has the group of each row.

    Its sample size is the number of independent rows that would vary as much as these groups do.
    """
    share = float(estimate[0])
    left_out = estimate[1:]
    variance = (len(left_out) - 1) * left_out.var()

    # Kish's effective sample size, assuming that rows in a group are fully correlated.
    group_sizes = np.bincount(group_numbers(groups), weights)
    n_kish = group_sizes.sum() ** 2 / (group_sizes**2).sum()
    n_effective = n_kish
    # Rows that are each a group, and each right or wrong, have the variance of n - 1 trials.
    if variance > 1e-12 and not np.isclose(share * (1 - share) / variance, n_kish - 1):
        n_effective = np.clip(share * (1 - share) / variance, 1, np.size(groups))

    z = special.ndtri(0.975)
    if n_effective > n_kish:
        # With few groups the variance is itself uncertain, which Student's t allows for.
        z = special.stdtrit(max(n_kish - 1, 1), 0.975)
    return _wilson(share, n_effective, z)


def _wilson(share: float, n: float, z: float) -> Interval:
    """Wilson's score interval for a share of `n` trials, at the critical value `z`."""
    centre = share + z**2 / (2 * n)
    half_width = z * np.sqrt(share * (1 - share) / n + z**2 / (4 * n**2))
    low = (centre - half_width) / (1 + z**2 / n)
    high = (centre + half_width) / (1 + z**2 / n)
    return Interval(share, float(np.clip(low, 0, share)), float(np.clip(high, share, 1)))
