"""The logit lens: over a picture, or as chosen words' curves by layer."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from interp.arguments import TABLE, checked
from interp.cache.tables import BOX
from interp.examples import Example
from interp.figures.annotations import record_curve, set_caption
from interp.figures.maps import five_layers, matrices
from interp.figures.pictures import Shapes, region_maps
from interp.figures.style import COLOURS, panels, styled
from interp.geometry import as_regions, bounding_boxes
from interp.images import open_image
from interp.layers import Layer

_MAX_WORDS_ON_PICTURES = 3
_MAX_WRITTEN = 100
_MAX_POSITIONS = 40


@styled
@checked(table=TABLE)
def lens(table: pd.DataFrame, example: Example) -> Figure:
    """From the table of `logit_lens`. Without words, it shows the likeliest token at each place."""
    place = "region" if "region" in table else "position"
    if "word" not in table:
        table = table[table["rank"] == 1]
    figure = _by_kind_of_place(table, example, place)
    shown = "each word's first token" if "word" in table else "the likeliest token"
    set_caption(
        figure,
        f"The logit lens: the probability of {shown}, if the model's output head is applied to an "
        "earlier layer. The head was not trained for those layers.",
    )
    return figure


def _by_kind_of_place(table: pd.DataFrame, example: Example, place: str) -> Figure:
    if example.images and place == "region":
        assert example.regions is not None
        table = table[
            np.array(example.region_images or [0] * len(example.regions))[table[place]] == 0
        ]
        return _over_picture(
            table, example, as_regions(example.regions)[table[place].unique().tolist()]
        )
    if "x0" in table:
        table = table[(table["image"] == 0) & ~table["thumbnail"]]
        return _over_picture(table, example, table.drop_duplicates(place)[BOX].to_numpy())
    if "word" in table and table[place].nunique() == 1:
        return _curves(table)
    return _by_position(table[table[place].isin(table[place].unique()[-_MAX_POSITIONS:])])


def _over_picture(table: pd.DataFrame, example: Example, shapes: Shapes) -> Figure:
    image = open_image(example.images[0])
    layers = five_layers(table["layer"].unique().tolist())
    if "word" in table:
        by_word = list(table.groupby("token", sort=False))[:_MAX_WORDS_ON_PICTURES]
        rows = [_relative(str(token), lines, layers) for token, lines in by_word]
        return region_maps(image, shapes, rows, legend="Share of the highest")
    by_layer = {f"Layer {k}": table[table["layer"] == k] for k in layers[len(layers) // 2 :]}
    probabilities = {title: lines["probability"] for title, lines in by_layer.items()}
    figure = region_maps(
        image, shapes, [probabilities], legend="Probability of the likeliest token", panel_width=3.6
    )
    boxes = bounding_boxes(as_regions(shapes)).numpy()
    for axes, lines in zip(figure.axes[1:], by_layer.values(), strict=False):
        for index in np.argsort(-lines["probability"].to_numpy())[:_MAX_WRITTEN]:
            x, y = (boxes[index, :2] + boxes[index, 2:]) / 2
            token = repr(lines["token"].iloc[index])[1:-1].strip()[:8]
            axes.text(x, y, token, color="white", size=6, ha="center", va="center")
    return figure


def _relative(token: str, lines: pd.DataFrame, layers: list[Layer]) -> dict[str, pd.Series]:
    """Early layers give any word a tiny probability, so each panel has a scale of its own."""
    by_layer = {k: lines["probability"][lines["layer"] == k] for k in layers}
    return {
        f"{token!r}, layer {k}\nhighest: {p.max():.2g}": p / max(p.max(), 1e-45)
        for k, p in by_layer.items()
    }


def _curves(table: pd.DataFrame) -> Figure:
    figure, ((left, right),) = panels(1, 2, (3, 2.8))
    raw = table[table["layer"] != "final"] if (table["layer"] != "final").any() else table
    for number, (token, curve) in enumerate(raw.groupby("token", sort=False)):
        for axes, column in ((left, "probability"), (right, "rank")):
            label = f" {token!r}" if axes is left else None
            colour = COLOURS[number % len(COLOURS)]
            axes.plot(
                curve["layer"].tolist(),
                curve[column],
                "o-",
                markersize=3,
                color=colour,
                label=label,
            )
            if "final" not in set(curve["layer"]):
                record_curve(axes, repr(token), curve["layer"], curve[column])
    left.set(xlabel="Layer", ylabel="Probability")
    right.set(xlabel="Layer", ylabel="Rank", yscale="log")
    right.invert_yaxis()
    right.yaxis.set_major_formatter("{x:,.0f}")
    right.yaxis.set_minor_formatter("")
    figure.legend(loc="outside right center")
    return figure


def _by_position(table: pd.DataFrame) -> Figure:
    by_title = (
        table.groupby("token", sort=False) if "word" in table else [("The likeliest token", table)]
    )
    tables = {
        str(title): lines.pivot_table("probability", "layer", "position", sort=False)
        for title, lines in by_title
    }
    return matrices(tables, x="Position", y="Layer", legend="Probability")
