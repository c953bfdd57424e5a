"""The columns and terms that a docstring defines, so that a report can repeat them."""

import inspect
import re
from dataclasses import dataclass, field

SECTION = re.compile(r"^(Columns|Terms)[^\n]*:\n((?: {4}.*\n?)+)", re.MULTILINE)
_ENTRY = re.compile(r"^ {4}(\S[^:\n]*): (.*(?:\n {8}.*)*)", re.MULTILINE)


@dataclass(frozen=True)
class Definitions:
    """Several names with one definition are joined by commas, as in "low, high"."""

    columns: dict[str, str] = field(default_factory=dict)
    terms: dict[str, str] = field(default_factory=dict)
    """Words that also occur in sentences and legends."""


def definitions_in(*documented: object) -> Definitions:
    """From their docstrings' sections "Columns:" and "Terms:", with lines of "name: meaning"."""
    definitions = Definitions()
    for item in documented:
        for heading, lines in SECTION.findall(inspect.getdoc(item) or ""):
            entries = entries_in(lines)
            (definitions.columns if heading == "Columns" else definitions.terms).update(entries)
    return definitions


def entries_in(lines: str) -> dict[str, str]:
    """Of one section."""
    return {names: " ".join(text.split()) for names, text in _ENTRY.findall(lines)}
