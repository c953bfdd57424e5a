"""Dose-response curves of steering."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from interp.arguments import TABLE, checked
from interp.display import layer_names
from interp.figures.annotations import name_subject, record_curve, set_caption, subject_of
from interp.figures.style import COLOURS, panels, styled

_MAX_COLUMNS = 6
_BLUE = COLOURS[0]
_GREY = COLOURS[-1]


@styled
@checked(table=TABLE)
def steering(table: pd.DataFrame) -> Figure:
    """From a steering sweep's table: the effect above its price, by scale for each layer.

    With more layers than scales, it is by layer for each scale.
    """
    steered = table[table["scale"] != 0]
    n_layers = layer_names(table).nunique()
    if n_layers > max(_MAX_COLUMNS, steered["scale"].nunique()) and not table["normed"].any():
        along = "layer"
        curves = {f"Scale {scale:g}": curve for scale, curve in steered.groupby("scale")}
    else:
        along = "scale"
        curves = {f"Layer {k}": curve for k, curve in table.groupby(layer_names(table), sort=False)}
    n_columns = min(len(curves), _MAX_COLUMNS)
    n_pairs_of_rows = -(-len(curves) // n_columns)
    figure, grid = panels(2 * n_pairs_of_rows, n_columns, (max(2.0, 4.4 / n_columns), 1.9))
    effect_axes = grid[0::2].ravel()
    kl_axes = grid[1::2].ravel()
    for (title, curve), above, below in zip(curves.items(), effect_axes, kl_axes, strict=False):
        _draw_effect(above, curve, along)
        _draw_kl(below, curve, along)
        above.set(title=title, label=f"{title}, change in probability")
        below.set(xlabel=along.capitalize(), label=f"{title}, KL divergence")
    for row, label in ((effect_axes, "Change in probability"), (kl_axes, "KL divergence (nats)")):
        for index, axes in enumerate(row):
            if index:
                axes.sharey(row[0])
            axes.tick_params(labelleft=index % n_columns == 0)
            axes.set_ylabel("" if index % n_columns else label)
            axes.set_visible(index < len(curves))
        row[0].autoscale(axis="y")
    handles, labels = effect_axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside upper center", ncols=2)
    set_caption(
        figure,
        "Above: how the probability of the first answer changes when the vector is added, beside "
        "random directions of the same length. Below: how far that moves the whole distribution "
        "of the next token, as a KL divergence.",
    )
    name_subject(figure, subject_of([table]))
    return figure


def _draw_effect(axes: Axes, curve: pd.DataFrame, along: str) -> None:
    axes.axhline(0, color="black", lw=0.5)
    _draw(axes, "Vector (95% interval)", curve[[along, "effect", "low", "high"]], "o-", _BLUE)
    if "random" in curve:
        random = curve[[along, "random", "random_low", "random_high"]]
        _draw(axes, "Random directions (95% range)", random, "--", _GREY)


def _draw_kl(axes: Axes, curve: pd.DataFrame, along: str) -> None:
    _draw(axes, "Vector", curve[[along, "kl", "kl_low", "kl_high"]], "o-", _BLUE)
    if "random_kl" in curve:
        _draw(axes, "Random directions", curve[[along, "random_kl"]], "--", _GREY)


def _draw(axes: Axes, name: str, columns: pd.DataFrame, dashes: str, colour: str) -> None:
    """The columns are x, the value and the ends of any interval."""
    x, value, *interval = (column for _, column in columns.items())
    axes.plot(x, value, dashes, markersize=3, color=colour, label=name)
    record_curve(axes, name.partition(" (")[0], x, value, *interval)
    if interval:
        axes.fill_between(x, *interval, color=colour, alpha=0.25, lw=0)
