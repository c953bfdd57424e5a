"""python -m analyses.similarity"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from tyro.conf import Positional

import interp
from interp.cli import run_command, words
from interp.defaults import RUN
from interp.errors import InputError


@dataclass(frozen=True)
class Options:
    """Draw how alike a cache's regions or examples are, layer by layer, with controls."""

    cache: Positional[Path] = RUN
    """The cache folder."""
    out: Path | None = None
    """By default CACHE/similarity. A result with other options moves to earlier/ in it."""
    label: str | None = None
    """The label whose classes are compared. By default the first of regions, or the only one."""
    by: str | None = None
    """A label of examples whose values are analysed apart. By default condition, if any."""
    layers: list[str] | None = None
    """Such as 0 8 16 final. By default all that are cached."""
    site: str | None = None
    """By default the cache's first."""
    beside: list[Path] = field(default_factory=list)
    """Caches of other models, or of random weights, to draw alongside."""
    example: str | None = None
    """The id of the example for the heatmaps. By default the first of each condition."""
    reference: list[int] | None = None
    """The heatmaps' region: its number, or a maze cell's row and column. By default 0, or 3 9."""
    by_head: bool = False
    """Measure each attention head on its own, in a cache with the site heads."""
    measure: str | None = None
    """With --by-head: the one that heads are ranked by. By default the first gap."""
    no_controls: bool = False
    """Leave out the nulls, raw pixels or words, centred and standardised cosine, and CKA."""
    device: str = "auto"
    """cpu, cuda or cuda:N. By default a GPU if there is one."""
    seed: int = 0
    """For CKA's sample of rows."""


def run(options: Options) -> None:
    from interp.mazes.analysis import holds_mazes, maze_analysis

    cache = interp.open_cache(options.cache).at(options.site)
    if options.by_head:
        by_head = interp.similarity_by_head(
            cache,
            options.label,
            measure=options.measure,
            layers=words(options.layers),
            by=options.by,
            controls=not options.no_controls,
            device=options.device,
        )
        out = by_head.save(options.out or options.cache / "similarity-by-head")
        print(f"{by_head}\n\nThe table of all heads and its figure are in {out}")
        return
    reference = options.reference or []
    is_mazes = holds_mazes(cache)
    if len(reference) > (2 if is_mazes else 1):
        raise InputError("--reference takes a region's number, or a maze cell's row and column.")
    if is_mazes:
        cell = (reference[0], reference[1]) if len(reference) == 2 else None
        analyse = partial(maze_analysis, region=reference[0] if len(reference) == 1 else cell)
    else:
        analyse = partial(interp.similarity_analysis, region=reference[0] if reference else 0)
    similarity = analyse(
        cache,
        options.label,
        by=options.by,
        layers=words(options.layers),
        controls=not options.no_controls,
        beside={str(path): path for path in options.beside},
        example=options.example,
        seed=options.seed,
        device=options.device,
    )
    print(similarity)
    out = similarity.save(options.out or options.cache / "similarity")
    print(f"\nsimilarity.csv, with every measure and layer, and the figures are in {out}")


def main(argv: Sequence[str] | None = None) -> None:
    run_command("analyses.similarity", Options, run, argv)


if __name__ == "__main__":
    main()
