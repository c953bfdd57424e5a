"""Scoring answers as short branches from their prompt."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int64

from interp.inference.spellings import Question, TokenIds
from interp.inference.vocabulary import FinalRows, final_rows, predictions
from interp.tracing.continuations import OpenPrompt
from interp.tracing.requests import Request
from interp.tracing.run import Runner


@dataclass(frozen=True)
class Branches:
    """The requests that some prompts' answers need, and where each answer's tokens are read."""

    requests: list[Request]
    rows: Int64[np.ndarray, " token"]
    """For each token of each answer: the row that predicts it, among the requests' rows."""
    token_ids: Int64[np.ndarray, " token"]
    first_token_of_answer: Int64[np.ndarray, " answer"]
    first_answer_of_prompt: Int64[np.ndarray, " prompt"]

    @classmethod
    def of(cls, prompts: Sequence[OpenPrompt], answers: Sequence[Sequence[TokenIds]]) -> "Branches":
        requests = []
        rows: list[int] = []
        n_rows = 0
        for prompt, its_answers in zip(prompts, answers, strict=True):
            # An answer's last token need not run, and one branch serves all that it begins with.
            first_row: dict[TokenIds, int] = {}
            longest: TokenIds | None = None
            for begun in sorted({answer[:-1] for answer in its_answers}, reverse=True):
                if longest is None or longest[: len(begun)] != begun:
                    longest = begun
                    requests.append(prompt.followed_by(begun))
                    n_rows += len(begun) + 1
                first_row[begun] = n_rows - len(longest) - 1
            for answer in its_answers:
                rows += range(first_row[answer[:-1]], first_row[answer[:-1]] + len(answer))
        every_answer = [answer for its_answers in answers for answer in its_answers]
        return cls(
            requests,
            np.array(rows),
            np.concatenate(every_answer),
            first_token_of_answer=_starts([len(answer) for answer in every_answer]),
            first_answer_of_prompt=_starts([len(its_answers) for its_answers in answers]),
        )

    @property
    def first_token_of_prompt(self) -> Int64[np.ndarray, " prompt"]:
        return self.first_token_of_answer[self.first_answer_of_prompt]

    def summed(self, logprobs: Float[np.ndarray, "*run token"]) -> Float[np.ndarray, "*run answer"]:
        return np.add.reduceat(logprobs, self.first_token_of_answer, axis=-1)


@dataclass(frozen=True)
class Answered:
    """One pass over some questions."""

    spellings: list[int]
    """For each question, the one of its spellings that is likeliest over all its answers."""
    logprobs: list[Float[np.ndarray, "spelling answer"]]
    after_prompt: FinalRows
    """A row for each question, from which its answers' first tokens are predicted."""


def answer(runner: Runner, questions: Sequence[Question], *, edited: bool) -> Answered:
    """Score every spelling of every answer, with the questions' edits or without."""
    branches = Branches.of(
        [question.prompt if edited else question.prompt.unedited() for question in questions],
        [[tokens for spelling in q.spellings for tokens in spelling] for q in questions],
    )
    final = final_rows(runner, branches.requests)
    summed = branches.summed(predictions(runner, final, branches.rows, branches.token_ids).logprob)
    by_question = np.split(summed, branches.first_answer_of_prompt[1:])
    logprobs = [
        values.reshape(len(question.spellings), -1)
        for values, question in zip(by_question, questions, strict=True)
    ]
    return Answered(
        [int(np.logaddexp.reduce(values, axis=1).argmax()) for values in logprobs],
        logprobs,
        FinalRows(final.states, final.state_of[branches.rows[branches.first_token_of_prompt]]),
    )


def likeliest_spellings(runner: Runner, questions: Sequence[Question]) -> list[int]:
    """Under the unedited model. If no spelling has a rival, nothing runs."""
    if all(len(question.spellings) == 1 for question in questions):
        return [0] * len(questions)
    return answer(runner, questions, edited=False).spellings


def _starts(lengths: Sequence[int]) -> Int64[np.ndarray, " part"]:
    return np.cumsum(lengths) - lengths
