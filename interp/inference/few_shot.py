"""Prompts that begin with solved examples."""

import random
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from interp.arguments import COUNT, INPUTS, SWITCH, TEXT, checked
from interp.capturing.groups import text_group, text_messages
from interp.errors import InputError, about
from interp.examples import Example, Part
from interp.inference.choices import answers_of
from interp.inputs import Inputs, read_examples


class _Shot(NamedTuple):
    example: Example
    answer: str


@checked(
    answer=TEXT.called("a label's name"),
    n_shots=COUNT,
    shots=INPUTS,
    shuffled=SWITCH,
    separator=TEXT,
)
def few_shot(
    examples: Inputs,
    answer: str,
    *,
    n_shots: int = 10,
    shots: Inputs | None = None,
    shuffled: bool = False,
    separator: str = "\n\n",
    seed: int = 0,
) -> list[Example]:
    """Each example after `n_shots` random others, which are answered with their label `answer`.

    Those are drawn from `shots`, by default the examples themselves, and never have its own group
    or prompt. If `shuffled`, each of the same shots gets the answer of a random other example.
    That hides the task, though with few classes many of those are right by chance. With
    `chat=False` the shots are joined by `separator`, and otherwise they are earlier turns.
    An example keeps its id, labels, spans and group.
    """
    given = read_examples(examples, label_columns=[answer])
    candidates = given if shots is None else read_examples(shots, label_columns=[answer])
    pool = [_shot(example, answer) for example in candidates]
    prompted = []
    for example in given:
        rng = random.Random(f"{seed} {example.id}")
        with about(example.title):
            _check_plain(example)
            chosen = _draw(pool, example, n_shots, rng)
        if shuffled:
            chosen = [_with_another_answer(shot, pool, example, rng) for shot in chosen]
        group = example.group or text_group(text_messages(example.turns))
        with_shots = (
            _as_turns(example, chosen) if example.chat else _as_text(example, chosen, separator)
        )
        prompted.append(replace(with_shots, group=group))
    return prompted


def _check_plain(example: Example) -> None:
    if example.prompt is None or example.image is not None or example.token_labels:
        raise InputError(
            "few_shot takes a prompt of text, with no messages, image or token_labels."
        )


def _shot(example: Example, label: str) -> _Shot:
    with about(example.title):
        _check_plain(example)
        answer, *others = answers_of(example, label)
        if others or not isinstance(answer, str):
            raise InputError(f"Its label {label!r} must be one answer, as text.")
    return _Shot(example, answer)


def _draw(pool: Sequence[_Shot], example: Example, n_shots: int, rng: random.Random) -> list[_Shot]:
    def is_other(shot: _Shot) -> bool:
        same_group = example.group is not None and shot.example.group == example.group
        return not same_group and shot.example.prompt != example.prompt

    # A small sample nearly always has enough, and then the time does not grow with the pool.
    for n_drawn in (min(2 * n_shots, len(pool)), len(pool)):
        others = [*filter(is_other, rng.sample(pool, n_drawn))]
        if len(others) >= n_shots:
            return others[:n_shots]
    raise InputError(f"It needs {n_shots} other examples to draw on, but has only {len(others)}.")


def _with_another_answer(
    shot: _Shot, pool: Sequence[_Shot], example: Example, rng: random.Random
) -> _Shot:
    donor = next(other for other in _draw(pool, example, 2, rng) if other is not shot)
    return _Shot(shot.example, donor.answer)


def _followed_by(text: str, answer: str) -> str:
    needs_space = text and not text[-1].isspace() and not answer[0].isspace()
    return f"{text} {answer}" if needs_space else text + answer


def _as_text(example: Example, shots: Sequence[_Shot], separator: str) -> Example:
    before = "".join(
        _followed_by(f"{shot.example.prompt}{shot.example.prefill or ''}", shot.answer) + separator
        for shot in shots
    )
    return replace(example, prompt=f"{before}{example.prompt}", spans=_spans(example, len(before)))


def _as_turns(example: Example, shots: Sequence[_Shot]) -> Example:
    *system, question = example.turns
    turns: list[dict[str, object]] = []
    for shot in shots:
        turns.append({"role": "user", "content": shot.example.prompt})
        answer = _followed_by(shot.example.prefill or "", shot.answer)
        turns.append({"role": "assistant", "content": answer})
    messages = [*system, *turns, question]
    return replace(example, prompt=None, system=None, messages=messages, spans=_spans(example, 0))


def _spans(example: Example, shift: int) -> dict[str, Part | list[Part]]:
    """In characters, since a phrase of the prompt may occur in the shots too."""
    prompt = str(example.prompt)

    def moved(part: Part) -> Part:
        if isinstance(part, str) and prompt.count(part) == 1:
            part = (prompt.index(part), prompt.index(part) + len(part))
        return (part[0] + shift, part[1] + shift) if isinstance(part, tuple) else part

    return {
        name: [*map(moved, span)] if isinstance(span, list) else moved(span)  # type: ignore[arg-type]
        for name, span in example.spans.items()
    }
