"""Figures as files. A PNG carries its caption and the values of its curves, for a report."""

import io
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from interp.arguments import PATH, checked, of_class
from interp.figures.annotations import caption_of, curve_points

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FIGURE = of_class("Figure", "a matplotlib figure")
DPI = 150
_CAPTION = "Description"
_CURVES = "Curves"


@dataclass(frozen=True)
class Png:
    pixels: bytes
    """The file without its caption and curves."""
    size: tuple[int, int]
    caption: str
    curves: pd.DataFrame
    """That of `curve_points`. It is empty if there are none."""


@checked(figure=FIGURE, stem=PATH)
def save(figure: "Figure", stem: str | os.PathLike[str]) -> None:
    """Write a `figure` as `stem`.png and `stem`.pdf."""
    Path(stem).parent.mkdir(parents=True, exist_ok=True)
    Path(f"{stem}.png").write_bytes(to_png(figure))
    figure.set_layout_engine("none")
    figure.savefig(f"{stem}.pdf")


def to_png(figure: "Figure") -> bytes:
    drawn = io.BytesIO()
    figure.savefig(drawn, format="png", dpi=DPI, pil_kwargs={"compress_level": 0})
    text = PngInfo()
    text.add_itxt(_CAPTION, caption_of(figure))
    text.add_itxt(_CURVES, json.dumps(curve_points(figure).to_dict("list")))
    return _encoded(Image.open(drawn), pnginfo=text, dpi=(DPI, DPI))


def read_png(data: bytes) -> Png:
    image = Image.open(io.BytesIO(data), formats=["PNG"])
    curves = pd.DataFrame(json.loads(image.info.get(_CURVES, "{}")))
    caption = str(image.info.get(_CAPTION, ""))
    return Png(_encoded(image) if len(curves) else data, image.size, caption, curves)


def _encoded(image: Image.Image, **options: object) -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG", **options)
    return file.getvalue()
