"""python -m experiments.early_exit"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from experiments._options import ModelOptions
from interp.cli import run_command
from interp.defaults import TEXT_MODEL
from interp.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Options(ModelOptions):
    """Choose maze moves with linear heads on a frozen float32 model, and exit early when sure."""

    protocol: Literal["study", "navigator"] = "study"
    """study repeats the action study. navigator reads cell tokens, and certifies its gate."""
    layouts: Path | None = None
    """A JSON file of layouts. The navigator takes only its episodes, as test episodes."""
    seed: int = 0
    """For the layouts, their split and their states, and the random baselines."""
    out: Path | None = None
    """By default runs/early-exit-PROTOCOL."""
    overwrite: bool = False
    """Run again in a folder with a finished result, which moves to earlier/ in it."""


def run(options: Options) -> None:
    from interp.mazes import actions
    from interp.mazes.exit_study import run_study
    from interp.mazes.navigator import run_navigator

    if options.dtype not in ("auto", "float32"):
        raise InputError("Both protocols run in float32. Leave out --dtype.")
    out = options.out or Path(f"runs/early-exit-{options.protocol}")
    path = options.layouts
    layouts = actions.read_layouts(path) if path else actions.study_layouts(options.seed)
    model = replace(options, dtype="float32").open_model(TEXT_MODEL)
    if options.protocol == "study":
        outcome = run_study(model, layouts, seed=options.seed, out=out, overwrite=options.overwrite)
    else:
        episodes = actions.states_of(layouts, "episodes")
        outcome = run_navigator(
            model, episodes, seed=options.seed, out=out, overwrite=options.overwrite
        )
    print(outcome)
    print(f"\nresult.json, the traces, the gate and episodes.png are in {out}")


def main(argv: Sequence[str] | None = None) -> None:
    run_command("experiments.early_exit", Options, run, argv)


if __name__ == "__main__":
    main()
