"""Coordinates from place names (Gurnee and Tegmark, 2023)."""

from pathlib import Path

import made_data
import tyro

import interp


def main(
    file: Path | None = None,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    n: int = 4000,
    out: Path = Path("runs/places"),
):
    """A file has the columns name, longitude and latitude."""
    file = file or made_data.saved(made_data.cities, n, out)
    # The BOS token keeps names of one token away from position 0, whose norm is huge.
    examples = interp.read_examples(file, template="{name}", chat=False, bos=True)
    cache = interp.capture(interp.load_model(model), examples, out=out / "cache", overwrite=True)

    probes = interp.fit_probes(cache, ["longitude", "latitude"])
    print(probes)

    probes.save(out / "probe")
    interp.make_report(out).save(out)


if __name__ == "__main__":
    tyro.cli(main)
