"""The images of a run: each decoded once where memory allows, and known by its pixels."""

import os
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

import torch
from PIL import Image

from caches import digest
from interp.errors import InputError
from interp.images import ImageSource, open_image

DECODED_BYTES = 512 * 2**20
"""Files stay decoded until they take this much. Later ones are decoded again when needed."""
_MAX_THREADS = 8


@dataclass(frozen=True, eq=False)
class Picture:
    source: ImageSource
    digest: str
    size: tuple[int, int]
    decoded: Image.Image | None = field(repr=False)

    def open(self) -> Image.Image:
        """Upright and in RGB. It may be shared, so it must not be changed."""
        if self.decoded is not None:
            return self.decoded
        image = open_image(self.source)
        if _pixel_digest(image) != self.digest:
            raise InputError(f"The image {self.source} changed during the run. Run again.")
        return image


class Pictures:
    def __init__(self) -> None:
        self._by_source: dict[int | str, Picture] = {}
        self._n_decoded_bytes = 0
        self._lock = threading.Lock()

    def get(self, source: ImageSource) -> Picture:
        name = _source_name(source)
        if name not in self._by_source:
            image = open_image(source)
            is_file = not isinstance(source, Image.Image)
            kept = image if is_file and self._reserve(image) else None
            self._by_source[name] = Picture(source, _pixel_digest(image), image.size, kept)
        return self._by_source[name]

    def decode_all(self, sources: Iterable[ImageSource]) -> None:
        """Decode images side by side. One that fails is reported later, with its example."""

        def attempt(source: ImageSource) -> None:
            with suppress(InputError):
                self.get(source)

        distinct = {_source_name(source): source for source in sources}
        with ThreadPoolExecutor(min(torch.get_num_threads(), _MAX_THREADS)) as threads:
            list(threads.map(attempt, distinct.values()))

    def _reserve(self, image: Image.Image) -> bool:
        n_bytes = 4 * image.width * image.height  # Pillow pads RGB to four bytes
        with self._lock:
            fits = self._n_decoded_bytes + n_bytes <= DECODED_BYTES
            if fits:
                self._n_decoded_bytes += n_bytes
        return fits


def _source_name(source: ImageSource) -> int | str:
    return id(source) if isinstance(source, Image.Image) else os.fspath(source)


def _pixel_digest(image: Image.Image) -> str:
    return digest(image.size, image.tobytes())
