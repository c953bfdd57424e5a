"""Each experiment's table of counts, beside those that the study published."""

from collections import Counter
from collections.abc import Iterator

import pandas as pd

from interp.text import Label
from probes.intervals import share_interval

PUBLISHED = {
    "solve": {
        "text, moves": "4/12",
        "image, moves": "1/12",
        "text, runs": "3/12",
        "image, runs": "1/12",
    },
    "minimal": {"text": "0/12", "image": "0/12"},
    "lookup": {
        "start": "12/12",
        "goal": "8/12",
        "floor": "24/36",
        "wall": "23/36",
        "overall": "67/96",
    },
    "size": {"axes": "5/5", "no-axes": "5/5", "overall": "10/10"},
    "pointing": {
        "S or E, no-axes": "4/6",
        "coordinate, axes": "1/12",
        "coordinate, no-axes": "0/12",
        "overall": "5/30",
    },
    "points": {"returned JSON": "0/3", "started at S": "", "ended at E": "", "solved": ""},
    "polyline": {
        "returned JSON": "3/3",
        "started at S": "3/3",
        "ended at E": "0/3",
        "solved": "0/3",
    },
}
"""The study's counts for Qwen3.5-4B, on its own mazes and prompts. It also orders our tables."""


def by_condition(experiment: str, marks: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """Each condition of one experiment that has marks, and those marks."""
    for condition in PUBLISHED[experiment]:
        chosen = marks if condition == "overall" else marks[marks["condition"] == condition]
        if len(chosen):
            yield condition, chosen


def count_text(correct: pd.Series) -> str:
    return f"{correct.sum()}/{len(correct)}"


def interval_over_mazes(marks: pd.DataFrame, column: str) -> tuple[float, float]:
    """The 95% bounds on the share of marks for which `column` is true."""
    _, low, high = share_interval(marks[column].to_numpy(), marks["maze"].to_numpy())
    return low, high


def experiment_table(experiment: str, marks: pd.DataFrame, *, published: bool) -> pd.DataFrame:
    """A row for each condition: counts by level and in total, an interval, length and failures."""
    rows = []
    for condition, chosen in by_condition(experiment, marks):
        row: dict[str, Label] = {"condition": condition}
        for level, correct in chosen.groupby("level")["correct"]:
            row[f"L{level:.0f}"] = count_text(correct)
        row["total"] = count_text(chosen["correct"])
        row["low"], row["high"] = interval_over_mazes(chosen, "correct")
        row["median_characters"] = round(chosen.drop_duplicates("id")["n_characters"].median())
        if published:
            row["published"] = PUBLISHED[experiment][condition]
        causes = Counter(chosen["cause"].dropna()).most_common()
        row["failures"] = ", ".join(f"{cause} {count}" for cause, count in causes)
        rows.append(row)
    return pd.DataFrame(rows)
