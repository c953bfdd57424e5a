"""Each example's answers, and which of them are right, from arguments and labels."""

import ast
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from string import ascii_lowercase

from interp.errors import InputError, about, listed
from interp.examples import Example
from interp.inputs.cells import is_blank, loosely_parsed
from interp.text import Json, plain_name

Answer = str | int | Sequence[int]
"""Text, or token ids."""
Answers = str | Sequence[Answer]
"""The name of a label that holds each example's own, or a list in which "{name}" is a label."""
_LABEL = re.compile(r"(?P<space> ?)\{(?P<name>\w[^{}\"':]*)\}")


def labels_in(answers: Answers) -> list[str]:
    """The names of the labels that they come from."""
    if isinstance(answers, str):
        return [answers]
    return [match["name"] for match in map(_named_label, answers) if match]


def answers_of(example: Example, answers: Answers) -> list[Answer]:
    if isinstance(answers, str):
        values = _as_list(answers, _label(example, answers))
        return [_as_answer(answers, value) for value in values]
    return [_filled_in(example, answer) for answer in answers]


def _named_label(answer: Answer) -> re.Match[str] | None:
    return _LABEL.fullmatch(answer) if isinstance(answer, str) else None


def _filled_in(example: Example, answer: Answer) -> Answer:
    match = _named_label(answer)
    if match is None:
        return answer
    value = _as_answer(match["name"], _label(example, match["name"]))
    return match["space"] + value if isinstance(value, str) else value


def _label(example: Example, name: str) -> Json:
    labels = example.labels
    matches = [name] if name in labels else [k for k in labels if plain_name(k) == plain_name(name)]
    if len(matches) != 1:
        raise InputError(
            f"It has no label {name!r} to take answers from. It has {listed(labels)}. Answers that "
            "are the same for all examples are given as a list."
        )
    value = labels[matches[0]]
    if is_blank(value) or value == []:
        raise InputError(f"Its label {name!r} is empty. Fill it in, or leave the example out.")
    return value


def _as_list(name: str, value: object) -> Sequence[object]:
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


@dataclass(frozen=True)
class RightAnswers:
    places: list[set[int]]
    """For each example, the places of the right ones among its answers."""
    reading: str
    """What the label was taken to hold."""


def _by_text(value: object, answers: Sequence[Answer]) -> set[int]:
    exact = {place for place, answer in enumerate(answers) if answer == str(value)}
    return exact or {n for n, answer in enumerate(answers) if _loosely(answer) == _loosely(value)}


def _by_number(value: object, answers: Sequence[Answer]) -> set[int]:
    return {value} if type(value) is int and 0 <= value < len(answers) else set()


def _by_letter(value: object, answers: Sequence[Answer]) -> set[int]:
    letters = ascii_lowercase[: len(answers)]
    return {place for place, letter in enumerate(letters) if letter == _loosely(value)}


def _loosely(value: object) -> str:
    return str(value).strip().casefold()


_READINGS: dict[str, Callable[[object, Sequence[Answer]], set[int]]] = {
    "the right answer's text": _by_text,
    "the right answer's number, from 0": _by_number,
    "the right answer's letter, from A": _by_letter,
}


def right_answers(
    examples: Sequence[Example], answers: Sequence[Sequence[Answer]], name: str
) -> RightAnswers:
    """The label holds texts, numbers or letters: whichever reading fits every example."""
    values = []
    for example in examples:
        with about(example.title):
            values.append(_as_list(name, _label(example, name)))
    readings = [
        RightAnswers([_places(find, *pair) for pair in zip(values, answers, strict=True)], reading)
        for reading, find in _READINGS.items()
    ]
    fitting = [reading for reading in readings if all(reading.places)]
    if not fitting:
        nearest = max(readings, key=lambda reading: sum(map(bool, reading.places)))
        index = nearest.places.index(set())
        raise InputError(
            f"{examples[index].title}: Its label {name!r} is {listed(values[index])}, which is not "
            f"{nearest.reading}. Its answers are {listed(answers[index])}."
        )
    if rival := next((other for other in fitting if other.places != fitting[0].places), None):
        raise InputError(
            f"The label {name!r} could be {fitting[0].reading} or {rival.reading}. "
            "Write it in a form that only one of those fits, such as letters for numeric answers."
        )
    return fitting[0]


def _places(
    find: Callable[[object, Sequence[Answer]], set[int]],
    values: Sequence[object],
    answers: Sequence[Answer],
) -> set[int]:
    """An answer that is repeated is right wherever it stands. Empty if a value is not found."""
    found = [find(value, answers) for value in values]
    right = [answers[place] for places in found for place in places] if all(found) else []
    return {place for place, answer in enumerate(answers) if answer in right}
