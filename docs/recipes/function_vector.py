"""A function vector from a few heads (Todd et al., 2024)."""

from pathlib import Path

import tyro

import interp
import made_data


def main(
    file: Path | None = None,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    n: int = 120,
    out: Path = Path("runs/function-vector"),
):
    """A file has the columns input and output."""
    file = file or made_data.saved(made_data.capitals, n, out)
    loaded = interp.load_model(model)
    examples = interp.read_examples(file, template="{input} ->", chat=False)
    train, test = examples[0::2], examples[1::2]
    clean = interp.few_shot(train, "output", n_shots=5, separator="\n")
    shuffled = interp.few_shot(train[:24], "output", n_shots=5, separator="\n", shots=train, shuffled=True)

    # Which heads bring the task back, if they are given their mean output on clean prompts?
    heads = interp.ablation_sweep(
        loaded, shuffled, "output", site="heads", over=["last"], reference=clean, metric="logprob", controls=False
    )
    cache = interp.capture(loaded, clean, site="heads")
    vector = interp.sum_of_heads(loaded, cache, heads.top_heads(10))
    vectors = dict.fromkeys(range(0, loaded.n_layers, 2), vector)
    sweep = interp.steering_sweep(loaded, test, vectors, answers="output", scales=[1], tokens="last")
    print(heads, sweep, sep="\n\n")

    sweep.save(out / "zero-shot")
    heads.save(out / "heads")
    interp.make_report(out).save(out)


if __name__ == "__main__":
    tyro.cli(main)
