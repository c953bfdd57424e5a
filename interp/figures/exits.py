"""A gate's accuracy and cost, beside those of fixed depths."""

import pandas as pd
from matplotlib.figure import Figure

from interp.arguments import TABLE, checked
from interp.figures.annotations import record_curve, set_caption
from interp.figures.style import COLOURS, VERMILION, one_panel, styled


@styled
@checked(table=TABLE)
def early_exit(table: pd.DataFrame) -> Figure:
    """From the table of `EarlyExit.evaluate`."""
    gate = table.iloc[0]
    fixed = table.iloc[1:]
    figure, axes = one_panel((4.4, 3))
    blocks = fixed["mean_blocks"]
    axes.plot(blocks, fixed["accuracy"], "o-", markersize=3, color=COLOURS[0], label="Fixed depth")
    axes.fill_between(blocks, fixed["low"], fixed["high"], color=COLOURS[0], alpha=0.18, lw=0)
    axes.vlines(gate["mean_blocks"], gate["low"], gate["high"], color=VERMILION)
    axes.plot(gate["mean_blocks"], gate["accuracy"], "D", color=VERMILION, label="Gate")
    axes.set(xlabel="Mean blocks run", ylabel="Test accuracy (95% intervals)")
    axes.legend()
    for name, lines in (("Fixed depth", fixed), ("Gate", table.iloc[:1])):
        steps = lines["mean_blocks"]
        record_curve(axes, name, steps.round(2), lines["accuracy"], lines["low"], lines["high"])
    set_caption(
        figure,
        "The gate's accuracy and mean cost on test groups, beside stopping at one layer for all "
        "examples. It is useful only if it lies above that curve. Intervals are 95% over groups.",
    )
    return figure
