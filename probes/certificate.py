"""A gate's certificate, by Learn-then-Test (Angelopoulos et al., 2021)."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

import numpy as np
from jaxtyping import Float

from probes.bounds import betting_p_value, binomial_p_value, n_groups_needed, risk_p_value
from probes.errors import ProbeError
from probes.gate import FULL_DEPTH, Gate, Readouts, candidate_gates, fixed_depth, layerwise_gates

Bound = Literal["hoeffding-bentkus", "betting", "binomial"]


@dataclass(frozen=True)
class Certificate:
    """The outcome of testing that a gate adds at most `risk` errors to its last head."""

    certified: bool
    risk: float
    confidence: float
    n_groups: int
    added_error: float
    """On the calibration groups: of the certified gate, or else of the first that was tried."""
    p_value: float
    n_groups_needed: int | None
    """Where no gate is certified, how many groups would do at that added error, if any would."""
    bound: Bound = "hoeffding-bentkus"
    rival: str = ""
    """A sentence on a fixed depth that did as well on the calibration groups, if one did."""

    def __str__(self) -> str:
        if self.certified:
            return (
                f"With {self.confidence:.0%} confidence the gate adds at most {self.risk:.1%} "
                f"errors to its last head ({self.added_error:.2%} on {self.n_groups} calibration "
                "groups). This covers single inputs from new groups drawn like those, not "
                f"sequences of decisions such as whole episodes. {self.rival}"
            ).rstrip()
        finding = (
            f"No gate is certified at {self.risk:.1%} added error, so every input runs to the last "
            f"head. The safest one added {self.added_error:.2%} on {self.n_groups} calibration "
            "groups"
        )
        if self.n_groups_needed:
            return f"{finding}; at that rate {self.n_groups_needed:,} would be needed."
        return f"{finding}, and no number of groups would be enough at that rate."


@dataclass(frozen=True)
class _RiskTest:
    """The test of a gate's added error, as strict as it is with `n_groups` groups."""

    risk: float
    confidence: float
    n_groups: int
    bound: Bound

    def p_value(self, losses: Float[np.ndarray, " group"]) -> float:
        """Tuning groups are fewer or more, and are repeated or cut to stand in for `n_groups`."""
        if self.bound == "hoeffding-bentkus":
            return risk_p_value(losses.mean(), self.n_groups, self.risk)
        if self.bound == "binomial":
            return binomial_p_value(np.full(self.n_groups, losses.mean()), self.risk)
        shuffled = losses[_order(len(losses))]
        return betting_p_value(np.resize(shuffled, self.n_groups), self.risk, self.confidence)

    def certificate(self, gate: Gate, readouts: Readouts) -> Certificate:
        losses = readouts.added_errors(gate)
        p_value = self.p_value(losses)
        return Certificate(
            certified=p_value <= 1 - self.confidence,
            risk=self.risk,
            confidence=self.confidence,
            n_groups=self.n_groups,
            added_error=float(losses.mean()),
            p_value=p_value,
            n_groups_needed=None,
            bound=self.bound,
        )

    def last_to_pass(self, family: list[Gate], readouts: Readouts) -> Gate:
        """Fixed-sequence testing: the gate before the first that fails, or else full depth."""
        passed = FULL_DEPTH
        for gate in family:
            if not self.certificate(gate, readouts).certified:
                break
            passed = gate
        return passed


@cache
def _order(n_groups: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(n_groups)


def certify(
    tune: Readouts, calibration: Readouts, *, risk: float = 0.05, confidence: float = 0.95
) -> tuple[Gate, Certificate]:
    """The shallowest gate whose added error, averaged over groups, is shown to be within `risk`.

    Tuning rows alone fix the bound and the order of the tests, and testing ends at the first
    failure. So the chance of returning a gate that breaks the promise is at most 1 - `confidence`.
    """
    n_heads = len(tune.depths)
    if not (0 < risk < 1 and 0 < confidence < 1) or n_heads < 2:
        raise ProbeError("A gate needs two or more heads, and risk and confidence between 0 and 1.")
    if shared := set(tune.groups) & set(calibration.groups):
        raise ProbeError(
            f"The group {min(shared)!r} is in both tuning and calibration. Split by group."
        )
    n_groups = len(set(calibration.groups))
    groups_are_rows = all(len(set(r.groups)) == len(r.groups) for r in (tune, calibration))
    bounds: list[Bound] = ["binomial"] if groups_are_rows else ["hoeffding-bentkus", "betting"]
    families = [*candidate_gates(n_heads), *layerwise_gates(tune.depths)]
    plans = [
        (_RiskTest(risk, confidence, n_groups, b), family) for b in bounds for family in families
    ]
    test, family = min(plans, key=lambda plan: tune.mean_depth(plan[0].last_to_pass(plan[1], tune)))

    gate = test.last_to_pass(family, calibration)
    if gate != FULL_DEPTH:
        return gate, replace(test.certificate(gate, calibration), rival=_rival(gate, calibration))
    failed = test.certificate(family[0], calibration)
    n_needed = n_groups_needed(
        failed.added_error, risk, confidence=confidence, binomial=groups_are_rows
    )
    return gate, replace(failed, n_groups_needed=n_needed)


def _rival(gate: Gate, rows: Readouts) -> str:
    def accuracy(policy: Gate) -> float:
        return float(rows.right(policy).double().mean())

    mean_depth = rows.mean_depth(gate)
    as_cheap = [head for head, depth in enumerate(rows.depths) if depth <= mean_depth]
    best = max(as_cheap, key=lambda head: accuracy(fixed_depth(head)))
    if accuracy(fixed_depth(best)) < accuracy(gate):
        return ""
    return (
        f"On those groups, always stopping after {rows.depths[best]} blocks did as well: accuracy "
        f"{accuracy(fixed_depth(best)):.3f}, against {accuracy(gate):.3f} at {mean_depth:.1f}."
    )
