"""Which of two answers a model prefers, by the logits of their first tokens."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Float, Int64
from torch import Tensor

from interp.arguments import LABEL_OF_ANSWERS, TWO_ANSWERS, checked
from interp.capturing.groups import group_of
from interp.edits import Edits
from interp.encoding.encoder import Encoder
from interp.errors import InputError, about
from interp.inference.answers import work_of
from interp.inference.branches import answer, likeliest_spellings
from interp.inference.choices import Answers, labels_in
from interp.inference.noted import NotedSeries
from interp.inference.saved_windows import Arrays
from interp.inference.spellings import Question, Spelling, cautions, make_questions
from interp.inference.vocabulary import final_rows
from interp.inference.windows import in_windows
from interp.inputs import Inputs, read_examples
from interp.models.model import Model
from interp.tracing.run import Runner

_N_PAIRS_SHOWN = 4
_ROWS_AT_ONCE = 512


@dataclass(frozen=True)
class Compared:
    """The first token of each of two answers."""

    token_ids: tuple[int, int]
    texts: tuple[str, str]
    is_cut: bool
    """Whether either answer has more tokens than its first."""

    def __str__(self) -> str:
        first, second = self.texts
        words = f"{first!r} minus {second!r}"
        return f"{words} (the answers' first tokens)" if self.is_cut else words


class _Shared(dict[str, object]):
    """pandas copies a Series' attrs for every slice of it, which would take quadratic time."""

    def __deepcopy__(self, memo: object) -> "_Shared":
        return self


@checked(answers=TWO_ANSWERS | LABEL_OF_ANSWERS)
def logit_difference(
    model: Model, examples: Inputs, answers: Answers, *, edits: Edits = None, progress: bool = True
) -> pd.Series:
    """For each example, the next-token logit of the first answer minus that of the second.

    `answers` is a pair for all examples, in which "{name}" stands for a label, or the name of a
    label that holds each example's own pair. They are spelt as in `answer_logprobs`. The result
    prints the tokens that were compared, and has each example's in `.attrs["tokens"]`.
    """
    given = read_examples(examples, label_columns=labels_in(answers))
    encoder = Encoder(model)
    questions = make_questions(encoder, given, answers, edits)
    for question in questions:
        if len(question.answers) != 2:
            raise InputError(
                f"{question.prompt.example.title} has {len(question.answers)} answers, but a "
                "difference takes two. answer_logprobs takes any number."
            )
    runner = Runner(encoder)
    scores = in_windows(
        model,
        questions,
        work_of,
        lambda window: _differences(runner, window),
        title="Scoring",
        progress=progress,
    )
    compared: list[Compared] = []
    known: dict[Spelling, Compared] = {}
    for question, arrays in zip(questions, scores, strict=True):
        spelling = question.spellings[int(arrays["spelling"])]
        if spelling not in known:
            with about(question.prompt.example.title):
                known[spelling] = first_tokens(encoder, spelling)
        compared.append(known[spelling])
    ids = [example.id for example in given]
    values = [float(arrays["difference"]) for arrays in scores]
    differences = NotedSeries(values, ids, name="logit_difference")
    differences.attrs["tokens"] = _Shared(zip(ids, [c.texts for c in compared], strict=True))
    groups = [group_of(question.prompt.request.prompt) for question in questions]
    differences.attrs["groups"] = _Shared(zip(ids, groups, strict=True))
    differences.attrs["note"] = "\n".join([_what_was_compared(compared), *cautions(questions)])
    return differences


def _differences(runner: Runner, questions: Sequence[Question]) -> list[Arrays]:
    if any(question.prompt.is_edited for question in questions):
        spellings = likeliest_spellings(runner, questions)
        final = final_rows(runner, [question.prompt.request for question in questions])
    else:
        answered = answer(runner, questions, edited=False)
        spellings = answered.spellings
        final = answered.after_prompt
    chosen = (question.spellings[n] for question, n in zip(questions, spellings, strict=True))
    token_ids = np.array([[tokens[0] for tokens in spelling] for spelling in chosen])
    differences = logit_differences(runner, final.states[final.state_of], token_ids)
    return [
        {"spelling": np.array(spelling), "difference": difference}
        for spelling, difference in zip(spellings, differences, strict=True)
    ]


def _what_was_compared(compared: Sequence[Compared]) -> str:
    counts = Counter(compared).most_common()
    shown = [f"{tokens} in {n:,} of {len(compared):,}" for tokens, n in counts[:_N_PAIRS_SHOWN]]
    if len(counts) > _N_PAIRS_SHOWN:
        shown.append(f"and {len(counts) - _N_PAIRS_SHOWN:,} more pairs")
    return f"Compared {', '.join(shown)}."


def first_tokens(encoder: Encoder, spelling: Spelling) -> Compared:
    first, second = spelling
    first_text, second_text = encoder.token_texts([first[0], second[0]])
    if first[0] == second[0]:
        raise InputError(
            f"Both answers begin with the token {first_text!r}, as the model would write them. "
            "Move what they share to the end of the prompt or to a prefill, or score them whole "
            "with answer_logprobs."
        )
    is_cut = len(first) > 1 or len(second) > 1
    return Compared((first[0], second[0]), (first_text, second_text), is_cut)


def logit_differences(
    runner: Runner, final: Float[Tensor, "row width"], token_ids: Int64[np.ndarray, "row 2"]
) -> Float[np.ndarray, " row"]:
    """The logit of each row's first token minus that of its second, from normed states."""
    parts = []
    for start in range(0, len(final), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        distinct, columns = np.unique(token_ids[rows], return_inverse=True)
        logits = runner.logits(final[rows], distinct.tolist()).cpu().numpy()
        first, second = np.take_along_axis(logits, columns.reshape(-1, 2), axis=1).T
        parts.append(first - second)
    differences = np.concatenate(parts, dtype=float)
    if not np.isfinite(differences).all():
        raise InputError("The logits are not finite. Use float32 or bfloat16.")
    return differences
