"""What the files in data/ were made from. Run with release 0.1.0 (a7c5e39), it makes them again.

`numbers` is what that release read from them, and the tests ask the same of today's.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file

import interp
from interp.geometry import grid_boxes
from probes import Gate

DATA = Path(__file__).with_name("data")
MEAN = "mean-with-first" if hasattr(interp, "RowSpec") else "mean"
"""What that release called a mean."""


def pictures(n=3):
    examples = []
    for number in range(n):
        pixels = np.random.default_rng(number).integers(0, 256, (2, 3, 3), np.uint8)
        examples.append(
            interp.Example(
                f"picture-{number}",
                "What?",
                image=Image.fromarray(pixels).resize((96, 64), Image.Resampling.NEAREST),
                regions=grid_boxes(2, 3, box=(0, 0, 96, 64)),
                region_labels={"kind": list("aabbab")},
                labels={"number": number},
            )
        )
    return examples


def words(n=40):
    rng = np.random.default_rng(0)
    texts = ["".join(rng.choice(list(["abcm", "mxyz"][index % 2]), 6)) for index in range(n)]
    return [
        interp.Example(f"word-{index}", text, labels={"side": index % 2}, chat=False)
        for index, text in enumerate(texts)
    ]


def captures():
    """For each cache, its examples and options."""
    steering = interp.edits.add(torch.arange(16.0) / 8, layer=1)
    return {
        "tokens": (pictures(), {"tokens": "all", "layers": [1], "site": ["residual", "mlp"]}),
        "regions": (pictures(), {"pool": "regions", "layers": [0, "final"]}),
        "tower": (pictures(2), {"site": "vision", "layers": [1]}),
        "words": (words(), {"layers": [1, "final"]}),
        "edited": (words(2), {"tokens": "all", "pool": MEAN, "edits": steering, "layers": [2]}),
    }


def numbers(folder):
    """Everything numeric that can be read from the caches, the head and the gate."""
    read = {}
    for name in captures():
        whole = interp.open_cache(folder / name)
        for site in whole.sites:
            cache = whole.at(site)
            pools = [None, "mean", *(["regions"] if cache.examples[0].region_labels else [])]
            for pool in pools:
                named = MEAN if pool == "mean" and cache.settings["tokens"] == "all" else pool
                table = cache.table(pool=named).filter(
                    ["position", "token_id", "image", "x0", "y1"]
                )
                read[f"{name}/{site}/{pool}/table"] = torch.tensor(table.to_numpy(float))
                for layer in cache.layers:
                    read[f"{name}/{site}/{pool}/{layer}"] = cache.vectors(layer, pool=named)
    tokens, cache = interp.open_cache(folder / "tokens"), interp.open_cache(folder / "words")
    curves = interp.similarity_curves(tokens, "kind")
    read["similarity"] = torch.tensor(curves[["value", "null", "centred"]].to_numpy())
    read["preview"] = torch.tensor(np.array(tokens.image("picture-1")))[::8, ::8]
    read["head"] = interp.Head.load(folder / "head").outputs(cache)
    predict = interp.Predictor(
        interp.load_model(folder / "model", device="cpu"), interp.EarlyExit.load(folder / "gate")
    )
    answers = predict(words())
    read["gate"] = torch.tensor(answers[["prediction", "confidence"]].to_numpy(float))
    read["exits"] = torch.tensor(answers["blocks"].map(len).to_numpy())
    return {name: tensor.contiguous() for name, tensor in read.items()}


def main(folder):
    from tests import checkpoints

    checkpoints.TEXT.update(hidden_size=16, intermediate_size=16, num_hidden_layers=2)
    checkpoints.VIT.update(hidden_size=4, intermediate_size=8)
    checkpoints.write("idefics3", folder / "model")
    settings = folder / "model/preprocessor_config.json"
    smaller = json.loads(settings.read_text()) | {"size": {"longest_edge": 192}}
    settings.write_text(json.dumps(smaller))
    model = interp.load_model(folder / "model", device="cpu")
    for name, (examples, options) in captures().items():
        interp.capture(model, examples, out=folder / name, **options)
    probes = interp.fit_probes(folder / "words", "side", baselines=False, penalties=[0.1])
    probes.heads[1].save(folder / "head")
    interp.EarlyExit(list(probes.heads.values()), Gate(0.9)).save(folder / "gate")
    save_file(numbers(folder), folder / "numbers.safetensors")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
