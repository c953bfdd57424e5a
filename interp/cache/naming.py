"""What figures and reports call a cache."""

import tempfile
from pathlib import Path

from interp.cache.reading import Cache
from interp.display import data_phrase


def data_name(cache: Cache) -> str:
    """Its examples in a few words, such as "600 texts (cities.csv)"."""
    images = {image["key"] for record in cache.examples for image in record.images}
    return data_phrase(len(cache), len(images), cache.info.get("data", ()))


def model_and_data(cache: Cache) -> str:
    return f"{cache.model_name} on {data_name(cache)}"


def short_name(cache: Cache) -> str:
    return f"a cache of {cache.model_name}" if is_temporary(cache) else cache.folder.absolute().name


def is_temporary(cache: Cache) -> bool:
    """Whether it was made without `out`, and so goes when nothing uses it any more."""
    is_ours = cache.folder.name.startswith("interp-")
    return is_ours and cache.folder.parent == Path(tempfile.gettempdir())
