"""Reading users' text files."""

import json
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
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
    return "_".join(str(name).lower().split())


def spellings_of(name: str, known: Collection[str]) -> list[str]:
    """The name itself if it is known, and else those that differ from it only as people vary."""
    return [name] if name in known else [k for k in known if plain_name(k) == plain_name(name)]


def check_text(field: str, text: str) -> None:
    """Refuse a lone surrogate, which JSON can hold but no tokenizer or file takes."""
    if text.isascii():
        return
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"There is half a character in its {field}, {text[error.start]!a} at position "
            f"{error.start}, as when an emoji is cut in two. Remove it."
        ) from None


def is_file(name: str | os.PathLike[str]) -> bool:
    """False too for text that is too long to be a path, where `Path.is_file` raises."""
    return os.path.isfile(name)  # noqa: PTH113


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
