"""A truth direction, and how it transfers between data sets (Marks and Tegmark, 2023)."""

from pathlib import Path

import made_data
import tyro

import interp


def main(
    file: Path | None = None,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    n: int = 200,
    out: Path = Path("runs/truth"),
):
    """A file has the columns statement, label and set, and may have a group."""
    file = file or made_data.saved(made_data.statements, n, out)
    examples = interp.read_examples(file, columns={"prompt": "statement"}, chat=False)
    cache = interp.capture(interp.load_model(model), examples, out=out / "cache", overwrite=True)

    sets = cache.by("set")
    first = next(iter(sets.values()))
    probes = interp.fit_probes(first, "label", method="means")
    layer = probes.best.layer  # chosen on tuning groups
    transfer = interp.transfer_matrix(sets, "label", layer=layer, method="means")
    print(probes.verdict, transfer, sep="\n\n")

    transfer.save(out / "transfer")
    probes.save(out / "probe")
    interp.pca(first, layer=layer, label="label").save(out / "pca")
    interp.make_report(out).save(out)


if __name__ == "__main__":
    tyro.cli(main)
