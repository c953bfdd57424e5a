"""A regression probe's held-out predictions, against the true values."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from interp.arguments import NAMES, TABLE, checked
from interp.errors import InputError, listed
from interp.figures.annotations import set_caption
from interp.figures.style import COLOURS, panels, styled

_MAX_POINTS = 5000
_MAX_TARGETS = 4


@styled
@checked(table=TABLE, targets=NAMES)
def predictions(table: pd.DataFrame, targets: str | Sequence[str]) -> Figure:
    """From `Probes.predictions`: predicted against true values, for each of the numeric `targets`.

    Two targets are drawn as a plane, with the first across, as for longitude and latitude.
    """
    names = [targets] if isinstance(targets, str) else list(targets)
    if lacking := [name for name in names if f"predicted_{name}" not in table]:
        raise InputError(f"The table has no predictions for the targets {listed(lacking)}.")
    shown = table.sample(min(len(table), _MAX_POINTS), random_state=0)
    size = float(np.clip(6000 / len(shown), 3, 20))
    if len(names) == 2:
        return _on_a_plane(shown, *names, size=size)
    figure, (all_axes,) = panels(1, len(names[:_MAX_TARGETS]), (3.2, 3))
    for axes, name in zip(all_axes, names, strict=False):
        true = shown[f"true_{name}"]
        axes.scatter(true, shown[f"predicted_{name}"], size, color=COLOURS[0], alpha=0.6, lw=0)
        axes.axline((true.mean(), true.mean()), slope=1, color="black", lw=0.5)
        axes.set(xlabel=f"True {name}", ylabel=f"Predicted {name}")
    set_caption(figure, "Each point is a held-out row. A perfect probe would put it on the line.")
    return figure


def _on_a_plane(table: pd.DataFrame, across: str, up: str, *, size: float) -> Figure:
    figure, (all_axes,) = panels(1, 2, (3.9, 2.8), sharey=True)
    all_axes[1].sharex(all_axes[0])
    for axes, kind in zip(all_axes, ("true", "predicted"), strict=True):
        x, y = (table[f"{kind}_{name}"] for name in (across, up))
        points = axes.scatter(x, y, size, table[f"true_{across}"], lw=0)
        axes.set(title=kind.capitalize(), xlabel=across)
    all_axes[0].set_ylabel(up)
    figure.colorbar(points, ax=all_axes, label=f"True {across}", pad=0.01)
    set_caption(
        figure,
        "Each point is a held-out row: where it truly lies, and where the probe puts it. It has "
        "the same colour in both.",
    )
    return figure
