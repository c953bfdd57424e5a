"""python -m benchmarks"""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
import transformers
import tyro

from benchmarks import (
    capture_jobs,
    circuit_jobs,
    encoder_jobs,
    models,
    other_jobs,
    peers,
    score_jobs,
)
from benchmarks.capture_jobs import eight_questions, maze_images, shared, unrelated
from benchmarks.timing import hardware, product_rate

# name: title, model, examples, how many on a CPU and on a GPU, the peers' batch sizes on each
CAPTURES = {
    "shared": (
        "Shared instructions, last token",
        "smollm",
        shared,
        (256, 4096),
        ([16], [256, 1024]),
    ),
    "shared-qwen": (
        "The same, Qwen2.5-0.5B's size",
        "qwen2.5-0.5b",
        shared,
        (256, 4096),
        ([16], [256, 1024]),
    ),
    "unrelated": ("Unrelated prompts, all tokens", "smollm", unrelated, (96, 256), ([8], [16, 64])),
    "mazes-qwen": (
        "Maze images, Qwen3.5-4B's size",
        "qwen3.5-4b",
        maze_images,
        (8, 24),
        ([2], [12, 24]),
    ),
    "mazes": ("Maze images, SmolVLM", "smolvlm", maze_images, (8, 24), ([1], [12, 24])),
    "questions": (
        "Eight questions an image, last token",
        "smolvlm",
        eight_questions,
        (16, 96),
        ([1], [16, 48]),
    ),
}
WITH_A_MODEL = {
    "heads": ("Logistic heads, 31 layers", "smollm", other_jobs.heads),
    "generation": ("24 replies of 64 tokens", "smollm", other_jobs.generation),
    "answers": ("Five-shot questions, four answers each", "smollm", score_jobs.five_shot),
    "letters": (
        "The same, with the letters A to D as answers",
        "smollm",
        partial(score_jobs.five_shot, letters=True),
    ),
    "tokens": ("Log-probabilities of every token", "smollm", score_jobs.token_scores),
    "steering": ("Steering, five strengths at five layers", "smollm", score_jobs.steering),
    "patching": ("Patching sweep, GPT-2", "gpt2", other_jobs.patching),
    "circuit": ("Patching 144 heads of GPT-2, 30 pairs", "gpt2", circuit_jobs.exact),
    "attribution": ("The same by attribution, with its check", "gpt2", circuit_jobs.attribution),
    "patterns": ("The last token's pattern in every head", "smollm", circuit_jobs.patterns),
    "gate": ("One action, exit at layer 8 of 30", "smollm", other_jobs.gated_action),
    "navigator": (
        "One navigator action, exit at layer 2",
        "smollm",
        partial(other_jobs.gated_action, cells=True),
    ),
}
BERT = partial(encoder_jobs.capture, "google-bert/bert-base-uncased")
DINO = partial(encoder_jobs.capture, "facebook/dinov2-small")
OTHERS = {
    "bert": ("BERT on 256 texts, every layer", BERT),
    "bert-early": ("The same, the first third of the layers", partial(BERT, early=True)),
    "dino": ("DINOv2 on 96 images, every layer", DINO),
    "dino-early": ("The same, the first third of the layers", partial(DINO, early=True)),
    "similarity": ("Similarity, 24 images", other_jobs.similarity),
    "store": ("Reading a layer of 20,000 examples", other_jobs.store),
    "start-up": ("The slowest --help", other_jobs.start_up),
}


@dataclass(frozen=True)
class Options:
    """Time interp beside its peers, and print a Markdown table."""

    jobs: list[str] = field(default_factory=lambda: [*CAPTURES, *WITH_A_MODEL, *OTHERS])
    device: str = "cpu"
    dtype: str = "float32"
    """For capture. Qwen3.5-4B's size needs 21 GB in float32. The other jobs run in float32."""
    threads: int | None = None
    repeats: int = 1
    """Each capture time is the least of this many."""
    scale: float = 1
    """Multiplies the number of examples in capture jobs."""
    peers: list[str] = field(default_factory=lambda: [name.lower() for name in peers.PEERS])
    configs: Path | None = None
    """Use random weights, with the small models' configurations and tokenizers from this folder."""


def measure(name, options):
    def load(model, dtype):
        return models.load(model, getattr(torch, dtype), options.device, configs=options.configs)

    if name in OTHERS:
        return OTHERS[name][0], OTHERS[name][1](options)
    if name in WITH_A_MODEL:
        title, model, job = WITH_A_MODEL[name]
        return title, job(load(model, "float32"), options)
    title, model, make, counts, sizes = CAPTURES[name]
    on_gpu = options.device != "cpu"
    examples, tokens = make(round(counts[on_gpu] * options.scale))
    settings = {"sizes": sizes[on_gpu], "prefix_cache": make is shared}
    result = capture_jobs.compare(load(model, options.dtype), examples, tokens, options, **settings)
    return f"{title} ({len(examples)})", result


def main():
    options = tyro.cli(Options)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(options.threads or torch.get_num_threads())
    rate = product_rate(getattr(torch, options.dtype), options.device)
    print(
        f"{hardware(options.device)}. {options.dtype} products run at {rate / 1e9:,.0f} GFLOP/s.\n"
    )
    print("| Job | interp | Peers | Ratio | Notes |\n| --- | --- | --- | --- | --- |")
    for name in options.jobs:
        title, result = measure(name, options)
        times = ", ".join(f"{peer} {seconds:.3g} s" for peer, seconds in result.peers.items())
        ratio = f"{min(result.peers.values()) / result.ours:.2f}x" if result.peers else ""
        print(
            f"| {title} | {result.ours:.3g} s | {times} | {ratio} | {'; '.join(result.notes)} |",
            flush=True,
        )
        for made in (peers.own_copy, peers._envoy, peers.bridge, peers._extractor, peers._prefix):
            made.cache_clear()


if __name__ == "__main__":
    main()
