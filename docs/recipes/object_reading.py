"""Where a vision-language model reads an object: lens, ablation and knockout (Neo et al., 2024)."""

from pathlib import Path

import made_data
import tyro

import interp


def main(
    file: Path | None = None,
    model: str = "HuggingFaceTB/SmolVLM-256M-Instruct",
    n: int = 20,
    max_image_tokens: int = 64,
    out: Path = Path("runs/objects"),
):
    """A file has an image, a prompt, a region labelled "object", and answers right and wrong."""
    file = file or made_data.saved(made_data.objects, n, out)
    loaded = interp.load_model(model, max_image_tokens=max_image_tokens)
    examples = interp.read_examples(file)
    answers = ["{right}", "{wrong}"]
    layers = range(0, loaded.n_layers, 2)

    word = examples[0].labels["right"].lower()
    lens = interp.lens_analysis(loaded, examples[0], tokens="image", words=[word])
    ablation = interp.ablation_sweep(loaded, examples, answers, over=["object"], layers=layers)
    knockout = interp.knockout_sweep(
        loaded, examples, answers, over=["image", "object"], layers=layers, window="rest"
    )
    print(lens.note, ablation, knockout, sep="\n\n")

    knockout.save(out / "knockout")
    ablation.save(out / "ablation")
    lens.save(out / "lens")
    interp.make_report(out).save(out)


if __name__ == "__main__":
    tyro.cli(main)
