"""An example as the text that the model reads."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from jinja2 import TemplateError

from caches import digest
from interp.encoding.conversations import Conversation
from interp.encoding.prompts import Prompt
from interp.errors import InputError, about, first_line
from interp.examples import Example, Turn
from interp.models.model import Model
from interp.rows.spec import Rendering

DEFAULT_DATE = "2025-01-01"
"""What a template is told when it asks for today's date, so that tokens are the same every day."""
_THINK = "<think>"
_ASKS_FOR_DATE = re.compile(r"""strftime_now\(\s*(?P<format>"[^"]*"|'[^']*')\s*\)""")


def chat_template(model: Model) -> str:
    """Empty if the model has none. Several are given as one text."""
    return str(model.processor.chat_template or model.tokenizer.chat_template or "")


def uses_template(model: Model, example: Example) -> bool:
    architecture = model.architecture
    takes_turns = not (architecture.is_encoder or architecture.is_prefix_model)
    return example.chat and example.token_ids is None and takes_turns and bool(chat_template(model))


def can_think(model: Model) -> bool:
    return "enable_thinking" in chat_template(model)


def rendering_of(model: Model, prompt: Prompt, turns: Sequence[Turn] | None = None) -> Rendering:
    """`turns` are those of its example, if they are at hand."""
    example = prompt.example
    template = chat_template(model) if uses_template(model, example) else ""
    first_turn = (turns or example.turns)[0]
    return _rendering(
        template,
        thinking=example.thinking,
        bos=bool(prompt.ids[0] == model.bos_token_id),
        date=example.date,
        prefill=example.prefill or "",
        system=_flat_text(first_turn) if first_turn["role"] == "system" else "",
        tools=json.dumps(example.tools) if example.tools else "",
    )


@lru_cache(8)
def _rendering(
    template: str,
    *,
    thinking: bool,
    bos: bool,
    date: str | None,
    prefill: str,
    system: str,
    tools: str,
) -> Rendering:
    has_switch = "enable_thinking" in template or bool(template and prefill)
    return Rendering(
        chat=bool(template),
        thinking=thinking and has_switch,
        bos=bos,
        template=_template_hash(template) if template else None,
        date=(date or DEFAULT_DATE) if "strftime_now" in template else None,
        prefill=prefill,
        system=system,
        tools=tools,
    )


@lru_cache(8)
def _template_hash(template: str) -> str:
    return digest(template)


class _TemplateCall(NamedTuple):
    """Conversations that agree in this go through the template in one call."""

    is_closed: bool
    thinking: bool
    date: str | None


def render_all(
    model: Model, examples: Sequence[Example], conversations: Sequence[Conversation]
) -> Iterator[str]:
    """As `render`. Errors name their example."""

    def template_call(pair: tuple[Example, Conversation]) -> _TemplateCall | None:
        example, conversation = pair
        if conversation.prefill or conversation.tools or not uses_template(model, example):
            return None
        is_closed = conversation.turns[-1]["role"] == "assistant"
        return _TemplateCall(is_closed, example.thinking, example.date)

    for call, run in groupby(zip(examples, conversations, strict=True), template_call):
        pairs = list(run)
        if call:
            with suppress(InputError):  # one by one, the error finds its example
                alike = [conversation for _, conversation in pairs]
                ending = {"add_generation_prompt": not call.is_closed}
                yield from _templated(model, pairs[0][0], alike, **ending)
                continue
        for example, conversation in pairs:
            with about(example.title):
                text = render(model, example, conversation)
            yield text


def render(model: Model, example: Example, conversation: Conversation) -> str:
    """The conversation as one string, with one placeholder for each image."""
    turns = conversation.turns
    prefill = conversation.prefill
    if model.architecture.is_prefix_model:
        answer = _flat_text(turns[1]) if len(turns) == 2 else prefill or ""
        return bidirectional_prefix(model, conversation) + answer
    if not model.architecture.reads_text:
        return "".join(_bare_image(model) for _ in example.images)
    if not uses_template(model, example):
        image = _bare_image(model)
        return "\n\n".join(_flat_text(turn, image) for turn in turns) + (prefill or "")
    if not prefill:
        is_closed = turns[-1]["role"] == "assistant"
        return _templated(model, example, [conversation], add_generation_prompt=not is_closed)[0]
    if example.thinking:
        return _begun_thinking(model, example, conversation, prefill)
    begun = Turn(role="assistant", content=[{"type": "text", "text": prefill}])
    continued = replace(conversation, turns=[*turns, begun], prefill=None)
    (text,) = _templated(model, example, [continued], continue_final_message=True)
    # Templates trim a turn, but the space at the end of a prefill decides the next token.
    return text.rstrip() + prefill[len(prefill.rstrip()) :]


def bidirectional_prefix(model: Model, conversation: Conversation) -> str:
    """As PaliGemma's processor writes it: images, BOS, the question and a line break."""
    question, *rest = conversation.turns
    if question["role"] != "user" or [turn["role"] for turn in rest] not in ([], ["assistant"]):
        raise InputError(f"{model.name} takes one question and its answer, and no other turns.")
    images = "".join(_bare_image(model) for part in question["content"] if part["type"] == "image")
    return f"{images}{model.tokenizer.bos_token}{_flat_text(question)}\n"


def _begun_thinking(
    model: Model, example: Example, conversation: Conversation, prefill: str
) -> str:
    """A finished turn would get an empty thinking block, so this follows the generation prompt."""
    if not conversation.model_thinks:
        raise InputError(
            "With thinking, a prefill begins a <think> block, but the model's chat template has "
            "none. Turn thinking off, or write the whole text out, with chat off."
        )
    (text,) = _templated(model, example, [conversation], add_generation_prompt=True)
    is_open = text.rstrip().endswith(_THINK)
    if prefill.lstrip().startswith(_THINK):
        return (text.rstrip().removesuffix(_THINK) if is_open else text) + prefill
    return text + prefill if is_open else f"{text}{_THINK}\n{prefill}"


def _templated(
    model: Model, example: Example, conversations: Sequence[Conversation], **ending: bool
) -> list[str]:
    """All with the tools of the first, and the settings of `example`."""
    conversation = conversations[0]
    messages: list[Sequence[Mapping[str, object]]] = [each.turns for each in conversations]
    if not model.sees:  # templates of text models take each turn's content as one string
        messages = [
            [{**turn, "content": _flat_text(turn)} for turn in each.turns] for each in conversations
        ]
    templater = model.processor if model.processor.chat_template else model.tokenizer
    options: dict[str, object] = dict(ending)
    if conversation.tools:
        options["tools"] = list(conversation.tools)
    if can_think(model):
        options["enable_thinking"] = example.thinking
    if "strftime_now" in chat_template(model):
        template = _chosen(templater.chat_template, conversation)
        options["chat_template"] = _with_date(template, example.date or DEFAULT_DATE)
    try:
        return list(templater.apply_chat_template(messages, tokenize=False, **options))
    except (TemplateError, TypeError, ValueError) as error:
        raise InputError(f"The model's chat template refuses it: {first_line(error)}.") from None


def _with_date(template: str, date: str) -> str:
    """Templates are given only plain data, so each call for the date is replaced by its answer."""
    day = datetime.fromisoformat(date)
    fixed = _ASKS_FOR_DATE.sub(lambda call: day.strftime(call["format"]), template)
    if re.search(r"strftime_now\s*\(", fixed):
        raise InputError(
            "The model's chat template reads the clock in a way that cannot be fixed to one date. "
            "Give strftime_now its format as plain text."
        )
    return fixed


def _chosen(templates: str | Mapping[str, str], conversation: Conversation) -> str:
    """Of several templates, the one that transformers would take."""
    if isinstance(templates, str):
        return templates
    return templates["tool_use" if conversation.tools and "tool_use" in templates else "default"]


def _bare_image(model: Model) -> str:
    """An image's placeholder, with any tokens that the model's templates put around it."""
    before, after = map(model.tokenizer.decode, model.architecture.around_image)
    return f"{before}{getattr(model.processor, 'image_token', '')}{after}"


def _flat_text(turn: Turn, image: str = "") -> str:
    return "".join([part["text"] if part["type"] == "text" else image for part in turn["content"]])
