"""An example as the text that the model reads, with its spans located in that text."""

import re
from typing import Any

from jinja2 import TemplateError

from interp.errors import InputError, first_line, listed
from interp.examples import Example, Part, Turn
from interp.models.model import Model

# Noncharacters, which Unicode reserves for exactly this kind of internal use.
_OPEN, _CLOSE = "\ufdd0", "\ufdd1"
_Place = tuple[int, int, int]
"""Which text of the conversation, and the range of characters in it."""


def uses_template(model: Model, example: Example) -> bool:
    return example.chat and bool(model.processor.chat_template or model.tokenizer.chat_template)


def can_think(model: Model) -> bool:
    return "enable_thinking" in str(model.processor.chat_template or model.tokenizer.chat_template)


def render(model: Model, example: Example, turns: list[Turn] | None = None) -> str:
    """The conversation as one string, with one placeholder for each image."""
    turns = turns or example.turns
    if not uses_template(model, example):
        image = getattr(model.processor, "image_token", "")
        texts = ["".join(part.get("text", image) for part in turn["content"]) for turn in turns]
        return "\n\n".join(texts)
    if not model.sees:
        turns = [{**t, "content": "".join(part["text"] for part in t["content"])} for t in turns]
    templater = model.processor if model.processor.chat_template else model.tokenizer
    try:
        text: str = templater.apply_chat_template(
            turns,
            tokenize=False,
            add_generation_prompt=turns[-1]["role"] != "assistant",
            **({"enable_thinking": example.thinking} if can_think(model) else {}),
        )
    except TemplateError as error:
        raise InputError(f"The model's chat template refuses it: {first_line(error)}.") from None
    return text


def locate(model: Model, example: Example, name: str, text: str) -> list[tuple[int, int] | None]:
    """Where each part of a span, or the assistant's last turn, lies in the rendered `text`."""
    turns = example.turns
    pieces = [part for turn in turns for part in turn["content"] if "text" in part]
    texts = [piece["text"] for piece in pieces]
    places: list[_Place | None]
    if name == "response":
        if turns[-1]["role"] != "assistant":
            raise InputError(
                "It has no response. End its messages with an assistant turn, or pass it "
                "through interp.generate first."
            )
        first = len(texts) - sum("text" in part for part in turns[-1]["content"])
        places = [(index, 0, len(texts[index])) for index in range(first, len(texts))]
    elif name in example.spans:
        places = [_place(part, texts) for part in _parts(example.spans[name])]
    else:
        raise InputError(
            f"It has no span {name!r}. Tokens are 'image', 'last', 'all', 'response', or one of "
            f"its spans: {listed(example.spans)}."
        )
    # Marks show where the template puts a text, even one that its own words repeat.
    # Templates that know of thinking lay it out anew, so only what follows it is marked.
    cores = [(t.rpartition("</think>")[2] if can_think(model) else t).strip() for t in texts]
    used = sorted({place[0] for place in places if place})
    for index in used:
        before, core, after = texts[index].rpartition(cores[index]) if cores[index] else ("",) * 3
        pieces[index]["text"] = before + _OPEN + core + _CLOSE + after
    marked = render(model, example, turns)
    starts = [found.start() - 2 * n for n, found in enumerate(re.finditer(_OPEN, marked))]
    if len(starts) != len(used) or marked.replace(_OPEN, "").replace(_CLOSE, "") != text:
        raise InputError(f"The chat template rewrites the text of {name!r}, so it cannot be found.")

    def shifted(index: int, start: int, stop: int) -> tuple[int, int]:
        core, n_blank = starts[used.index(index)], texts[index].rindex(cores[index])
        start, stop = max(start - n_blank, 0), min(stop - n_blank, len(cores[index]))
        return core + start, core + stop

    return [place and shifted(*place) for place in places]


def _parts(span: Any) -> list[Part]:
    is_range = isinstance(span, list | tuple) and span and isinstance(span[0], int)
    return list(span) if isinstance(span, list | tuple) and not is_range else [span]


def _place(part: Any, texts: list[str]) -> _Place | None:
    if part is None:
        return None
    if isinstance(part, str):
        pattern = f"(?={re.escape(part)})"
        found = [(i, m.start()) for i, text in enumerate(texts) for m in re.finditer(pattern, text)]
        if len(found) != 1:
            raise InputError(
                f"The span {part!r} occurs {len(found)} times in its text. Give a phrase that "
                "occurs once, or (start, end) in characters."
            )
        return found[0][0], found[0][1], found[0][1] + len(part)
    n_characters = len(texts[-1]) if texts else 0
    is_range = isinstance(part, list | tuple) and [type(end) for end in part] == [int, int]
    if not (is_range and 0 <= part[0] < part[1] <= n_characters):
        raise InputError(f"The span {part!r} is no (start, end) in its {n_characters} characters.")
    return len(texts) - 1, part[0], part[1]
