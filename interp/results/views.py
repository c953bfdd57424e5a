"""Examples as a report's explorer shows them: values on the places of a picture or of a text."""

import base64
from collections.abc import Mapping, Sequence
from typing import NamedTuple, NotRequired, TypedDict

import numpy as np
import pandas as pd
from contourpy import contour_generator
from jaxtyping import Float, Int, Shaped
from PIL import Image

from caches import digest
from interp.cache.records import Message, Record
from interp.cache.tables import BOX, tile_tokens
from interp.layers import Layer

MAX_PLACES = 2048
_MAX_VALUES = 80_000
"""In one view. Layers are left out to keep within this."""
_MASK_SIDE = 256
Values = Float[np.ndarray, "layer option row"]


class Places(TypedDict):
    """Regions or visual tokens, each with an SVG path, or else the tokens of a text."""

    names: list[str]
    paths: NotRequired[list[str]]
    areas: NotRequired[list[float]]
    texts: NotRequired[list[str]]
    begins_at_0: NotRequired[bool]
    """The value at position 0 is so unlike the others that it is left off the colour scale."""


class LayerCosines(TypedDict):
    least: float
    steps: str
    """The lower triangle, row by row, in 255 steps from `least` to 1, as base64."""


class View(TypedDict):
    """It has either `values`, or the `cosines` of every two places."""

    name: str
    legend: str
    note: str
    places: Places
    layers: list[str]
    option_name: NotRequired[str]
    options: NotRequired[list[str]]
    """Classes, heads or words."""
    values: NotRequired[str]
    """[layer, option, place] in float32, as base64."""
    words: NotRequired[list[str]]
    """One for each of the values."""
    is_probability: NotRequired[bool]
    cosines: NotRequired[list[LayerCosines]]


class Picture(TypedDict):
    size: Sequence[int]
    jpeg: str
    """As base64."""
    token_grid: list[str]
    """An SVG path for each visual token."""


class Shown(TypedDict):
    key: str
    """The same for one example in several caches and results."""
    id: str
    group: str
    condition: str
    text: str
    picture: Picture | None
    views: list[View]


class Part(NamedTuple):
    """Some of an example's rows, which one view shows."""

    where: str
    """Completes the view's name."""
    places: Places
    rows: Int[np.ndarray, " place"]
    note: str
    """On rows that are left out."""


def shown(
    id: str,
    group: str,
    condition: object,
    messages: Sequence[Message],
    image_keys: Sequence[str],
    picture: Picture | None,
    views: Sequence[View],
) -> Shown:
    return Shown(
        key=digest(id, messages, list(image_keys)),
        id=id,
        group=group,
        condition="" if condition is None else str(condition),
        text="\n\n".join(f"{turn['role']}: {turn['content']}" for turn in messages),
        picture=picture,
        views=list(views),
    )


def of_record(record: Record, picture: Picture | None, views: Sequence[View]) -> Shown:
    image_keys = [image["key"] for image in record.images]
    condition = record.labels.get("condition")
    return shown(record.id, record.group, condition, record.messages, image_keys, picture, views)


def picture_of(jpeg: bytes, size: Sequence[int], token_boxes: Float[np.ndarray, "n 4"]) -> Picture:
    return Picture(size=size, jpeg=as_base64(jpeg), token_grid=[*map(_box_path, token_boxes)])


def _on_picture(
    shapes: Shaped[np.ndarray, "n ..."], size: Sequence[int], names: list[str]
) -> Places:
    """Boxes in the picture's pixels, or masks at any resolution."""
    if shapes.ndim == 2:
        areas = (shapes[:, 2:] - shapes[:, :2]).prod(1)
        return Places(names=names, paths=[*map(_box_path, shapes)], areas=areas.tolist())
    masks = shapes > 0
    paths = [_mask_path(mask, size) for mask in masks]
    return Places(names=names, paths=paths, areas=masks.sum((1, 2)).tolist())


def _region_name(labels: Mapping[str, Sequence[object]], region: int) -> str:
    known = (f"{name} {of[region]}" for name, of in labels.items() if of[region] is not None)
    described = ", ".join(known)
    return f"region {region} ({described})" if described else f"region {region}"


def visual_rows(tokens: pd.DataFrame, image: int) -> np.ndarray:
    """Which lines of a table of tokens lie on this image, apart from its thumbnail."""
    rows = tile_tokens(tokens) if "x0" in tokens else np.empty(0, int)
    return rows[tokens["image"].to_numpy()[rows] == image] if len(rows) else rows


def value_view(
    name: str,
    legend: str,
    part: Part,
    values: Values,
    *,
    layers: Sequence[Layer] = (),
    option_name: str = "",
    options: Sequence[str] = (),
    words: Shaped[np.ndarray, "layer option place"] | None = None,
    is_probability: bool = False,
    note: str = "",
) -> View:
    """`values` and `words` are for all of the example's rows."""
    values = values[..., part.rows]
    note += part.note
    kept = evenly_spaced(len(values), _MAX_VALUES // values[0].size)
    note += layers_note(len(kept), len(values))
    view = View(
        name=f"{name}, on {part.where}",
        legend=legend,
        note=note.strip(),
        places=part.places,
        layers=[str(layers[index]) for index in kept] if len(layers) else [],
        option_name=option_name,
        options=list(options),
        values=as_base64(values[kept].astype("<f4").tobytes()),
        is_probability=is_probability,
    )
    if words is not None:
        view["words"] = words[kept][..., part.rows].ravel().tolist()
    return view


def region_part(
    shapes: Shaped[np.ndarray, "region ..."],
    size: Sequence[int],
    labels: Mapping[str, Sequence[object]],
    regions: Int[np.ndarray, " n"],
) -> Part:
    """Of all an example's regions, those with these numbers."""
    rows = regions[:MAX_PLACES]
    places = _on_picture(shapes[rows], size, [_region_name(labels, region) for region in rows])
    return Part("regions", places, rows, _cut_note(regions, "first"))


def token_parts(tokens: pd.DataFrame, size: Sequence[int] | None, image: int = 0) -> list[Part]:
    """From a table of tokens: those on one image, and those of the text."""
    parts = []
    visual = visual_rows(tokens, image)
    if size and len(visual):
        rows = visual[:MAX_PLACES]
        names = [f"visual token {row}" for row in range(len(rows))]
        places = _on_picture(tokens[BOX].to_numpy(float)[rows], size, names)
        parts.append(Part("the image", places, rows, _cut_note(visual, "first")))
    is_text = tokens["image"] < 0 if "image" in tokens else np.ones(len(tokens), bool)
    text = np.flatnonzero(is_text)
    if len(text) > 1:
        rows = text[-MAX_PLACES:]
        texts = tokens["token_text"].iloc[rows].fillna("?").tolist()
        positions = tokens["position"].iloc[rows].tolist()
        names = [f"{t!r} at position {p}" for t, p in zip(texts, positions, strict=True)]
        places = Places(names=names, texts=texts, begins_at_0=positions[0] == 0)
        parts.append(Part("the text", places, rows, _cut_note(text, "last")))
    return parts


def _cut_note(all_places: np.ndarray, end: str) -> str:
    if len(all_places) <= MAX_PLACES:
        return ""
    return f" This shows the {end} {MAX_PLACES:,} of {len(all_places):,} places."


def layers_note(n_shown: int, n_layers: int) -> str:
    if n_shown == n_layers:
        return ""
    return f" To keep the file small, this shows {n_shown} of {n_layers} layers."


def evenly_spaced(length: int, at_most: int) -> list[int]:
    """Indices into a sequence, and always its last."""
    n_kept = np.clip(at_most, 1, length)
    return sorted(np.linspace(length - 1, 0, n_kept).round().astype(int).tolist())


def as_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _box_path(box: Float[np.ndarray, " 4"]) -> str:
    x0, y0, x1, y1 = (f"{value:.5g}" for value in box)
    return f"M{x0} {y0}H{x1}V{y1}H{x0}Z"


def _mask_path(mask: Shaped[np.ndarray, "y x"], size: Sequence[int]) -> str:
    """Its outlines, holes included. A mask that is thinner than a pixel here stays visible."""
    small = Image.fromarray(mask.astype(np.float32))
    small.thumbnail((_MASK_SIDE, _MASK_SIDE), Image.Resampling.BOX, reducing_gap=None)
    shares = np.asarray(small)
    path = ""
    for outline in contour_generator(z=np.pad(shares, 1)).lines(min(0.5, shares.max() / 2)):
        points = (np.asarray(outline) - 0.5) * np.divide(size, small.size)
        turns = np.diff(np.asarray(outline), 2, axis=0).any(1)
        corners = points[np.concatenate([[True], turns, [False]])]
        path += f"M{' '.join(f'{value:.4g}' for value in corners.ravel())}Z"
    return path
