"""Single rows: along two components, or ranked along a direction."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from interp.arguments import NUMBER, TABLE, TEXT, checked, list_of
from interp.cache.raw_features import has_images, row_boxes
from interp.cache.reading import Cache
from interp.figures.annotations import set_caption
from interp.figures.style import COLOURS, VERMILION, one_panel, panels, styled

_MAX_POINTS = 20_000
_MAX_PICTURES = 8
_MAX_FEATURES = 40


@styled
@checked(table=TABLE, explained=list_of(NUMBER, "a list of shares"), title=TEXT)
def components(
    table: pd.DataFrame, explained: Sequence[float], *, label: str | None = None, title: str = ""
) -> Figure:
    """From the table of `pca`: the first two components, coloured by the column `label`.

    `explained` has each component's share of the variance.
    """
    shown = table.sample(min(len(table), _MAX_POINTS), random_state=0)
    if "pc2" not in shown:
        shown = shown.assign(pc2=np.random.default_rng(0).random(len(shown)))
    figure, axes = one_panel((4.4, 3.8))
    size = float(np.clip(4000 / len(shown), 2, 20))
    values = shown[label] if label else pd.Series("", shown.index)
    if pd.api.types.is_numeric_dtype(values) and values.nunique() >= len(COLOURS):
        points = axes.scatter(shown["pc1"], shown["pc2"], size, values, lw=0)
        figure.colorbar(points, label=label)
    else:
        names = values.map(str).where(values.notna(), "(no label)")
        commonest = names.value_counts().index[: len(COLOURS) - 1]
        colours = {"(others)": COLOURS[-1], **dict(zip(commonest, COLOURS, strict=False))}
        names = names.where(names.isin(commonest), "(others)")
        for name, colour in colours.items():
            if len(rows := shown[names == name]):
                axes.scatter(rows["pc1"], rows["pc2"], size, color=colour, lw=0, label=f" {name}")
        if label:
            figure.legend(title=label, loc="outside right center", markerscale=(30 / size) ** 0.5)
    x, y, *_ = [*(f"Component {n} ({s:.1%})" for n, s in enumerate(explained, 1)), "Random jitter"]
    axes.set(xlabel=x, ylabel=y, title=title)
    set_caption(figure, "Each point is a row, along the two directions in which rows vary most.")
    return figure


@styled
@checked(table=TABLE)
def ranked(table: pd.DataFrame, cache: Cache) -> Figure:
    """From the table of `top_examples`: pictures with the row's box, or bars with its text."""
    if has_images(cache):
        ends = [(end, rows.head(_MAX_PICTURES)) for end, rows in table.groupby("end", sort=False)]
        figure, grid = panels(len(ends), len(ends[0][1]), (1.5, 1.7))
        for all_axes, (end, rows) in zip(grid, ends, strict=True):
            for axes, index in zip(all_axes, rows.index, strict=True):
                _show_row(axes, cache, rows.loc[[index]])
            all_axes[0].set_ylabel(end)
        set_caption(figure, "The pictures that lie furthest along the direction, and against it.")
        return figure
    ordered = table.sort_values("z")
    figure, axes = one_panel((7, 0.22 * len(table) + 0.6))
    colours = np.where(ordered["end"] == "highest", COLOURS[0], VERMILION)
    axes.barh(range(len(ordered)), ordered["z"], color=colours, tick_label=ordered["text"])
    axes.set(xlabel="Standard deviations along the direction", ylim=(-0.6, len(ordered) - 0.4))
    set_caption(figure, "The texts that lie furthest along the direction, and against it.")
    return figure


def _show_row(axes: Axes, cache: Cache, row: pd.DataFrame) -> None:
    line = row.iloc[0]
    boxes = row_boxes(cache, row)
    image = cache.image(line["id"], 0 if boxes is None else int(line["image"]))
    axes.imshow(image)
    if boxes is not None:
        x0, y0, x1, y1 = boxes[0] * np.tile(image.size, 2) - 0.5
        axes.plot([x0, x1, x1, x0, x0], [y0, y0, y1, y1, y0], color=VERMILION, lw=2)
    axes.set(xticks=[], yticks=[])
    axes.spines[:].set_visible(True)
    axes.set_title(f"{line['id']:.16}: z = {line['z']:+.1f}", fontsize=7)


@styled
@checked(table=TABLE, examples=TABLE)
def features(table: pd.DataFrame, examples: pd.DataFrame) -> Figure:
    """From the tables of `features`: each feature's score, beside the text where it is highest."""
    table = table.head(_MAX_FEATURES)
    column = next(name for name in ("auroc", "correlation", "active") if name in table)
    texts = examples.drop_duplicates("feature").set_index("feature")["text"]
    labels = table["feature"].map(lambda n: f"{texts.get(n, '')[-50:]}   {n}")
    if "class" in table:
        labels += table["class"].map(" ({})".format)
    figure, axes = one_panel((7, 0.22 * len(table) + 0.6))
    axes.plot(table[column], range(len(table)), "o", markersize=4, color=COLOURS[0])
    if column == "auroc":
        axes.hlines(range(len(table)), table["low"], table["high"], color=COLOURS[0])
        axes.axvline(0.5, color="black", lw=0.5)
    legends = {"auroc": "Held-out AUROC", "correlation": "Held-out correlation"}
    axes.set_yticks(range(len(table)), labels)
    axes.set(
        xlabel=legends.get(column, "Share of tokens where it is active"),
        ylim=(len(table) - 0.4, -0.6),
    )
    set_caption(figure, "Each feature by its number, beside the text on which it is highest.")
    return figure
