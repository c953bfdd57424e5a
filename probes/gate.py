"""The early-exit gate, and its certificate by Learn-then-Test (Angelopoulos et al., 2021)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from probes.bounds import n_groups_needed, risk_p_value
from probes.errors import ProbeError
from probes.intervals import group_numbers

THRESHOLDS = (
    0.9999,
    0.999,
    0.995,
    0.99,
    0.98,
    0.97,
    0.95,
    0.925,
    0.9,
    0.85,
    0.8,
    0.7,
    0.6,
    0.5,
    0.0,
)


@dataclass(frozen=True)
class Gate:
    """Exit at the first head, from `earliest` on, whose confidence is at least `threshold`."""

    threshold: float | None = None
    """None never exits early."""
    earliest: int = 0
    """Counted in heads."""
    agree: bool = False
    """The head before must also have given the same answer."""

    def accepts(
        self, head: int, now: Float[Tensor, "row class"], before: Float[Tensor, "row class"] | None
    ) -> Bool[Tensor, " row"]:
        """Which rows exit at this head, from its probabilities and those of the one before."""
        if self.threshold is None or head < self.earliest or (self.agree and before is None):
            return torch.zeros(len(now), dtype=torch.bool)
        confident = now.amax(-1) >= self.threshold
        if self.agree and before is not None:
            return confident & (now.argmax(-1) == before.argmax(-1))
        return confident


_FULL_DEPTH = Gate()


def candidate_gates(n_heads: int) -> list[list[Gate]]:
    """Families of gates, each from its most to its least cautious."""
    families = []
    for earliest in range(n_heads - 1):
        families.append([Gate(threshold, earliest) for threshold in THRESHOLDS])
        if earliest > 0:  # the first head has none before it to agree with
            families.append([Gate(threshold, earliest, agree=True) for threshold in THRESHOLDS])
    return families


@dataclass(frozen=True)
class Readouts:
    """What every head says about some rows. The last head is at full depth."""

    probabilities: Float[Tensor, "head row class"]
    correct: Bool[Tensor, "row class"]
    """True for every good answer."""
    groups: Sequence[str]
    depths: Sequence[int]
    """The blocks that run before each head."""

    def exits(self, gate: Gate) -> Int[Tensor, " row"]:
        """The head at which each row exits."""
        last = len(self.depths) - 1
        exits = torch.full((self.probabilities.shape[1],), last)
        for head in reversed(range(last)):  # so that the earliest head to accept a row wins
            before = self.probabilities[head - 1] if head > 0 else None
            exits[gate.accepts(head, self.probabilities[head], before)] = head
        return exits

    def answers(self, gate: Gate) -> Int[Tensor, " row"]:
        """The class that each row is given where it exits."""
        rows = torch.arange(len(self.correct))
        return self.probabilities[self.exits(gate), rows].argmax(-1)

    def right(self, gate: Gate) -> Bool[Tensor, " row"]:
        rows = torch.arange(len(self.correct))
        return self.correct[rows, self.answers(gate)]

    def mean_depth(self, gate: Gate) -> float:
        depths = torch.tensor(self.depths, dtype=torch.float64)
        return float(depths[self.exits(gate)].mean())

    def added_errors(self, gate: Gate) -> Float[np.ndarray, " group"]:
        """For each group, the share of its rows that the gate gets wrong and full depth right."""
        added = (self.right(_FULL_DEPTH) & ~self.right(gate)).numpy()
        group = group_numbers(self.groups)
        return np.bincount(group, added) / np.bincount(group)


@dataclass(frozen=True)
class Certificate:
    """The outcome of testing that a gate adds at most `risk` errors to full depth."""

    certified: bool
    risk: float
    confidence: float
    n_groups: int
    added_error: float
    """On the calibration groups: of the certified gate, or else of the first that was tried."""
    p_value: float
    n_groups_needed: int | None
    """Where no gate is certified, how many groups would do at that added error, if any would."""

    def __str__(self) -> str:
        if self.certified:
            return (
                f"With {self.confidence:.0%} confidence the gate adds at most {self.risk:.1%} "
                f"errors to full depth ({self.added_error:.2%} on {self.n_groups} calibration "
                "groups). This covers single inputs from new groups drawn like those, not "
                "sequences of decisions such as whole episodes."
            )
        finding = (
            f"No gate is certified at {self.risk:.1%} added error, so every input runs at full "
            f"depth. The safest one added {self.added_error:.2%} on {self.n_groups} calibration "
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

    def certificate(self, gate: Gate, readouts: Readouts) -> Certificate:
        added_error = float(readouts.added_errors(gate).mean())
        p_value = risk_p_value(added_error, self.n_groups, self.risk)
        return Certificate(
            certified=p_value <= 1 - self.confidence,
            risk=self.risk,
            confidence=self.confidence,
            n_groups=self.n_groups,
            added_error=added_error,
            p_value=p_value,
            n_groups_needed=None,
        )

    def last_to_pass(self, family: list[Gate], readouts: Readouts) -> Gate:
        """Fixed-sequence testing: the gate before the first that fails, or else full depth."""
        passed = _FULL_DEPTH
        for gate in family:
            if not self.certificate(gate, readouts).certified:
                break
            passed = gate
        return passed


def certify(
    tune: Readouts, calibration: Readouts, *, risk: float = 0.05, confidence: float = 0.95
) -> tuple[Gate, Certificate]:
    """The shallowest gate whose added error, averaged over groups, is shown to be within `risk`.

    Tuning rows alone fix the order of the tests, and testing ends at the first failure. So the
    chance of returning a gate that breaks the promise is at most 1 - `confidence`.
    """
    n_heads = len(tune.depths)
    if not (0 < risk < 1 and 0 < confidence < 1) or n_heads < 2:
        raise ProbeError("A gate needs two or more heads, and risk and confidence between 0 and 1.")
    if shared := set(tune.groups) & set(calibration.groups):
        raise ProbeError(
            f"The group {min(shared)!r} is in both tuning and calibration. Split by group."
        )
    test = _RiskTest(risk, confidence, n_groups=len(set(calibration.groups)))

    def depth_on_tuning_rows(family: list[Gate]) -> float:
        return tune.mean_depth(test.last_to_pass(family, tune))

    family = min(candidate_gates(n_heads), key=depth_on_tuning_rows)
    gate = test.last_to_pass(family, calibration)
    if gate != _FULL_DEPTH:
        return gate, test.certificate(gate, calibration)
    failed = test.certificate(family[0], calibration)
    n_needed = n_groups_needed(failed.added_error, risk, confidence=confidence)
    return gate, replace(failed, n_groups_needed=n_needed)
