"""Running the behavioural experiments, and setting what a model says beside what it represents."""

import json
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from string import Template
from typing import Any

import pandas as pd

from interp import display, figures
from interp.capturing.run import capture
from interp.defaults import is_study_model
from interp.errors import InputError, listed
from interp.mazes import drawings
from interp.mazes.behaviour.questions import EXPERIMENTS, PUBLISHED, Question
from interp.mazes.behaviour.replies import Replies, ask, read_replies
from interp.mazes.image_study import cell_labels
from interp.mazes.prompts import PROMPTS
from interp.mazes.task.generator import fixed_set
from interp.mazes.task.maze import Maze
from interp.mazes.task.pictures import cell_boxes
from interp.models.model import Model
from interp.probing.fitting import fit_probes
from interp.results import files as results
from interp.text import read_text
from probes.intervals import share_interval

_N_FOLDS = 4


@dataclass(frozen=True)
class Behaviour:
    marks: pd.DataFrame
    """A line for each thing judged in each reply."""
    tables: dict[str, pd.DataFrame]
    notes: list[str]

    def __str__(self) -> str:
        parts = [f"{name}\n{display.as_text(table)}" for name, table in self.tables.items()]
        return "\n\n".join([*parts, "\n".join(self.notes)])


def run_behaviour(
    model: Model | None = None,
    experiment: str = "all",
    *,
    out: str | os.PathLike[str],
    replies: str | os.PathLike[str] | None = None,
    prompts: Sequence[str | os.PathLike[str]] = (),
    max_new_tokens: int = 2048,
    thinking: bool = False,
    overwrite: bool = False,
) -> Behaviour:
    """Score a model, or a file of `replies`, or with neither the known solutions.

    Each file in `prompts` replaces the built-in prompt of its name, as in lookup.txt.
    """
    if experiment not in (*EXPERIMENTS, "all"):
        raise InputError(
            f"There is no experiment {experiment!r}. Use 'all', {listed(EXPERIMENTS)}."
        )
    out, texts, mazes = Path(out), _prompts(prompts), fixed_set()
    every = {q.id: (name, q) for name, make in EXPERIMENTS.items() for q in make(mazes)}
    asked = {id: own for id, own in every.items() if experiment in (own[0], "all")}
    if replies is not None:
        answers, note = read_replies(Path(replies), every), f"Replies from {Path(replies).name}."
        asked = _answered(asked, answers)
    elif model is None:
        answers, note = (
            {id: (q.known, True) for id, (_, q) in asked.items()},
            "The known solutions.",
        )
        _export([question for _, question in asked.values()], texts, out)
    else:
        usable = {id: own for id, own in every.items() if model.sees or own[1].axes is None}
        if not (wanted := asked.keys() & usable.keys()):
            raise InputError(f"{experiment} shows images, but {model.name} reads only text.")
        examples = [question.example(texts, thinking=thinking) for _, question in usable.values()]
        answers = ask(
            model, examples, wanted, out, max_new_tokens=max_new_tokens, overwrite=overwrite
        )
        # Experiments that an earlier run finished in this folder stay among its results.
        unfinished = {name for id, (name, _) in usable.items() if id not in answers}
        asked = {id: own for id, own in usable.items() if own[0] not in unfinished}
        note = f"{model.name}, greedy, at most {max_new_tokens} new tokens."
        note += "" if model.sees else " It reads only text, so questions with images are left out."
    marks, notes = _marks(asked, answers, out), [note]
    published = (
        model is not None and is_study_model(model.name) and model.recipe.random_seed is None
    )
    tables = {
        name: _table(name, own, published) for name, own in marks.groupby("experiment", sort=False)
    }
    notes += ["low and high bound the share correct, at 95%, over mazes."]
    notes += ["published is the study's count, on its own mazes and prompts."] * published
    if model is not None and "lookup" in tables:
        lookups = [question for name, question in asked.values() if name == "lookup"]
        tables["spoken-and-probed"] = _join(model, lookups, texts, marks, out, overwrite)
    drawn = drawings.draw_marks(marks, {id: question.maze for id, (_, question) in asked.items()})
    results.publish(out, "Behaviour", tables, drawn, notes=notes)
    return Behaviour(marks, tables, notes)


def _prompts(files: Sequence[str | os.PathLike[str]]) -> dict[str, str]:
    texts = dict(PROMPTS)
    for path in map(Path, files):
        if (name := path.stem.lower()) not in PROMPTS:
            raise InputError(
                f"Name {path.name} after the prompt that it replaces: {listed(PROMPTS, 20)}."
            )
        texts[name] = read_text(path).strip()
        needed, given = (
            set(Template(text).get_identifiers()) for text in (PROMPTS[name], texts[name])
        )
        if not texts[name] or needed - given:
            raise InputError(
                f"{path.name} needs text, with the placeholders {listed(f'${n}' for n in needed)}."
            )
    return texts


def _answered(
    asked: dict[str, tuple[str, Question]], answers: Replies
) -> dict[str, tuple[str, Question]]:
    """A prompt is scored on all its questions or on none, so that no count is quietly short."""
    begun = {question.prompt for id, (_, question) in asked.items() if id in answers}
    kept = {id: own for id, own in asked.items() if own[1].prompt in begun}
    if missing := [id for id in kept or asked if id not in answers]:
        raise InputError(f"There is no reply to {listed(missing, 3)}. Add them, empty if need be.")
    return kept


def _export(questions: Sequence[Question], texts: Mapping[str, str], out: Path) -> None:
    """The questions as files, so that replies can be made elsewhere."""
    (out / "images").mkdir(parents=True, exist_ok=True)
    lines = []
    for question in questions:
        example, name = (
            question.example(texts),
            f"images/{question.maze.name}-{'axes' if question.axes else 'no-axes'}.png",
        )
        if example.image:
            example.image.save(out / name)  # type: ignore[union-attr]
        line = {"id": example.id, "system": example.system, "prompt": example.prompt}
        lines.append(json.dumps(line | {"image": example.image and name}) + "\n")
    (out / "questions.jsonl").write_text("".join(lines))


def _marks(asked: Mapping[str, tuple[str, Question]], answers: Replies, out: Path) -> pd.DataFrame:
    lines, saved = [], []
    for id, (name, question) in asked.items():
        marks, place = (
            question.mark(*answers[id]),
            {"maze": question.maze.name, "level": question.maze.level},
        )
        lines += [{"experiment": name, "id": id, **place, **mark} for mark in marks]
        saved.append(json.dumps({"id": id, "reply": answers[id][0], "marks": marks}) + "\n")
    out.mkdir(parents=True, exist_ok=True)
    (out / "scores.jsonl").write_text("".join(saved))
    return pd.DataFrame(lines)


def _count(correct: pd.Series) -> str:
    return f"{correct.sum()}/{len(correct)}"


def _table(name: str, marks: pd.DataFrame, published: bool) -> pd.DataFrame:
    lines = []
    for condition, theirs in PUBLISHED[name].items():
        own = marks if condition == "overall" else marks[marks["condition"] == condition]
        if len(own):
            line: dict[str, Any] = {"condition": condition}
            line |= {
                f"L{level:.0f}": _count(part) for level, part in own.groupby("level")["correct"]
            }
            _, low, high = share_interval(own["correct"].to_numpy(), own["maze"].to_numpy())
            line |= {"total": _count(own["correct"]), "low": low, "high": high}
            line |= {"published": theirs} if published else {}
            causes = Counter(own["cause"].dropna()).most_common()
            lines.append(line | {"failures": ", ".join(f"{cause} {n}" for cause, n in causes)})
    return pd.DataFrame(lines)


def _join(
    model: Model,
    questions: Sequence[Question],
    texts: Mapping[str, str],
    marks: pd.DataFrame,
    out: Path,
    overwrite: bool,
) -> pd.DataFrame:
    """The cells that were asked about, read by a probe trained and tuned on other mazes."""
    mazes: dict[str, Maze] = {question.id: question.maze for question in questions}
    examples = [
        replace(
            q.example(texts),
            regions=cell_boxes(q.maze, axes=True),
            region_labels=cell_labels(q.maze),
        )
        for q in questions
    ]
    layers = figures.five_layers([*range(model.n_layers + 1), "final"])
    cache = capture(
        model, examples, layers=layers, pool="regions", out=out / "cache", overwrite=overwrite
    )
    probed = {}
    for fold in range(_N_FOLDS):
        test = cache.select(list(mazes)[fold::_N_FOLDS])
        train, tune = cache.select(
            id for id in mazes if id not in list(mazes)[fold::_N_FOLDS]
        ).split(3, 1)
        head = fit_probes(
            cache, "type", split=(train, tune, test), baselines=False, progress=False
        ).best
        for record in test.examples:
            said = head.predict(cache.regions(record.id, head.layer))
            probed[record.id] = dict(zip(mazes[record.id].cells, said, strict=True))
    own = marks[marks["experiment"] == "lookup"]
    own = own.assign(probed=[probed[m.id][m.asked] == m.condition for m in own.itertuples()])
    lines = []
    for condition in PUBLISHED["lookup"]:
        part, line = (
            own if condition == "overall" else own[own["condition"] == condition],
            {"cells": condition},
        )
        for name, column in (("spoken", "correct"), ("probe", "probed")):
            _, low, high = share_interval(part[column].to_numpy(), part["maze"].to_numpy())
            line |= {name: _count(part[column]), f"{name}_low": low, f"{name}_high": high}  # type: ignore[dict-item]
        lines.append(line)
    return pd.DataFrame(lines)
