"""Writing results: tables that are safe to open in a spreadsheet, and names safe for files."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from caches import digest
from interp import figures
from interp.cache.reading import Cache

ABOUT = "about.json"


def write_table(table: pd.DataFrame, path: Path) -> None:
    """CSV in which text that a spreadsheet would run as a formula begins with an apostrophe."""

    def inert(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and re.match(r"[=+\-@\t\r]", value) else value

    path.parent.mkdir(parents=True, exist_ok=True)
    table.map(inert).rename(columns=inert).to_csv(path, index=False)


def write_json(content: Any, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(content, indent=1))
    partial.replace(path)


def file_name(text: str) -> str:
    """Letters, digits, _ and - alone. Texts that differ keep different names."""
    plain = re.sub(r"[^\w-]+", "_", text)[:60]
    return plain if plain == text else f"{plain}-{digest(text)[:6]}"


def publish(
    out: Path,
    title: str,
    tables: Mapping[str, pd.DataFrame],
    drawn: Mapping[str, Any],
    *,
    shown: Sequence[str] | None = None,
    cache: Cache | None = None,
    notes: Sequence[str] = (),
) -> None:
    """Write tables and figures, and the about.json from which a report knows what to show."""
    for name, table in tables.items():
        write_table(table, out / f"{name}.csv")
    for name, figure in drawn.items():
        figures.save(figure, out / name)
    about = {
        "title": title,
        "cache": cache and fingerprint(cache),
        "notes": list(notes),
        "tables": [name for name in tables if shown is None or name in shown],
        "figures": list(drawn),
    }
    write_json(about, out / ABOUT)


def fingerprint(cache: Cache) -> str:
    return digest(cache.settings, cache.store.manifest.examples)
