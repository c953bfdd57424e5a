"""Checks of the arguments of `read_examples`. Each error names the argument."""

import datetime
import os
from collections.abc import Mapping, Sequence
from numbers import Integral
from pathlib import Path

import numpy as np

from interp.errors import InputError, listed
from interp.examples.values import as_date
from interp.inputs.fields import FIELDS


def _wrong(name: str, wanted: str, value: object) -> InputError:
    return InputError(f"{name} must be {wanted}, not {value!r:.60}.")


def text(name: str, value: object) -> str | None:
    if value is None or isinstance(value, str):
        return value
    raise _wrong(name, "text", value)


def switch(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise _wrong(name, "True or False", value)
    return bool(value)


def whole_number(name: str, value: object, *, least: int) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise _wrong(name, f"a whole number from {least}", value)
    return int(value)


def folder(name: str, value: object) -> Path | None:
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike) or not Path(value).expanduser().is_dir():
        raise _wrong(name, "a folder that exists", value)
    return Path(value).expanduser()


def date(value: str | datetime.date | None) -> str | None:
    try:
        return None if value is None else as_date("date", value)
    except InputError:
        raise _wrong("date", "a day as YYYY-MM-DD", value) from None


def grid(value: object) -> tuple[int, int] | None:
    if value is None:
        return None
    if not isinstance(value, list | tuple | np.ndarray) or len(value) != 2:
        raise _wrong("grid", "(rows, columns)", value)
    n_rows, n_columns = (whole_number("Each side of grid", side, least=1) for side in value)
    return n_rows, n_columns


def columns(value: object) -> dict[str, str]:
    if value is None:
        return {}
    if not isinstance(value, Mapping) or not all(isinstance(c, str | int) for c in value.values()):
        raise _wrong("columns", 'a dict such as {"prompt": "question"}', value)
    if unknown := value.keys() - set(FIELDS):
        raise InputError(
            f"There is no field {listed(unknown)} to name in columns. There are "
            f"{listed(FIELDS, len(FIELDS))}."
        )
    return {field: str(column) for field, column in value.items()}


def label_columns(value: object) -> Sequence[str]:
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise _wrong("label_columns", "a list of names", value)
    return names
