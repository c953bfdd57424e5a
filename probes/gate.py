"""The early-exit gate, and its certificate by Learn-then-Test (Angelopoulos et al., 2021)."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
from torch import Tensor

from probes.bounds import n_groups_needed, risk_p_value
from probes.errors import ProbeError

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
    """Exit at the first head, from `earliest` on, that is at least `threshold` sure."""

    threshold: float | None = None
    """None never exits early."""
    earliest: int = 0
    """Counted in heads."""
    agree: bool = False
    """The head before must also have given the same answer."""

    def accepts(self, head: int, now: Tensor, before: Tensor | None) -> Tensor:
        """Which rows exit at this head, from its probabilities and those of the one before."""
        if self.threshold is None or head < self.earliest or (self.agree and before is None):
            return torch.zeros(len(now), dtype=torch.bool)
        sure = now.amax(-1) >= self.threshold
        if self.agree and before is not None:
            return sure & (now.argmax(-1) == before.argmax(-1))
        return sure


def candidate_gates(n_heads: int) -> list[list[Gate]]:
    """Families of gates, each from its most to its least cautious."""
    kinds = product(range(n_heads - 1), (False, True))
    usable = [(earliest, agree) for earliest, agree in kinds if earliest or not agree]
    return [[Gate(threshold, *kind) for threshold in THRESHOLDS] for kind in usable]


@dataclass(frozen=True)
class Readouts:
    """What every head says about some rows. The last head is at full depth."""

    probabilities: Tensor
    """[head, row, class]"""
    correct: Tensor
    """[row, class], true for every good answer."""
    groups: Sequence[str]
    depths: Sequence[int]
    """The blocks that run before each head."""

    def exits(self, gate: Gate) -> Tensor:
        """The head at which each row exits."""
        p, last = self.probabilities, len(self.depths) - 1
        exits = torch.full((p.shape[1],), last)
        for head in reversed(range(last)):
            exits[gate.accepts(head, p[head], p[head - 1] if head else None)] = head
        return exits

    def answers(self, gate: Gate) -> Tensor:
        return self.probabilities[self.exits(gate), torch.arange(len(self.correct))].argmax(-1)

    def right(self, gate: Gate) -> Tensor:
        return self.correct[torch.arange(len(self.correct)), self.answers(gate)]

    def mean_depth(self, gate: Gate) -> float:
        return float(torch.tensor(self.depths, dtype=torch.float64)[self.exits(gate)].mean())

    def added_errors(self, gate: Gate) -> np.ndarray:
        """For each group, the share of its rows that the gate gets wrong and full depth right."""
        added = (self.right(Gate()) & ~self.right(gate)).numpy()
        group = np.unique(self.groups, return_inverse=True)[1]
        return np.bincount(group, added) / np.bincount(group)


@dataclass(frozen=True)
class Certificate:
    certified: bool
    risk: float
    confidence: float
    n_groups: int
    added_error: float
    """On the calibration groups: of the certified gate, or else of the first that was tried."""
    p_value: float
    n_groups_needed: int | None

    def __str__(self) -> str:
        if self.certified:
            return (
                f"With {self.confidence:.0%} confidence the gate adds at most {self.risk:.1%} "
                f"errors to full depth ({self.added_error:.2%} on {self.n_groups} calibration "
                "groups). This covers single inputs from new groups drawn like those, not "
                "sequences of decisions such as whole episodes."
            )
        needed = self.n_groups_needed
        return (
            f"No gate is certified at {self.risk:.1%} added error, so every input runs at full "
            f"depth. The safest one added {self.added_error:.2%} on {self.n_groups} calibration "
            + (
                f"groups; at that rate {needed:,} would be needed."
                if needed
                else "groups, and no number of groups would be enough at that rate."
            )
        )


def certify(
    tune: Readouts, calibration: Readouts, *, risk: float = 0.05, confidence: float = 0.95
) -> tuple[Gate, Certificate]:
    """The shallowest gate whose added error, averaged over groups, is shown to be within `risk`.

    Tuning rows alone fix the order of the tests, and testing ends at the first failure. So the
    chance of returning a gate that breaks the promise is at most 1 - `confidence`.
    """
    if not (0 < risk < 1 and 0 < confidence < 1) or len(tune.depths) < 2:
        raise ProbeError("A gate needs two or more heads, and risk and confidence between 0 and 1.")
    if shared := set(tune.groups) & set(calibration.groups):
        raise ProbeError(
            f"The group {min(shared)!r} is in both tuning and calibration. Split by group."
        )
    n_groups = len(set(calibration.groups))

    def test(rows: Readouts, gate: Gate) -> Certificate:
        loss = float(rows.added_errors(gate).mean())
        p_value = risk_p_value(loss, n_groups, risk)
        return Certificate(
            p_value <= 1 - confidence, risk, confidence, n_groups, loss, p_value, None
        )

    def walk(rows: Readouts, family: list[Gate]) -> Gate:
        passed = Gate()
        for gate in family:
            if not test(rows, gate).certified:
                break
            passed = gate
        return passed

    families = candidate_gates(len(tune.depths))
    family = min(families, key=lambda gates: tune.mean_depth(walk(tune, gates)))
    gate = walk(calibration, family)
    if gate.threshold is not None:
        return gate, test(calibration, gate)
    failed = test(calibration, family[0])
    needed = n_groups_needed(failed.added_error, risk, confidence=confidence)
    return gate, Certificate(**{**vars(failed), "n_groups_needed": needed})
