"""What a sweep returns: mean effects with intervals over groups, and sentences on them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from interp import figures
from interp.arguments import COUNT, SWITCH, checked
from interp.errors import InputError, listed
from interp.examples import Example
from interp.figures.annotations import SUBJECT
from interp.interventions.cases import swept_rows, what_is_measured
from interp.interventions.sweeping import Effects, Sweeper
from interp.results.model_sources import examples_source, model_options, model_source
from interp.results.provenance import Provenance
from interp.results.result import Contents, Result
from interp.text import Json
from probes.intervals import column_means, group_numbers

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MIN_GAP = 0.1
"""A smaller gap between the examples and their sources is never divided by."""
_N_LARGEST = 10
_TITLES = {"patch": "Activation patching", "ablate": "Ablation", "knockout": "Attention knockout"}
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
    """

    table: pd.DataFrame
    """A line for each layer, place, and head or neuron. `effect` is the metric's mean change."""
    opening: str
    """What is measured, and its value without any edit."""
    remarks: Sequence[str]
    title: str
    edited: Example
    """The first example, on whose picture effects are drawn."""
    provenance: Provenance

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
        """The largest effect, in a sentence."""
        line = self.largest.iloc[0].to_dict()
        place = "all tokens" if line["place"] == "all" else repr(line["place"])
        if "token" in line:
            place = f"token {line['place']} ({line['token']!r})"
        elif not isinstance(line["place"], str):
            place = f"region {int(line['place'])}"
        where = f"layer {int(line['layer'])}"
        for unit in {"head", "neuron"} & set(line):
            where = f"{unit} {int(line['layer'])}.{int(line[unit])}"
        sentence = f"The largest effect is at {where}, on {place}: {line['effect']:+.3g}"
        if np.isfinite(line["low"]):
            sentence += f" ({line['low']:+.3g} to {line['high']:+.3g})"
        if np.isfinite(line.get("recovered", np.nan)):
            sentence += f", or {line['recovered']:.0%} of the gap"
        if np.isfinite(line.get("control", np.nan)):
            sentence += f", where its control has {line['control']:+.3g}"
        return f"{sentence}."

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
        opening=" ".join(_opening(sweeper)),
        remarks=[*notes, *_remarks(table), *_overlaps(sweeper)],
        title=title or _TITLES[analysis],
        edited=cases[0].prompt.example,
        provenance=provenance,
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
    if _has_gap(sweeper):
        gaps = mean_over_cases(np.array(_source_values(sweeper))[:, None] - before)
        table["recovered"] = np.where(
            gaps >= MIN_GAP, means.value / np.maximum(gaps, MIN_GAP), np.nan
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


def _source_values(sweeper: Sweeper) -> list[float]:
    return [sweeper.unedited_values[case.source] for case in sweeper.cases if case.source]


def _mean_unedited(sweeper: Sweeper) -> float:
    return float(np.mean([sweeper.unedited_values[case] for case in sweeper.cases]))


def _has_gap(sweeper: Sweeper) -> bool:
    if sweeper.metric == "kl" or not sweeper.cases[0].source:
        return False
    of_sources = float(np.mean(_source_values(sweeper)))
    prefers_each_answer = of_sources > 0 > _mean_unedited(sweeper)
    is_wide = of_sources - _mean_unedited(sweeper) >= MIN_GAP
    return is_wide and (prefers_each_answer or sweeper.metric == "logprob")


def _opening(sweeper: Sweeper) -> Iterator[str]:
    first, *others = sweeper.cases
    subject = what_is_measured(sweeper.runner.encoder, sweeper.cases, sweeper.metric)
    if sweeper.metric == "kl":
        yield f"{subject} is the effect, in nats."
    elif first.source:
        source, into = (c.prompt.example.id for c in (first.source, first))
        if others:
            source, into = (
                "the sources",
                f"the {len(sweeper.cases):,} examples that they are patched into",
            )
        of_sources = np.mean(_source_values(sweeper))
        yield (
            f"{subject} is {of_sources:+.2f} on {source} and {_mean_unedited(sweeper):+.2f} on "
            f"{into}."
        )
        if not _has_gap(sweeper):
            yield "The model cannot do this task, so effects are not given as shares."
    else:
        where = f"{len(sweeper.cases):,} examples" if others else first.prompt.example.id
        yield f"{subject} is {_mean_unedited(sweeper):+.2f} on {where}."
        if sweeper.metric == "logit_difference" and _mean_unedited(sweeper) <= 0:
            yield "The model cannot do this task to begin with."


def _remarks(table: pd.DataFrame) -> Iterator[str]:
    if (n_groups := table["n_groups"].max()) > 1:
        yield f"Intervals are 95%, over {n_groups:,} groups, and each holds on its own."
    elif table["n_examples"].max() > 1:
        yield "The examples are all of one group, so there are no intervals."
    if "token" in table and table["place"].min() < 0:
        yield "The prompts differ in length, so tokens are counted from the end."
    if "control" in table:
        yield (
            "control is the same edit on as many tokens elsewhere, and excess is effect minus "
            "control."
        )
        if (table["n_control_tokens"] < table["n_tokens"]).any():
            yield "Where there are not as many, it takes those that there are."


def _overlaps(sweeper: Sweeper) -> Iterator[str]:
    names: dict[str | int, None] = {}
    for case in sweeper.cases:
        swept = swept_rows(case)
        for place, positions in case.places.items():
            if place.is_control and np.isin(positions, swept).any():
                names[place.name] = None
    if names:
        yield (
            f"The control of {listed(names)} lies in other places of this sweep, so its excess "
            "compares it with those."
        )
