"""Checking that every turn, tool and tool call of a conversation reaches the model's text.

Templates skip roles that they do not know, ignore tools, and cut reasoning, all without a word.
"""

import copy
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from interp.encoding.conversations import Conversation, find_marks, mark
from interp.encoding.rendering import render, uses_template
from interp.errors import InputError
from interp.examples import Example
from interp.models.model import Model

_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")


class _Function(NamedTuple):
    """A tool, or a call of one."""

    description: str
    fields: dict[str, object]


class ArrivalCheck:
    """Rendering with marks is certain. It is done once for each form of conversation, and again
    whenever one of its texts is not plainly there."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._sound_forms: set[Hashable] = set()

    def lost_reasoning(self, example: Example, conversation: Conversation, text: str) -> list[int]:
        """The turns whose reasoning the template cuts. Any other loss is refused."""
        if not uses_template(self._model, example):
            if function := next(_functions(conversation), None):
                raise InputError(f"Without a chat template, {function.description} is not shown.")
            return _lost_reasoning_fields(conversation, text)
        form = _plain_form(example, conversation, text)
        lost = []
        if form not in self._sound_forms:
            lost = self._check_with_marks(example, conversation)
            if form is not None and not lost:
                self._sound_forms.add(form)
        return sorted({*lost, *_lost_reasoning_fields(conversation, text)})

    def _check_with_marks(self, example: Example, conversation: Conversation) -> list[int]:
        n_segments = len(conversation.segments)
        marked = _with_own_functions(conversation.marked(range(n_segments)))
        functions = list(_functions(marked))
        for number, function in enumerate(functions, n_segments):
            function.fields["name"] = mark(number, str(function.fields.get("name")))
        arrived = find_marks(render(self._model, example, marked))
        for number, function in enumerate(functions, n_segments):
            if number not in arrived:
                raise InputError(
                    f"The model's chat template leaves out {function.description}. Use a model "
                    "that takes tools, or write them into the text."
                )
        lost = []
        for number, segment in enumerate(conversation.segments):
            if number in arrived:
                continue
            _, turn, role = conversation.texts[segment.text]
            if not segment.is_reasoning:
                raise InputError(
                    f"The model's chat template leaves out or cuts turn {turn + 1}, of the role "
                    f"{role!r} ({conversation.content(segment)[:40]!r}). Give that text a role "
                    "that the template knows, such as user or assistant."
                )
            lost.append(turn)
        return lost


def _plain_form(example: Example, conversation: Conversation, text: str) -> Hashable | None:
    """All that a template's choices usually depend on. None unless every text is plainly there."""
    form: list[object] = [example.thinking, len(conversation.tools or ())]
    contents = [conversation.prefill or ""]
    for turn in conversation.turns:
        form += turn["role"], len(turn["content"]), len(_tool_calls(turn))
        contents += [part["text"] if part["type"] == "text" else "" for part in turn["content"]]
    for content in map(str.strip, contents):
        if "think>" in content or content not in text:
            return None
        form.append(bool(content))
    return tuple(form)


def _tool_calls(turn: Mapping[str, object]) -> list[object]:
    calls = turn.get("tool_calls")
    return list(calls) if calls and isinstance(calls, list | tuple) else []


def _functions(conversation: Conversation) -> Iterator[_Function]:
    tools = [("the tool", tool) for tool in conversation.tools or ()]
    calls = [("the call of", call) for turn in conversation.turns for call in _tool_calls(turn)]
    for kind, item in [*tools, *calls]:
        fields = item.get("function", item) if isinstance(item, dict) else None
        if isinstance(fields, dict):
            yield _Function(f"{kind} {fields.get('name')!r}", fields)


def _with_own_functions(conversation: Conversation) -> Conversation:
    """A copy whose tools and calls can be changed without changing the user's."""
    turns = [copy.deepcopy(turn) if _tool_calls(turn) else turn for turn in conversation.turns]
    return replace(conversation, turns=turns, tools=copy.deepcopy(conversation.tools))


def _lost_reasoning_fields(conversation: Conversation, text: str) -> list[int]:
    return [
        number
        for number, turn in enumerate(conversation.turns)
        if not turn.keys().isdisjoint(_REASONING_FIELDS)
        and any(str(turn.get(field) or "").strip() not in text for field in _REASONING_FIELDS)
    ]
