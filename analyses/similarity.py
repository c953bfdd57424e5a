"""python -m analyses.similarity"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tyro.conf import Positional

from interp.cli import run_command, words
from interp.defaults import RUN, is_study_model
from interp.errors import InputError

if TYPE_CHECKING:
    from interp.cache.reading import Cache


@dataclass(frozen=True)
class Options:
    """Draw how alike a cache's regions or examples are, layer by layer, with controls."""

    cache: Positional[Path] = RUN
    """The cache folder."""
    out: Path | None = None
    """By default CACHE/similarity."""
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
    no_controls: bool = False
    """Leave out the token-shuffle null, centred and standardised cosine, and CKA."""
    seed: int = 0
    """For the token shuffle."""


def run(options: Options) -> None:
    import pandas as pd

    import interp
    from interp import display, figures
    from interp.layers import choose_layers
    from interp.mazes import analysis
    from interp.results import files as results
    from interp.similarity.curves import headline

    cache = interp.open_cache(options.cache).at(options.site)
    others = {str(path): interp.open_cache(path).at(options.site) for path in options.beside}
    out = options.out or options.cache / "similarity"
    drawn = _heatmaps(cache, options)
    curves, beside = _curves(cache, options), {n: _curves(c, options) for n, c in others.items()}
    drawn |= {
        kind: figures.similarity(curves, kind, beside=beside) for kind in curves["kind"].unique()
    }
    tables = {"similarity": curves, "headline": headline(curves)}
    for name, own in beside.items():
        theirs = headline(own)[["condition", "measure", "value"]].rename(
            columns={"value": f"value in {name}"}
        )
        tables["headline"] = tables["headline"].merge(theirs, how="left")
    if beside:
        tables["beside"] = pd.concat(beside, names=["cache"]).reset_index(level=0)
    if not options.no_controls:
        if "gap" in drawn:
            drawn["cosines"] = figures.cosines(curves)
        for number, (name, other) in enumerate({str(options.cache): None, **others}.items()):
            try:
                scores = interp.layer_cka(cache, other, seed=options.seed)
            except InputError as error:
                print(f"No CKA with {name}: {error}")
                continue
            stem, axis = (
                f"cka-{number}" if number else "cka",
                f"Layer of {name}" if number else "Layer",
            )
            drawn[stem] = figures.matrix(scores, x=axis, y="Layer", legend="Debiased linear CKA")
            tables[stem] = scores.reset_index(names="layer")
    deepest = choose_layers(words(options.layers), cache.layers)[-1]
    notes = [f"{cache.model_name} at layer {deepest}, with 95% intervals over groups."]
    if "null" in tables["headline"]:
        notes.append("null is with each image's tokens shuffled, and excess is value minus null.")
    print(*notes, sep="\n")
    print(display.as_text(tables["headline"]))
    is_study = is_study_model(cache.info["model"]) and not cache.info["random_weights"]
    if is_study and analysis.holds_mazes(cache) and cache.site == "residual":
        tables["published"] = analysis.beside_published(curves)
        print("\nBeside the study's values (its state 32 is final). Its mazes and prompts differ.")
        print(display.as_text(tables["published"]))
    results.publish(
        out, "Similarity", tables, drawn, cache=cache, shown=("headline", "published"), notes=notes
    )
    print(f"\nsimilarity.csv and {len(drawn)} figures, as PNG and PDF, are in {out}")


def _curves(cache: "Cache", options: Options) -> Any:
    from interp.mazes import analysis
    from interp.similarity.curves import similarity_curves

    settings: dict[str, Any] = {"by": options.by, "layers": words(options.layers)}
    settings |= {"controls": not options.no_controls, "seed": options.seed}
    if analysis.holds_mazes(cache) and options.label in (None, "type"):
        return analysis.maze_curves(cache, **settings)
    return similarity_curves(cache, options.label, **settings)


def _heatmaps(cache: "Cache", options: Options) -> dict[str, Any]:
    from interp import figures
    from interp.mazes import analysis
    from interp.results import files as results

    if not cache.has_region_vectors:
        return {}
    records = [cache.example(options.example)] if options.example else cache.examples
    firsts = {str(r.labels.get("condition", "")): r for r in reversed(records) if r.regions}
    drawn = {}
    for record in [*firsts.values()][::-1][:4]:
        given, n_regions = options.reference, len(cache.region_boxes(record.id))
        if analysis.holds_mazes(cache) and len(given or (0, 0)) == 2:
            given = [analysis.region_of(record, given and (given[0], given[1]))]  # type: ignore[arg-type]
        region, *extra = given or [0]
        if extra or not 0 <= region < n_regions:
            raise InputError(f"--reference takes one region's number, below {n_regions}.")
        drawn[f"heatmaps-{results.file_name(record.id)}"] = figures.heatmaps(
            cache, record.id, region
        )
    return drawn


def main(argv: Sequence[str] | None = None) -> None:
    run_command("analyses.similarity", Options, run, argv)


if __name__ == "__main__":
    main()
