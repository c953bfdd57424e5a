"""Confidence bounds on error rates."""

import math

import numpy as np
from jaxtyping import Float
from scipy import special

from probes.errors import ProbeError


def binomial_upper_bound(n_errors: int, n_trials: int, *, confidence: float = 0.95) -> float:
    """The exact one-sided (Clopper-Pearson) upper bound on a rate, from independent trials."""
    if not (0 <= n_errors <= n_trials and 0 < confidence < 1):
        raise ProbeError(
            f"Got {n_errors} errors in {n_trials} trials at confidence {confidence}. Errors lie "
            "from 0 to the number of trials, and confidence between 0 and 1."
        )
    if n_errors == n_trials:
        return 1.0
    return float(special.betaincinv(n_errors + 1, n_trials - n_errors, confidence))


def risk_p_value(mean_loss: float, n_groups: int, risk: float) -> float:
    """Against "the expected loss exceeds `risk`", from independent losses in [0, 1].

    The Hoeffding-Bentkus bound of Bates et al. (2021), "Distribution-free, risk-controlling
    prediction sets".
    """
    capped_loss = min(mean_loss, risk)
    divergence = special.rel_entr(capped_loss, risk) + special.rel_entr(1 - capped_loss, 1 - risk)
    hoeffding = math.exp(-n_groups * divergence)
    n_errors = min(math.ceil(n_groups * mean_loss), n_groups)
    bentkus = math.e * special.bdtr(n_errors, n_groups, risk)
    return float(min(hoeffding, bentkus))


def binomial_p_value(losses: Float[np.ndarray, " group"], risk: float) -> float:
    """The same for losses that can only be 0 or 1, where the binomial tail is exact."""
    return float(special.bdtr(round(losses.sum()), len(losses), risk))


def betting_p_value(losses: Float[np.ndarray, " group"], risk: float, confidence: float) -> float:
    """The same by betting (Waudby-Smith and Ramdas, 2024), which gains where losses vary little.

    Each bet is sized by the variance of the losses before it, so their order must be random.
    If the expected loss is `risk` or more, the wealth reaches 1 / p with probability at most p.
    """
    n_seen = np.arange(1, len(losses) + 1)
    means = (0.5 + losses.cumsum()) / (1 + n_seen)
    variances = (0.25 + ((losses - means) ** 2).cumsum()) / (1 + n_seen)
    variances_before = np.concatenate([[0.25], variances[:-1]])
    bets = np.sqrt(2 * math.log(1 / (1 - confidence)) / (len(losses) * variances_before))
    log_wealth = np.log1p(bets.clip(max=1) * (risk - losses)).cumsum()
    return math.exp(-max(log_wealth.max(), 0))


def n_groups_needed(
    mean_loss: float, risk: float, *, confidence: float = 0.95, binomial: bool = False
) -> int | None:
    """The fewest groups at which this loss would pass, or None if a million would not."""

    def p_value(n_groups: int) -> float:
        if binomial:
            return float(special.bdtr(math.ceil(n_groups * mean_loss - 1e-9), n_groups, risk))
        return risk_p_value(mean_loss, n_groups, risk)

    n_groups = 1
    while p_value(n_groups) > 1 - confidence:
        n_groups += 1 + n_groups // 1000  # one at a time, then in steps of 0.1%
        if n_groups > 10**6:
            return None
    return n_groups
