"""python -m analyses.report"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

import interp
from interp.cli import run_command


@dataclass(frozen=True)
class Options:
    """Gather a run into one HTML file that works offline, with its images and prompts."""

    run: Positional[Path] = Path("runs")
    """A cache, or a folder with caches and results below it."""
    out: Path | None = None
    """A folder or an .html file. By default RUN/report.html."""
    n_images: int = 6
    """How many examples of each cache the explorer holds, with their pictures and prompts."""
    title: str | None = None
    """By default it names the model and the data."""


def run(options: Options) -> None:
    report = interp.make_report(options.run, title=options.title, n_images=options.n_images)
    out = options.out or options.run
    path = report.save(out if out.suffix.lower() == ".html" else out / "report.html")
    for note in report.notes:
        print(note)
    print(f"The report is {path} ({path.stat().st_size / 1e6:.1f} MB)")


def main(argv: Sequence[str] | None = None) -> None:
    run_command("analyses.report", Options, run, argv)


if __name__ == "__main__":
    main()
