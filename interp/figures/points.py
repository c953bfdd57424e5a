"""A few named estimates, each with its interval."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from interp.arguments import TABLE, TEXT, checked
from interp.figures.annotations import set_caption
from interp.figures.style import COLOURS, one_panel, panels, styled


@styled
@checked(table=TABLE, legend=TEXT)
def chosen_heads(table: pd.DataFrame, *, legend: str) -> Figure:
    """From the table of `rank_heads`: a few heads' attention, beside that of an even head."""
    figure, axes = one_panel((3.6, _height(table)))
    names = [f"{layer}.{head}" for layer, head in table[["layer", "head"]].to_numpy()]
    _draw(axes, names, table[["attention", "low", "high"]])
    axes.plot(table["expected"], names, "|", color="black", label="If even")
    axes.set(xlabel=legend, ylabel="Head", xlim=(0, None))
    figure.legend(loc="outside right center")
    set_caption(
        figure,
        f"{legend}, with 95% intervals over groups, beside what a place of that size would get "
        "if the head attended evenly.",
    )
    return figure


@styled
@checked(table=TABLE)
def variants(table: pd.DataFrame) -> Figure:
    """From the table of `compare_edits`: accuracy, and the change in log-probability."""
    figure, ((left, right),) = panels(1, 2, (2.9, _height(table)), sharey=True)
    names = table["variant"].tolist()
    _draw(left, names, table[["accuracy", "low", "high"]])
    _draw(right, names, table[["effect", "effect_low", "effect_high"]])
    right.axvline(0, color="black", lw=0.5)
    left.set_xlabel("Accuracy")
    right.set_xlabel("Change in log-probability")
    set_caption(
        figure,
        "How often the likeliest answer is right under each edit, and how the log-probability of "
        "the right answer changes. Intervals are 95% over groups.",
    )
    return figure


def _height(table: pd.DataFrame) -> float:
    return 0.3 * len(table) + 0.8


def _draw(axes: Axes, names: list[str], columns: pd.DataFrame) -> None:
    """The columns are the value and the ends of its interval."""
    value, low, high = columns.to_numpy(float).T
    axes.plot(value, names, "o", color=COLOURS[0], label="Measured")
    axes.hlines(names, low, high, color=COLOURS[0])
    axes.set_ylim(len(names) - 0.5, -0.5)
