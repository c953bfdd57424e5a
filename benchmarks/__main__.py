"""python -m benchmarks"""

import gc
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from math import inf
from pathlib import Path
from typing import NamedTuple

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
    scale_jobs,
    score_jobs,
    workloads,
)
from benchmarks.capture_jobs import Size
from benchmarks.timing import hardware, product_rate


class Capture(NamedTuple):
    title: str
    model: str
    make: Callable[[int], workloads.Workload]
    on_cpu: Size
    on_gpu: Size


SHARED = (workloads.shared, Size(256, (16,), (16, 64)), Size(4096, (256, 1024)))
CAPTURES = {
    "shared": Capture("Shared instructions, SmolLM2", "smollm", *SHARED),
    "shared-0.5b": Capture("The same, Qwen2.5-0.5B's size", "qwen2.5-0.5b", *SHARED),
    "shared-4b": Capture(
        "The same, Qwen3.5-4B's size",
        "qwen3.5-4b",
        workloads.shared,
        Size(12, (12,)),
        Size(2048, (64, 256)),
    ),
    "few-shot": Capture(
        "Ten-shot prompts of eight tasks, mixed",
        "smollm",
        workloads.few_shot,
        Size(256, (4,), (8, 32)),
        Size(4096, (64, 256)),
    ),
    "conversations": Capture(
        "Conversations cut at every turn",
        "smollm",
        workloads.conversations,
        Size(48, (4,)),
        Size(1536, (64, 256)),
    ),
    "long": Capture(
        "Questions after a long document",
        "smollm",
        workloads.long_context,
        Size(6, (1,), (6,)),
        Size(256, (8, 32)),
    ),
    "unrelated": Capture(
        "Unrelated prompts, all tokens",
        "smollm",
        workloads.unrelated,
        Size(96, (8,)),
        Size(256, (16, 64)),
    ),
    "texts": Capture(
        "Real paragraphs, last token",
        "smollm",
        workloads.real_texts,
        Size(128, (16,)),
        Size(1024, (64, 256)),
    ),
    "texts-4b": Capture(
        "The same, Qwen3.5-4B's size",
        "qwen3.5-4b",
        workloads.real_texts,
        Size(12, (4,)),
        Size(1024, (32, 128)),
    ),
    "mazes": Capture(
        "Maze images, SmolVLM", "smolvlm", workloads.maze_images, Size(4, (1,)), Size(24, (12, 24))
    ),
    "mazes-4b": Capture(
        "Maze images, Qwen3.5-4B's size",
        "qwen3.5-4b",
        workloads.maze_images,
        Size(2, (2,)),
        Size(24, (12, 24)),
    ),
    "questions": Capture(
        "Eight questions an image, last token",
        "smolvlm",
        workloads.eight_questions,
        Size(8, (1,)),
        Size(96, (16, 48)),
    ),
}
WITH_A_MODEL = {
    "host-shared": (
        "The host, shared instructions",
        "costless",
        partial(capture_jobs.host, workloads.shared),
    ),
    "host": ("The host, real questions", "costless", partial(capture_jobs.host, workloads.chats)),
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
    "store": ("Reading a layer of 20,000 examples", scale_jobs.store),
    "two-long": (
        "Two prompts of 32,000 tokens that share 60%, tiny model",
        partial(scale_jobs.long_prompts, "qwen2", scale_jobs.LONG_PROMPT),
    ),
    "two-long-smollm": (
        "The same with 4,000 tokens, SmolLM2",
        partial(scale_jobs.long_prompts, "smollm", 4000),
    ),
    "million": ("A million short prompts, the host alone", scale_jobs.many_examples),
    "regions": ("Similarity of one layer, two images of 8,100 regions", scale_jobs.many_regions),
    "classes": ("A probe for 1,000 classes on 6,000 rows", scale_jobs.many_classes),
    "start-up": ("The slowest --help", scale_jobs.start_up),
}


@dataclass(frozen=True)
class Options:
    """Time interp beside its peers, and print a Markdown table."""

    jobs: list[str] = field(default_factory=lambda: [*CAPTURES, *WITH_A_MODEL, *OTHERS])
    device: str = "cpu"
    dtype: str = "float32"
    """For capture. Qwen3.5-4B's size needs 21 GB in float32. The other jobs run in float32."""
    threads: int | None = None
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
    job = CAPTURES[name]
    size = job.on_cpu if options.device == "cpu" else job.on_gpu
    workload = job.make(round(size.n_examples * options.scale))
    result = capture_jobs.compare(load(job.model, options.dtype), workload, size, options)
    return f"{job.title} ({len(workload.examples)})", result


def table_row(title, result):
    libraries = result.libraries.values()
    fastest = min([*libraries, result.by_hand or inf])
    cells = [
        title,
        f"{result.ours:.3g}",
        ", ".join(f"{name} {seconds:.3g}" for name, seconds in result.libraries.items()),
        f"{result.by_hand:.3g}" if result.by_hand else "",
        f"{fastest / result.ours:.2f}x" if fastest < inf else "",
        f"{min(libraries) / result.ours:.2f}x" if libraries else "",
        "; ".join(result.notes),
    ]
    return f"| {' | '.join(cells)} |"


def main():
    options = tyro.cli(Options)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(options.threads or torch.get_num_threads())
    rate = product_rate(getattr(torch, options.dtype), options.device)
    print(
        f"{hardware(options.device)}. {options.dtype} products run at {rate / 1e9:,.0f} GFLOP/s.\n"
    )
    print("| Job | interp | Libraries | By hand | Over the fastest | Over libraries | Notes |")
    print("| --- " * 7 + "|")
    for name in options.jobs:
        print(table_row(*measure(name, options)), flush=True)
        for made in (peers.own_copy, peers._envoy, peers.bridge, peers._extractor):
            made.cache_clear()
        gc.collect()


if __name__ == "__main__":
    main()
