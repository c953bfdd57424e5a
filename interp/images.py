"""Opening images, so that the model and the regions see one and the same picture."""

import base64
import binascii
import io
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, ImageOps

from interp.errors import InputError, first_line

ImageSource = str | os.PathLike[str] | Image.Image
PREVIEW_EDGE = 640
IMAGE_SUFFIXES = (
    ".png",
    ".jpg",
    ".jpeg",
    ".webp",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".avif",
    ".heic",
)
_SIDEWAYS = (5, 6, 7, 8)
"""The EXIF orientations that swap width and height."""


class _Embedded(io.BytesIO):
    """An image file that came inside a row."""


def as_image_source(value: object, field: str) -> ImageSource:
    """From a path, a PIL image, bytes, a data: URL, or the dict that datasets or OpenAI uses."""
    if isinstance(value, str) and value:
        return _from_text(value, field)
    if isinstance(value, Image.Image | os.PathLike):
        return value
    if isinstance(value, bytes):
        return _from_bytes(value, field)
    if isinstance(value, Mapping):
        for key in ("bytes", "path", "url"):
            if value.get(key):
                return as_image_source(value[key], field)
    raise InputError(f"Its {field} must be a path or a PIL image, not {value!r:.60}.")


def is_embedded(source: ImageSource) -> bool:
    """Whether it came as bytes, and has stayed compressed."""
    return isinstance(getattr(source, "fp", None), _Embedded)


def _from_text(text: str, field: str) -> ImageSource:
    if text.startswith("data:"):
        try:
            return _from_bytes(base64.b64decode(text.partition(",")[2].encode()), field)
        except (binascii.Error, UnicodeEncodeError):
            raise InputError(f"Its {field}, {text!r:.40}, is not valid base64.") from None
    path = text.removeprefix("file://")
    if "://" in path:
        raise InputError(f"Images are not fetched: save its {field} {text:.80} and give the path.")
    return path


def _from_bytes(content: bytes, field: str) -> Image.Image:
    try:
        return Image.open(_Embedded(content))
    except (OSError, SyntaxError, Image.DecompressionBombError):
        raise InputError(f"Its {field} holds bytes that are no image that can be read.") from None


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
        file = getattr(source, "fp", None)
        if isinstance(file, _Embedded):
            # A copy is decoded, since the pixels of a whole data set may not fit in memory.
            yield Image.open(io.BytesIO(file.getvalue()))
        elif isinstance(source, Image.Image):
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
