"""A probe that monitors replies token by token (after Azaria and Mitchell, 2023), and a gate."""

from pathlib import Path

import made_data
import pandas as pd
import tyro

import interp


def main(
    file: Path | None = None,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    n: int = 1000,
    out: Path = Path("runs/monitor"),
):
    """A file has the columns prompt and answer. A reply is right if it contains the answer."""
    file = file or made_data.saved(made_data.questions, n, out)
    loaded = interp.load_model(model)
    replies = interp.generate(loaded, file, max_new_tokens=16)
    layers = [*range(2, loaded.n_layers, 2), "final"]
    cache = interp.capture(loaded, replies, tokens="response", layers=layers)
    is_right = {r.id: str(r.labels["answer"]).lower() in r.reply.text.lower() for r in replies}
    cache = cache.add_labels(pd.Series(is_right, name="right"))

    train, tune, calibration, test = cache.split(4, 1, 3, 2)
    probes = interp.fit_probes(cache, "right", split=(train, tune, test), pool="mean")
    monitor = interp.monitor(probes.best, test)
    gate = interp.certify_gate(probes, calibration, risk=0.1, confidence=0.95)
    evaluation = gate.evaluate(test)
    print(probes.verdict, monitor, gate, evaluation, sep="\n\n")

    monitor.save(out / "monitor")
    probes.save(out / "probe")
    evaluation.save(out / "early-exit")
    gate.save(out / "gate")  # for interp.Predictor
    interp.make_report(out).save(out)


if __name__ == "__main__":
    tyro.cli(main)
