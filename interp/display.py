"""Numbers and tables as text for a terminal."""

import pandas as pd


def layer_names(table: pd.DataFrame) -> pd.Series:
    """The `layer` and `normed` columns of a curve as the one name that options take."""
    return table["layer"].astype(str).mask(table["normed"], "final")


def number(value: float) -> str:
    return f"{value:.1e}" if 1e-6 < abs(value) < 5e-3 else f"{value:z.3f}"


def as_text(table: pd.DataFrame) -> str:
    """For a terminal, where the normed layer goes by the name that options take."""
    if "normed" in table:
        table = table.assign(layer=layer_names(table)).drop(columns="normed")
    return str(table.to_string(index=False, float_format=number, na_rep=""))
