"""Prompts made from a row's cells, as in "Where is {name}?"."""

import re
from dataclasses import dataclass
from string import Formatter
from typing import NamedTuple

import numpy as np

from interp.errors import InputError, listed
from interp.examples import SELECTIONS, Part
from interp.inputs.cells import Cells, as_label, as_written
from interp.text import plain_name


class _Piece(NamedTuple):
    """Fixed text, and the column that follows it, if any does."""

    text: str
    column: str | None
    format: str


class Filled(NamedTuple):
    prompt: str
    spans: dict[str, Part | list[Part]]


@dataclass(frozen=True)
class Template:
    pieces: tuple[_Piece, ...]

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(piece.column for piece in self.pieces if piece.column))

    def fill(self, cells: Cells) -> Filled:
        """The prompt, with a span for each column. One that is used twice has two parts."""
        by_name = {plain_name(column): cell for column, cell in cells.items()}
        prompt = ""
        parts: dict[str, list[Part]] = {}
        for piece in self.pieces:
            prompt += piece.text
            if piece.column is None:
                continue
            if plain_name(piece.column) not in by_name:
                raise InputError(
                    f"The template needs the column {piece.column!r}. There are {listed(cells)}."
                )
            text = _text(piece, by_name[plain_name(piece.column)])
            name = f"{piece.column}_text" if piece.column in SELECTIONS else piece.column
            part = (len(prompt), len(prompt) + len(text)) if text.strip() else None
            parts.setdefault(name, []).append(part)
            prompt += text
        return Filled(
            prompt, {name: all[0] if len(all) == 1 else all for name, all in parts.items()}
        )


def parse_template(template: str) -> Template:
    remedy = "Name columns as in 'Where is {name}?', and double any other brace."
    try:
        parsed = list(Formatter().parse(template))
    except ValueError as error:
        raise InputError(f"The template cannot be read ({error}). {remedy}") from None
    pieces = []
    for text, name, format, conversion in parsed:
        if name == "" or conversion:
            raise InputError(f"The template has a field that is no column's name. {remedy}")
        if name and plain_name(name) in ("image", "images"):
            raise InputError(f"The template cannot hold {{{name}}}: images come before the text.")
        column = None if name is None else re.sub(r"\[(\w+)\]", r".\1", name)
        pieces.append(_Piece(text, column, format or ""))
    if not any(piece.column for piece in pieces):
        raise InputError(f"The template names no column, so all prompts would be one. {remedy}")
    return Template(tuple(pieces))


def _text(piece: _Piece, cell: object) -> str:
    value = as_label(cell) if piece.format else as_written(cell)
    if value is None:
        raise InputError(f"Its {piece.column} is missing, and the template needs it.")
    if isinstance(value, dict | list | tuple | np.ndarray | bytes):
        raise InputError(
            f"The template needs text or a number for {piece.column}, not {value!r:.60}. "
            f"Name a part of it, as in {{{piece.column}.0}} or {{{piece.column}.text}}."
        )
    try:
        return format(value, piece.format)
    except (TypeError, ValueError):
        raise InputError(
            f"The template's format {piece.format!r} does not suit its {piece.column}, "
            f"{value!r:.60}. Double any brace that is meant as text."
        ) from None
