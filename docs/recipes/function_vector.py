"""A function vector from a few heads (Todd et al., 2024)."""

from functools import partial
from pathlib import Path

import made_data
import tyro

import interp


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
    with_shots = partial(interp.few_shot, answer="output", n_shots=5, shots=train, separator="\n")
    clean = with_shots(train)
    shuffled = with_shots(train[:24], shuffled=True)

    # Which heads bring the task back, if they are given their mean output on clean prompts?
    patch = partial(interp.ablation_sweep, reference=clean, metric="logprob", controls=False)
    heads = patch(loaded, shuffled, "output", site="heads", over=["last"])
    cache = interp.capture(loaded, clean, site="heads")
    vector = interp.sum_of_heads(loaded, cache, heads.top_heads(10))
    by_layer = dict.fromkeys(range(0, loaded.n_layers, 2), vector)
    sweep = interp.steering_sweep(
        loaded, test, by_layer, answers="output", scales=[1], tokens="last"
    )
    print(heads, sweep, sep="\n\n")

    sweep.save(out / "zero-shot")
    heads.save(out / "heads", title="Heads, given their clean mean output")
    interp.make_report(out).save(out)


if __name__ == "__main__":
    tyro.cli(main)
