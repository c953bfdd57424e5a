"""python -m analyses.probe"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal

from tyro.conf import Positional

import interp
from interp.cli import run_command, words
from interp.defaults import RUN


@dataclass(frozen=True, kw_only=True)
class Options:
    """Fit a probe at every layer of a cache, split by group, and test it against baselines."""

    cache: Positional[Path] = RUN
    """The cache folder."""
    target: list[str]
    """A label of examples, regions or tokens, or several that are numbers. Mazes have type, row,
    column, on_path and distance."""
    out: Path | None = None
    """By default CACHE/probe-TARGET. A result with other options moves to earlier/ in it."""
    layers: list[str] | None = None
    """Such as 0 8 16 final. By default all that are cached."""
    site: str | None = None
    """By default the cache's first."""
    pool: Literal["mean", "mean-with-first", "last", "concat", "tokens"] | None = None
    """For a label of examples: one row for each example, rather than each stored row. For a label
    of regions, tokens: a row for each visual token, labelled by what covers it."""
    background: str | None = None
    """With --pool tokens: the class of tokens that no region covers. By default none."""
    method: Literal["logistic", "means", "component", "mlp", "attention"] = "logistic"
    """logistic (ridge for numbers), the difference of means, the first principal component, a small
    MLP, or attention over an example's tokens."""
    folds: int | None = None
    """Of cross-validation, or 1 for a single split. By default 5 with under 100 groups."""
    task: Literal["auto", "classification", "regression"] = "auto"
    """auto is a regression for floats, and for integers of over 20 values."""
    beside: list[Path] = field(default_factory=list)
    """Caches of other models to draw alongside. One of random weights is also a baseline."""
    by_head: bool = False
    """Probe each attention head on its own, in a cache with the site heads."""
    no_controls: bool = False
    """Leave out the baselines."""
    device: str = "auto"
    """cpu, cuda or cuda:N. By default a GPU if there is one."""
    seed: int = 0
    """For the split and the shuffled labels."""


def run(options: Options) -> None:
    from interp.results.files import file_name

    cache = interp.open_cache(options.cache).at(options.site)
    fit = partial(interp.probes_by_head if options.by_head else interp.fit_probes, cache)
    if options.beside:
        fit = partial(fit, beside={str(path): path for path in options.beside})
    probes = fit(
        options.target,
        layers=words(options.layers),
        pool=options.pool,
        background=options.background,
        method=options.method,
        folds=options.folds,
        task=options.task,
        baselines=not options.no_controls,
        seed=options.seed,
        device=options.device,
    )
    name = f"probe-{file_name(str(probes.provenance.options['target']))}"
    out = probes.save(
        options.out or options.cache / (f"{name}-by-head" if options.by_head else name)
    )
    print(f"{probes}\n\nThe results are in {out}")


def main(argv: Sequence[str] | None = None) -> None:
    run_command("analyses.probe", Options, run, argv)


if __name__ == "__main__":
    main()
