"""A prompt as a cache records it: its messages as text, and its group."""

from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from caches import digest
from interp.cache.records import Message
from interp.encoding.prompts import Prompt
from interp.examples import Example, Turn


def group_of(prompt: Prompt, messages: list[Message] | None = None) -> str:
    """Without a group, examples with the same images, or else the same text, share one.

    `messages` are its `stored_messages`, if they are at hand.
    """
    if prompt.example.group is not None:
        return prompt.example.group
    if prompt.pictures:
        return pixels_hash(prompt)[:16]
    return text_group(messages or stored_messages(prompt))


def text_group(messages: list[Message]) -> str:
    return digest(messages)[:16]


def pixels_hash(prompt: Prompt) -> str:
    return digest(*(picture.digest for picture in prompt.pictures))


def stored_messages(prompt: Prompt, turns: Sequence[Turn] | None = None) -> list[Message]:
    """The conversation as text. An image leaves its file's name, and none of its path.

    `turns` are those of its example, if they are at hand.
    """
    example = prompt.example
    if example.token_ids is not None:
        return [Message(role="user", content=prompt.text)]
    return text_messages(turns or example.turns)


def with_prefill(messages: list[Message], example: Example) -> list[Message]:
    if not example.prefill:
        return messages
    return [*messages, Message(role="assistant", content=example.prefill)]


def text_messages(turns: Sequence[Turn]) -> list[Message]:
    messages: list[Message] = []
    for turn in turns:
        content = ""
        for part in turn["content"]:
            if part["type"] == "text":
                content += part["text"]
            elif isinstance(part["image"], Image.Image):
                content += "[image]\n"
            else:
                content += f"[image: {Path(part['image']).name}]\n"
        messages.append({"role": turn["role"], "content": content})
    return messages
