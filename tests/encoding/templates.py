"""Small chat templates with the habits of real ones."""

import copy
from dataclasses import dataclass

import interp


@dataclass(frozen=True)
class Habits:
    skips_other_roles: bool = False
    skips_system: bool = False
    trims: bool = False
    thinks: bool = False
    cuts_reasoning: bool = False
    dates: bool = False
    shows_tools: bool = False
    shows_calls: bool = False

    def __str__(self):
        text = "{% if tools %}tools: {{ tools | tojson }}\n{% endif %}" * self.shows_tools
        text += "Today is {{ strftime_now('%d %b %Y') }}.\n" * self.dates
        skipped = ["system"] * self.skips_system + ["tool", "critic"] * self.skips_other_roles
        text += f"{{% for m in messages if m.role not in {skipped} %}}"
        text += "{% set body = m.content or '' %}"
        if self.cuts_reasoning:
            text += "{% if m.role == 'assistant' %}"
            text += "{% set body = body.split('</think>')[-1] %}{% endif %}"
        text += "<|im_start|>{{ m.role }}\n{{ body" + " | trim" * self.trims + " }}"
        if self.shows_calls:
            text += "{% for call in m.tool_calls or [] %}[{{ call.function.name }}"
            text += "{% for k, v in call.function.arguments | items %} {{ k }}={{ v }}{% endfor %}]"
            text += "{% endfor %}"
        text += "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
        if self.thinks:
            text += "<think>{% if not enable_thinking %}</think>{% endif %}"
        return text + "{% endif %}"


def with_template(model, template):
    tokenizer = copy.copy(model.tokenizer)
    tokenizer.chat_template = str(template)
    return interp.load_model(model.loaded(), processor=tokenizer)


def tool(name):
    schema = {"type": "object", "properties": {}}
    return {"type": "function", "function": {"name": name, "parameters": schema}}


def chat(*contents):
    roles = ["user", "assistant"] * len(contents)
    return [{"role": role, "content": text} for role, text in zip(roles, contents, strict=False)]


def stored_text(model, row, tokens="all", **options):
    cache = interp.capture(model, [row], tokens=tokens, layers=0, progress=False, **options)
    return model.tokenizer.decode(cache.table()["token_id"].tolist())
