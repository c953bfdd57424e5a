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


def counted(n: int, thing: str) -> str:
    return f"{n:,} {thing}{'' if n == 1 else 's'}"


def data_phrase(n_examples: int, n_images: int, names: Collection[str]) -> str:
    """Such as "600 texts (cities.csv)". `n_images` counts distinct ones."""
    count = counted(n_examples, "image" if n_images else "text")
    if n_images not in (0, n_examples):
        count = f"{counted(n_examples, 'example')} with {counted(n_images, 'image')}"
    return f"{count} ({joined(names)})" if names else count


def with_interval(value: float, low: float, high: float) -> str:
    """Without one, if there are too few groups."""
    interval = "" if pd.isna(low) else f" ({significant(low)} to {significant(high)})"
    return significant(value) + interval


def significant(value: float) -> str:
    """With three significant digits at least, however small it is."""
    is_plain = value == 0 or 0.1 <= abs(value) < 1e12
    return f"{value:z.3f}" if is_plain else f"{value:z#.3g}"


def layer_names(table: pd.DataFrame) -> pd.Series:
    """The `layer` and `normed` columns of a curve as the one name that options take."""
    return table["layer"].astype(str).mask(table["normed"], "final")


def number(value: float) -> str:
    return f"{value:.1e}" if 1e-6 < abs(value) < 5e-3 else f"{value:z.3f}"


def with_layer_names(table: pd.DataFrame) -> pd.DataFrame:
    """For reading, where the normed layer goes by the name that options take."""
    is_curve = {"layer", "normed"} <= set(table) and table.columns.is_unique
    if is_curve and pd.api.types.is_bool_dtype(table["normed"]):
        return table.assign(layer=layer_names(table)).drop(columns="normed")
    return table


def as_text(table: pd.DataFrame, max_rows: int | None = None) -> str:
    return str(
        with_layer_names(table).to_string(
            index=False, float_format=number, na_rep="", max_rows=max_rows
        )
    )
