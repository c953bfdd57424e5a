"""An example as the text that the model reads, with its spans located in that text."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from jinja2 import TemplateError

from caches import digest
from interp.encoding.prompts import Prompt
from interp.errors import InputError, first_line, listed
from interp.examples import Example, Turn
from interp.models.model import Model
from interp.rows.spec import Rendering

# Noncharacters, which Unicode reserves for exactly this kind of internal use.
_OPEN = "\ufdd0"
_CLOSE = "\ufdd1"


class Characters(NamedTuple):
    start: int
    stop: int


@dataclass(frozen=True)
class _Passage:
    """Some characters of one of a conversation's texts."""

    text: int
    characters: Characters


def chat_template(model: Model) -> str:
    """Empty if the model has none."""
    return str(model.processor.chat_template or model.tokenizer.chat_template or "")


def uses_template(model: Model, example: Example) -> bool:
    return example.chat and bool(chat_template(model))


def can_think(model: Model) -> bool:
    return "enable_thinking" in chat_template(model)


def rendering_of(model: Model, prompt: Prompt) -> Rendering:
    chat = uses_template(model, prompt.example)
    return Rendering(
        chat=chat,
        thinking=chat and prompt.example.thinking and can_think(model),
        bos=bool(prompt.ids[0] == model.bos_token_id),
        template=_template_hash(chat_template(model)) if chat else None,
    )


@lru_cache(8)
def _template_hash(template: str) -> str:
    return digest(template)


def render(model: Model, example: Example, turns: list[Turn] | None = None) -> str:
    """The conversation as one string, with one placeholder for each image."""
    turns = turns or example.turns
    if not uses_template(model, example):
        marker = getattr(model.processor, "image_token", "")
        return "\n\n".join(_flat_text(turn, marker) for turn in turns)
    # Templates of text models take each turn's content as one string.
    messages = turns if model.sees else [{**turn, "content": _flat_text(turn)} for turn in turns]
    templater = model.processor if model.processor.chat_template else model.tokenizer
    options = {"enable_thinking": example.thinking} if can_think(model) else {}
    try:
        text: str = templater.apply_chat_template(
            messages,
            tokenize=False,
            add_generation_prompt=turns[-1]["role"] != "assistant",
            **options,
        )
    except TemplateError as error:
        raise InputError(f"The model's chat template refuses it: {first_line(error)}.") from None
    return text


def _flat_text(turn: Turn, image_marker: str = "") -> str:
    return "".join(
        part["text"] if part["type"] == "text" else image_marker for part in turn["content"]
    )


def locate(model: Model, example: Example, name: str, text: str) -> list[Characters | None]:
    """Where each part of a span, or the assistant's last turn, lies in the rendered `text`.

    The conversation is rendered again with marks around its texts. They show where the template
    puts each one, even a text that the template's own words repeat.
    """
    turns = example.turns
    parts = [part for turn in turns for part in turn["content"] if part["type"] == "text"]
    texts = [part["text"] for part in parts]
    passages = _passages(example, name, texts)
    needed = sorted({passage.text for passage in passages if passage})
    cores = {index: _core(texts[index], after_thinking=can_think(model)) for index in needed}
    for index, (start, stop) in cores.items():
        whole = texts[index]
        parts[index]["text"] = whole[:start] + _OPEN + whole[start:stop] + _CLOSE + whole[stop:]
    marked = render(model, example, turns)
    # Each earlier pair of marks has moved this one on by two characters.
    starts = [mark.start() - 2 * n for n, mark in enumerate(re.finditer(_OPEN, marked))]
    if len(starts) != len(needed) or marked.replace(_OPEN, "").replace(_CLOSE, "") != text:
        raise InputError(f"The chat template rewrites the text of {name!r}, so it cannot be found.")

    def in_rendered_text(passage: _Passage) -> Characters:
        core = cores[passage.text]
        shift = starts[needed.index(passage.text)] - core.start
        start = max(passage.characters.start, core.start)
        stop = min(passage.characters.stop, core.stop)
        return Characters(start + shift, stop + shift)

    return [in_rendered_text(passage) if passage else None for passage in passages]


def _core(text: str, *, after_thinking: bool) -> Characters:
    """The part of a text that templates leave alone: they trim it, and lay out thinking anew."""
    kept = (text.rpartition("</think>")[2] if after_thinking else text).strip()
    start = text.rindex(kept)
    return Characters(start, start + len(kept))


def _passages(example: Example, name: str, texts: Sequence[str]) -> list[_Passage | None]:
    if name == "response":
        last = example.turns[-1]
        if last["role"] != "assistant":
            raise InputError(
                "It has no response. End its messages with an assistant turn, or pass it "
                "through interp.generate first."
            )
        n_texts = sum(part["type"] == "text" for part in last["content"])
        indices = range(len(texts) - n_texts, len(texts))
        return [_Passage(index, Characters(0, len(texts[index]))) for index in indices]
    if name not in example.spans:
        raise InputError(
            f"It has no span {name!r}. Tokens are 'image', 'last', 'all', 'response', or one of "
            f"its spans: {listed(example.spans)}."
        )
    return [_passage(part, texts) for part in _span_parts(example.spans[name])]


def _span_parts(span: object) -> list[object]:
    if not isinstance(span, list | tuple):
        return [span]
    is_one_range = bool(span) and isinstance(span[0], int)
    return [span] if is_one_range else list(span)


def _passage(part: object, texts: Sequence[str]) -> _Passage | None:
    if part is None:
        return None
    if isinstance(part, str):
        return _only_occurrence(part, texts)
    n_characters = len(texts[-1]) if texts else 0
    if isinstance(part, list | tuple) and [type(end) for end in part] == [int, int]:
        start, stop = part
        if 0 <= start < stop <= n_characters:
            return _Passage(len(texts) - 1, Characters(start, stop))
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
