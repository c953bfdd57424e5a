"""Numbers, tables and names as text."""

from collections.abc import Collection, Iterable

import pandas as pd

_MAX_NAMES = 3


def joined(names: Iterable[str]) -> str:
    """The distinct ones, as in "a, b and c"."""
    distinct = list(dict.fromkeys(names))
    if len(distinct) > _MAX_NAMES + 1:
        distinct[_MAX_NAMES:] = [f"{len(distinct) - _MAX_NAMES} more"]
    return " and ".join(filter(None, [", ".join(distinct[:-1]), *distinct[-1:]]))


def data_phrase(n_examples: int, names: Collection[str], *, has_images: bool) -> str:
    """Such as "600 texts (cities.csv)"."""
    kind = "image" if has_images else "text"
    count = f"{n_examples:,} {kind}{'' if n_examples == 1 else 's'}"
    return f"{count} ({joined(names)})" if names else count


def significant(value: float) -> str:
    """With three significant digits at least, however small it is."""
    return f"{value:z#.3g}" if 0 < abs(value) < 0.1 else f"{value:z.3f}"


def layer_names(table: pd.DataFrame) -> pd.Series:
    """The `layer` and `normed` columns of a curve as the one name that options take."""
    return table["layer"].astype(str).mask(table["normed"], "final")


def number(value: float) -> str:
    return f"{value:.1e}" if 1e-6 < abs(value) < 5e-3 else f"{value:z.3f}"


def with_layer_names(table: pd.DataFrame) -> pd.DataFrame:
    """For reading, where the normed layer goes by the name that options take."""
    if {"layer", "normed"} <= set(table):
        return table.assign(layer=layer_names(table)).drop(columns="normed")
    return table


def as_text(table: pd.DataFrame) -> str:
    return str(with_layer_names(table).to_string(index=False, float_format=number, na_rep=""))
