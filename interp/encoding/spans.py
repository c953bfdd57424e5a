"""Finding a span, or the assistant's words, in the text that a template has made."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from interp.encoding.conversations import (
    Characters,
    Conversation,
    Segment,
    find_marks,
    without_marks,
)
from interp.encoding.rendering import chat_template, render
from interp.errors import InputError, listed
from interp.examples import Example
from interp.models.model import Model


class _Passage(NamedTuple):
    """Some characters of one of a conversation's texts."""

    text: int
    characters: Characters

    def overlaps(self, segment: Segment) -> bool:
        start, stop = segment.characters
        overlap = start < self.characters.stop and self.characters.start < stop
        return segment.text == self.text and overlap


def locate(model: Model, example: Example, name: str, text: str) -> list[Characters | None]:
    """Where each part of a span lies in the rendered `text`. A part that is None stays None.

    The conversation is rendered again with marks around its texts. They show where the template
    puts each one, even a text that the template's own words repeat.
    """
    conversation = Conversation.of(example, chat_template(model))
    segments = conversation.segments
    passages = _passages(example, name, conversation)
    needed = [n for n, s in enumerate(segments) if any(p and p.overlaps(s) for p in passages)]
    marked_text = render(model, example, conversation.marked(needed))
    arrived = find_marks(marked_text)
    if not all(number in arrived for number in needed):
        raise InputError(
            f"The chat template cuts the text of {name!r}, as many do with the reasoning of a "
            "finished turn. Give that turn as prefill, with thinking on."
        )
    is_verbatim = all(
        [place.content for place in arrived[number]] == [conversation.content(segments[number])]
        for number in needed
    )
    if not is_verbatim or without_marks(marked_text) != text:
        raise InputError(f"The chat template rewrites the text of {name!r}, so it cannot be found.")

    def in_rendered_text(passage: _Passage) -> Characters:
        touched = [number for number in needed if passage.overlaps(segments[number])]
        if not touched:
            raise InputError(f"A part of {name!r} is only space or a tag, which templates rewrite.")
        first = segments[touched[0]].characters
        last = segments[touched[-1]].characters
        start = max(passage.characters.start, first.start) - first.start
        stop = min(passage.characters.stop, last.stop) - last.start
        return Characters(
            arrived[touched[0]][0].start + start, arrived[touched[-1]][0].start + stop
        )

    return [in_rendered_text(passage) if passage else None for passage in passages]


def _passages(example: Example, name: str, conversation: Conversation) -> list[_Passage | None]:
    if name in example.spans:
        return [_passage(part, conversation) for part in _span_parts(example.spans[name])]
    if name not in ("response", "assistant"):
        raise InputError(
            f"It has no span {name!r}. Tokens are 'image', 'last', 'all', 'response', "
            f"'assistant', or one of its spans: {listed(example.spans)}."
        )
    last_turn = len(conversation.turns) if conversation.prefill else len(conversation.turns) - 1
    spoken: list[_Passage | None] = [
        _Passage(segment.text, segment.characters)
        for segment in conversation.segments
        if conversation.texts[segment.text].role == "assistant"
        and (name == "assistant" or conversation.texts[segment.text].turn == last_turn)
        and not segment.is_reasoning
    ]
    if not spoken and not example.reply:
        raise InputError(
            "It has no response. End its messages with an assistant turn that has text besides "
            "any thinking and tool calls, or pass it through interp.generate first."
        )
    return spoken


def _span_parts(span: object) -> list[object]:
    if not isinstance(span, list | tuple):
        return [span]
    is_one_range = bool(span) and isinstance(span[0], int)
    return [span] if is_one_range else list(span)


def _passage(part: object, conversation: Conversation) -> _Passage | None:
    if part is None:
        return None
    texts = [text.content for text in conversation.texts]
    if isinstance(part, str):
        return _only_occurrence(part, texts)
    before_prefill = texts[:-1] if conversation.prefill else texts
    n_characters = len(before_prefill[-1]) if before_prefill else 0
    if isinstance(part, list | tuple) and [type(end) for end in part] == [int, int]:
        start, stop = part
        if 0 <= start < stop <= n_characters:
            return _Passage(len(before_prefill) - 1, Characters(start, stop))
    raise InputError(f"The span {part!r} is no (start, end) in its {n_characters} characters.")


def _only_occurrence(phrase: str, texts: Sequence[str]) -> _Passage:
    overlapping_too = re.compile(f"(?={re.escape(phrase)})")
    occurrences = [
        _Passage(index, Characters(match.start(), match.start() + len(phrase)))
        for index, text in enumerate(texts)
        for match in overlapping_too.finditer(text)
    ]
    if len(occurrences) != 1:
        raise InputError(
            f"The span {phrase!r} occurs {len(occurrences)} times in its text. Give a phrase that "
            "occurs once, or (start, end) in characters."
        )
    return occurrences[0]
