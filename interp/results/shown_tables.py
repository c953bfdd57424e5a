"""A table as a report prints it. Cells become text here, while their types are still known."""

from typing import TypedDict

import pandas as pd

from interp.display import significant, with_layer_names

MAX_ROWS = 200


class ShownTable(TypedDict):
    columns: list[str]
    rows: list[list[str]]
    n_rows: int
    """Of the whole table."""


def shown_table(table: pd.DataFrame) -> ShownTable:
    first = with_layer_names(table.head(MAX_ROWS))
    rows = [[*map(_cell, row)] for row in first.itertuples(index=False)]
    return ShownTable(columns=[*map(str, first.columns)], rows=rows, n_rows=len(table))


def _cell(value: object) -> str:
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return ""
    if isinstance(value, tuple):  # of tokens
        return " ".join(map(repr, value))
    return significant(float(value)) if pd.api.types.is_float(value) else str(value)  # type: ignore[arg-type]
