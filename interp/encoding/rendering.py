"""An example as the text that the model reads."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from functools import lru_cache

from jinja2 import TemplateError

from caches import digest
from interp.encoding.conversations import Conversation
from interp.encoding.prompts import Prompt
from interp.errors import InputError, first_line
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


def rendering_of(model: Model, prompt: Prompt) -> Rendering:
    example = prompt.example
    template = chat_template(model) if uses_template(model, example) else ""
    has_switch = "enable_thinking" in template or bool(template and example.prefill)
    turns = example.turns if example.token_ids is None else []
    has_system = bool(turns) and turns[0]["role"] == "system"
    return Rendering(
        chat=bool(template),
        thinking=example.thinking and has_switch,
        bos=bool(prompt.ids[0] == model.bos_token_id),
        template=_template_hash(template) if template else None,
        date=(example.date or DEFAULT_DATE) if "strftime_now" in template else None,
        prefill=example.prefill or "",
        system=_flat_text(turns[0]) if has_system else "",
        tools=json.dumps(example.tools) if example.tools else "",
    )


@lru_cache(8)
def _template_hash(template: str) -> str:
    return digest(template)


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
        return _templated(model, example, conversation, add_generation_prompt=not is_closed)
    if example.thinking:
        return _begun_thinking(model, example, conversation, prefill)
    begun = Turn(role="assistant", content=[{"type": "text", "text": prefill}])
    continued = replace(conversation, turns=[*turns, begun], prefill=None)
    text = _templated(model, example, continued, continue_final_message=True)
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
    text = _templated(model, example, conversation, add_generation_prompt=True)
    is_open = text.rstrip().endswith(_THINK)
    if prefill.lstrip().startswith(_THINK):
        return (text.rstrip().removesuffix(_THINK) if is_open else text) + prefill
    return text + prefill if is_open else f"{text}{_THINK}\n{prefill}"


def _templated(model: Model, example: Example, conversation: Conversation, **ending: bool) -> str:
    turns = conversation.turns
    # Templates of text models take each turn's content as one string.
    messages = turns if model.sees else [{**turn, "content": _flat_text(turn)} for turn in turns]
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
        return str(templater.apply_chat_template(messages, tokenize=False, **options))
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
    return "".join(part["text"] if part["type"] == "text" else image for part in turn["content"])
