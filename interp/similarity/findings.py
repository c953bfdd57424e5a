"""The curves at their deepest layer, as a short table and as sentences."""

from collections.abc import Iterator

import pandas as pd

from interp.display import layer_names, with_interval

_COLUMNS = (
    *("condition", "measure", "value", "low", "high", "null", "excess_low", "excess_high"),
    *("centred", "pixels", "token_pixels", "words", "n_groups"),
)
_MAX_CONDITIONS = 4
_NOTHING = "cannot be told from 0"
_QUESTIONS = {
    "separation": "Within an image, are regions of one class more alike?",
    "class-gap": "Across groups, are rows of one class more alike?",
    "coordinate-gap": "Across images, are regions at the same place more alike?",
    "distance-gap": "Are neighbouring regions more alike than distant ones?",
    "corridor-slope": "Does similarity follow the corridors?",
}


def headline(curves: pd.DataFrame) -> pd.DataFrame:
    """Every difference at the deepest layer, or every measure if there is none."""
    return _deepest_differences(curves).filter(_COLUMNS).dropna(axis=1, how="all")


def _deepest_differences(curves: pd.DataFrame) -> pd.DataFrame:
    deepest = curves[layer_names(curves) == layer_names(curves).iloc[-1]]
    differences = deepest[deepest["kind"].isin(["gap", "slope"])]
    return (differences if len(differences) else deepest).reset_index(drop=True)


def findings(curves: pd.DataFrame) -> Iterator[str]:
    """A question and its answer for each difference. Conditions that agree are joined."""
    layer = layer_names(curves).iloc[-1]
    for measure, lines in _judged(curves):
        conclusions = lines.apply(_conclusion, axis=1)
        parts = [
            conclusion if len(alike) == len(lines) else f"{conclusion} in {_names(alike)}"
            for conclusion, alike in lines["condition"].groupby(conclusions, sort=False)
        ]
        first = lines.iloc[0]
        value = with_interval(*first[["value", "low", "high"]])
        where = f" in the condition {first['condition']}" if len(lines) > 1 else ""
        at = "the final layer" if layer == "final" else f"layer {layer}"
        answer = f"At {at}, {measure} {'; '.join(parts)}. It is {value}{where}."
        yield f"{_QUESTIONS.get(measure, '')} {answer}".strip()


def trends(curves: pd.DataFrame, differences: pd.DataFrame) -> Iterator[str]:
    """How each difference that is there changes with depth, and between two conditions."""
    layer = layer_names(curves).iloc[-1]
    for measure, lines in _judged(curves):
        if (lines.apply(_conclusion, axis=1) != _NOTHING).all():
            contrasts = [*_contrasts(differences[differences["measure"] == measure], layer)]
            yield from [f"{measure}: {' '.join(contrasts)}"] if contrasts else ()


def _judged(curves: pd.DataFrame) -> list[tuple[str, pd.DataFrame]]:
    """By measure, the deepest lines of those that have controls."""
    lines = _deepest_differences(curves)
    if "beyond_controls" not in lines:
        return []
    return list(lines[lines["beyond_controls"].notna()].groupby("measure", sort=False))


def _conclusion(line: pd.Series) -> str:
    if pd.isna(line["low"]):
        return "has too few groups for an interval"
    if line["low"] <= 0 <= line["high"]:
        return _NOTHING
    if pd.isna(line["null"]):
        return (
            "has no null, so its cause is untested (a null needs stored tokens, or boxes that "
            "groups have in common)"
        )
    if line["beyond_controls"]:
        return "is beyond its controls"
    is_slope_down = line["kind"] == "slope" and line["excess_high"] < 0
    if not (line["excess_low"] > 0 or is_slope_down):
        return "is not shown to exceed its null"
    names = {"pixels": "raw pixels", "words": "words alone"}
    raw_input = " or ".join(names[column] for column in line.filter(names).dropna().index)
    return f"exceeds its null, but {raw_input} may account for some or all of it"


def _names(conditions: pd.Series) -> str:
    return (
        ", ".join(conditions)
        if len(conditions) <= _MAX_CONDITIONS
        else f"{len(conditions)} conditions"
    )


def _contrasts(differences: pd.DataFrame, layer: str) -> Iterator[str]:
    by_layer = differences[differences["between"] == "layers"]
    if len(by_layer):
        line = by_layer.iloc[0]
        where = "" if len(by_layer) == 1 else f", in {line['at']},"
        yield (
            f"From layer {line['second']}{where} it {_trend(line['low'], line['high'])} "
            f"({line['difference']:+.3f}), and centred it "
            f"{_trend(line['centred_low'], line['centred_high'])} ({line['centred']:+.3f})."
        )
    by_condition = differences[
        (differences["between"] == "conditions") & (differences["at"] == layer)
    ]
    if len(by_condition) == 1:
        line = by_condition.iloc[0]
        yield (
            f"{line['first']} minus {line['second']} is {line['difference']:+.3f} "
            f"({line['low']:+.3f} to {line['high']:+.3f})."
        )


def _trend(low: float, high: float) -> str:
    if low > 0:
        return "rises"
    return "falls" if high < 0 else "does not clearly change"
