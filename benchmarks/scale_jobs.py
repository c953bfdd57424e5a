"""Large inputs, the store and start-up. Where memory counts, a run has a process of its own."""

import multiprocessing
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors import safe_open

import interp
from benchmarks import models
from benchmarks.timing import Result, timed
from tests import checkpoints

LONG_PROMPT = 32_000


def _alone(function, *arguments):
    """What the function returns in a new process, and that process's peak memory in GB."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_with_peak, function, *arguments).result()


def _with_peak(function, *arguments):
    result = function(*arguments)
    kilobytes = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    return result, int(kilobytes) * 1024 / 1e9


def _tiny(family):
    with tempfile.TemporaryDirectory() as folder:
        model = interp.load_model(checkpoints.write(family, Path(folder)))
    model.loaded().config.max_position_embeddings = 2 * LONG_PROMPT
    return interp.load_model(model.loaded(), processor=model.processor)


def _once(run):
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def _two_prompts(name, length, share):
    model = _tiny(name) if name == "qwen2" else models.load(name, torch.float32, "cpu")
    first, second = np.random.default_rng(0).integers(10, 200, (2, length))
    second[: round(share * length)] = first[: round(share * length)]
    examples = [interp.Example(n, token_ids=ids.tolist()) for n, ids in enumerate([first, second])]
    return timed(lambda: interp.capture(model, examples, progress=False))[0]


def long_prompts(name, length, options):
    ours, our_peak = _alone(_two_prompts, name, length, 0.6)
    unshared, peak = _alone(_two_prompts, name, length, 0)
    return Result(ours, {"sharing nothing": unshared}, [f"{our_peak:.2f} GB against {peak:.2f} GB"])


def _many_examples(n):
    model = models.load("costless", torch.float32, "cpu")
    prompts = (f"Example number {number * 7919} of a long list of prompts" for number in range(n))
    return _once(lambda: interp.capture(model, prompts, progress=False))


def many_examples(options):
    tenth, peak_of_tenth = _alone(_many_examples, round(100_000 * options.scale))
    seconds, peak = _alone(_many_examples, round(1_000_000 * options.scale))
    return Result(seconds, {}, [f"{peak:.1f} GB", f"a tenth {tenth:.1f} s, {peak_of_tenth:.1f} GB"])


def _many_regions(side):
    rng = np.random.default_rng(0)
    boxes = interp.geometry.grid_boxes(side, side, box=(0, 0, 720, 720))
    examples = [
        interp.Example(
            number,
            "Describe it.",
            image=Image.fromarray(rng.integers(0, 256, (720, 720, 3), np.uint8)),
            regions=boxes,
            region_labels={"kind": rng.choice(list("abc"), side**2).tolist()},
        )
        for number in range(2)
    ]
    cache = interp.capture(_tiny("qwen3_vl"), examples, layers=[2], progress=False)
    return _once(lambda: interp.similarity_curves(cache, progress=False))


def many_regions(options):
    tenth, peak_of_tenth = _alone(_many_regions, 28)
    seconds, peak = _alone(_many_regions, 90)
    return Result(seconds, {}, [f"{peak:.1f} GB", f"a tenth {tenth:.1f} s, {peak_of_tenth:.1f} GB"])


def _many_classes(n_classes):
    rng = np.random.default_rng(0)
    labels = np.arange(6000) % n_classes
    x = rng.normal(size=(6000, 576)) + 0.3 * rng.normal(size=(n_classes, 576))[labels]
    rows = [{"prompt": f"Row {n}", "kind": f"class {label}"} for n, label in enumerate(labels)]
    cache = interp.cache_from_arrays({0: x.astype(np.float32)}, rows, model_name="noise")
    return _once(lambda: interp.fit_probes(cache, "kind", baselines=False, progress=False))


def many_classes(options):
    tenth, peak_of_tenth = _alone(_many_classes, 100)
    seconds, peak = _alone(_many_classes, 1000)
    return Result(seconds, {}, [f"{peak:.1f} GB", f"a tenth {tenth:.1f} s, {peak_of_tenth:.1f} GB"])


def store(options):
    """One layer of 20,000 examples, checksums included, against reading the same files directly."""
    prompts = (f"Example number {number * 7919} of a long list" for number in range(20_000))
    with tempfile.TemporaryDirectory() as folder:
        interp.capture(_tiny("qwen2"), prompts, tokens="all", out=folder, progress=False)
        paths = [*Path(folder).glob("shards/rows-*")]
        opening, _ = timed(lambda: interp.open_cache(folder).examples)
        cache = interp.open_cache(folder)
        cache.vectors(0)

        def plain(layer):
            return torch.cat([safe_open(p, "pt").get_tensor(f"residual/{layer}") for p in paths])

        # Each layer is read once, since a tensor is checked against its hash only the first time.
        readers = (cache.vectors, plain)
        times = [[_once(partial(read, layer)) for read in readers] for layer in (1, 2, 3, 4)]
    ours, theirs = np.median(times, axis=0)
    return Result(ours, {"safetensors": theirs}, [f"opening with all records {opening:.2f} s"])


def start_up(options):
    names = [f"experiments.{n}" for n in ("cache", "early_exit", "behaviour", "intervene", "score")]
    names += [f"analyses.{n}" for n in ("similarity", "probe", "attention", "report")]

    def seconds(*arguments):
        return timed(lambda: subprocess.check_output([sys.executable, *arguments]))[0]

    slowest = max(seconds("-m", name, "--help") for name in names)
    return Result(slowest, {}, [f"import interp {seconds('-c', 'import interp'):.2f} s"])
