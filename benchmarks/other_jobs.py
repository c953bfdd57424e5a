"""Everything but capture: analyses, generation, patching and early exit."""

import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from threadpoolctl import threadpool_limits

import interp
import probes
from benchmarks import peers
from benchmarks.timing import Result, timed
from benchmarks.workloads import shared
from interp.geometry import area_weights
from interp.mazes import actions, navigator
from interp.mazes.exit_study import head_layers
from interp.mazes.task.maze import TYPES
from probes.tuning import PENALTIES
from tests import checkpoints


def _wide_cache(n_images):
    """A real cache of 33 x 289 x 2560 in bfloat16 an image, from 32 blocks with tiny insides."""
    import transformers as tf

    with tempfile.TemporaryDirectory() as folder:
        tiny = interp.load_model(checkpoints.write("qwen3_vl", Path(folder)))
        settings = tiny.config.to_dict()
    sizes = {
        "hidden_size": 2560,
        "intermediate_size": 8,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
    }
    settings["text_config"] |= sizes | {"num_hidden_layers": 32}
    settings["vision_config"]["out_hidden_size"] = 2560
    module = tf.AutoModelForImageTextToText.from_config(
        tf.Qwen3VLConfig(**settings), dtype=torch.bfloat16
    )
    examples = interp.mazes.examples(interp.mazes.graded(n_images), conditions=["axes"])
    labelled = (
        replace(e, system=None, labels={"condition": n % 2}) for n, e in enumerate(examples)
    )
    return interp.capture(
        interp.load_model(module, processor=tiny.processor),
        labelled,
        layers=range(33),
        progress=False,
    )


def _pairwise(cache):
    """The study's means from each condition's whole cosine matrix, with masks made once."""
    found = []
    for condition in (0, 1):
        part = cache.select(lambda record, own=condition: record.labels["condition"] == own)
        ids, table = [record.id for record in part.examples], part.table(pool="regions")
        weights = area_weights(part.region_boxes(ids[0]), part.token_boxes(ids[0]))
        kind = torch.tensor([TYPES.index(name) for name in table["type"]])
        n, cell = len(ids), torch.tensor(table[["row", "column"]].to_numpy(float))
        steps, maze = torch.cdist(cell, cell, p=1), torch.arange(n).repeat_interleave(169)
        bins = torch.bucketize(steps, torch.tensor([0.5, 1.5, 3.5, 6.5]))
        codes = ((((maze[:, None] * n + maze) * 4 + kind[:, None]) * 4 + kind) * 5 + bins).flatten()
        counts = torch.bincount(codes, minlength=n * n * 80).view(n, n, 4, 4, 5)
        for layer in part.layers:
            unit = F.normalize(weights @ part.vectors(layer).view(n, 289, -1), dim=-1).flatten(0, 1)
            sums = torch.bincount(codes, (unit @ unit.T).flatten(), n * n * 80).view(counts.shape)
            found.append(
                float((sums[:, :, 0, 1].sum(-1) / counts[:, :, 0, 1].sum(-1)).diagonal().mean())
            )
    return found


def similarity(options):
    large = _wide_cache(240)
    small, curves = (
        large.select(record.id for record in large.examples[:24]),
        partial(interp.similarity_curves, progress=False),
    )
    ours, table = timed(lambda: curves(small, controls=False))
    theirs, expected = timed(lambda: _pairwise(small))
    assert np.allclose(table.query("measure == 'wall-floor'")["value"], expected, atol=1e-3)
    notes = [f"with all controls {timed(lambda: curves(small))[0]:.1f} s"]
    notes.append(f"240 images {timed(lambda: curves(large, controls=False))[0]:.1f} s")
    return Result(ours, {"pairwise matrices": theirs}, notes)


def heads(model, options):
    """Logistic heads for 31 layers and the six default penalties, on 2,004 real states."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import log_loss
    from sklearn.preprocessing import StandardScaler

    examples = shared(2004).examples
    cache = interp.capture(model, examples, layers=[*range(1, 31), "final"], progress=False)
    x = torch.stack([cache.vectors(layer) for layer in cache.layers])
    y = np.unique([example.labels["move"][0] for example in examples], return_inverse=True)[1]

    def ours():
        fit = partial(
            probes.fit_logistic,
            y=F.one_hot(torch.tensor(y)).float(),
            penalties=torch.tensor(PENALTIES),
        )
        return torch.cat(
            [
                torch.cat([w, b[..., None]], -1)
                for w, b in (fit(probes.Design(own)) for own in x.split(4))
            ]
        )

    @threadpool_limits.wrap(1)  # on more threads, its two thread pools slow each other down
    def theirs():
        scaled = map(StandardScaler().fit_transform, x.numpy())
        return [
            [LogisticRegression(C=1 / (len(y) * p), max_iter=2000).fit(z, y) for p in PENALTIES]
            for z in scaled
        ]

    (our_time, fitted), (their_time, estimators) = timed(ours), timed(theirs)
    gaps = []
    for own, found, expected in zip(x, fitted, estimators, strict=True):
        scaler = StandardScaler().fit(own)
        for penalty, weight, estimator in zip(PENALTIES, found.double(), expected, strict=True):
            p = (own.double() @ weight[:, :-1].T + weight[:, -1]).softmax(1)
            loss = (
                log_loss(y, p) + penalty / 2 * ((weight[:, :-1].numpy() * scaler.scale_) ** 2).sum()
            )
            gaps.append(
                loss
                - log_loss(y, estimator.predict_proba(scaler.transform(own)))
                - penalty / 2 * (estimator.coef_**2).sum()
            )
    return Result(
        our_time,
        {"scikit-learn": their_time},
        [f"our loss minus theirs {min(gaps):.0e} to {max(gaps):.0e}"],
    )


def generation(model, options):
    examples = [
        interp.Example(n, f"Write a long story about {n + 2} foxes and a maze.") for n in range(24)
    ]
    module = peers.own_copy(model, "hooks")

    def stock(size):
        texts, settings = (
            peers.texts_of(model, examples),
            {"do_sample": False, "max_new_tokens": 64},
        )
        parts = (texts[start : start + size] for start in range(0, 24, size))
        inputs = (
            model.tokenizer(own, padding=True, padding_side="left", return_tensors="pt").to(
                model.device
            )
            for own in parts
        )
        return [
            tuple(row)
            for own in inputs
            for row in module.generate(**own, **settings)[:, own["input_ids"].shape[1] :].tolist()
        ]

    interp.generate(model, examples, max_new_tokens=2, progress=False)
    ours, replied = timed(
        lambda: interp.generate(model, examples, max_new_tokens=64, progress=False)
    )
    theirs, expected = timed(lambda: stock(1))
    n_same = sum(e.reply.token_ids == own for e, own in zip(replied, expected, strict=True))
    times = {"generate, one at a time": theirs, "in one batch": timed(lambda: stock(24))[0]}
    return Result(ours, times, [f"{n_same} of 24 replies identical"])


@torch.no_grad()
def patching(model, options):
    """Every layer and position. TransformerLens batches the positions, and unembeds two tokens."""
    text = "Then, Mary and John went to the old store by the river, and {} gave a cold drink to"
    source, into = (interp.Example(name, text.format(name)) for name in ("John", "Mary"))
    clean, corrupt = (
        model.tokenizer(e.prompt, return_tensors="pt")["input_ids"].to(model.device)
        for e in (source, into)
    )
    bridge, every = peers.bridge(model), torch.arange(clean.shape[1])
    module = model.loaded()
    direction = -module.lm_head.weight[model.tokenizer(" Mary John")["input_ids"]].diff(dim=0)[0]

    def theirs():
        _, cached = bridge.run_with_cache(clean, names_filter=lambda name: "resid_pre" in name)

        def put(value, hook, name):
            value[every, every] = cached[name][0]

        names = [f"blocks.{layer}.hook_resid_pre" for layer in range(12)]
        runs = (
            bridge.run_with_hooks(
                corrupt.expand(len(every), -1),
                fwd_hooks=[(n, partial(put, name=n))],
                stop_at_layer=12,
            )
            for n in names
        )
        return torch.cat([module.transformer.ln_f(stream[:, -1]) @ direction for stream in runs])

    sweep = partial(
        interp.patching_sweep,
        model,
        source,
        into,
        ("Mary", "John"),
        layers=range(12),
        progress=False,
    )
    (ours, found), (seconds, expected) = timed(sweep), timed(theirs)
    gap = np.abs(found.table["logit_difference"] - expected.float().cpu().numpy()).max()
    return Result(ours, {"TransformerLens": seconds}, [f"largest difference {gap:.0e}"])


def gated_action(model, options, *, cells=False):
    """An exit at the study's first head, or the navigator's, against one plain pass."""
    make, depths = (
        (navigator.cell_example, navigator.DEPTHS) if cells else (actions.state_example, [0.25])
    )
    examples, rows = (
        actions.action_examples(actions.study_layouts(), make),
        {"tokens": "cells", "pool": "parts"},
    )
    layers = head_layers(model, depths[:1])
    cache = interp.capture(
        model, examples[::2], layers=layers, progress=False, **rows if cells else {}
    )
    fitted = [
        *interp.fit_probes(
            cache, "move", pool="concat", baselines=False, progress=False
        ).heads.values()
    ]
    fresh, times = examples[1:80:2], []
    for gate, warm in ((probes.Gate(), False), (probes.Gate(), True), (probes.Gate(0.0), True)):
        predict = interp.Predictor(model, interp.EarlyExit(fitted, gate), keep_warm=warm)
        predict(examples[:64])
        times.append(timed(lambda p=predict: [p(example) for example in fresh])[0] / len(fresh))
    plain = timed(lambda: peers.PEERS["hooks"](model, fresh, "last", 1))[0] / len(fresh)
    notes = [
        f"the warm prefix gives {times[0] / times[1]:.1f}x, the gate {times[1] / times[2]:.1f}x"
    ]
    return Result(times[2], {"a fresh full pass": plain}, notes)
