"""Capturing an encoder, against hooks on length-sorted batches."""

from functools import partial

import numpy as np
import torch
from PIL import Image

import interp
from benchmarks.timing import Result, timed
from benchmarks.workloads import unrelated

_BATCH_SIZES = (8, 32)


def _photos(n):
    coarse = np.random.default_rng(0).integers(0, 256, (n, 15, 20, 3), np.uint8)
    return [
        interp.Example(i, image=Image.fromarray(x).resize((640, 480))) for i, x in enumerate(coarse)
    ]


@torch.no_grad()
def _hooks(model, examples, layers, batch_size):
    """Each example's class token at these layers, in memory."""
    module = model.loaded()
    blocks = model.architecture.blocks(module)
    seen = {layer: [] for layer in layers}
    hooks = [
        blocks[k - 1].register_forward_hook(lambda _, x, y, k=k: seen[k].append(y[:, 0].clone()))
        for k in layers
    ]
    if model.sees:
        items = [example.image for example in examples]
        order = np.arange(len(items))
        prepare = partial(model.processor.image_processor, return_tensors="pt")
    else:
        items = model.tokenizer([example.prompt for example in examples])["input_ids"]
        order = np.argsort([len(ids) for ids in items])

        def prepare(batch):
            return model.tokenizer.pad({"input_ids": batch}, return_tensors="pt")

    for start in range(0, len(order), batch_size):
        module(**prepare([items[n] for n in order[start : start + batch_size]]).to(model.device))
    for hook in hooks:
        hook.remove()
    return torch.cat(seen[layers[-1]]).cpu()[order.argsort()]


def capture(name, options, *, early=False):
    """The class token at every layer, or with `early` at the first third of them."""
    model = interp.load_model(name, dtype="float32", device=options.device)
    n = round((96 if model.sees else 256) * options.scale)
    examples = (
        _photos(n)
        if model.sees
        else [interp.Example(e.id, e.prompt) for e in unrelated(n).examples]
    )
    layers = list(range(1, (model.n_layers // 3 if early else model.n_layers) + 1))
    ours = partial(interp.capture, model, examples, tokens="class", layers=layers, progress=False)
    seconds, cache = timed(ours)
    runs = [timed(partial(_hooks, model, examples, layers, size)) for size in _BATCH_SIZES]
    best, rows = min(runs, key=lambda run: run[0])
    gap = (cache.vectors(layers[-1]) - rows).norm() / rows.norm()
    return Result(seconds, {"hooks": best}, [f"relative difference {gap:.0e}"])
