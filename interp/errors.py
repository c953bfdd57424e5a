"""The errors that users' input raises."""

from collections.abc import Iterable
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


class about:  # a class, since a generator's context costs more than most of the checks inside it
    """Put `subject` (a row, an example) in front of any InputError raised inside."""

    def __init__(self, subject: str) -> None:
        self._subject = subject

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        subject = self._subject
        if not isinstance(error, InputError):
            return
        if not str(error).startswith(subject) and f"({subject}):" not in str(error):
            raise InputError(f"{subject}: {error}") from error.__cause__


def listed(items: Iterable[object], limit: int = 12) -> str:
    """The first few items, for an error message."""
    shown = [repr(item) for item in islice(items, limit + 1)]
    return ", ".join(shown[:limit] + ["..."] * (len(shown) > limit)) or "none"


def first_line(error: BaseException) -> str:
    """What a library's long error comes down to."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
