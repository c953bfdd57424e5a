"""python -m benchmarks.functions: the public functions on a small input, and on ten times as much.

The model is tiny, so the times are those of our own code.
"""

import random
import tempfile
import time
import warnings
from pathlib import Path

import pandas as pd
import torch
import transformers
import tyro

import interp
from benchmarks.workloads import paragraphs
from tests import checkpoints

ANSWERS = ["a", "b"]


def text_calls(model, n, folder):
    """Each call by its name. Sweeps and replies get a tenth of the examples."""
    rng = random.Random(0)
    words = " ".join(paragraphs()).split()
    phrases = [" ".join(rng.choices(words, k=4)) for _ in range(n)]
    table = pd.DataFrame({"prompt": phrases, "long": [len(text) > 22 for text in phrases]})
    table.to_csv(folder / "rows.csv", index=False)
    examples = interp.read_examples(table, chat=False)
    few = examples[: n // 10]
    ids = [[rng.randrange(10, 200) for _ in range(12)] for _ in range(n // 5)]
    sources = [interp.Example(number, token_ids=row) for number, row in enumerate(ids)]
    pairs = (sources[::2], sources[1::2], ANSWERS)
    cache = interp.capture(model, examples, out=folder / "cache", progress=False)
    tokens = interp.capture(model, examples, tokens="all", progress=False)
    heads = interp.capture(model, examples, site="heads", progress=False)
    halves = dict(zip("ab", cache.split(0.5, 0.5), strict=True))
    train, tune, test, calibration = cache.split(0.4, 0.2, 0.2, 0.2)
    probes = interp.fit_probes(cache, "long", split=(train, tune, test), progress=False)
    vector = torch.randn(model.d_model)
    arrays = {layer: cache.vectors(layer) for layer in (1, 2)}
    return {
        "read_examples": lambda: interp.read_examples(folder / "rows.csv"),
        "capture": lambda: interp.capture(model, examples),
        "capture, pooled": lambda: interp.capture(model, examples, tokens="all", pool="mean"),
        "capture, patterns": lambda: interp.capture(model, examples, site="pattern"),
        "capture, nothing to do": lambda: interp.capture(model, examples, out=folder / "cache"),
        "cache_from_arrays": lambda: interp.cache_from_arrays(arrays, examples, model_name="a"),
        "concat": lambda: interp.concat(halves),
        "Cache.read_layer": lambda: tokens.read_layer(2),
        "Cache.batches": lambda: [*tokens.batches(2)],
        "Cache.read, each": lambda: [tokens.read(example.id, 2) for example in examples],
        "Cache.split": lambda: tokens.split(0.8, 0.2),
        "generate": lambda: interp.generate(model, few, max_new_tokens=8),
        "answer_logprobs": lambda: interp.answer_logprobs(model, examples, ANSWERS),
        "token_logprobs": lambda: interp.token_logprobs(model, examples),
        "logit_difference": lambda: interp.logit_difference(model, examples, ANSWERS),
        "steering_sweep": lambda: interp.steering_sweep(model, few, {2: vector}, answers=ANSWERS),
        "patching_sweep": lambda: interp.patching_sweep(model, *pairs),
        "attribution": lambda: interp.patching_sweep(model, *pairs, method="attribution"),
        "ablation_sweep": lambda: interp.ablation_sweep(model, sources[::2], ANSWERS),
        "knockout_sweep": lambda: interp.knockout_sweep(model, sources[::2], ANSWERS),
        "path_patching_sweep": lambda: interp.path_patching_sweep(
            model, *pairs, receivers=[(3, 0)]
        ),
        "logit_attribution": lambda: interp.logit_attribution(model, few, ANSWERS),
        "similarity_analysis": lambda: interp.similarity_analysis(cache, "long"),
        "similarity_by_head": lambda: interp.similarity_by_head(heads, "long"),
        "alignment": lambda: interp.alignment(cache, cache, metric="mutual-knn"),
        "pca": lambda: interp.pca(tokens, layer=2),
        "top_examples": lambda: interp.top_examples(tokens, vector, layer=2),
        "fit_probes": lambda: interp.fit_probes(cache, "long"),
        "fit_probes, mlp": lambda: interp.fit_probes(cache, "long", method="mlp", layers=[2]),
        "probes_by_head": lambda: interp.probes_by_head(heads, "long"),
        "transfer_matrix": lambda: interp.transfer_matrix(halves, "long", layer=2),
        "fit_eraser": lambda: interp.fit_eraser(cache, "long", layer=2),
        "steering_vectors": lambda: interp.steering_vectors(cache, "long", True, False),
        "certify_gate": lambda: interp.certify_gate(probes, calibration),
        "Head.score": lambda: probes.best.score(test),
    }


def image_calls(model, n, folder):
    examples = [*interp.mazes.examples(interp.mazes.graded(max(n // 100, 3)), conditions=["axes"])]
    cache = interp.capture(model, examples, out=folder / "mazes", progress=False)
    patterns = interp.capture(model, examples, tokens="last", site="pattern", progress=False)
    return {
        "capture, images": lambda: interp.capture(model, examples),
        "rank_heads": lambda: interp.rank_heads(patterns, "wall"),
        "lens_analysis": lambda: interp.lens_analysis(model, examples[0]),
        "similarity_analysis, regions": lambda: interp.similarity_analysis(cache, "type"),
        "fit_probes, regions": lambda: interp.fit_probes(cache, "type", layers=[2]),
        "make_report": lambda: interp.make_report(cache).save(folder / "report.html"),
    }


def seconds_by_call(n):
    seconds = {}
    with tempfile.TemporaryDirectory() as name:
        for family, calls in (("qwen2", text_calls), ("qwen3_vl", image_calls)):
            folder = Path(name, family)
            folder.mkdir()
            model = interp.load_model(checkpoints.write(family, folder), device="cpu")
            for title, call in calls(model, n, folder).items():
                start = time.perf_counter()
                call()
                seconds[title] = time.perf_counter() - start
    return seconds


def main(n_examples: int = 400):
    """Print the times in seconds, from single runs, the slowest first."""
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    table = pd.DataFrame({n: seconds_by_call(n) for n in (n_examples, 10 * n_examples)})
    print(table.sort_values(10 * n_examples, ascending=False).round(2).to_string())


if __name__ == "__main__":
    tyro.cli(main)
