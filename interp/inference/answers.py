"""The log-probability of each of a prompt's answers."""

from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import softmax

from interp.arguments import ANSWERS, checked
from interp.capturing.groups import group_of
from interp.edits import Edits
from interp.encoding.encoder import Encoder
from interp.inference.accuracy import accuracy_note, accuracy_table
from interp.inference.branches import answer, likeliest_spellings
from interp.inference.choices import Answers, labels_in
from interp.inference.noted import NotedTable
from interp.inference.right_answers import right_answers
from interp.inference.saved_windows import Arrays
from interp.inference.spellings import Question, cautions, make_questions
from interp.inference.windows import Work, in_windows
from interp.inputs import Inputs, read_examples
from interp.models.model import Model
from interp.tracing.run import Runner
from probes.intervals import Interval


@checked(answers=ANSWERS)
def answer_logprobs(
    model: Model,
    examples: Inputs,
    answers: Answers,
    *,
    right: str | None = None,
    edits: Edits = None,
    progress: bool = True,
) -> pd.DataFrame:
    """A line for each answer to each example, with the summed log-probability of its tokens.

    `answers` is a list for all examples, in which "{name}" stands for a label, or the name of a
    label that holds each example's own. `right` names a label with the right answer's text, number
    or letter. That adds `.attrs["accuracy"]`, with its `value`, `low` and `high`.

    An answer that starts with a space, or is given as token ids, is taken as it is. Otherwise the
    answers have a space before them if the unedited model finds them likelier so. Edits on the
    tokens "all" or "response" also act on the answers.

    Columns:
        id, group, answer: The example, and one of its answers.
        logprob: The log-probability of all the answer's tokens, in nats.
        share: Its share of the probability of that example's answers.
        tokens, token_ids: The tokens that were scored.
        right: Whether it is a right answer, if that is known.
    """
    given = read_examples(examples, label_columns=labels_in(answers))
    encoder = Encoder(model)
    questions = make_questions(encoder, given, answers, edits)
    return answers_table(encoder, questions, right, progress=progress)


def answers_table(
    encoder: Encoder,
    questions: Sequence[Question],
    right: str | None,
    *,
    progress: bool,
    folder: Path | None = None,
) -> pd.DataFrame:
    """That of `answer_logprobs`. With a `folder` it resumes."""
    examples = [question.prompt.example for question in questions]
    rights = right_answers(examples, [q.answers for q in questions], right) if right else None
    runner = cache(partial(Runner, encoder))  # a run that is finished already loads no weights
    scores = in_windows(
        encoder.model,
        questions,
        work_of,
        lambda window: _scores(runner(), window),
        title="Scoring",
        progress=progress,
        folder=folder,
    )
    table = _table(encoder, questions, scores)
    notes = list(cautions(questions))
    if rights:
        pairs = zip(questions, rights.places, strict=True)
        table["right"] = [n in places for q, places in pairs for n in range(len(q.answers))]
        accuracies = accuracy_table(table)
        table.attrs["accuracy"] = Interval(*accuracies.loc[0, ["accuracy", "low", "high"]])
        table.attrs["right"] = right
        first_right = table.loc[table["right"], "answer"].iloc[0]
        notes += [
            accuracy_note(accuracies),
            f"The label {right!r} is read as {rights.reading}, so that {first_right!r} is right "
            "in the first example.",
        ]
    table.attrs["note"] = "\n".join(notes)
    return table


def work_of(question: Question) -> Work:
    n_rows = sum(len(tokens) for spelling in question.spellings for tokens in spelling)
    steering = [edit.effect for edit in question.prompt.steering]
    return Work(question.prompt.request, n_rows, [question.spellings, steering])


def _scores(runner: Runner, questions: Sequence[Question]) -> list[Arrays]:
    if any(question.prompt.is_edited for question in questions):
        spellings = likeliest_spellings(runner, questions)
        spelt = [question.spelt(n) for question, n in zip(questions, spellings, strict=True)]
        logprobs = [values[0] for values in answer(runner, spelt, edited=True).logprobs]
    else:
        answered = answer(runner, questions, edited=False)
        spellings = answered.spellings
        logprobs = [values[n] for values, n in zip(answered.logprobs, spellings, strict=True)]
    return [
        {"spelling": np.array([spelling]), "logprob": values}
        for spelling, values in zip(spellings, logprobs, strict=True)
    ]


def _table(encoder: Encoder, questions: Sequence[Question], scores: Sequence[Arrays]) -> NotedTable:
    pairs = zip(questions, scores, strict=True)
    token_ids = [ids for q, arrays in pairs for ids in q.spellings[arrays["spelling"].item()]]
    text_of = encoder.texts_by_id(id for ids in token_ids for id in ids)
    tokens = [tuple(text_of[id] for id in ids) for ids in token_ids]
    given = (answer for question in questions for answer in question.answers)
    n_answers = [len(question.answers) for question in questions]
    return NotedTable(
        {
            "id": np.repeat([q.prompt.example.id for q in questions], n_answers),
            "group": np.repeat([group_of(q.prompt.request.prompt) for q in questions], n_answers),
            "answer": [
                answer if isinstance(answer, str) else "".join(texts)
                for answer, texts in zip(given, tokens, strict=True)
            ],
            "logprob": np.concatenate([arrays["logprob"] for arrays in scores]),
            "share": np.concatenate([softmax(arrays["logprob"]) for arrays in scores]),
            "tokens": tokens,
            "token_ids": token_ids,
        }
    )
