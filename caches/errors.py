"""The error that the store raises, and its commonest messages."""

from pathlib import Path


class CacheError(ValueError):
    """A cache is missing, unfinished, damaged, busy, or made with other settings."""


def damaged(path: Path, finding: str) -> CacheError:
    return CacheError(
        f"{path} {finding}. Restore it from a copy, or run the capture again with overwrite, "
        "which recomputes only what is damaged."
    )


def missing(path: Path) -> CacheError:
    return CacheError(
        f"{path} is missing. If the cache was overwritten after you opened it, open it again. "
        "Otherwise run the capture again, which recomputes only what is missing."
    )


def unwritable(folder: Path, error: Exception) -> CacheError:
    return CacheError(
        f"Could not write to {folder}: {error}. Nothing that was finished is lost: "
        "put that right and run again to resume, or choose another folder."
    )
