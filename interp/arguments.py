"""Checking the arguments of public functions. A parameter's name means the same in all of them.

These rules see only the value. Whether a layer, an id or a label exists is checked in its use.
"""

import functools
import inspect
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Set, ValuesView
from dataclasses import dataclass, replace
from typing import Any, ParamSpec, TypeVar

from interp.errors import InputError, listed
from interp.layers import as_slice, stored_tokens

_Parameters = ParamSpec("_Parameters")
_Returned = TypeVar("_Returned")


@dataclass(frozen=True)
class Rule:
    wanted: str
    """Completes "layer must be ..."."""
    accepts: Callable[[Any], object]
    as_given: bool = False
    """Otherwise NumPy's numbers become Python's, and arrays and generators become lists."""
    takes_sets: bool = True

    def __or__(self, other: "Rule") -> "Rule":
        return Rule(
            f"{self.wanted}, or {other.wanted}",
            lambda value: self.accepts(value) or other.accepts(value),
            self.as_given or other.as_given,
            self.takes_sets and other.takes_sets,
        )

    def called(self, wanted: str) -> "Rule":
        return replace(self, wanted=wanted)

    def check(self, name: str, given: object) -> object:
        value = given if self.as_given else _in_python_types(given)
        if not self.accepts(value) or (isinstance(given, set) and not self.takes_sets):
            raise InputError(f"{name} must be {self.wanted}, not {_shown(given)}.")
        return value


def checked(
    **own_rules: Rule,
) -> Callable[[Callable[_Parameters, _Returned]], Callable[_Parameters, _Returned]]:
    """Check each argument by its rule here or else in `RULES`. A default is always accepted."""

    def decorate(function: Callable[_Parameters, _Returned]) -> Callable[_Parameters, _Returned]:
        signature = inspect.signature(function)
        parameters = signature.parameters
        rules = {
            name: own_rules.get(name) or RULES[name]
            for name, parameter in parameters.items()
            if name not in ("self", "cls") and parameter.kind != parameter.VAR_KEYWORD
        }

        @functools.wraps(function)
        def with_checks(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Returned:
            bound = signature.bind(*args, **kwargs)
            for name, value in bound.arguments.items():
                if name in rules and value is not parameters[name].default:
                    bound.arguments[name] = rules[name].check(name, value)
            return function(*bound.args, **bound.kwargs)

        return with_checks

    return decorate


def _in_python_types(value: object) -> object:
    if hasattr(value, "tolist"):
        return value.tolist()
    if type(value) is tuple:
        return tuple(map(_in_python_types, value))
    if isinstance(value, list | range | Iterator | Set | ValuesView):
        return list(map(_in_python_types, value))
    return value


def _shown(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 60 and "\n" not in text else f"this {type(value).__name__}"


def of_class(name: str, wanted: str) -> Rule:
    """By name, since most classes lie above this module or take long to import."""
    return Rule(wanted, lambda value: any(c.__name__ == name for c in type(value).__mro__), True)


def whole_from(least: int) -> Rule:
    return Rule(f"a whole number from {least}", lambda v: WHOLE.accepts(v) and v >= least)


def one_of(*names: str) -> Rule:
    return Rule(f"one of {listed(names)}", lambda v: isinstance(v, str) and v in names)


def list_of(rule: Rule, wanted: str, *, n: int | None = None) -> Rule:
    def accepts(value: object) -> bool:
        if not isinstance(value, list | tuple):
            return False
        return n in (None, len(value)) and all(map(rule.accepts, value))

    return Rule(wanted, accepts, takes_sets=n is None)


def dict_of(rule: Rule, wanted: str) -> Rule:
    return Rule(wanted, lambda v: isinstance(v, Mapping) and all(map(rule.accepts, v.values())))


def _holds_numbers(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_holds_numbers, value))
    if hasattr(value, "dtype"):
        return getattr(value.dtype, "kind", "f") in "biuf"
    return isinstance(value, int | float)


def _is_input(value: object) -> bool:
    is_single = EXAMPLE.accepts(value) or isinstance(value, os.PathLike)
    is_many = isinstance(value, Iterable) or hasattr(value, "__getitem__")
    return bool(is_single or (is_many and not isinstance(value, bytes)))


NOTHING = Rule("None", lambda value: value is None)
TEXT = Rule("text", lambda value: isinstance(value, str))
SWITCH = Rule("True or False", lambda value: isinstance(value, bool))
WHOLE = Rule("a whole number", lambda value: type(value) is int)
NUMBER = Rule("a number", lambda value: type(value) in (int, float) and math.isfinite(value))
POSITIVE = Rule("a number above 0", lambda value: NUMBER.accepts(value) and value > 0)
SHARE = Rule("between 0 and 1", lambda value: POSITIVE.accepts(value) and value < 1)
COUNT = whole_from(1)
INDEX = whole_from(0)
PATH = Rule("a path", lambda value: isinstance(value, str | os.PathLike) and os.fspath(value))
FUNCTION = Rule("a function", callable)
DICT = Rule("a dict", lambda value: isinstance(value, Mapping))
NUMBERS = Rule("an array of numbers", _holds_numbers, as_given=True)
ARRAY = Rule(NUMBERS.wanted, lambda v: _holds_numbers(v) and not isinstance(v, int | float), True)
NAMES = TEXT | list_of(TEXT, "a list of names")
CLASS = Rule("one value of the label", lambda value: isinstance(value, str | int | float))
ID = (TEXT | WHOLE).called("an example's id")
TABLE = of_class("DataFrame", "a DataFrame")
EXAMPLE = of_class("Example", "one interp.Example")
INPUTS = Rule("a file, a table, a data set, or a list of rows or prompts", _is_input, True)
CACHE = of_class("Cache", "one cache, from capture or open_cache")
CACHE_OR_FOLDER = CACHE | PATH.called("its folder")
MAZE = of_class("Maze", "a Maze, as from Maze.from_text")
EDIT = of_class("Edit", "an edit from interp.edits")
CELL = list_of(WHOLE, "(row, column)", n=2)
HEAD_PAIRS = Rule(
    "a list of (layer, head) pairs", lambda v: v and list_of(list_of(INDEX, "", n=2), "").accepts(v)
)
_COLUMN = list_of(list_of(WHOLE, "one", n=1), "a column, as from a tensor's nonzero()")
_ROW = list_of(list_of(WHOLE, "several"), "a row, as from np.where", n=1)
_POSITIONS = WHOLE | list_of(WHOLE, "a list of them") | _COLUMN | _ROW
_IDS = INDEX | list_of(INDEX, "a list of them")
_REGION = (INDEX | TEXT).called("a region's number or label")
REGIONS = (
    _REGION
    | list_of(_REGION, "a list of those")
    | Rule("a dict such as {'kind': 'bus'}", lambda v: v and dict_of(CLASS, "").accepts(v))
)
UNITS = Rule("a number, or a list of them", lambda v: v not in ([], ()) and _IDS.accepts(v))
_LAYER = Rule(
    "one number from 0, or 'final'",
    lambda v: INDEX.accepts(v) or (isinstance(v, str) and (v.isdecimal() or v.lower() == "final")),
)
_SLICE = Rule("a slice", lambda v: isinstance(v, slice) and as_slice(stored_tokens(v)))
_ANSWER = Rule("an answer", lambda v: v not in ("", [], ()) and (TEXT | _IDS).accepts(v))
TWO_ANSWERS = list_of(_ANSWER, "a list of two answers, each text or token ids", n=2)
ANSWER_LIST = Rule(
    "a list of answers, each text or token ids",
    lambda v: v and list_of(_ANSWER, "").accepts(v),
    takes_sets=False,
)
LABEL_OF_ANSWERS = TEXT.called("the name of a label that holds them")
ANSWERS = ANSWER_LIST | LABEL_OF_ANSWERS
_EDITS = EDIT | list_of(EDIT, "a list of them")

RULES = {
    "answers": TWO_ANSWERS,
    "axes": SWITCH,
    "away": CLASS,
    "by": TEXT.called("a label's name"),
    "cache": CACHE,
    "cell_size": whole_from(8),
    "classes": list_of(CLASS, "a list of values of the label"),
    "contrasts": dict_of(FUNCTION, "a dict of functions by name"),
    "controls": SWITCH,
    "edit": EDIT,
    "edits": _EDITS | dict_of(_EDITS | NOTHING, "a dict of those by example id"),
    "example": EXAMPLE,
    "examples": INPUTS,
    "folder": PATH,
    "heads": UNITS,
    "id": ID,
    "label": TEXT.called("a label's name"),
    "layer": _LAYER,
    "layers": _LAYER | list_of(_LAYER, "a list of those") | DICT.called("the keys of a dict"),
    "leave_out": list_of(CLASS, "a list of values of the label"),
    "max_rows": whole_from(4),
    "max_new_tokens": COUNT,
    "maze": MAZE,
    "model": of_class("Model", "what interp.load_model returns"),
    "move_start": SWITCH,
    "n_random": INDEX,
    "neurons": UNITS,
    "onto": one_of("regions", "spans"),
    "out": PATH,
    "over": TEXT | list_of(TEXT | INDEX, "a flat list of span names and region numbers"),
    "overwrite": SWITCH,
    "pair_by": TEXT,
    "path": PATH,
    "pool": TEXT.called("a pool's name, such as 'mean'"),
    "progress": SWITCH,
    "regions": REGIONS,
    "relative": SWITCH,
    "right": TEXT.called("a label's name"),
    "scale": NUMBER,
    "scales": list_of(NUMBER, "a list of numbers"),
    "seed": INDEX,
    "device": TEXT | of_class("device", "a torch.device"),
    "site": TEXT.called("a site's name, such as 'residual'"),
    "target": TEXT.called("a label's name"),
    "thinking": SWITCH,
    "tokens": (TEXT | _POSITIONS | _SLICE).called("a name, positions or a slice"),
    "top": COUNT,
    "toward": CLASS,
    "transfer": SWITCH,
}
