"""The examples of a sweep, each with its answers' tokens and its places."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from interp.arguments import ANSWERS, TEXT, Rule, list_of
from interp.capturing.groups import group_of
from interp.encoding.encoder import Encoder
from interp.encoding.prompts import Positions, Prompt
from interp.errors import InputError, about, listed
from interp.examples import Example
from interp.inference.answers import work_of
from interp.inference.branches import answer
from interp.inference.choices import Answer, Answers, answers_of, labels_in
from interp.inference.differences import first_tokens
from interp.inference.spellings import Question, Spelling, TokenIds, check_open, make_questions
from interp.inference.windows import windows
from interp.inputs import Inputs, read_examples
from interp.interventions.places import Place, Rows
from interp.tracing.continuations import OpenPrompt, open_prompts
from interp.tracing.requests import Request
from interp.tracing.run import Runner

Metric = Literal["logit_difference", "logprob", "kl"]
SweepAnswers = Answers | Sequence[Sequence[str]] | None
"""As in `logit_difference`, or a list with each example's own answers."""
_BY_EXAMPLE = list_of(list_of(TEXT, "texts"), "a list with each example's own texts")
SWEEP_ANSWERS = ANSWERS | Rule(
    _BY_EXAMPLE.wanted,
    lambda value: _BY_EXAMPLE.accepts(value) and value and all(map(ANSWERS.accepts, value)),
    takes_sets=False,
)


@dataclass(frozen=True, eq=False)
class Case:
    prompt: Prompt
    request: Request
    """For the rows that the metric reads. An answer that is scored whole follows the prompt."""
    token_ids: TokenIds
    """The two tokens that are compared, or those of that answer."""
    source: "Case | None" = None
    """What is patched into it."""
    places: dict[Place, Positions] = field(default_factory=dict)

    @property
    def group(self) -> str:
        return group_of(self.prompt)


def given_examples(examples: Inputs, answers: SweepAnswers = None) -> list[Example]:
    """One example may be in several pairs, so those that come as such can repeat an id."""
    if (
        isinstance(examples, list | tuple)
        and examples
        and all(isinstance(e, Example) for e in examples)
    ):
        return list(examples)
    labels = [] if answers is None or _are_by_example(answers) else labels_in(answers)  # type: ignore[arg-type]
    return read_examples(examples, label_columns=labels)


def make_cases(
    runner: Runner,
    examples: Sequence[Example],
    sources: Sequence[Example] | None,
    answers: SweepAnswers,
    metric: Metric,
) -> list[Case]:
    """Labels that hold answers are those of the sources, if there are some."""
    if sources is not None and len(sources) != len(examples):
        raise InputError(
            f"source has {len(sources)} examples and into has {len(examples)}, but they are paired "
            "one to one."
        )
    pairs = list(zip(*([examples, sources] if sources else [examples]), strict=True))
    encoder = runner.encoder
    if metric == "kl":
        return [_case(_open_prompts(encoder, pair), (), ()) for pair in pairs]
    questions = [
        make_questions(encoder, pair, its_answers)
        for pair, its_answers in zip(pairs, _answers_by_case(pairs, answers, metric), strict=True)
    ]
    cases = []
    for of_pair, spelling in zip(questions, _spellings(runner, questions), strict=True):
        prompts = [question.prompt for question in of_pair]
        if metric == "logprob":
            cases.append(_case(prompts, spelling[0], following=spelling[0][:-1]))
            continue
        with about(prompts[0].example.title):
            cases.append(_case(prompts, first_tokens(encoder, spelling).token_ids, ()))
    return cases


def with_places(
    encoder: Encoder, cases: Sequence[Case], over: str | Sequence[str | int], *, in_tower: bool
) -> list[Case]:
    """An example that lacks a span or a label takes no part at that place."""
    from_end = len({len(case.prompt.ids) for case in cases}) > 1

    def placed(case: Case) -> Case:
        with about(case.prompt.example.title):
            places = Rows(encoder, case.prompt, in_tower).places(over, from_end=from_end)
        return replace(case, places=places, source=case.source and placed(case.source))

    cases = [*map(placed, cases)]
    names = {place.name for case in cases for place in case.places}
    names |= {name for case in cases for name in case.prompt.example.region_labels}
    lacking = [] if isinstance(over, str) else [name for name in over if name not in names]
    if lacking or not any(case.places for case in cases):
        example = cases[0].prompt.example
        raise InputError(
            f"No example has {listed(lacking or [over])} to sweep over. The first has the spans "
            f"{listed(example.spans)}, and the labels of regions {listed(example.region_labels)}."
        )
    return cases


def with_controls(
    encoder: Encoder, cases: Sequence[Case], *, in_tower: bool, any_kind: bool, seed: int
) -> list[Case]:
    rng = np.random.default_rng(seed)
    controlled = []
    for case in cases:
        rows = Rows(encoder, case.prompt, in_tower)
        swept = swept_rows(case)
        others = {
            place.control: rows.elsewhere(positions, swept, rng, any_kind=any_kind)
            for place, positions in case.places.items()
        }
        controls = {place: positions for place, positions in others.items() if len(positions)}
        controlled.append(replace(case, places=case.places | controls))
    return controlled


def swept_rows(case: Case) -> Positions:
    places = (positions for place, positions in case.places.items() if not place.is_control)
    return np.concatenate([np.empty(0, np.int64), *places])


def what_is_measured(encoder: Encoder, cases: Sequence[Case], metric: Metric) -> str:
    """As the subject of a sentence."""
    if metric == "kl":
        return "The KL divergence of the next token from the unedited model"
    (commonest, n_cases), *_ = Counter(case.token_ids for case in cases).most_common(1)
    texts = encoder.token_texts(list(commonest))
    example = (
        " minus ".join(map(repr, texts)) if metric == "logit_difference" else repr("".join(texts))
    )
    if n_cases < len(cases):
        example = f"each example's own, such as {example}"
    name = "logit difference" if metric == "logit_difference" else "log-probability"
    return f"The {name} ({example})"


def _case(prompts: Sequence[OpenPrompt], token_ids: TokenIds, following: TokenIds) -> Case:
    first, *sources = (Case(p.request.prompt, p.followed_by(following), token_ids) for p in prompts)
    return replace(first, source=sources[0] if sources else None)


def _open_prompts(encoder: Encoder, examples: Sequence[Example]) -> list[OpenPrompt]:
    prompts = list(open_prompts(encoder, examples, None))
    for prompt in prompts:
        with about(prompt.example.title):
            check_open(encoder, prompt.request.prompt)
    return prompts


def _are_by_example(answers: SweepAnswers) -> bool:
    first = None if answers is None or isinstance(answers, str) else answers[0]
    return isinstance(first, list | tuple) and isinstance(first[0], str)


def _answers_by_case(
    pairs: Sequence[Sequence[Example]], answers: SweepAnswers, metric: Metric
) -> list[list[Answer]]:
    if answers is None:
        raise InputError(f"The metric {metric!r} needs answers. Only 'kl' does without.")
    if _are_by_example(answers) and len(answers) != len(pairs):
        raise InputError(f"answers has {len(answers)} lists, but there are {len(pairs)} examples.")
    by_case = []
    for number, (*_, example) in enumerate(pairs):
        with about(example.title):
            given = answers[number] if _are_by_example(answers) else answers
            by_case.append(answers_of(example, given))  # type: ignore[arg-type]
            if metric == "logit_difference" and len(by_case[-1]) != 2:
                raise InputError(f"A logit difference takes two answers, not {len(by_case[-1])}.")
    return by_case


def _spellings(runner: Runner, questions: Sequence[Sequence[Question]]) -> list[Spelling]:
    """For each case, that of its first example's spellings which is likeliest over them all."""
    asked = [
        (number, replace(question, spellings=of_pair[0].spellings))
        for number, of_pair in enumerate(questions)
        for question in of_pair
        if len(of_pair[0].spellings) > 1
    ]
    totals = [np.full(len(of_pair[0].spellings), -np.inf) for of_pair in questions]
    for window in windows(runner.encoder.model, [work_of(question) for _, question in asked]):
        answered = answer(runner, [asked[index][1] for index in window], edited=False)
        for index, logprobs in zip(window, answered.logprobs, strict=True):
            number = asked[index][0]
            totals[number] = np.logaddexp(totals[number], np.logaddexp.reduce(logprobs, axis=1))
    pairs = zip(questions, totals, strict=True)
    return [of_pair[0].spellings[int(total.argmax())] for of_pair, total in pairs]
