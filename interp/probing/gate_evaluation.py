"""A gate on test groups, beside every fixed depth."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

import pandas as pd

from caches import digest
from interp import figures
from interp.cache.reading import Cache
from interp.probing.heads import Head
from interp.results.provenance import Provenance, cache_sources, subset_option
from interp.results.result import Contents, Result
from interp.text import Json
from probes import Gate, Readouts
from probes.gate import fixed_depth
from probes.intervals import Interval, gain_interval, group_mean, share_interval

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False)
class GateEvaluation(Result):
    """A gate on test groups, beside every fixed depth.

    Columns:
        policy, mean_blocks: The gate or one layer's head, and how many blocks it runs on average.
        accuracy, low, high: With a 95% interval over groups.
        gain, gain_low, gain_high: The gate's accuracy minus this line's, paired over groups.
        n_groups: How many groups were tested.

    Terms:
        gate: A rule that stops the model at the first layer whose probe is confident enough.
        earn its place, earns its place: To be more accurate than every fixed depth that costs no
            more, at 95%.
    """

    table: pd.DataFrame
    """The gate, then each fixed depth. `gain` is the gate's accuracy minus that line's, paired."""
    target: str
    provenance: Provenance

    @property
    def earns_its_place(self) -> bool:
        """Whether it is more accurate than every fixed depth that costs no more, at 95%."""
        return bool((self._as_cheap["gain_low"] > 0).all())

    @property
    def verdict(self) -> str:
        gate = self.table.iloc[0]
        rival = self._as_cheap.loc[self._as_cheap["gain_low"].fillna(-1).idxmin()]
        if not self.earns_its_place:
            rival = self._as_cheap.loc[self._as_cheap["accuracy"].idxmax()]
        finding = "earns its place" if self.earns_its_place else "is not shown to earn its place"
        return (
            f"The gate {finding}: on {gate.n_groups:,} groups its accuracy is {gate.accuracy:.3f} "
            f"at {gate.mean_blocks:.1f} blocks, and {rival.policy} alone has {rival.accuracy:.3f} "
            f"at no greater cost (a gain of {rival.gain:+.3f}, {rival.gain_low:+.3f} to "
            f"{rival.gain_high:+.3f})."
        )

    def contents(self) -> Contents:
        return Contents(
            f"Early exit for {self.target}",
            [self.verdict],
            {"early-exit": self.table},
            figures={"early-exit": self._draw},
        )

    def _draw(self) -> Figure:
        return figures.early_exit(self.table)

    @property
    def _as_cheap(self) -> pd.DataFrame:
        fixed = self.table.iloc[1:]
        return fixed[fixed["mean_blocks"] <= self.table["mean_blocks"].iloc[0]]


def evaluate_gate(gate: Gate, heads: Sequence[Head], rows: Readouts, test: Cache) -> GateEvaluation:
    policies = {"gate": gate}
    policies |= {f"layer {head.layer}": fixed_depth(index) for index, head in enumerate(heads)}
    gate_is_right = rows.right(gate).numpy()
    lines = []
    for name, policy in policies.items():
        is_right = rows.right(policy).numpy()
        accuracy = share_interval(is_right, rows.groups)
        gain = gain_interval(
            group_mean(gate_is_right.astype(int) - is_right, rows.groups), len(is_right)
        )
        if policy is gate:
            gain = Interval(0, 0, 0)
        lines.append(
            {
                "policy": name,
                "mean_blocks": rows.mean_depth(policy),
                "accuracy": accuracy.value,
                "low": accuracy.low,
                "high": accuracy.high,
                "gain": gain.value,
                "gain_low": gain.low,
                "gain_high": gain.high,
                "n_groups": len(set(rows.groups)),
            }
        )
    options: dict[str, Json] = {
        "gate": asdict(gate),
        "heads": digest(*(head.weight for head in heads))[:8],
        "examples": subset_option(test),
    }
    provenance = Provenance("gate", options, cache_sources([test]))
    return GateEvaluation(pd.DataFrame(lines), heads[0].target, provenance)
