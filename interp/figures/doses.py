"""Dose-response curves of steering."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from interp.arguments import TABLE, checked
from interp.display import layer_names
from interp.figures.style import COLOURS, panels, styled

_MAX_COLUMNS = 6
_BLUE = COLOURS[0]
_GREY = COLOURS[-1]


@styled
@checked(table=TABLE)
def steering(table: pd.DataFrame) -> Figure:
    """From a steering sweep's table: for each layer, the effect by scale above its price."""
    by_layer = list(table.groupby(layer_names(table), sort=False))
    n_columns = min(len(by_layer), _MAX_COLUMNS)
    n_pairs_of_rows = -(-len(by_layer) // n_columns)
    figure, grid = panels(2 * n_pairs_of_rows, n_columns, (max(2.0, 3.6 / n_columns), 1.9))
    effect_axes = grid[0::2].ravel()
    kl_axes = grid[1::2].ravel()
    for (layer, curve), above, below in zip(by_layer, effect_axes, kl_axes, strict=False):
        _draw_effect(above, curve)
        _draw_kl(below, curve)
        above.set_title(f"Layer {layer}")
        below.set_xlabel("Scale")
    for row, label in ((effect_axes, "Change in probability"), (kl_axes, "KL divergence (nats)")):
        for index, axes in enumerate(row):
            if index:
                axes.sharey(row[0])
            axes.tick_params(labelleft=index % n_columns == 0)
            axes.set_ylabel("" if index % n_columns else label)
            axes.set_visible(index < len(by_layer))
        row[0].autoscale(axis="y")
    handles, labels = effect_axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=2)
    return figure


def _draw_effect(axes: Axes, curve: pd.DataFrame) -> None:
    scale = curve["scale"]
    axes.axhline(0, color="black", lw=0.5)
    axes.plot(
        scale, curve["effect"], "o-", markersize=3, color=_BLUE, label="Vector (95% interval)"
    )
    axes.fill_between(scale, curve["low"], curve["high"], color=_BLUE, alpha=0.25, lw=0)
    if "random" in curve:
        axes.plot(scale, curve["random"], "--", color=_GREY, label="Random directions (95% range)")
        low, high = curve["random_low"], curve["random_high"]
        axes.fill_between(scale, low, high, color=_GREY, alpha=0.25, lw=0)


def _draw_kl(axes: Axes, curve: pd.DataFrame) -> None:
    scale = curve["scale"]
    axes.plot(scale, curve["kl"], "o-", markersize=3, color=_BLUE)
    axes.fill_between(scale, curve["kl_low"], curve["kl_high"], color=_BLUE, alpha=0.25, lw=0)
    if "random_kl" in curve:
        axes.plot(scale, curve["random_kl"], "--", color=_GREY)
