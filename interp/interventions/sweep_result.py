"""What a sweep returns: mean effects with intervals over groups."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from interp import figures
from interp.arguments import COUNT, SWITCH, checked
from interp.errors import InputError
from interp.examples import Example
from interp.figures.annotations import SUBJECT
from interp.interventions import sweep_sentences as sentences
from interp.interventions.sweeping import Effects, Sweeper
from interp.results.model_sources import examples_source, model_options, model_source
from interp.results.provenance import Provenance
from interp.results.result import Contents, Result
from interp.text import Json
from probes.intervals import column_means, group_numbers

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_N_LARGEST = 10
_TITLES = {"patch": "Activation patching", "ablate": "Ablation"}
_VARIES = "(varies)"


@dataclass(frozen=True, repr=False)
class Sweep(Result):
    """The mean effect of an edit at each layer and place.

    Columns:
        layer, place, token, head, neuron: What is edited.
        logit_difference, logprob: The metric's mean under that edit.
        effect, low, high: Its mean change, with a 95% interval over groups.
        recovered: In patching, the effect as a share of the gap between the two examples.
        estimate, is_exact: In attribution, the estimated effect, and whether `effect` was measured.
        control, control_low, control_high: The effect of the same edit on as many other tokens.
        excess, excess_low, excess_high: The effect minus the control's, paired.
        n_tokens, n_control_tokens: How many tokens are edited, on average.
        n_examples, n_groups: How many have that place.

    Terms:
        patching: Putting activations from one example, the source, into another.
        ablation, fill: Replacing activations by a neutral value, the fill.
        knockout: Stopping later tokens from attending to a place.
        gap: The metric on the source minus that on the example that it is patched into.
    """

    table: pd.DataFrame
    """A line for each layer, place, and head or neuron. `effect` is the metric's mean change."""
    opening: str
    """What is measured and how, and its value without any edit."""
    remarks: Sequence[str]
    title: str
    edited: Example
    """The first example, on whose picture effects are drawn."""
    provenance: Provenance
    trivial_layers: Sequence[int] = ()

    @property
    def note(self) -> str:
        """What is measured, and how."""
        return " ".join([self.opening, *self.remarks])

    @property
    def largest(self) -> pd.DataFrame:
        """The ten lines whose effects are furthest from 0."""
        return self.table.loc[self.table["effect"].abs().nlargest(_N_LARGEST).index]

    @checked(n=COUNT, lowest=SWITCH)
    def top_heads(self, n: int, *, lowest: bool = False) -> list[tuple[int, int]]:
        """The `n` heads with the highest effects, or the `lowest`, as (layer, head)."""
        if "head" not in self.table:
            raise InputError("This sweep is not by head. Use site='heads', or by_head=True.")
        ranked = self.table.sort_values("effect", ascending=lowest)[["layer", "head"]]
        return [(int(k), int(head)) for k, head in ranked.drop_duplicates().head(n).to_numpy()]

    @property
    def finding(self) -> str:
        """The largest effect, and the largest of the other sign unless that is small."""
        window = str(self.provenance.options.get("window", 1))
        return sentences.finding(self.table, self.trivial_layers, window)

    def contents(self) -> Contents:
        hidden = ["n_examples", "n_tokens", "n_control_tokens", "control_low", "control_high"]
        shown = self.largest.drop(columns=hidden, errors="ignore").dropna(axis=1, how="all")
        return Contents(
            self.title,
            [self.opening, self.finding, *filter(None, [" ".join(self.remarks)])],
            tables={"largest": shown},
            long_tables={self.provenance.analysis: self.table},
            figures={"effect": self._draw},
            findings=[self.opening, self.finding],
        )

    def _draw(self) -> Figure:
        return figures.effects(self.table, self.edited, title=self.title)


def sweep_result(
    sweeper: Sweeper,
    effects: Effects,
    analysis: str,
    options: Mapping[str, Json],
    *,
    title: str = "",
    unit_name: str = "head",
    notes: Sequence[str] = (),
    more_columns: Mapping[str, np.ndarray] | None = None,
) -> Sweep:
    """`more_columns` each have a value for every cell."""
    table = _table(sweeper, effects, unit_name, more_columns or {})
    model = sweeper.runner.encoder.model
    cases = sweeper.cases
    prompts = [c.prompt for case in cases for c in (case, case.source) if c]
    sources = [model_source(model), examples_source(prompts)]
    layers = [tap.layer for tap in sweeper.taps]
    options = {**options, "layers": layers, "metric": sweeper.metric, **model_options(model)}
    provenance = Provenance(analysis, options, sources)
    table.attrs[SUBJECT] = provenance.subject
    return Sweep(
        table,
        opening=" ".join([*sentences.opening(sweeper), *notes]),
        remarks=[*sentences.remarks(table), *sentences.overlaps(sweeper)],
        title=title or _TITLES[analysis],
        edited=cases[0].prompt.example,
        provenance=provenance,
        # Patching the stream there only exchanges the input or the output.
        trivial_layers=[0, model.n_layers]
        if cases[0].source and options.get("site") == "residual"
        else [],
    )


def _table(
    sweeper: Sweeper, effects: Effects, unit_name: str, more_columns: Mapping[str, np.ndarray]
) -> pd.DataFrame:
    places = sweeper.places
    is_own = np.array([not place.is_control for place in places])
    tap, place, unit = np.nonzero(sweeper.cells & is_own[:, None])
    table = pd.DataFrame({"layer": np.array([t.layer for t in sweeper.taps])[tap]})
    table["place"] = pd.Series([p.name for p in places]).to_numpy()[place]
    if places[0].kind == "token":
        table["token"] = np.array(_token_texts(sweeper), object)[place]
    by_tap = list(sweeper.units.values())
    if by_tap[0][0] is not None:
        table[unit_name] = [by_tap[t][u] for t, u in zip(tap.tolist(), unit.tolist(), strict=True)]

    group = group_numbers([case.group for case in sweeper.cases])
    values = effects[:, tap, place, unit]
    takes_part = np.isfinite(values)
    means = column_means(values, group)

    def mean_over_cases(by_case: np.ndarray) -> np.ndarray:
        return np.asarray((by_case * takes_part).sum(0) / takes_part.sum(0))

    before = np.array([[sweeper.unedited_values[case]] for case in sweeper.cases])
    if sweeper.metric != "kl":
        table[sweeper.metric] = mean_over_cases(before) + means.value
    table = table.assign(effect=means.value, low=means.low, high=means.high)
    if sentences.has_gap(sweeper):
        gaps = mean_over_cases(np.array(sentences.source_values(sweeper))[:, None] - before)
        table["recovered"] = np.where(
            gaps >= sentences.MIN_GAP, means.value / np.maximum(gaps, sentences.MIN_GAP), np.nan
        )
    for name, column in more_columns.items():
        table[name] = column[tap, place, unit]

    sizes = np.array(
        [[len(case.places.get(p, ())) for p in places] + [0] for case in sweeper.cases]
    )
    table["n_tokens"] = mean_over_cases(sizes[:, place])
    if not is_own.all():
        index_of = {p: index for index, p in enumerate(places)}
        control = np.array([index_of.get(p.control, -1) for p in places])[place]
        of_control = np.where(control >= 0, effects[:, tap, control, unit], np.nan)
        for name, differences in (("control", of_control), ("excess", values - of_control)):
            table[name], table[f"{name}_low"], table[f"{name}_high"], _ = column_means(
                differences, group
            )
        table["n_control_tokens"] = mean_over_cases(sizes[:, control])
    return table.assign(n_examples=takes_part.sum(0), n_groups=means.n_groups)


def _token_texts(sweeper: Sweeper) -> list[str]:
    texts = []
    for place in sweeper.places:
        ids = {int(c.prompt.ids[c.places[place][0]]) for c in sweeper.cases if place in c.places}
        texts.append(sweeper.runner.encoder.token_texts([*ids])[0] if len(ids) == 1 else _VARIES)
    return texts
