"""Reading users' text files."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from interp.errors import InputError

Label: TypeAlias = str | int | float | bool
"""One class, or one measured value."""
Json: TypeAlias = "Label | Sequence[Json] | Mapping[str, Json] | None"


class Row(NamedTuple):
    """One line or item of a user's input."""

    origin: str
    """Where it stands, for error messages."""
    content: Any
    """Whatever the user put there, not yet checked."""


def plain_name(name: object) -> str:
    """A column's name without what people vary: letter case and spaces."""
    return re.sub(r"\s+", "_", str(name).strip().lower())


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8. Save it as UTF-8 ('CSV UTF-8' in Excel).") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def read_json_lines(path: Path) -> Iterator[Row]:
    """The value on each line that has one."""
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        origin = f"{path.name} line {number}"
        try:
            content = json.loads(line)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{origin} is not JSON ({error.msg}, column {error.colno}). "
                "Each line holds one whole object."
            ) from None
        yield Row(origin, content)
