"""A task's scores under each of several edits, paired with the unedited model's."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import pandas as pd

from interp import figures
from interp.arguments import ANSWERS, RULES, checked, dict_of
from interp.display import with_interval
from interp.edits import Edits
from interp.errors import InputError
from interp.inference.choices import Answers, labels_in
from interp.inference.scores import score
from interp.inputs import Inputs, read_examples
from interp.models.model import Model
from interp.results.provenance import Provenance
from interp.results.result import Contents, Result
from probes.intervals import group_mean, interval, share_interval

UNEDITED = "unedited"


@dataclass(frozen=True, repr=False)
class EditComparison(Result):
    """How well the model answers under each edit.

    Columns:
        variant: "unedited", or the name of the edits.
        accuracy, low, high: How often the likeliest answer is right, with a 95% interval.
        logprob: The mean log-probability of the right answer.
        effect, effect_low, effect_high: Its change from the unedited model, paired over groups.
        n_examples, n_groups: How many were scored.
    """

    table: pd.DataFrame
    """A line for each variant."""
    by_example: pd.DataFrame
    """A line for each variant and example."""
    provenance: Provenance

    def contents(self) -> Contents:
        lines = self.table.itertuples()
        scores = (f"{with_interval(x.accuracy, x.low, x.high)} for {x.variant}" for x in lines)
        return Contents(
            "Answers under edits",
            [f"Accuracy is {'; '.join(scores)}."],
            {"variants": self.table},
            {"examples": self.by_example},
            {"variants": partial(figures.variants, self.table)},
        )


@checked(variants=dict_of(RULES["edits"], "a dict of edits by name"), answers=ANSWERS)
def compare_edits(
    model: Model,
    examples: Inputs,
    variants: Mapping[str, Edits],
    answers: Answers,
    *,
    right: str | None = None,
    progress: bool = True,
) -> EditComparison:
    """Accuracy with no edit, and under each of the `variants`, which are edits by name.

    `right` is as in `answer_logprobs`. Without it, the first answer is the right one. Give a
    control among the variants, such as `edits.random_like(edit)` or as many other heads.
    """
    if not variants or UNEDITED in variants:
        raise InputError(f"variants needs one at least, and none named {UNEDITED!r}.")
    given = read_examples(examples, label_columns=labels_in(answers))
    scores = {
        str(name): score(model, given, answers, right=right, edits=edits, progress=progress)
        for name, edits in {UNEDITED: None, **variants}.items()
    }
    by_example = {name: _by_example(of_variant.table) for name, of_variant in scores.items()}
    lines = [{"variant": name, **_line(x, by_example[UNEDITED])} for name, x in by_example.items()]
    unedited = scores[UNEDITED].provenance
    edits = {name: x.provenance.options.get("edits") for name, x in scores.items()}
    return EditComparison(
        pd.DataFrame(lines),
        pd.concat(by_example, names=["variant"]).reset_index(),
        Provenance("edits", {**unedited.options, "variants": edits}, unedited.sources),
    )


def _by_example(answers: pd.DataFrame) -> pd.DataFrame:
    """Of several right answers, the likeliest counts."""
    is_right = answers["right"] if "right" in answers else ~answers["id"].duplicated()
    answers = answers.assign(correct=is_right)
    likeliest = answers.loc[answers.groupby("id", sort=False)["logprob"].idxmax()].set_index("id")
    of_right = answers[is_right].groupby("id")["logprob"].max()
    return likeliest[["group", "answer", "correct"]].assign(logprob=of_right)


def _line(edited: pd.DataFrame, unedited: pd.DataFrame) -> dict[str, float]:
    groups = edited["group"]
    accuracy = share_interval(edited["correct"].to_numpy(), groups)
    effect = interval(group_mean(edited["logprob"] - unedited["logprob"], groups))
    return {
        "accuracy": accuracy.value,
        "low": accuracy.low,
        "high": accuracy.high,
        "logprob": edited["logprob"].mean(),
        "effect": effect.value,
        "effect_low": effect.low,
        "effect_high": effect.high,
        "n_examples": len(edited),
        "n_groups": groups.nunique(),
    }
