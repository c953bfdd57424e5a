"""Each example's answers, from arguments and labels."""

import ast
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from interp.errors import InputError, listed
from interp.examples import Example
from interp.inputs.cells import is_blank, loosely_parsed
from interp.text import Json, plain_name

Answer = str | int | Sequence[int]
"""Text, or token ids."""
Answers = str | Sequence[Answer]
"""The name of a label that holds each example's own, or a list in which "{name}" is a label."""
_MISSING = object()
_LABEL = re.compile(r"(?P<space> ?)\{(?P<name>\w[^{}\"':]*)\}")


def labels_in(answers: Answers) -> list[str]:
    """The names of the labels that they come from."""
    if isinstance(answers, str):
        return [answers]
    return [match["name"] for match in map(_named_label, answers) if match]


def answers_of(example: Example, answers: Answers) -> list[Answer]:
    if isinstance(answers, str):
        values = as_list(answers, label_as_typed(example, answers))
        return [_as_answer(answers, value) for value in values]
    return [_filled_in(example, answer) for answer in answers]


def _named_label(answer: Answer) -> re.Match[str] | None:
    return _LABEL.fullmatch(answer) if isinstance(answer, str) else None


def _filled_in(example: Example, answer: Answer) -> Answer:
    match = _named_label(answer)
    if match is None:
        return answer
    value = _as_answer(match["name"], label_as_typed(example, match["name"]))
    return match["space"] + value if isinstance(value, str) else value


def label_of(example: Example, name: str) -> Json:
    """A dot leads into a label, as in "choices.text"."""
    value = _find(example.labels, name)
    if value is _MISSING:
        raise InputError(
            f"It has no label {name!r} to take answers from. It has {listed(example.labels)}. "
            "Answers that are the same for all examples are given as a list."
        )
    if is_blank(value) or value == []:
        raise InputError(f"Its label {name!r} is empty. Fill it in, or leave the example out.")
    return value


def label_as_typed(example: Example, name: str) -> Json:
    value = label_of(example, name)
    typed = _find(example.labels_as_typed, name)
    return value if typed is _MISSING else typed


def _find(values: object, name: str) -> Any:
    values = loosely_parsed(values)
    items = dict(enumerate(values)) if isinstance(values, list) else values
    if not isinstance(items, Mapping):
        return _MISSING
    by_name = {plain_name(key): value for key, value in items.items()}
    if plain_name(name) in by_name:
        return items.get(name, by_name[plain_name(name)])
    outer, dot, inner = name.partition(".")
    return _find(by_name.get(plain_name(outer)), inner) if dot else _MISSING


def as_list(name: str, value: object) -> Sequence[object]:
    """A cell of a CSV file holds a list as JSON, or as pandas writes it."""
    value = loosely_parsed(value)
    if isinstance(value, list):
        return value
    if not (isinstance(value, str) and value.startswith(("['", '["'))):
        return [value]
    with suppress(ValueError, SyntaxError):
        items = ast.literal_eval(value)
        if repr(items) == value:  # NumPy writes no commas, and Python would join those texts
            return list(items)
    raise InputError(f'Its label {name!r} looks like a list. Write it as JSON: ["a", "b"].')


def _as_answer(name: str, value: object) -> Answer:
    """A number in a label is text. Only a list of numbers is token ids."""
    if isinstance(value, str | int | float) and not is_blank(value):
        return str(value)
    if isinstance(value, list) and value and all(type(id) is int for id in value):
        return value
    raise InputError(f"Its label {name!r} holds {value!r:.60}, which is not text or token ids.")
