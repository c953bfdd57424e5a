"""Reading a cache: its records, labels and pooled rows. No model is needed."""

from caches import CacheError

__all__ = ["CacheError"]
