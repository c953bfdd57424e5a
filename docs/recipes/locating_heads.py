"""Heads that locate an object (Kang et al., 2025), and two vision models on the same regions."""

from pathlib import Path

import tyro

import interp
import made_data


def main(
    file: Path | None = None,
    model: str = "HuggingFaceTB/SmolVLM-256M-Instruct",
    encoder: str = "facebook/dinov2-small",
    n: int = 40,
    max_image_tokens: int = 64,
    out: Path = Path("runs/locating"),
):
    """A file has an image, a prompt, and regions with a kind. Each is labelled "asked" or "other"."""
    file = file or made_data.saved(made_data.shapes, n, out)
    loaded = interp.load_model(model, max_image_tokens=max_image_tokens)
    examples = interp.read_examples(file)

    patterns = interp.capture(loaded, examples, tokens="last", site="pattern", out=out / "patterns", overwrite=True)
    for_choosing, held_out = patterns.split(1, 1)
    chosen = interp.rank_heads(for_choosing, "asked")
    tested, control = (interp.rank_heads(held_out, role, only=chosen.top_heads(3)) for role in ("asked", "other"))

    ours = interp.capture(loaded, examples, pool="regions", site=["vision", "residual"])
    theirs = interp.capture(interp.load_model(encoder), examples, pool="regions")
    tower, decoder, other = (interp.fit_probes(c, "kind") for c in (ours, ours.at("residual"), theirs))
    curves = {ours.model_name: [tower.curve, decoder.curve], theirs.model_name: [other.curve]}
    by_depth = interp.figures.by_depth(curves, legend="Accuracy for a region's kind")
    alignment = interp.alignment(ours, theirs)
    print(tested, control, tower.verdict, other.verdict, alignment, sep="\n\n")

    chosen.save(out / "all-heads")
    tested.save(out / "held-out")
    control.save(out / "other-objects")
    alignment.save(out / "alignment")
    interp.figures.save(by_depth, out / "by-depth")
    interp.make_report(out).add("Probes in both models", by_depth).save(out)


if __name__ == "__main__":
    tyro.cli(main)
