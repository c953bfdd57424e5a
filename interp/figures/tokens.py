"""A value on each of an example's tokens, over its pictures and over its text."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from interp.arguments import ARRAY, INDEX, NUMBER, TEXT, WHOLE, checked, list_of
from interp.cache.naming import model_and_data
from interp.cache.reading import Cache
from interp.cache.tables import BOX, thumbnails_onto_tiles, tile_tokens
from interp.errors import InputError
from interp.figures.annotations import name_subject, set_caption
from interp.figures.maps import set_colour_scale
from interp.figures.pictures import paint, show_image
from interp.figures.style import blank_figure, styled
from interp.layers import Layer

_LINE_CHARACTERS = 84
_MAX_LINES = 40
_LINE_INCHES = 0.19
_WIDTH_INCHES = 6.6


@styled
@checked(head=INDEX, token=WHOLE)
def attention(
    cache: Cache, id: str, layer: Layer, head: int | None = None, *, token: int = -1
) -> Figure:
    """Where one stored `token` of an example attends: in one `head`, or as the mean of all."""
    pattern = cache.attention(id, layer)
    n_tokens, n_heads, _ = pattern.shape
    if not -n_tokens <= token < n_tokens or (head or 0) >= n_heads:
        raise InputError(
            f"Choose token and head among the {n_tokens} stored tokens and {n_heads} heads."
        )
    keys = cache.keys(id)
    of_head = pattern[token].mean(0) if head is None else pattern[token, head]
    weights = thumbnails_onto_tiles(keys, of_head.numpy())
    name = f"layer {layer}, all heads" if head is None else f"head {layer}.{head}"
    title = f"{id}: attention in {name}. The first token gets {weights[0]:.2f}"
    if keys["x0"].notna().any():
        title += f", and the image {weights[keys['x0'].notna()].sum():.2f}"
    return _draw(cache, id, keys, weights, "Attention", title)


@styled
@checked(values=ARRAY, legend=TEXT, limits=list_of(NUMBER, "(lowest, highest)", n=2))
def token_values(
    cache: Cache, id: str, values: ArrayLike, *, legend: str, limits: Sequence[float] | None = None
) -> Figure:
    """`values`, one for each of an example's stored tokens, over its pictures and its text.

    `limits` are the ends of the colour scale, by default those of the values.
    """
    tokens = cache.select([id]).table()
    numbers = np.asarray(values, float).ravel()
    if cache.settings["pool"] or len(numbers) != len(tokens):
        raise InputError(
            f"values must be one number for each of the {len(tokens)} rows, in a cache with no "
            "pool."
        )
    return _draw(cache, id, tokens, numbers, legend, f"Example {id}", limits)


def _draw(
    cache: Cache,
    id: str,
    tokens: pd.DataFrame,
    values: Float[np.ndarray, " token"],
    legend: str,
    title: str,
    limits: Sequence[float] | None = None,
) -> Figure:
    """Pictures and text have a scale each. The first token, being unlike the rest, is grey."""
    tokens = tokens.assign(value=values)
    by_image = list(tokens.iloc[tile_tokens(tokens)].groupby("image"))
    text = tokens[tokens["x0"].isna()]
    if len(text) > 1 and not limits:
        text = text.assign(value=text["value"].mask(text["position"] == 0))
    lines = _lines(text)
    heights = [2.9] * bool(by_image) + [_LINE_INCHES * len(lines) + 0.75] * bool(lines)
    figure = blank_figure((_WIDTH_INCHES, sum(heights) + 0.5))
    parts = figure.subfigures(len(heights), height_ratios=heights, squeeze=False).ravel()
    if by_image:
        all_axes = parts[0].subplots(1, 2 * len(by_image))
        on_images = np.concatenate([rows["value"] for _, rows in by_image])
        for (plain, axes), (image, rows) in zip(all_axes.reshape(-1, 2), by_image, strict=True):
            size = cache.example(id).images[image]["size"]
            show_image(plain, cache.image(id, image), size)
            painted = paint(axes, cache.image(id, image), rows[BOX].to_numpy(), rows["value"], size)
            set_colour_scale(painted, np.asarray(limits or on_images), signed=False)
        parts[0].colorbar(painted, ax=all_axes, label=legend, shrink=0.85)
    if lines:
        colours = colormaps["viridis"].with_extremes(bad="lightgrey")
        scale = ScalarMappable(Normalize(*limits or text["value"].agg(["min", "max"])), colours)
        axes = parts[-1].subplots()
        _write(axes, lines, scale)
        parts[-1].colorbar(
            scale, ax=axes, label=legend, location="bottom", aspect=50, fraction=0.2 / heights[-1]
        )
    figure.suptitle(title, fontsize=9)
    set_caption(figure, f"{legend}, on each token of the example {id}. Grey is off the scale.")
    name_subject(figure, model_and_data(cache.select([id])))
    return figure


def _lines(tokens: pd.DataFrame) -> list[list[tuple[str, float]]]:
    """The last lines of the text, each as its tokens with their values."""
    lines: list[list[tuple[str, float]]] = []
    n_characters = _LINE_CHARACTERS
    for token, value in zip(tokens["token_text"].fillna("?"), tokens["value"], strict=True):
        shown = token.encode("unicode_escape").decode() if not token.isprintable() else token or "?"
        if n_characters + len(shown) > _LINE_CHARACTERS:
            lines.append([])
            n_characters = 0
        lines[-1].append((shown, value))
        n_characters += len(shown)
    return lines[-_MAX_LINES:]


def _write(axes: Axes, lines: list[list[tuple[str, float]]], scale: ScalarMappable) -> None:
    for y, line in enumerate(lines):
        x = 0
        for token, value in line:
            (fill,) = scale.to_rgba(np.array([value]))
            axes.barh(y, len(token), 0.9, x, color=fill, edgecolor="white", lw=0.5)
            colour = "black" if fill[:3].mean() > 0.5 else "white"
            axes.text(
                x + len(token) / 2,
                y,
                token,
                family="monospace",
                size=8,
                color=colour,
                ha="center",
                va="center",
            )
            x += len(token)
    axes.set(xlim=(0, _LINE_CHARACTERS), ylim=(len(lines) - 0.5, -0.5))
    axes.set_axis_off()
