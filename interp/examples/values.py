"""Checks of an example's fields, one at a time. Each gives the value as it is kept."""

import datetime
import json
import math
import os
from collections.abc import Mapping, Sequence
from decimal import Decimal
from enum import Enum
from numbers import Number
from uuid import UUID

import numpy as np
from torch import Tensor

from interp.errors import InputError
from interp.examples.messages import MAPPINGS
from interp.geometry import Boxes, LazyMasks, Masks, as_regions
from interp.text import Json, check_text

_NAME_TYPES = (str, Number, np.bool_, os.PathLike, UUID, datetime.date, Enum, tuple)


def wrong(field: str, wanted: str, value: object) -> InputError:
    return InputError(f"Its {field} must be {wanted}, not {value!r:.60}.")


def as_name(field: str, value: object) -> str:
    """An id or a group, as text."""
    # NaN and NaT, which mark missing values, differ from themselves.
    if not isinstance(value, _NAME_TYPES) or value != value or value == "":
        raise wrong(field, "text or a number", value)
    name = str(value)
    check_text(field, name)
    return name


def as_text(field: str, value: object) -> str:
    if not isinstance(value, str):
        raise wrong(field, "text", value)
    check_text(field, value)
    return value


def as_switch(field: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise wrong(field, "True or False", value)
    return bool(value)


def as_date(field: str, value: object) -> str:
    """As YYYY-MM-DD."""
    text = value.isoformat()[:10] if isinstance(value, datetime.date) else value
    try:
        return datetime.date.fromisoformat(text if isinstance(text, str) else "").isoformat()
    except ValueError:
        raise wrong(field, "a day as YYYY-MM-DD", value) from None


def as_tools(field: str, value: object) -> Json:
    """None for an empty list, which some templates would announce."""
    if not isinstance(value, list | tuple) or not all(_is_tool(tool) for tool in value):
        wanted = "a list of named JSON schemas, as transformers.utils.get_json_schema gives them"
        raise wrong(field, wanted, value)
    return as_json(field, value) or None


def _is_tool(tool: object) -> bool:
    schema = tool.get("function", tool) if isinstance(tool, MAPPINGS) else None
    return isinstance(schema, MAPPINGS) and isinstance(schema.get("name"), str)


def as_indices(field: str, value: object) -> list[int]:
    values = as_json(field, value)
    if isinstance(values, list) and all(type(index) is int and index >= 0 for index in values):
        return values
    raise wrong(field, "a list of whole numbers from 0", value)


def as_token_ids(field: str, value: object) -> tuple[int, ...]:
    if ids := as_indices(field, value):
        return tuple(ids)
    raise wrong(field, "a list of one or more token numbers", value)


def as_checked_regions(field: str, value: object) -> Boxes | Masks | LazyMasks | None:
    """None if there are none."""
    if isinstance(value, LazyMasks):
        return value if len(value) else None
    is_list = isinstance(value, Sequence) and not isinstance(value, str | bytes)
    if not is_list and not getattr(value, "ndim", 0):
        raise wrong(field, "a list of boxes (x0, y0, x1, y1) or of masks", value)
    regions = value if isinstance(value, Sequence | Tensor) else np.asarray(value)
    try:
        return as_regions(regions) if len(regions) else None
    except InputError as error:
        raise InputError(f"In its {field}: {error}") from None


def as_labels(field: str, value: object) -> dict[str, Json]:
    if not hasattr(value, "items"):  # a dict, or a row of a table
        raise wrong(field, "a dict by name", value)
    return {str(name): as_json(f"{field}[{name!r}]", item) for name, item in value.items()}


def as_label_lists(field: str, value: object) -> dict[str, Json]:
    labels = as_labels(field, value)
    for name, values in labels.items():
        if not isinstance(values, list):
            raise wrong(f"{field}[{name!r}]", "a list", values)
    return labels


def as_spans(field: str, value: object) -> dict[str, object]:
    if not isinstance(value, MAPPINGS) or not all(isinstance(name, str) for name in value):
        raise wrong(field, "a dict by name", value)
    return {name: _as_span(f"{field}[{name!r}]", span) for name, span in value.items()}


def _as_span(field: str, span: object) -> object:
    plain = as_json(field, span)
    if isinstance(plain, list) and not _is_range(plain):
        return [_as_part(field, part) for part in plain]
    return _as_part(field, plain)


def _as_part(field: str, part: Json) -> object:
    if isinstance(part, list) and _is_range(part):
        return tuple(part)
    if part is None or isinstance(part, str):
        return part
    raise wrong(field, "a phrase, a (start, end) in characters, or a list of these", part)


def _is_range(values: Sequence[Json]) -> bool:
    return [type(end) for end in values] == [int, int]


def as_json(field: str, value: object) -> Json:
    """A value as JSON will give it back, so that nothing changes on the way through a cache."""
    # Exact types only: a subclass, such as NumPy's string or an enum, is converted below.
    if type(value) is str:
        if not value.isascii():  # spares a call for each of a long list's items
            check_text(field, value)
        return value
    if value is None or type(value) is int or type(value) is bool:
        return value
    if isinstance(value, float):
        return None if math.isnan(value) else float(value)
    if isinstance(value, list | tuple | range):
        return [as_json(field, item) for item in value]
    if isinstance(value, Mapping):
        return {str(name): as_json(field, item) for name, item in value.items()}
    if hasattr(value, "tolist"):
        return as_json(field, value.tolist())
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if isinstance(value, Decimal):
        return as_json(field, float(value))
    try:
        return json.loads(json.dumps(value))
    except TypeError:
        raise wrong(field, "text, a number or a list of them", value) from None
