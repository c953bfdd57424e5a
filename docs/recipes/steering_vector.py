"""A steering vector and its dose-response curve (Rimsky et al., 2024)."""

from pathlib import Path

import made_data
import tyro

import interp


def main(
    file: Path | None = None,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    n: int = 40,
    out: Path = Path("runs/steering"),
):
    """A file has the columns prompt, matching, opposite and split, and may have a prefill."""
    file = file or made_data.saved(made_data.opinions, n, out)
    loaded = interp.load_model(model)
    answers = ["{matching}", "{opposite}"]
    examples = interp.read_examples(file)
    train = [example for example in examples if example.labels["split"] == "train"]
    test = [example for example in examples if example.labels["split"] != "train"]

    pairs = interp.with_answers(loaded, train, answers)
    layers = [loaded.n_layers * sixths // 6 for sixths in (2, 3, 4, 5)]
    cache = interp.capture(loaded, pairs, tokens="response", pool="last", layers=layers)
    vectors = interp.steering_vectors(cache, "answer_index", 0, 1, method="pairs")
    scales = [-2, -1, -0.5, 0.5, 1, 2]
    sweep = interp.steering_sweep(
        loaded, test, vectors, answers=answers, scales=scales, tokens="response"
    )
    print(sweep)

    sweep.save(out / "steering")
    interp.make_report(out).save(out)


if __name__ == "__main__":
    tyro.cli(main)
