"""python -m analyses.attention"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

import interp
from interp.cli import run_command, words
from interp.defaults import RUN


@dataclass(frozen=True)
class Options:
    """Rank the heads of a cache with the site pattern by their attention to a region or a span."""

    cache: Positional[Path] = RUN
    """The cache folder."""
    on: tuple[str, ...] = ("image",)
    """A span's name, image, or regions by their numbers or labels."""
    layers: list[str] | None = None
    """Such as 0 8 16. By default all that are cached."""
    out: Path | None = None
    """By default CACHE/attention. A result with other options moves to earlier/ in it."""


def run(options: Options) -> None:
    places = [int(word) if word.isdecimal() else word for word in options.on]
    ranking = interp.rank_heads(
        interp.open_cache(options.cache),
        places[0] if len(places) == 1 else places,
        layers=words(options.layers),
    )
    out = ranking.save(options.out or options.cache / "attention")
    print(f"{ranking}\n\nThe table of all heads and its figure are in {out}")


def main(argv: Sequence[str] | None = None) -> None:
    run_command("analyses.attention", Options, run, argv)


if __name__ == "__main__":
    main()
