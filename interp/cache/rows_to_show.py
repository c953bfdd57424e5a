"""Which rows stand for a cache when no label decides it."""

from interp.cache.reading import Cache
from interp.errors import InputError


def default_pool(cache: Cache, pool: str | None) -> str | None:
    """Regions if the cache has them, and else, or with "tokens", its stored rows."""
    if pool is None and cache.has_region_vectors:
        return "regions"
    return None if pool == "tokens" else pool


def with_rows_for(cache: Cache, pool: str | None) -> Cache:
    if pool == "regions":
        cache = cache.select(lambda record: bool(record.regions))
    if not len(cache):
        raise InputError(f"The cache has no examples with rows for the pool {pool!r}.")
    return cache
