"""Files of results: tables that are safe to open in a spreadsheet, and names safe for a folder."""

import json
import re
from pathlib import Path

import pandas as pd

from caches import digest


def as_csv(table: pd.DataFrame) -> bytes:
    """Text that a spreadsheet would run as a formula begins with an apostrophe."""
    return str(table.map(_inert).rename(columns=_inert).to_csv(index=False)).encode(
        errors="replace"
    )


def write_table(table: pd.DataFrame, path: Path) -> None:
    path.write_bytes(as_csv(table))


def _inert(value: object) -> object:
    is_formula = isinstance(value, str) and re.match(r"[=+\-@\t\r]", value)
    return f"'{value}" if is_formula else value


def write_json(content: object, path: Path) -> None:
    """Readers see the whole file or the one before it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(content, indent=1))
    partial.replace(path)


def file_name(text: str) -> str:
    """Letters, digits, _ and - alone. Texts that differ keep different names."""
    plain = re.sub(r"[^\w-]+", "_", text)[:60]
    return plain if plain == text else f"{plain}-{digest(text)[:6]}"
