"""python -m experiments.score"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import interp
from experiments._input_options import InputOptions
from experiments._options import AnswerOptions, ModelOptions
from interp.cli import run_command, selection
from interp.defaults import IMAGE_MODEL, TEXT_MODEL


@dataclass(frozen=True, kw_only=True)
class Options(InputOptions, AnswerOptions, ModelOptions):
    """Score answers, or else the examples' own tokens. Running it again resumes."""

    inputs: list[str]
    """Paths: CSV, TSV, JSON Lines, Parquet, Arrow, text, COCO, a folder of images or a saved data
    set. With --split, the name of a data set on the hub."""
    right: str | None = None
    """A column with the right answer: its text, its number from 0 or its letter."""
    tokens: str | None = None
    """Without answers: all (the default), response, assistant, a span's name, positions or a
    slice."""
    cache: Path | None = None
    """A cache of the same examples, which gets the scores as labels."""
    prefix: str = ""
    """What those labels' names begin with."""
    out: Path = Path("runs/scores")
    """A result with other options moves to earlier/ in this folder."""


def run(options: Options) -> None:
    cache = interp.open_cache(options.cache) if options.cache else None
    labels = [*options.label_columns, *options.answer_columns()]
    examples = list(replace(options, label_columns=labels).examples())
    model = options.open_model(IMAGE_MODEL if any(e.images for e in examples) else TEXT_MODEL)
    scores = interp.score(
        model,
        examples,
        options.given_answers(),
        right=options.right,
        tokens=selection(options.tokens),
        out=options.out,
    )
    scores.save(options.out, inputs=options.files())
    print(f"{scores}\n\nThe results are in {options.out}")
    if cache is not None:
        cache.add_labels(scores, prefix=options.prefix)
        names = scores.by_example.drop(columns=["id", "group"]).add_prefix(options.prefix)
        print(f"{cache.folder} now has the labels {', '.join(names)}.")


def main(argv: Sequence[str] | None = None) -> None:
    run_command("experiments.score", Options, run, argv)


if __name__ == "__main__":
    main()
