"""Curves of several models, each with its tower and its decoder end to end."""

from collections.abc import Mapping, Sequence
from itertools import cycle

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from interp.arguments import TABLE, TEXT, checked, dict_of, list_of
from interp.errors import InputError
from interp.figures.annotations import name_subject, record_curve, set_caption, subject_of
from interp.figures.style import COLOURS, one_panel, styled

_CURVES = dict_of(list_of(TABLE, "a list of tables"), "a dict with a list of tables for each model")


@styled
@checked(stacks=_CURVES, legend=TEXT)
def by_depth(stacks: Mapping[str, Sequence[pd.DataFrame]], *, legend: str) -> Figure:
    """For each model the curves of its `stacks` in order, as in {"VLM": [tower, decoder]}.

    A curve is a probe's, or the lines of one measure of similarity. Depth counts the blocks that
    have run, so a curve that another follows has to reach its last layer. "final" is left out.
    `legend` names the vertical axis.
    """
    figure, axes = one_panel((5.6, 3.2))
    for (name, curves), colour in zip(stacks.items(), cycle(COLOURS), strict=False):
        n_before = 0
        for number, whole in enumerate(curves):
            curve = _raw_layers(name, whole)
            depth = curve["layer"] + n_before
            values = curve["score" if "score" in curve else "value"]
            label = "" if number else f" {name}"
            axes.plot(depth, values, "o-", markersize=3, color=colour, label=label)
            axes.fill_between(depth, curve["low"], curve["high"], color=colour, alpha=0.18, lw=0)
            part = f"{name}, decoder" if number else name
            record_curve(axes, part, depth, values, curve["low"], curve["high"])
            if number:
                axes.axvline(
                    n_before, color=colour, linestyle=":", lw=1, label=" its decoder begins"
                )
            n_before = depth.max()
    axes.set(xlabel="Blocks that have run", ylabel=legend)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(loc="outside upper center", ncols=2)
    set_caption(figure, f"{legend}, by depth in each model. Bands are 95% intervals over groups.")
    name_subject(figure, subject_of(curve for curves in stacks.values() for curve in curves))
    return figure


def _raw_layers(name: str, curve: pd.DataFrame) -> pd.DataFrame:
    if not {"layer", "normed", "low", "high"} <= set(curve):
        raise InputError(f"{name!r} has a table that is no curve of a probe or of similarity.")
    raw = curve[~curve["normed"]]
    if raw.empty or raw["layer"].duplicated().any():
        raise InputError(f"A curve of {name!r} needs one line a layer. Choose one measure's lines.")
    return raw
