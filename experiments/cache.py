"""python -m experiments.cache"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Literal

import interp
from experiments._input_options import InputOptions
from experiments._options import ModelOptions
from interp.cli import command_line, run_command, selection, words
from interp.defaults import IMAGE_MODEL, RUN, TEXT_MODEL
from interp.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Options(InputOptions, ModelOptions):
    """Run a model over examples and cache its activations. Running it again resumes."""

    tokens: str | None = None
    """image, last, all, response, assistant, an encoder's class or registers, a span's name,
    positions (0,-1) or a slice (1:). By default image if all have one, else last or class."""
    layers: list[str] | None = None
    """Such as 0 8 16 final. By default all."""
    site: list[str] = field(default_factory=lambda: ["residual"])
    """Any of residual, attention, mlp, heads, neurons, router, queries, keys, values, pattern,
    vision (the tower's own layers), or a module in a block, as mlp.up_proj.output."""
    onto: Literal["regions", "spans"] | None = None
    """Sum the attention patterns onto these before they are stored."""
    pool: Literal["mean", "mean-with-first", "last", "regions", "parts"] | None = None
    """Store the tokens' mean (without position 0, or with it), the last of them, or a row for each
    region or for each part of the span."""
    out: Path = RUN
    """The cache folder."""
    overwrite: bool = False
    """Replace whatever in that folder differs from this run, once the run is complete."""
    inspect: bool = False
    """Only print the architecture and the first example's tokens, and draw the token grid."""
    workers: int | None = None
    """Spread the run over this many Ray workers, each with a model. Needs the ray extra."""
    ray_address: str | None = None
    """A Ray cluster to use. By default a local Ray is started."""
    shard: str | None = None
    """I/N computes part I of N, counted from 0, as in a Slurm array."""


def run(options: Options, command: str) -> None:
    examples = options.examples()
    stream = iter(examples)
    first = next(stream)
    sees = any(e.images for e in examples) if isinstance(examples, list) else bool(first.images)
    is_maze = "on_path" in first.region_labels
    model = options.open_model(IMAGE_MODEL if sees else TEXT_MODEL, for_mazes=is_maze)
    if options.inspect:
        inspection = interp.inspect(model, first)
        print(inspection)
        if inspection.figure:
            interp.figures.save(inspection.figure, options.out / "token-grid")
            print(f"\nThe token grid is drawn in {options.out / 'token-grid.png'}")
        return
    try:
        cache = interp.capture(
            model,
            chain([first], stream),
            tokens=selection(options.tokens),
            layers=words(options.layers),
            site=words(options.site) or (),
            pool=options.pool,
            onto=options.onto,
            out=options.out,
            overwrite=options.overwrite,
            workers=options.workers,
            ray_address=options.ray_address,
            shard=_part(options.shard) if options.shard else None,
            command=command,
        )
    except interp.PartDone as done:
        print(done)
    else:
        print(cache)


def _part(shard: str) -> tuple[int, int]:
    numbers = re.fullmatch(r"(\d+)/(\d+)", shard)
    if not numbers:
        raise InputError(f"--shard takes I/N, such as 0/4, not {shard!r}.")
    return int(numbers[1]), int(numbers[2])


def main(argv: Sequence[str] | None = None) -> None:
    name = "experiments.cache"
    run_command(name, Options, partial(run, command=command_line(name, argv)), argv)


if __name__ == "__main__":
    main()
