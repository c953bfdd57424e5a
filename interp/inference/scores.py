"""Scores of a whole data set as a result, which resumes and can be saved."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from caches import digest
from interp.arguments import ANSWERS, checked
from interp.cache.score_labels import by_example
from interp.display import joined, with_interval
from interp.edits import Edits, describe_edits
from interp.encoding.encoder import Encoder
from interp.errors import InputError
from interp.inference.accuracy import accuracy_note, accuracy_table
from interp.inference.answers import answer_logprobs, answers_table
from interp.inference.choices import Answers, labels_in
from interp.inference.spellings import make_questions
from interp.inference.tokens import predicting_requests, token_logprobs, tokens_table
from interp.inference.views import scored_examples
from interp.inputs import Inputs, read_examples
from interp.layers import Tokens, stored_tokens
from interp.models.model import Model
from interp.results.model_sources import examples_source, model_options, model_source
from interp.results.provenance import Provenance
from interp.results.result import Contents, Result
from interp.results.views import Shown
from interp.text import Json
from probes.intervals import group_mean, interval

_N_SHOWN = 8


@dataclass(frozen=True, repr=False)
class Scores(Result):
    """The table of `answer_logprobs` or of `token_logprobs`, with a summary.

    Columns:
        ranked_by, accuracy: What picks an example's answer, and how often that is right.
        low, high: A 95% interval over groups.
        chance, constant: The accuracy of guessing, and of always picking the same one.
        score, mean: A column of the table, and its mean.
        n_examples, n_tokens, n_groups: How many were scored.
    """

    table: pd.DataFrame
    """That of `answer_logprobs`, or of `token_logprobs`."""
    title: str
    provenance: Provenance
    shown: Sequence[Shown] = ()
    edited: str = ""
    """A sentence on the edits, if there were any."""

    @property
    def by_example(self) -> pd.DataFrame:
        """A line for each example, with the labels that `Cache.add_labels` would store."""
        return by_example(self.table)

    @property
    def summary(self) -> pd.DataFrame:
        """Accuracy if the right answers are known, and else means, with intervals over groups."""
        if "right" in self.table:
            return accuracy_table(self.table)
        if "answer" in self.table:
            return _means(self.by_example, ["confidence", "prediction_logprob"], "examples")
        return _means(self.table, ["logprob", "entropy", "unedited_logprob", "kl"], "tokens")

    def contents(self) -> Contents:
        first_lines = self.table.head(_N_SHOWN).drop(
            columns=["group", "token_id", "token_ids"], errors="ignore"
        )
        if "token" in first_lines:
            first_lines["token"] = first_lines["token"].map(repr)
        notes = self.table.attrs.get("note", "").splitlines() or ["Scores are in nats."]
        return Contents(
            self.title,
            [*filter(None, [self.edited]), *notes],
            tables={"summary": self.summary, "first": first_lines},
            long_tables={"scores": self.table, "examples": self.by_example},
            findings=[f"{self.edited} {self._finding()}".strip()],
            examples=self.shown,
            defined_by=[answer_logprobs, token_logprobs, Scores],
        )

    def _finding(self) -> str:
        if "right" in self.table:
            return accuracy_note(self.summary)
        name, what = ("logprob", "a token")
        if "answer" in self.table:
            name, what = ("prediction_logprob", "the likeliest answer")
        line = self.summary.set_index("score").loc[name, ["mean", "low", "high"]]
        return f"The mean log-probability of {what} is {with_interval(*line)}."


@checked(answers=ANSWERS)
def score(
    model: Model,
    examples: Inputs,
    answers: Answers | None = None,
    *,
    right: str | None = None,
    tokens: Tokens | None = None,
    edits: Edits = None,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Scores:
    """`answer_logprobs` as a result, or without `answers` `token_logprobs`.

    `right` is as in the first. Scores are kept in the folder `out` as they come, so that calling
    again computes only those that are lacking. They are found by content: the weights, tokens,
    pixels, answers and edits.
    """
    if answers is None and right is not None:
        raise InputError("right names the right one among the answers, so give answers too.")
    if answers is not None and tokens is not None:
        raise InputError("Give answers to score those, or tokens to score the examples' own.")
    given = read_examples(examples, label_columns=labels_in(answers or ()))
    encoder = Encoder(model)
    folder = None if out is None else Path(out)
    options: dict[str, Json]
    shown = []
    if answers is None:
        tokens = "all" if tokens is None else tokens
        requests = predicting_requests(encoder, given, tokens, edits)
        table = tokens_table(encoder, requests, progress=progress, folder=folder)
        shown = scored_examples(encoder, [request.prompt for request in requests], table)
        options = {"tokens": stored_tokens(tokens)}
    else:
        questions = make_questions(encoder, given, answers, edits)
        requests = [question.prompt.request for question in questions]
        table = answers_table(encoder, questions, right, progress=progress, folder=folder)
        options = {"answers": answers, "right": right}
    if edits:
        effects = digest(
            [[(p.edit.effect, p.positions.tolist()) for p in r.edits] for r in requests]
        )
        options["edits"] = f"{describe_edits(edits)} {effects:.8}"
    sources = [model_source(model), examples_source([request.prompt for request in requests])]
    provenance = Provenance("score", {**options, **model_options(model)}, sources)
    title = f"Scores of {'answers' if answers else 'tokens'}"
    if not edits:
        return Scores(table, title, provenance, shown)
    taps = (placed.edit.tap for request in requests for placed in request.edits)
    places = joined(f"layer {tap.layer} ({tap.site})" for tap in taps)
    return Scores(
        table, f"{title}, with edits", provenance, shown, f"The model is edited at {places}."
    )


def _means(table: pd.DataFrame, columns: Sequence[str], unit: str) -> pd.DataFrame:
    lines = []
    for column in table.filter(columns):
        mean = interval(group_mean(table[column], table["group"]))
        lines.append({"score": column, "mean": mean.value, "low": mean.low, "high": mean.high})
    counts = {f"n_{unit}": len(table), "n_groups": table["group"].nunique()}
    return pd.DataFrame(lines).assign(**counts)
