"""A sweep's effects, with their control on the same scale."""

import textwrap
from collections.abc import Sequence

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from interp.arguments import TABLE, TEXT, checked
from interp.errors import InputError, listed
from interp.examples import Example
from interp.figures.annotations import name_subject, record_curve, set_caption, subject_of
from interp.figures.maps import five_layers, matrices
from interp.figures.pictures import region_maps
from interp.figures.style import COLOURS, one_panel, styled
from interp.geometry import as_regions
from interp.images import open_image

_METRICS = {"logit_difference": "logit difference", "logprob": "log-probability"}
_KL = "KL divergence (nats)"
_MAX_CURVES = 4
_MAX_PANELS = 4
_MAX_NEURONS = 40
_N_NAMED_NEURONS = 3


@styled
@checked(table=TABLE, column=TEXT, title=TEXT)
def effects(
    table: pd.DataFrame, example: Example, column: str = "effect", *, title: str = ""
) -> Figure:
    """One `column` of a sweep's table, beside its control.

    It is drawn by layer and head, over the example's picture for regions, as curves for a few
    places, or else as a matrix.
    """
    if column not in table:
        raise InputError(f"The table has no column {column!r}. It has {listed(table.columns)}.")
    columns = [column, "control"] if column == "effect" and "control" in table else [column]
    legend = _legend(table, column)
    are_regions = "token" not in table and pd.api.types.is_integer_dtype(table["place"])
    if "token" in table:
        table = table.assign(place=table["place"].map(str) + " " + table["token"].map(repr))
    if {"head", "neuron"} & set(table):
        figure = _by_unit(table, columns, legend)
    elif are_regions and example.regions is not None and len(example.images) == 1:
        figure = _over_picture(table, example, columns, legend)
    elif table["place"].nunique() <= _MAX_CURVES:
        figure = _curves(table, columns, legend)
    else:
        by_column = {name: _by_layer(table, name, "place") for name in columns}
        figure = matrices(by_column, x="Place", y="Layer", legend=legend, signed=legend != _KL)
    line_length = round(11 * figure.get_figwidth())
    figure.suptitle(textwrap.fill(title or f"Edits to {example.id}", line_length), fontsize=9)
    caption = f"{legend} when one place is edited, by the layer where the edit begins."
    if len(columns) > 1:
        caption += " The control is the same edit on as many tokens elsewhere."
    set_caption(figure, caption)
    name_subject(figure, subject_of([table]))
    return figure


def _legend(table: pd.DataFrame, column: str) -> str:
    metric = next((name for key, name in _METRICS.items() if key in table), None)
    change = f"Change in {metric}" if metric else _KL
    legends = {
        "effect": change,
        "control": f"{change} (control)",
        "excess": f"{change}, minus the control's",
        "estimate": f"{change} (estimated)",
        "recovered": "Share of the gap recovered",
    }
    return legends.get(column, _METRICS.get(column, column).capitalize())


def _by_layer(table: pd.DataFrame, column: str, across: str) -> pd.DataFrame:
    values = table.set_index(["layer", across])[column].unstack()
    return values.loc[table["layer"].unique(), table[across].unique()]


def _by_unit(table: pd.DataFrame, columns: Sequence[str], legend: str) -> Figure:
    """A panel for each of the places with the largest effects."""
    unit = "head" if "head" in table else "neuron"
    sizes = table[columns[0]].abs()
    across = "Head"
    if unit == "neuron":  # a layer's largest, since neurons of one number have nothing in common
        ranked = table.loc[sizes.sort_values(ascending=False).index]
        largest = ranked.head(_N_NAMED_NEURONS).itertuples()
        names = ", ".join(f"{line.layer}.{line.neuron}" for line in largest)
        across = f"Neurons, by the size of their effect\n(the largest: {names})"
        ranks = ranked.groupby(["layer", "place"]).cumcount() + 1
        table = table.assign(neuron=ranks)[ranks.sort_index() <= _MAX_NEURONS].sort_values(
            ["layer", "neuron"]
        )
    places = sizes.groupby(table["place"]).max().nlargest(_MAX_PANELS // len(columns)).index
    by_title = {
        f"{place}{'' if name == columns[0] else ', control'}": _by_layer(
            table[table["place"] == place], name, unit
        )
        for place in places
        for name in columns
    }
    return matrices(by_title, x=across, y="Layer", legend=legend, signed=legend != _KL)


def _over_picture(
    table: pd.DataFrame, example: Example, columns: Sequence[str], legend: str
) -> Figure:
    assert example.regions is not None
    shapes = as_regions(example.regions)
    table = table[table["place"] < len(shapes)]
    rows = []
    for name in columns:
        by_layer = _by_layer(table, name, "place")
        suffix = "" if name == columns[0] else ", control"
        rows.append({f"Layer {k}{suffix}": by_layer.loc[k] for k in five_layers(by_layer.index)})
    image = open_image(example.images[0])
    return region_maps(
        image, shapes[table["place"].unique().tolist()], rows, legend=legend, signed=legend != _KL
    )


def _curves(table: pd.DataFrame, columns: Sequence[str], legend: str) -> Figure:
    figure, axes = one_panel((4.8, 3))
    axes.axhline(0, color="black", lw=0.5)
    for (place, curve), colour in zip(table.groupby("place", sort=False), COLOURS, strict=False):
        for name, dashes in zip(columns, ("o-", "--"), strict=False):
            label = f" {place}{'' if name == columns[0] else ', control'}"
            axes.plot(curve["layer"], curve[name], dashes, markersize=3, color=colour, label=label)
            ends = ["low", "high"] if name == "effect" else [f"{name}_low", f"{name}_high"]
            interval = [curve[end] for end in ends if end in curve]
            record_curve(axes, label.strip(), curve["layer"], curve[name], *interval)
            if interval:
                axes.fill_between(curve["layer"], *interval, color=colour, alpha=0.15, lw=0)
    axes.set(xlabel="Layer", ylabel=legend)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(loc="outside right center")
    return figure
