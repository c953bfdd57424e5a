"""An example's conversation, and marks that show where a chat template puts each part of it."""

import copy
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from interp.errors import InputError
from interp.examples import Example
from interp.examples.messages import TextPart, Turn

# Noncharacters, which Unicode reserves for exactly this kind of internal use.
_MARKED = re.compile("\ufdd0(\\d+)\ufdd1(.*?)\ufdd2", re.DOTALL)
_MARK = re.compile("\ufdd0\\d+\ufdd1|\ufdd2")
_THINK_TAG = re.compile("(</?think>)")


class Characters(NamedTuple):
    start: int
    stop: int


class Text(NamedTuple):
    content: str
    turn: int
    """A prefill counts as a turn after the last."""
    role: str


class Segment(NamedTuple):
    """A stretch of a text that templates leave alone. They trim texts, and lay out thinking."""

    text: int
    characters: Characters
    is_reasoning: bool


class Arrived(NamedTuple):
    """A segment as it stands in the rendered text."""

    start: int
    content: str


@dataclass
class Conversation:
    turns: list[Turn]
    prefill: str | None
    tools: Sequence[Mapping[str, object]] | None
    model_thinks: bool
    """If so, its template may open the thinking, and a turn has only the closing tag."""

    @classmethod
    def of(cls, example: Example, template: str) -> "Conversation":
        turns = example.turns
        if example.prefill and turns[-1]["role"] == "assistant":
            raise InputError(
                "It has a prefill, but its last turn is the assistant's already. Keep one of them."
            )
        return cls(turns, example.prefill or None, example.tools or None, "think>" in template)

    @cached_property
    def texts(self) -> list[Text]:
        texts = [
            Text(part["text"], number, turn["role"])
            for number, turn in enumerate(self.turns)
            for part in turn["content"]
            if part["type"] == "text"
        ]
        return [*texts, Text(self.prefill, len(self.turns), "assistant")] if self.prefill else texts

    @cached_property
    def segments(self) -> list[Segment]:
        return [
            segment
            for index, text in enumerate(self.texts)
            for segment in _segments(index, text, self.model_thinks)
        ]

    def content(self, segment: Segment) -> str:
        return self.texts[segment.text].content[slice(*segment.characters)]

    def marked(self, numbers: Collection[int]) -> "Conversation":
        """A copy in which the segments with these numbers stand between marks."""
        contents = [text.content for text in self.texts]
        for number in sorted(numbers, reverse=True):
            index, (start, stop), _ = self.segments[number]
            whole = contents[index]
            contents[index] = whole[:start] + mark(number, whole[start:stop]) + whole[stop:]
        remaining = iter(contents)
        turns = [copy.copy(turn) for turn in self.turns]
        for turn in turns:
            turn["content"] = [
                TextPart(type="text", text=next(remaining)) if part["type"] == "text" else part
                for part in turn["content"]
            ]
        return replace(self, turns=turns, prefill=next(remaining, None))


def mark(number: int, content: str) -> str:
    return f"\ufdd0{number}\ufdd1{content}\ufdd2"


def find_marks(marked_text: str) -> dict[int, list[Arrived]]:
    """Each place where a marked segment stands, counted as if there were no marks."""
    places: dict[int, list[Arrived]] = {}
    n_mark_characters = 0
    for match in _MARKED.finditer(marked_text):
        start = match.start() - n_mark_characters
        places.setdefault(int(match[1]), []).append(Arrived(start, match[2]))
        n_mark_characters += len(match[0]) - len(match[2])
    return places


def without_marks(marked_text: str) -> str:
    return _MARK.sub("", marked_text)


def _segments(index: int, text: Text, model_thinks: bool) -> Iterator[Segment]:
    opens = text.content.lstrip().startswith("<think>")
    has_tags = text.role == "assistant" and (opens or (model_thinks and "think>" in text.content))
    end_of_reasoning = text.content.rfind("</think>") if has_tags else -1
    if has_tags and opens and end_of_reasoning < 0:
        end_of_reasoning = len(text.content)  # it was cut off
    offset = 0
    for piece in _THINK_TAG.split(text.content) if has_tags else [text.content]:
        core = piece.strip()
        if core and not (has_tags and _THINK_TAG.fullmatch(piece)):
            start = offset + piece.index(core)
            yield Segment(index, Characters(start, start + len(core)), start < end_of_reasoning)
        offset += len(piece)
