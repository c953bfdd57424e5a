"""Which answers are right, from a label in any of the forms that data sets give it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from string import ascii_lowercase

from interp.errors import InputError, about, listed
from interp.examples import Example
from interp.inference.choices import Answer, as_list, label_as_typed, label_of

_TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_Find = Callable[[object, Sequence[Answer]], set[int]]
"""From one value of the label: the places of the answers that it names."""


@dataclass(frozen=True)
class RightAnswers:
    places: list[set[int]]
    """For each example, the places of the right ones among its answers."""
    reading: str
    """What the label was taken to hold."""


def right_answers(
    examples: Sequence[Example], answers: Sequence[Sequence[Answer]], name: str
) -> RightAnswers:
    """By whichever reading fits every example. If several do, they must agree."""
    values = []
    typed = []
    for example in examples:
        with about(example.title):
            values.append(as_list(name, label_of(example, name)))
            typed.append(as_list(name, label_as_typed(example, name)))
    if all(map(_is_mask, values, answers)):
        places = [{place for place, is_right in enumerate(mask) if is_right} for mask in values]
        return RightAnswers(places, "a 1 for each right answer and a 0 for each wrong one")

    def read(reading: str, find: _Find) -> RightAnswers:
        pairs = zip(typed, answers, strict=True)
        return RightAnswers([_places(find, *pair) for pair in pairs], reading)

    as_text = read("the right answer's text", _by_text)
    if all(as_text.places) and all(isinstance(v, str) for value in values for v in value):
        return as_text
    from_0 = read("the right answer's number from 0", _by_number(0))
    readings = [
        as_text,
        from_0 if all(from_0.places) else read("the right answer's number from 1", _by_number(1)),
        read("the right answer's letter", _by_letter),
        read("true for yes and false for no", _by_truth),
    ]
    fitting = [reading for reading in readings if all(reading.places)]
    if not fitting:
        nearest = max([from_0, *readings], key=lambda reading: sum(map(bool, reading.places)))
        index = nearest.places.index(set())
        raise InputError(
            f"{examples[index].title}: Its label {name!r} is {listed(typed[index])}, which names "
            f"none of its answers {listed(answers[index])}. In all examples alike, give the right "
            "one's text, number or letter."
        )
    if rival := next((other for other in fitting if other.places != fitting[0].places), None):
        raise InputError(
            f"The label {name!r} could be {fitting[0].reading} or {rival.reading}. Give the right "
            "answer's letter, or order the answers so that both readings agree."
        )
    return fitting[0]


def _is_mask(values: Sequence[object], answers: Sequence[Answer]) -> bool:
    are_flags = all(isinstance(value, int) and value in (0, 1) for value in values)
    return are_flags and any(values) and len(values) == len(answers) > 1


def _by_text(value: object, answers: Sequence[Answer]) -> set[int]:
    exact = {place for place, answer in enumerate(answers) if answer == str(value)}
    return exact or {n for n, answer in enumerate(answers) if _loosely(answer) == _loosely(value)}


def _by_number(first: int) -> _Find:
    return lambda value, answers: {
        n for n in range(len(answers)) if str(first + n) == _loosely(value)
    }


def _by_letter(value: object, answers: Sequence[Answer]) -> set[int]:
    letters = ascii_lowercase[: len(answers)]
    return {place for place, letter in enumerate(letters) if letter == _loosely(value)}


def _by_truth(value: object, answers: Sequence[Answer]) -> set[int]:
    truths = [_TRUTHS.get(_loosely(answer)) for answer in answers]
    truth = _TRUTHS.get(_loosely(value))
    return {place for place, said in enumerate(truths) if said == truth and truth is not None}


def _loosely(value: object) -> str:
    return str(value).strip().casefold()


def _places(find: _Find, values: Sequence[object], answers: Sequence[Answer]) -> set[int]:
    """An answer that is repeated is right wherever it stands. Empty if a value is not found."""
    found = [find(value, answers) for value in values]
    right = [answers[place] for places in found for place in places] if all(found) else []
    return {place for place, answer in enumerate(answers) if answer in right}
