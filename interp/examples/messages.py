"""Chat messages in transformers', OpenAI's or ShareGPT's form, as turns of one form."""

import json
from collections.abc import Mapping
from typing import Literal, TypedDict, cast, final

from interp.errors import InputError
from interp.images import ImageSource, as_image_source
from interp.text import check_text

MAPPINGS = (dict, Mapping)
"""`isinstance` finds a dict several times faster by its own class than by `Mapping`."""
_ROLES = {
    "system": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "tool": "tool",
    "function": "tool",
    "observation": "tool",
}
"""Any other role goes to the chat template as it is."""
_TEXT_TYPES = ("text", "input_text", "output_text", None)
_IMAGE_TYPES = ("image", "image_url", "input_image", None)
_IMAGE_KEYS = ("image", "image_url", "path", "url")


# `final` lets a type checker tell the two kinds of part apart by `"text" in part`.
@final
class TextPart(TypedDict):
    type: Literal["text"]
    text: str


@final
class ImagePart(TypedDict):
    type: Literal["image"]
    image: ImageSource


ContentPart = TextPart | ImagePart


class Turn(TypedDict):
    """A checked message. Any other keys of the message stay, for the chat template."""

    role: str
    content: list[ContentPart]


def as_turns(messages: object) -> list[Turn]:
    """A new copy of the conversation, with every turn's content a list of parts."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError(
            f'Its messages must be a list of {{"role": ..., "content": ...}}, not {messages!r:.60}.'
        )
    return [_turn(message) for message in messages]


def is_message(value: object) -> bool:
    """By its keys alone."""
    return isinstance(value, MAPPINGS) and ("role" in value or {"from", "value"} <= value.keys())


def with_role_and_content(message: object) -> dict[str, object]:
    """A copy under transformers' names for keys and roles. Its content is not yet checked."""
    turn = dict(message) if isinstance(message, MAPPINGS) else {}
    if "role" not in turn and "from" in turn:
        turn["role"] = turn.pop("from")
    if "content" not in turn and "value" in turn:
        turn["content"] = turn.pop("value")
    role = turn.get("role")
    if not isinstance(role, str) or not role:
        raise InputError(
            f'Each of its messages needs a "role" and a "content", unlike {message!r:.80}.'
        )
    if role == "function_call":  # ShareGPT's form of a tool call
        return {**turn, "role": "assistant", "content": None, "tool_calls": turn.get("content")}
    turn["role"] = _ROLES.get(role.strip().lower(), role)
    return turn


def is_image_placeholder(part: object) -> bool:
    """Whether it stands for an image that is given beside the messages."""
    if not isinstance(part, MAPPINGS) or part.get("type") != "image":
        return False
    return all(part.get(key) is None for key in _IMAGE_KEYS)


def _turn(message: object) -> Turn:
    turn = with_role_and_content(message)
    # Tables fill these with nulls, and templates take the mere key for a call.
    calls = turn.pop("tool_calls", None)
    single_call = turn.pop("function_call", None)
    if calls or single_call:
        turn["tool_calls"] = _tool_calls(calls or single_call)
    content = turn.get("content")
    if isinstance(content, list | tuple):
        turn["content"] = [_content_part(part) for part in content]
    elif content is None and "tool_calls" in turn:
        turn["content"] = []
    else:
        turn["content"] = [_content_part(content)]
    return cast(Turn, turn)


def _content_part(part: object) -> ContentPart:
    if isinstance(part, str):
        check_text("messages", part)
        return {"type": "text", "text": part}
    if isinstance(part, MAPPINGS):
        kind = part.get("type")
        text = part.get("text")
        images = [part[key] for key in _IMAGE_KEYS if part.get(key) is not None]
        if kind in _TEXT_TYPES and isinstance(text, str) and not images:
            return _content_part(text)
        if kind in _IMAGE_TYPES and images and not text:
            return {"type": "image", "image": as_image_source(images[0], "image in messages")}
    raise InputError(
        "Content in its messages must be text, or an image as a path or PIL image, "
        f"not {part!r:.80}."
    )


def _tool_calls(calls: object) -> list[dict[str, object]]:
    calls = _from_json("tool_calls", calls)
    return [_tool_call(call) for call in (calls if isinstance(calls, list | tuple) else [calls])]


def _tool_call(call: object) -> dict[str, object]:
    """As chat templates take it: under "function", with its arguments as a dict."""
    if isinstance(call, MAPPINGS):
        whole = dict(call) if "function" in call else {"type": "function", "function": call}
        function = whole["function"]
        if isinstance(function, MAPPINGS) and isinstance(function.get("name"), str):
            arguments = _from_json("arguments", function.get("arguments") or {})
            if isinstance(arguments, MAPPINGS):
                return {**whole, "function": {**function, "arguments": arguments}}
    raise InputError(
        'Each of the tool_calls in its messages needs a "name", and "arguments" that are an '
        f"object, unlike {call!r:.80}."
    )


def _from_json(name: str, value: object) -> object:
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except ValueError as error:
        raise InputError(f"The {name} {value!r:.60} in its messages: not JSON ({error}).") from None
