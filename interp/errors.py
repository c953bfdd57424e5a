"""The errors that users' input raises."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice

OUT_OF_MEMORY = (
    "The model ran out of memory on a single example. Use the dtype bfloat16 (--dtype bfloat16), "
    "max_image_tokens or fewer layers, or spread the model with the device map auto."
)


class InputError(ValueError):
    """Something the user gave cannot be used. The message says what, and what to do."""


class LoadError(InputError):
    """A model cannot be found or read."""

    def __init__(self, message: str, model: str = "") -> None:
        super().__init__(message)
        self.model = model


@contextmanager
def about(subject: str) -> Iterator[None]:
    """Put `subject` (a row, an example) in front of any InputError raised inside."""
    try:
        yield
    except InputError as error:
        if str(error).startswith(subject) or f"({subject}):" in str(error):
            raise
        raise InputError(f"{subject}: {error}") from error.__cause__


def listed(items: Iterable[object], limit: int = 12) -> str:
    """The first few items, for an error message."""
    shown = [repr(item) for item in islice(items, limit + 1)]
    return ", ".join(shown[:limit] + ["..."] * (len(shown) > limit)) or "none"


def first_line(error: BaseException) -> str:
    """What a library's long error comes down to."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
