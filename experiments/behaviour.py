"""python -m experiments.behaviour"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from experiments._options import ModelOptions
from interp.cli import run_command
from interp.defaults import IMAGE_MODEL
from interp.errors import InputError

Experiment = Literal["all", "solve", "minimal", "lookup", "size", "pointing", "points", "polyline"]


@dataclass(frozen=True, kw_only=True)
class Options(ModelOptions):
    """Ask a model about mazes, and score what it says. Running it again resumes."""

    experiment: Experiment = "all"
    """Which questions to ask."""
    mazes: Path | None = None
    """A text file of your own mazes, in # . S and E, with blank lines between them."""
    max_new_tokens: int = 2048
    """The limit for one reply. 256 is enough for SmolVLM."""
    thinking: bool = False
    """Let the model think first. Only its answer is scored."""
    prompts: list[Path] = field(default_factory=list)
    """Text files that replace the built-in prompts of their names, such as lookup.txt."""
    replies: Path | None = None
    """Score this JSON Lines or CSV file of id and reply, with no model."""
    dry_run: bool = False
    """Score the known solutions, with no model, and write out the questions."""
    out: Path | None = None
    """By default runs/behaviour, or runs/behaviour-dry-run, or runs/behaviour-replies."""
    overwrite: bool = False
    """Replace saved replies that came from another model or other settings."""


def run(options: Options) -> None:
    from interp.mazes import read_mazes
    from interp.mazes.behaviour import run_behaviour

    if options.dry_run and options.replies:
        raise InputError("Give either --dry-run or --replies.")
    mazes = read_mazes(options.mazes) if options.mazes else None
    if options.dry_run or options.replies:
        model = None
        default_out = "runs/behaviour-dry-run" if options.dry_run else "runs/behaviour-replies"
    else:
        model = options.open_model(IMAGE_MODEL, for_mazes=True)
        default_out = "runs/behaviour"
    out = options.out or Path(default_out)
    behaviour = run_behaviour(
        model,
        options.experiment,
        out=out,
        mazes=mazes,
        replies=options.replies,
        prompts=options.prompts,
        max_new_tokens=options.max_new_tokens,
        thinking=options.thinking,
        overwrite=options.overwrite,
    )
    print(f"{behaviour}\n\nThe tables, the figures and scores.jsonl are in {out}")


def main(argv: Sequence[str] | None = None) -> None:
    run_command("experiments.behaviour", Options, run, argv)


if __name__ == "__main__":
    main()
