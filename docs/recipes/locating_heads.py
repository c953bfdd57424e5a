"""Heads that locate an object (Kang et al., 2025), and two vision models on the same regions."""

from pathlib import Path

import made_data
import tyro

import interp


def main(
    file: Path | None = None,
    model: str = "HuggingFaceTB/SmolVLM-256M-Instruct",
    encoder: str = "facebook/dinov2-small",
    n: int = 40,
    max_image_tokens: int = 64,
    out: Path = Path("runs/locating"),
):
    """A file has an image, a prompt, and regions with a kind and the label "asked" or "other"."""
    file = file or made_data.saved(made_data.shapes, n, out)
    loaded = interp.load_model(model, max_image_tokens=max_image_tokens)
    examples = interp.read_examples(file)

    patterns = interp.capture(loaded, examples, tokens="last", site="pattern")
    for_choosing, held_out = patterns.split(1, 1)
    chosen = interp.rank_heads(for_choosing, "asked")
    tested = interp.rank_heads(held_out, "asked", only=chosen.top_heads(3))
    control = interp.rank_heads(held_out, "other", only=chosen.top_heads(3))

    ours = interp.capture(loaded, examples, pool="regions", site="vision")
    theirs = interp.capture(interp.load_model(encoder), examples, pool="regions")
    our_probes, their_probes = (interp.fit_probes(cache, "kind") for cache in (ours, theirs))
    alignment = interp.alignment(ours, theirs)
    print(tested, control, our_probes.verdict, their_probes.verdict, alignment, sep="\n\n")

    chosen.save(out / "all-heads")
    tested.save(out / "asked-object")
    control.save(out / "other-objects")
    alignment.save(out / "alignment")
    our_probes.save(out / "tower")
    their_probes.save(out / "encoder")
    interp.make_report(out).add("Attention", held_out).save(out)


if __name__ == "__main__":
    tyro.cli(main)
