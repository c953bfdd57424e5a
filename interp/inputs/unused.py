"""Columns that look like something for the model, and would only become labels."""

from interp.errors import InputError, listed
from interp.inputs.cells import Cells, is_blank, loosely_parsed
from interp.inputs.conversations import texts
from interp.inputs.fields import Fields, is_conversation, is_picture, names_image
from interp.inputs.options import Options
from interp.text import plain_name

_TEXT_COLUMNS = {
    *("text", "question", "query", "instruction", "input", "inputs", "sentence", "statement"),
    *("context", "passage", "content", "caption", "problem", "message", "prompts", "questions"),
    *("user_prompt", "system_prompt", "system_message", "choices", "options", "history"),
    "functions",
}
_IMAGE_COLUMNS = {"img", "images", "image_path", "image_file", "image_url", "img_path", "photo"}
_OTHER_MEDIA = {"audio", "audios", "video", "videos"}
_MEDIA_SUFFIXES = (".wav", ".mp3", ".flac", ".ogg", ".mp4", ".avi", ".mov", ".webm", ".mkv")


def holds_media(cell: object) -> bool:
    """Whether it is, or contains, an image or bytes, which no label can hold."""
    if isinstance(cell, list | tuple):
        return bool(cell) and holds_media(cell[0])
    if isinstance(cell, dict):
        return is_picture(cell) or any(map(holds_media, cell.values()))
    return isinstance(cell, bytes) or is_picture(cell)


def no_content(row: Cells) -> InputError:
    likely = [column for column in row if plain_name(column) in _TEXT_COLUMNS]
    column = likely[0] if likely else "question"
    return InputError(
        f"There is no prompt, messages or image among {listed(row)}. Say which column is which, "
        f"as in --columns prompt {column}, or --template 'Q: {{{column}}}'."
    )


def check_unused(labels: Cells, fields: Fields, *, has_image: bool, options: Options) -> None:
    """Refuse a row whose text or image would be lost. Where it has another, only warn."""
    for column, cell in labels.items():
        name = plain_name(column)
        if is_blank(cell) or name in options.as_labels or name in options.in_template:
            continue
        if isinstance(cell, int | float) or name == plain_name(options.columns.get("group")):
            continue
        if holds_media(cell) or (name in _OTHER_MEDIA and _names_media(cell)):
            raise InputError(_message(column, "image"))
        if not has_image and isinstance(cell, str) and _is_image_reference(name, cell):
            if name in _IMAGE_COLUMNS:
                raise InputError(_message(column, "image"))
            options.warn_once(_message(column, "image"))
        elif is_conversation(loosely_parsed(cell)):
            _report(_message(column, "messages"), fields, options)
        elif name in _TEXT_COLUMNS and not _is_shown(cell, fields):
            _report(_message(column, "system" if "system" in name else "prompt"), fields, options)


def _names_media(cell: object) -> bool:
    return any(suffix in str(cell).lower() for suffix in _MEDIA_SUFFIXES)


def _is_image_reference(name: str, cell: str) -> bool:
    return names_image(cell) or (name in _IMAGE_COLUMNS and "/" in cell)


def _shown(fields: Fields) -> list[str]:
    given = [fields[name] for name in ("prompt", "system", "prefill") if name in fields]
    return [*map(str, given), *texts(fields.get("messages", ()))]


def _is_shown(cell: object, fields: Fields) -> bool:
    shown = _shown(fields)
    items = cell if isinstance(cell, list | tuple) else [cell]
    return all(any(str(item).strip() in text for text in shown) for item in items)


def _report(message: str, fields: Fields, options: Options) -> None:
    has_text = "prompt" in fields or "token_ids" in fields or any(texts(fields.get("messages", ())))
    if not has_text:
        raise InputError(message)
    options.warn_once(message)


def _message(column: str, field: str) -> str:
    template = f", or {{{column}}} in a --template" if field == "prompt" else ""
    return (
        f"The column {column!r} would go unused: the model is not shown it. To show it, give "
        f"--columns {field} {column}{template}. If it is not for the model, give "
        f"--label-columns {column}."
    )
