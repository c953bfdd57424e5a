"""What is said about a sweep: what it measured, its largest effects, and its caveats."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from interp.display import joined, significant, with_interval
from interp.errors import listed
from interp.interventions.cases import swept_rows, what_is_measured
from interp.interventions.sweeping import Sweeper

MIN_GAP = 0.1
"""A smaller gap between the examples and their sources is never divided by."""
_WORTH_NAMING = 0.1
"""As a share of the largest effect."""


def finding(table: pd.DataFrame, trivial_layers: Sequence[int], window: str) -> str:
    """`window` is that of a knockout, and else "1"."""
    among = f"{len(table):,} effects"
    is_telling = ~table["layer"].isin(trivial_layers)
    if is_telling.any() and not is_telling.all():
        table = table[is_telling]
        among = f"{len(table):,} effects between the first and the last layer"
    effects = table["effect"]
    largest = effects.abs().idxmax()
    sentence = f"The largest of {among} is {_described(table, largest, window)}."
    opposite = (-effects / (effects[largest] or 1)).nlargest(1)
    if opposite.iloc[0] > _WORTH_NAMING:
        other = _described(table, opposite.index[0], window)
        sentence += f" The largest of the other sign is {other}."
    return sentence


def _described(table: pd.DataFrame, index: int, window: str) -> str:
    line = table.loc[[index]].to_dict("records")[0]
    place = "all tokens" if line["place"] == "all" else repr(line["place"])
    if "token" in line:
        place = f"token {line['place']} ({line['token']!r})"
    elif not isinstance(line["place"], str):
        place = f"region {line['place']}"
    where = f"layer {line['layer']}"
    for unit in {"head", "neuron"} & set(line):
        where = f"{unit} {line['layer']}.{line[unit]}"
    extents = {"1": f"at {where}", "rest": f"from {where} on"}
    extent = extents.get(window, f"in {window} layers from {where}")
    size = with_interval(line["effect"], line["low"], line["high"])
    text = f"{extent}, on {place}: {'' if line.get('is_exact', True) else 'an estimated '}{size}"
    if line["low"] <= 0 <= line["high"]:
        text += ", which cannot be told from 0"
    elif np.isfinite(line.get("recovered", np.nan)):
        text += f", or {line['recovered']:.0%} of the gap"
    if np.isfinite(line.get("control", np.nan)):
        text += f", where its control has {significant(line['control'])}"
    return text


def source_values(sweeper: Sweeper) -> list[float]:
    return [sweeper.unedited_values[case.source] for case in sweeper.cases if case.source]


def _mean_unedited(sweeper: Sweeper) -> float:
    return float(np.mean([sweeper.unedited_values[case] for case in sweeper.cases]))


def has_gap(sweeper: Sweeper) -> bool:
    if sweeper.metric == "kl" or not sweeper.cases[0].source:
        return False
    of_sources = float(np.mean(source_values(sweeper)))
    prefers_each_answer = of_sources > 0 > _mean_unedited(sweeper)
    is_wide = of_sources - _mean_unedited(sweeper) >= MIN_GAP
    return is_wide and (prefers_each_answer or sweeper.metric == "logprob")


def opening(sweeper: Sweeper) -> Iterator[str]:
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
        of_sources = np.mean(source_values(sweeper))
        yield (
            f"{subject} is {of_sources:+.2f} on {source} and {_mean_unedited(sweeper):+.2f} on "
            f"{into}."
        )
        if not has_gap(sweeper):
            yield "The model cannot do this task here, so effects are not given as shares."
    else:
        where = f"{len(sweeper.cases):,} examples" if others else first.prompt.example.id
        yield f"{subject} is {_mean_unedited(sweeper):+.2f} on {where}."
        if sweeper.metric == "logit_difference" and _mean_unedited(sweeper) <= 0:
            yield "The model cannot do this task to begin with."


def remarks(table: pd.DataFrame) -> Iterator[str]:
    if (n_groups := table["n_groups"].max()) > 1:
        yield f"Intervals are 95%, over {n_groups:,} groups, and each holds on its own."
    elif table["n_examples"].max() > 1:
        yield "The examples are all of one group, so there are no intervals."
    if "token" in table and table["place"].min() < 0:
        yield "The prompts differ in length, so tokens are counted from the end."
    if "control" in table:
        yield (
            "The control is the same edit on as many tokens elsewhere, and excess is the effect "
            "minus that."
        )
        unmatched = table[table["n_control_tokens"] < table["n_tokens"]].drop_duplicates("place")
        if len(unmatched):
            counts = (
                f"{x.place!r} ({x.n_control_tokens:.3g} for {x.n_tokens:.3g})"
                for x in unmatched.itertuples()
            )
            yield f"Fewer tokens are left for the control of {joined(counts)}, so it is weaker."


def overlaps(sweeper: Sweeper) -> Iterator[str]:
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
