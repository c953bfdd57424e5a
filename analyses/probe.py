"""python -m analyses.probe"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from tyro.conf import Positional

from interp.cli import run_command, words
from interp.defaults import RUN


@dataclass(frozen=True, kw_only=True)
class Options:
    """Fit a linear probe at every layer of a cache, split by group, beside its baselines."""

    cache: Positional[Path] = RUN
    """The cache folder."""
    target: str
    """A label of examples or regions. Mazes have type, row, column, on_path and distance."""
    out: Path | None = None
    """By default CACHE/probe-TARGET."""
    layers: list[str] | None = None
    """Such as 0 8 16 final. By default all that are cached."""
    site: str | None = None
    """By default the cache's first."""
    pool: Literal["mean", "concat"] | None = None
    """For a label of examples: one row for each example, rather than each stored row."""
    task: Literal["auto", "classification", "regression"] = "auto"
    """auto is a regression for floats, and for integers of over 20 values."""
    beside: list[Path] = field(default_factory=list)
    """Caches of other models, or of random weights, to draw alongside."""
    no_controls: bool = False
    """Leave out the baselines."""
    seed: int = 0
    """For the split and the shuffled labels."""


def run(options: Options) -> None:
    import pandas as pd

    import interp
    from interp import display, figures
    from interp.results import files as results

    cache = interp.open_cache(options.cache).at(options.site)
    others = {str(path): interp.open_cache(path).at(options.site) for path in options.beside}
    settings: dict[str, Any] = {"layers": words(options.layers), "pool": options.pool}
    settings |= {"task": options.task, "seed": options.seed}
    probes = interp.fit_probes(cache, options.target, baselines=not options.no_controls, **settings)
    beside = {}
    for name, other in others.items():
        same = [other.select(record.id for record in part.examples) for part in probes.split]
        beside[name] = interp.fit_probes(
            other, options.target, split=same, baselines=False, **settings
        ).curve
    out = options.out or options.cache / f"probe-{results.file_name(probes.best.source['target'])}"
    for layer, head in probes.heads.items():
        head.save(out / "heads" / str(layer))
    best = probes.best.score(probes.split[2], strict=False).reset_index()
    tables = {"probe": probes.curve, "best": best}
    if beside:
        tables["beside"] = pd.concat(beside, names=["cache"]).reset_index(level=0)
    sizes = [len({record.group for record in part.examples}) for part in probes.split]
    note = "Layer {} was chosen on tuning groups. Groups: {} to train, {} to tune, {} to test."
    notes = [note.format(probes.best.layer, *sizes)]
    rows = probes.best.source["pool"] or cache.settings["pool"] or "tokens"
    notes.append(f"Rows are {'whole examples' if rows in ('mean', 'concat') else rows}.")
    drawn = {"probe": figures.probe(probes.curve, beside=beside)}
    results.publish(out, f"Probe for {options.target}", tables, drawn, cache=cache, notes=notes)
    print(f"Test {probes.curve['metric'][0]} for {options.target}:")
    shown = probes.curve.drop(columns=["target", "metric", "penalty", "tune_loss"])
    for name, own in beside.items():
        theirs = own[["layer", "normed", "score"]].rename(columns={"score": f"score in {name}"})
        shown = shown.merge(theirs, how="left")
    print(display.as_text(shown))
    print(
        "",
        *notes,
        display.as_text(best),
        f"\nThe curve, its figure and the heads are in {out}",
        sep="\n",
    )


def main(argv: Sequence[str] | None = None) -> None:
    run_command("analyses.probe", Options, run, argv)


if __name__ == "__main__":
    main()
