"""Opening images, so that the model and the regions see one and the same picture."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, ImageOps

from interp.errors import InputError, first_line

ImageSource = str | os.PathLike[str] | Image.Image
PREVIEW_EDGE = 640
_SIDEWAYS = (5, 6, 7, 8)
"""The EXIF orientations that swap width and height."""


def open_image(source: ImageSource, *, background: str = "white") -> Image.Image:
    """The image upright and in 8-bit RGB, with anything transparent laid over the background."""
    with _opened(source) as image:
        return _as_rgb(ImageOps.exif_transpose(image), background)


def image_size(source: ImageSource) -> tuple[int, int]:
    """(width, height) when upright."""
    with _opened(source) as image:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
        # Pillow reports a TIFF's size upright already.
        if orientation in _SIDEWAYS and image.format != "TIFF":
            return image.height, image.width
        return image.size


@contextmanager
def _opened(source: ImageSource) -> Iterator[Image.Image]:
    """Pillow decodes lazily, so errors inside the block are the image's too."""
    try:
        if isinstance(source, Image.Image):
            yield source
        else:
            with Image.open(source) as image:
                yield image
    except FileNotFoundError:
        raise InputError(f"The image {source} does not exist. Check the path.") from None
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the image {source}: {first_line(error)}.") from None


def _as_rgb(image: Image.Image, background: str) -> Image.Image:
    if image.mode.startswith("I;16"):
        # Pillow's own conversion clips at 255, which turns most 16-bit images white.
        image = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise InputError(
            f"The image has 32-bit pixels (mode {image.mode}), whose range is not defined. "
            "Scale it to 8 or 16 bits."
        )
    if image.has_transparency_data:
        canvas = Image.new("RGBA", image.size, background)
        image = Image.alpha_composite(canvas, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def preview(image: Image.Image) -> bytes:
    """A JPEG of at most PREVIEW_EDGE pixels a side, without metadata, for figures and reports."""
    small = image.copy()
    small.thumbnail((PREVIEW_EDGE, PREVIEW_EDGE))
    small.info.clear()
    buffer = io.BytesIO()
    small.save(buffer, "JPEG", quality=90, subsampling=0)
    return buffer.getvalue()
