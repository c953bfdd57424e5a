"""Capturing every layer. Our time runs from examples to a finished cache on disk."""

import random
import resource
import sys
from dataclasses import replace

import torch

import interp
from benchmarks import peers
from benchmarks.timing import Result, product_rate, timed
from interp.mazes import actions

QUESTIONS = [
    "Where is the exit?",
    "Where does the route begin?",
    "How many rows does this maze have?",
    "Is the green cell above the red one?",
    "Which way should the first step go?",
    "Describe the picture in one sentence.",
    "Are there any dead ends?",
    "What colour are the walls?",
]


def shared(n):
    layouts = [layout for seed in range(n // 640 + 1) for layout in actions.study_layouts(seed)]
    return [replace(e, id=i) for i, e in enumerate(actions.action_examples(layouts)[:n])], "last"


def unrelated(n):
    rng, words = random.Random(0), " ".join(QUESTIONS).replace("?", "").split()
    prompts = (" ".join(rng.choices(words, k=int(10 * 30 ** rng.random()))) for _ in range(n))
    return [
        interp.Example(i, text, system=f"{rng.choice(words)} {i}") for i, text in enumerate(prompts)
    ], "all"


def maze_images(n):
    return list(interp.mazes.examples(interp.mazes.graded(n // 2))), "image"


def eight_questions(n):
    images = [interp.mazes.draw(maze, axes=True) for maze in interp.mazes.graded(n // 8)]
    return [
        interp.Example(f"{i}{q}", q, image=image)
        for i, image in enumerate(images)
        for q in QUESTIONS
    ], "last"


def _count_products(run):
    """The FLOPs of the linear layers that a run really carries out."""
    total = [0]

    def counting(module, inputs, output):
        if isinstance(module, torch.nn.Linear):
            total[0] += 2 * output.numel() * module.in_features

    with torch.nn.modules.module.register_module_forward_hook(counting):
        return run(), total[0]


def compare(model, examples, tokens, options, *, sizes, prefix_cache=False):
    """Each peer gets the best of the batch `sizes`."""

    def ours(some):
        return interp.capture(model, some, tokens=tokens, progress=False)

    warm_up = examples if options.device != "cpu" else [replace(examples[0], id="warm")]
    _, flops = _count_products(lambda: ours(warm_up))
    if warm_up is examples:  # on a GPU, counting would itself take time
        seconds, cache = timed(lambda: ours(examples), options.repeats)
    else:
        seconds, (cache, flops) = timed(
            lambda: _count_products(lambda: ours(examples)), options.repeats
        )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    result = Result(
        seconds,
        {},
        [f"{flops / seconds / product_rate(model.dtype, options.device):.0%} of the product rate"],
    )
    result.notes += [f"peak memory {peak / 1e9:.1f} GB"] * (
        model.d_model > 2000 and options.device == "cpu"
    )
    expected = cache.vectors(model.n_layers // 2)
    others = {name: peer for name, peer in peers.PEERS.items() if name.lower() in options.peers}
    for name, peer in (
        others | {"prefix": peers.hooks_with_a_prefix_cache} if prefix_cache else others
    ).items():
        try:
            peer(model, warm_up if options.device != "cpu" else examples[:1], tokens, sizes[0])
        except Exception as error:  # a peer that cannot do a job is named in the table
            result.notes.append(f"no {name}: {str(error).strip().splitlines()[0][:60]}")
            continue
        runs = [
            timed(lambda p=peer, n=n: p(model, examples, tokens, n), options.repeats) for n in sizes
        ]
        got = torch.cat([rows[model.n_layers // 2 - 1] for rows in runs[0][1]]).float()
        difference = float((got - expected).norm() / expected.norm())
        if not difference < (1e-4 if model.dtype == torch.float32 else 0.1):
            result.notes.append(f"{name} differs by {difference:.0e}, and is left out")
            continue
        best = min(seconds for seconds, _ in runs)
        print(f"{name}: {best:.3g} s, interp: {result.ours:.3g} s", file=sys.stderr, flush=True)
        if name == "prefix":
            result.notes.append(f"hooks with a hand-made prefix cache {best:.2f} s")
        else:
            result.peers[name] = best
    return result
