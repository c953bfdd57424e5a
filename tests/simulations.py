"""Made-up activations on real caches, where it is known whether there is anything to find.

`python -m tests.simulations 100` prints the rates in docs/methods.md.
"""

import sys
import tempfile
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import torch
from PIL import Image
from scipy.ndimage import gaussian_filter

import interp
from interp.geometry import area_weights, grid_boxes
from tests import checkpoints

WIDTH = checkpoints.TEXT["hidden_size"]
LAYERS = [1, 2, 3]
N_IMAGES = 30
N_TEXTS = 300
CELLS = grid_boxes(6, 6, box=(0, 0, 256, 256))
TOKENS = grid_boxes(8, 8, box=(0, 0, 256, 256))
WORDS = [f"w{n}" for n in range(40)]


@contextmanager
def activations(by_id):
    """Caches give `by_id[id][layer]` as an example's stored rows."""

    def vectors(self, layer, *, pool=None):
        rows = torch.cat([torch.as_tensor(by_id[r.id][layer]).float() for r in self.examples])
        pooling = self.pooling(pool)
        return pooling(rows) if pooling else rows

    with mock.patch.object(interp.Cache, "vectors", vectors):
        yield


@cache
def images(model):
    """Cells of one colour each, with labels that follow their place, their look or neither."""
    rng = np.random.default_rng(0)
    examples = []
    for id in range(8 * N_IMAGES):
        colours = rng.integers(256, size=(6, 6, 3), dtype=np.uint8)
        labels = {
            "blobs": gaussian_filter(rng.normal(size=(6, 6)), 1) > 0,
            "place": rng.random((6, 6)) < np.linspace(0.1, 0.9, 6),
            "look": colours[..., 0] + rng.normal(0, 30, (6, 6)) > 128,
        }
        image = Image.fromarray(colours).resize((256, 256), Image.Resampling.NEAREST)
        labels = {name: values.ravel().tolist() for name, values in labels.items()}
        examples.append(interp.Example(id, image=image, regions=CELLS, region_labels=labels))
    return interp.capture(model, examples, layers=LAYERS, progress=False)


@cache
def texts(model):
    rng = np.random.default_rng(0)
    examples = []
    for id in range(8 * N_TEXTS):
        words = rng.choice(len(WORDS), 5, replace=False)
        labels = {"words": bool((words % 2).sum() > 2), "hidden": bool(rng.integers(2))}
        prompt = " ".join(WORDS[n] for n in words)
        examples.append(interp.Example(id, prompt, labels=labels, chat=False))
    return interp.capture(model, examples, layers=LAYERS, progress=False)


def white(rng):
    return lambda part, record: rng.normal(size=(64, WIDTH))


def smooth(rng):
    def make(part, record):
        field = gaussian_filter(rng.normal(size=(8, 8, WIDTH)), (1, 1, 0)).reshape(64, WIDTH)
        return field / field.std()

    return make


def of_place(rng):
    waves = np.sin(TOKENS[:, :2].numpy() @ rng.normal(size=(2, WIDTH)) / 100)
    return lambda part, record: waves + rng.normal(size=(64, WIDTH)) / 2


def of_look(rng):
    weights = rng.normal(size=(3, WIDTH))

    def make(part, record):
        colours = np.array(part.image(record.id).resize((8, 8), Image.Resampling.BOX))
        return (
            np.tanh((colours.reshape(64, 3) / 128 - 1) @ weights) + rng.normal(size=(64, WIDTH)) / 8
        )

    return make


def with_blobs(rng, size):
    """Smooth noise, in which the two classes lie `size` standard deviations apart on one axis."""
    noise = smooth(rng)
    shares = area_weights(TOKENS, CELLS).numpy()

    def make(part, record):
        rows = noise(part, record)
        rows[:, 0] += size * (shares @ np.array(record.region_labels["blobs"]) - 0.5)
        return rows

    return make


def of_words(rng):
    embeddings = dict(zip(WORDS, rng.normal(size=(len(WORDS), WIDTH)) / 5**0.5, strict=True))

    def make(part, record):
        words = record.messages[0]["content"].split()
        return sum(embeddings[word] for word in words) + rng.normal(size=(1, WIDTH)) / 8

    return make


def with_hidden(rng):
    """The same, with the two classes 1.5 standard deviations apart on one axis."""
    words = of_words(rng)
    return lambda part, record: (
        words(part, record) + 1.5 * record.labels["hidden"] * np.eye(1, WIDTH)
    )


CLASS_GAPS = ["separation", "class-gap"]
NOTHING_TO_FIND = {
    "white noise": (images, "blobs", white, [*CLASS_GAPS, "distance-gap", "coordinate-gap"]),
    "smooth noise": (images, "blobs", smooth, [*CLASS_GAPS, "coordinate-gap"]),
    "place": (images, "place", of_place, CLASS_GAPS),
    "look": (images, "look", of_look, [*CLASS_GAPS, "distance-gap", "coordinate-gap"]),
    "words": (texts, "words", of_words, ["class-gap"]),
}
"""The cache, its label, the activations, and the gaps that have nothing to find."""
PLANTED = {
    "weakly in regions": (images, "blobs", partial(with_blobs, size=1.5), CLASS_GAPS),
    "in regions": (images, "blobs", partial(with_blobs, size=3), CLASS_GAPS),
    "in texts": (texts, "hidden", with_hidden, ["class-gap"]),
}


def run(model, scenario, seed, *, probe=True):
    """Whether the verdict, and each gap, is positive on a sample with new activations."""
    source, label, activations_of, gaps = scenario
    rng = np.random.default_rng(seed)
    whole = source(model)
    part = whole.select(rng.choice(len(whole), len(whole) // 8, replace=False).tolist())
    make = activations_of(rng)
    with activations({r.id: {k: make(part, r) for k in LAYERS} for r in part.examples}):
        curves = interp.similarity_curves(part, label, layers=[1], progress=False)
        positive = curves.set_index("measure").loc[gaps, "beyond_controls"].to_dict()
        if probe:
            curve = interp.fit_probes(part, label, seed=seed, progress=False).curve
            positive["verdict"] = curve["beats_baselines"].any()
    return positive


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        model = interp.load_model(checkpoints.write("qwen3_5", Path(folder)))
        for name, scenario in (NOTHING_TO_FIND | PLANTED).items():
            runs = pd.DataFrame([run(model, scenario, seed) for seed in range(int(sys.argv[1]))])
            print(name, runs.mean().to_dict(), flush=True)
