"""The early-exit gate, and what it does to some rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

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

    threshold: float | Sequence[float] | None = None
    """One for all heads, or one for each but the last. None never exits early."""
    earliest: int = 0
    """Counted in heads."""
    agree: bool = False
    """The head before must also have given the same answer."""

    def accepts(
        self, head: int, now: Float[Tensor, "row class"], before: Float[Tensor, "row class"] | None
    ) -> Bool[Tensor, " row"]:
        """Which rows exit at this head, from its probabilities and those of the one before."""
        answer_before = None if before is None else before.argmax(-1)
        return self.accepts_answers(head, now.amax(-1), now.argmax(-1), answer_before)

    def accepts_answers(
        self,
        head: int,
        confidence: Float[Tensor, " row"],
        answer: Int[Tensor, " row"],
        answer_before: Int[Tensor, " row"] | None,
    ) -> Bool[Tensor, " row"]:
        if self.threshold is None or head < self.earliest or (self.agree and answer_before is None):
            return torch.zeros(len(answer), dtype=torch.bool)
        threshold = self.threshold[head] if isinstance(self.threshold, Sequence) else self.threshold
        is_sure = confidence >= threshold
        return is_sure & (answer == answer_before) if self.agree else is_sure


FULL_DEPTH = Gate()


def candidate_gates(n_heads: int) -> list[list[Gate]]:
    """Families of gates, each from its most to its least cautious."""
    families = []
    for earliest in range(n_heads - 1):
        families.append([Gate(threshold, earliest) for threshold in THRESHOLDS])
        if earliest > 0:  # the first head has none before it to agree with
            families.append([Gate(threshold, earliest, agree=True) for threshold in THRESHOLDS])
    return families


def layerwise_gates(depths: Sequence[int]) -> list[list[Gate]]:
    """Families in which the doubt that a head may have, 1 - threshold, depends on its depth.

    It is in proportion either to the blocks that an exit saves, or to those that have run.
    """
    run = np.array(depths[:-1], float)
    saved = depths[-1] - run
    families = []
    for earliest in range(len(depths) - 2):
        for share in (saved / saved[earliest], run / run[-1]):
            thresholds = (np.round(1 - (1 - level) * share, 6) for level in THRESHOLDS)
            families.append([Gate(values.tolist(), earliest) for values in thresholds])
    return families


def fixed_depth(head: int) -> Gate:
    return Gate(threshold=0.0, earliest=head)


@dataclass(frozen=True)
class Readouts:
    """What every head says about some rows. The last head is the reference: "full depth"."""

    probabilities: Float[Tensor, "head row class"]
    correct: Bool[Tensor, "row class"]
    """True for every good answer."""
    groups: Sequence[str]
    depths: Sequence[int]
    """The blocks that run before each head."""

    def exits(self, gate: Gate) -> Int[Tensor, " row"]:
        """The head at which each row exits."""
        confidence, answer = self._confidences_and_answers
        accepts = torch.ones_like(answer, dtype=torch.bool)
        for head in range(len(self.depths) - 1):
            before = answer[head - 1] if head else None
            accepts[head] = gate.accepts_answers(head, confidence[head], answer[head], before)
        return accepts.int().argmax(0)

    @cached_property
    def _confidences_and_answers(self) -> tuple[Float[Tensor, "head row"], Int[Tensor, "head row"]]:
        return self.probabilities.amax(-1), self.probabilities.argmax(-1)

    def answers(self, gate: Gate) -> Int[Tensor, " row"]:
        """The class that each row is given where it exits."""
        _, answer = self._confidences_and_answers
        return answer[self.exits(gate), torch.arange(len(self.correct))]

    def right(self, gate: Gate) -> Bool[Tensor, " row"]:
        rows = torch.arange(len(self.correct))
        return self.correct[rows, self.answers(gate)]

    def mean_depth(self, gate: Gate) -> float:
        depths = torch.tensor(self.depths, dtype=torch.float64)
        return float(depths[self.exits(gate)].mean())

    def added_errors(self, gate: Gate) -> Float[np.ndarray, " group"]:
        """For each group, the share of its rows that the gate gets wrong and full depth right."""
        added = (self._right_at_full_depth & ~self.right(gate)).numpy()
        return np.bincount(self._group_numbers, added) / np.bincount(self._group_numbers)

    @cached_property
    def _right_at_full_depth(self) -> Bool[Tensor, " row"]:
        return self.right(FULL_DEPTH)

    @cached_property
    def _group_numbers(self) -> Int[np.ndarray, " row"]:
        return group_numbers(self.groups)
