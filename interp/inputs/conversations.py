"""Conversations that a row spreads over several columns: Alpaca, LLaVA, messages with images."""

import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence

from interp.errors import InputError
from interp.examples.messages import is_image_placeholder, with_role_and_content
from interp.inputs.cells import Cells, as_written, is_blank, parsed
from interp.inputs.fields import Fields
from interp.inputs.options import Options
from interp.text import plain_name

ALPACA_COLUMNS = ("instruction", "input", "output", "history")
_MARKER = "<image>"
_MARKER_AND_BREAKS = re.compile(rf"\n?{_MARKER}\n?")

_Message = dict[str, object]


def take_alpaca(others: Cells, options: Options) -> list[_Message] | None:
    """The turns of an Alpaca row, whose cells leave `others`. None for any other row."""
    columns = {plain_name(column): column for column in others}
    if "instruction" not in columns.keys() - options.as_labels:
        return None
    if "input" not in columns and "output" not in columns:
        return None
    taken = [name for name in ALPACA_COLUMNS if name in columns and name not in options.as_labels]
    cells = {name: as_written(others.pop(columns[name])) for name in taken}
    cells = {name: cell for name, cell in cells.items() if not is_blank(cell)}
    messages = _history(parsed("history", cells.pop("history", [])))
    for name, cell in cells.items():
        if not isinstance(cell, str | int | float):
            raise InputError(f"Its {name} must be text, not {cell!r:.60}.")
    asked = [str(cells[name]) for name in ("instruction", "input") if name in cells]
    if not asked:
        raise InputError("Its instruction and input are empty.")
    messages.append({"role": "user", "content": "\n\n".join(asked)})
    if "output" in cells:
        messages.append({"role": "assistant", "content": str(cells["output"])})
    return messages


def _history(pairs: object) -> list[_Message]:
    if not isinstance(pairs, list | tuple) or not all(map(_is_pair, pairs)):
        raise InputError(f"Its history must be a list of [question, answer], not {pairs!r:.60}.")
    return [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _is_pair(value: object) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2


def join_content(fields: Fields) -> None:
    """Bring `system`, `image` and `images` into the messages, where the row needs messages."""
    images = _take_images(fields)
    if "messages" not in fields:
        prompt = fields.get("prompt", "")
        has_marker = isinstance(prompt, str) and _MARKER in prompt
        if not images or (len(images) == 1 and not has_marker):
            if images:
                fields["image"] = images[0]
            return
        fields["messages"] = [{"role": "user", "content": fields.pop("prompt", [])}]
    messages = [with_role_and_content(message) for message in fields["messages"]]
    if "system" in fields:
        messages = _with_system(messages, fields.pop("system"))
    if images:
        if any(_MARKER in text for text in texts(messages)) and has_ranges(fields.get("spans", {})):
            raise InputError(
                f"Replacing {_MARKER} would move the characters that its spans count. Give the "
                "spans as phrases, or remove the marker, so that the images come first."
            )
        _place_images(messages, images)
    fields["messages"] = messages


def texts(messages: Sequence[object]) -> Iterator[str]:
    for message in messages:
        for part in _parts(with_role_and_content(message)):
            if (text := _text_of(part)) is not None:
                yield text


def has_ranges(spans: Mapping[str, object]) -> bool:
    """Whether any span counts characters, and so depends on the text staying as it is."""
    lists = [span for span in spans.values() if span is not None and not isinstance(span, str)]
    return any(
        part is not None and not isinstance(part, str)
        for span in lists
        for part in (span if isinstance(span, list | tuple) else [span])
    )


def _take_images(fields: Fields) -> list[object]:
    given = [fields.pop(name) for name in ("image", "images") if name in fields]
    lists = [list(value) if isinstance(value, list | tuple) else [value] for value in given]
    if len(lists) == 2 and all(lists):
        raise InputError("It has both image and images. Name one in --label-columns.")
    return [image for images in lists for image in images]


def _with_system(messages: list[_Message], system: object) -> list[_Message]:
    if not messages or messages[0]["role"] != "system":
        return [{"role": "system", "content": system}, *messages]
    if list(texts(messages[:1])) != [system]:
        raise InputError("It has a system column, and another system turn in its messages.")
    return messages


def _parts(message: _Message) -> list[object]:
    content = message.get("content")
    if content is None:
        return []
    return list(content) if isinstance(content, list | tuple) else [content]


def _text_of(part: object) -> str | None:
    text = part.get("text") if isinstance(part, Mapping) else part
    return text if isinstance(text, str) and not is_image_placeholder(part) else None


def _place_images(messages: list[_Message], images: list[object]) -> None:
    """At the markers and placeholders, or without any, at the start of the first user turn."""
    waiting = deque({"type": "image", "image": image} for image in images)
    contents = [[piece for part in _parts(m) for piece in _split(part)] for m in messages]
    n_places = sum(is_image_placeholder(part) for content in contents for part in content)
    users = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if n_places == 0 and users:
        messages[users[0]]["content"] = [*waiting, *contents[users[0]]]
        return
    if n_places != len(images):
        raise InputError(
            f"It has {len(images)} images, but its messages have places for {n_places}. "
            f"Put one {_MARKER} for each image."
        )
    for message, content in zip(messages, contents, strict=True):
        if content:
            placed = [waiting.popleft() if is_image_placeholder(p) else p for p in content]
            message["content"] = placed


def _split(part: object) -> Iterator[object]:
    """A text in pieces, with a placeholder for each marker. Templates lay out the line breaks."""
    text = _text_of(part)
    if text is None or _MARKER not in text:
        yield part
        return
    for index, piece in enumerate(_MARKER_AND_BREAKS.split(text)):
        if index:
            yield {"type": "image"}
        if piece:
            yield piece
