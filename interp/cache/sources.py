"""Examples of different caches that come from one source, such as a sentence in two templates."""

import re
from collections.abc import Sequence

from interp.cache.raw_features import text_of
from interp.cache.reading import Cache

_MIN_TEXTS = 3
"""In fewer, what they have in common need not be a template."""
Source = tuple[str, ...]


def sources(caches: Sequence[Cache]) -> list[dict[str, Source]]:
    """For each cache, by id: an example's images, or else its words without any template's.

    A template's words are those that every text of some cache has.
    """
    words = [
        {
            record.id: re.findall(r"\w+|[^\w\s]", text_of(record).lower())
            for record in cache.examples
        }
        for cache in caches
    ]
    of_templates: set[str] = set()
    for by_id in words:
        texts = set(map(frozenset, by_id.values()))
        if len(texts) >= _MIN_TEXTS:
            of_templates |= frozenset.intersection(*texts)
    return [
        {
            record.id: tuple(image["key"] for image in record.images)
            or tuple(word for word in by_id[record.id] if word not in of_templates)
            or tuple(by_id[record.id])
            for record in cache.examples
        }
        for cache, by_id in zip(caches, words, strict=True)
    ]
