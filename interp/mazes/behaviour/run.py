"""Running the behavioural experiments: get the replies, mark them, and write the results."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from caches import digest
from interp import display
from interp.arguments import MAZE, PATH, TEXT, checked, list_of
from interp.defaults import IMAGE_MODEL, is_study_model
from interp.errors import InputError, listed
from interp.mazes import drawings
from interp.mazes.behaviour.files import export_questions, read_prompts
from interp.mazes.behaviour.probed import MIN_MAZES, spoken_and_probed
from interp.mazes.behaviour.questions import EXPERIMENTS, Question
from interp.mazes.behaviour.replies import Replies, ReplyText, ask, read_replies
from interp.mazes.behaviour.tables import experiment_table
from interp.mazes.task.generator import fixed_set
from interp.mazes.task.maze import Maze
from interp.models.model import Model
from interp.results.files import file_name
from interp.results.model_sources import model_options, model_source
from interp.results.provenance import Provenance, file_source
from interp.results.result import Contents, Result
from interp.text import Json


@dataclass(frozen=True, repr=False)
class Behaviour(Result):
    marks: pd.DataFrame
    """A row for each thing judged in each reply."""
    tables: dict[str, pd.DataFrame]
    notes: list[str]
    scores: str
    """What scores.jsonl holds: each reply with its marks."""
    mazes: Mapping[str, Maze]
    """By question."""
    provenance: Provenance

    def contents(self) -> Contents:
        return Contents(
            "Behaviour",
            self.notes,
            self.tables,
            figures=drawings.mark_figures(self.marks, self.mazes),
            attachments={"scores.jsonl": lambda path: path.write_text(self.scores)},
        )

    def __repr__(self) -> str:
        parts = [f"{name}\n{display.as_text(table)}" for name, table in self.tables.items()]
        return "\n\n".join([*parts, "\n".join(self.notes)])


@dataclass(frozen=True)
class _Transcript:
    """The questions to score, and their replies."""

    questions: list[Question]
    replies: Replies
    origin: str
    """A note on where the replies came from."""


@checked(
    experiment=TEXT,
    mazes=list_of(MAZE, "a list of mazes"),
    replies=PATH,
    prompts=list_of(PATH, "a list of paths"),
)
def run_behaviour(
    model: Model | None = None,
    experiment: str = "all",
    *,
    out: str | os.PathLike[str],
    mazes: Sequence[Maze] | None = None,
    replies: str | os.PathLike[str] | None = None,
    prompts: Sequence[str | os.PathLike[str]] = (),
    max_new_tokens: int = 2048,
    thinking: bool = False,
    overwrite: bool = False,
) -> Behaviour:
    """Score a model, or a file of `replies`, or with neither the known solutions.

    `experiment` names those of docs/studies.md, and `thinking` lets the model think first. `mazes`
    are by default the fixed twelve. Each file in `prompts` replaces the built-in prompt of its
    name, as in lookup.txt.
    """
    if experiment not in (*EXPERIMENTS, "all"):
        raise InputError(
            f"There is no experiment {experiment!r}. Use 'all', {listed(EXPERIMENTS)}."
        )
    out = Path(out)
    prompt_texts = read_prompts(prompts)
    mazes = fixed_set() if mazes is None else _with_distinct_names(mazes)
    questions = [question for make in EXPERIMENTS.values() for question in make(mazes)]

    if replies is not None:
        transcript = _from_file(Path(replies), questions, experiment)
    elif model is None:
        transcript = _from_known_solutions(questions, experiment)
        export_questions(transcript.questions, prompt_texts, out)
    else:
        transcript = _from_model(
            model,
            questions,
            experiment,
            prompt_texts,
            out=out,
            max_new_tokens=max_new_tokens,
            thinking=thinking,
            overwrite=overwrite,
        )

    marks, scores = _mark_replies(transcript)
    published = model is not None and is_study_model(IMAGE_MODEL, model.identifying_facts())
    tables = {
        name: experiment_table(name, experiment_marks, published=published)
        for name, experiment_marks in marks.groupby("experiment", sort=False)
    }
    if model is not None and "lookup" in tables and len(set(mazes)) >= MIN_MAZES:
        tables["spoken-and-probed"] = spoken_and_probed(
            model, transcript.questions, prompt_texts, marks, out=out, overwrite=overwrite
        )
    notes = [transcript.origin, "low and high bound the share correct, at 95%, over mazes."]
    if published:
        notes.append("published is the study's count, on its own mazes and prompts.")
        notes.append("Its replies to minimal had a median of about 1,786 characters for text.")
    options: dict[str, Json] = {
        "experiments": list(marks["experiment"].unique()),
        "mazes": digest([maze.to_text() for maze in mazes])[:8],
        "prompts": digest(prompt_texts)[:8] if prompts else "built in",
    }
    sources = []
    if replies is not None:
        sources.append(file_source(replies))
    elif model is not None:
        sources.append(model_source(model))
        options |= {"max_new_tokens": max_new_tokens, "thinking": thinking, **model_options(model)}
    by_question = {question.id: question.maze for question in questions}
    provenance = Provenance("behaviour", options, sources)
    behaviour = Behaviour(marks, tables, notes, scores, by_question, provenance)
    behaviour.save(out)
    return behaviour


def _with_distinct_names(mazes: Sequence[Maze]) -> list[Maze]:
    """Names are parts of the questions' ids and of file names."""
    if not mazes:
        raise InputError("mazes must hold one maze at least.")
    names = [file_name(maze.name) for maze in mazes]
    if len({name.lower() for name in names}) < len(names):
        names = [f"{name}-{number}" for number, name in enumerate(names, 1)]
    return [replace(maze, name=name) for maze, name in zip(mazes, names, strict=True)]


def _select(questions: Sequence[Question], experiment: str) -> list[Question]:
    return [question for question in questions if experiment in (question.experiment, "all")]


def _from_file(path: Path, questions: Sequence[Question], experiment: str) -> _Transcript:
    """A prompt is scored on all its questions or on none, so that no count is quietly short."""
    replies = read_replies(path, [question.id for question in questions])
    selected = _select(questions, experiment)
    begun = {question.prompt for question in selected if question.id in replies}
    if begun:
        selected = [question for question in selected if question.prompt in begun]
    if missing := [question.id for question in selected if question.id not in replies]:
        raise InputError(f"There is no reply to {listed(missing, 3)}. Add them, empty if need be.")
    return _Transcript(selected, replies, f"Replies from {path.name}.")


def _from_known_solutions(questions: Sequence[Question], experiment: str) -> _Transcript:
    selected = _select(questions, experiment)
    replies = {question.id: ReplyText(question.known, finished=True) for question in selected}
    return _Transcript(selected, replies, "The known solutions.")


def _from_model(
    model: Model,
    questions: Sequence[Question],
    experiment: str,
    prompts: Mapping[str, str],
    *,
    out: Path,
    max_new_tokens: int,
    thinking: bool,
    overwrite: bool,
) -> _Transcript:
    origin = f"{model.name}, greedy, at most {max_new_tokens} new tokens."
    if not model.sees:
        questions = [question for question in questions if question.view == "text"]
        origin += " It reads only text, so questions with images are left out."
    wanted = {question.id for question in _select(questions, experiment)}
    if not wanted:
        raise InputError(f"{experiment} shows images, but {model.name} reads only text.")
    examples = [question.example(prompts, thinking=thinking) for question in questions]
    replies = ask(model, examples, wanted, out, max_new_tokens=max_new_tokens, overwrite=overwrite)
    # Experiments that an earlier run finished in this folder stay among its results.
    unfinished = {question.experiment for question in questions if question.id not in replies}
    answered = [question for question in questions if question.experiment not in unfinished]
    return _Transcript(answered, replies, origin)


def _mark_replies(transcript: _Transcript) -> tuple[pd.DataFrame, str]:
    """A row for each mark, and a line of JSON for each reply."""
    rows = []
    json_lines = []
    for question in transcript.questions:
        reply = transcript.replies[question.id]
        marks = question.mark(reply.text, reply.finished)
        about_question = {
            "experiment": question.experiment,
            "id": question.id,
            "maze": question.maze.name,
            "level": question.maze.level,
            "n_characters": len(reply.text),
        }
        rows += [{**about_question, **mark} for mark in marks]
        scored = {"id": question.id, "reply": reply.text, "marks": marks}
        json_lines.append(json.dumps(scored) + "\n")
    return pd.DataFrame(rows), "".join(json_lines)
