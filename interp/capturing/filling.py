"""Computing and storing what a survey found missing, a bounded window at a time."""

import threading
from collections.abc import Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import takewhile
from pathlib import Path

import torch

from caches import Block, ShardWriter, Transaction
from interp.capturing.jobs import Job, Spec, compute, make_jobs
from interp.capturing.survey import Survey
from interp.encoding.prompts import Encoder
from interp.errors import OUT_OF_MEMORY, InputError
from interp.examples import Example

WINDOW_TOKENS = 2**19


def sharing_order(encoder: Encoder, example: Example) -> list[str]:
    """Examples that begin alike sort together, so windows and workers keep shared prefixes."""
    parts = (part for turn in example.turns for part in turn["content"])
    return [
        part["text"] if "text" in part else encoder.picture(part["image"]).digest for part in parts
    ]


def windows(found: Survey, keys: Sequence[str], n_tokens: int) -> Iterator[list[str]]:
    window: list[str] = []
    size = 0
    for key in keys:
        window.append(key)
        if (size := size + found.work[key][2]) >= n_tokens:
            yield window
            window, size = [], 0
    if window:
        yield window


def fill_here(
    transaction: Transaction, encoder: Encoder, spec: Spec, found: Survey, keys: Sequence[str]
) -> Generator[int, None, None]:
    for window in windows(found, keys, WINDOW_TOKENS):
        examples = {key: found.work[key][0] for key in window}
        yield from fill(
            transaction.folder, transaction.scratch, encoder, spec, examples, found.jobs
        )


def fill(
    folder: Path,
    scratch: Path,
    encoder: Encoder,
    spec: Spec,
    examples: Mapping[str, Example],
    ready: dict[str, Job],
) -> Generator[int, None, None]:
    """Compute and store one window of examples, given by key, yielding how many were finished."""
    again = make_jobs(encoder, spec, [e for key, e in examples.items() if key not in ready])
    jobs = [ready.get(key) or next(again) for key in examples]
    for key in examples:
        ready.pop(key, None)
    for job, key in zip(jobs, examples, strict=True):
        if job.key != key:
            raise InputError(f"{job.request.prompt.example.title} changed during the run.")
    with ShardWriter(folder, scratch) as writer:
        try:
            for block in compute(encoder, spec, jobs):
                writer.add(block)
                yield len(block.keys)
        except torch.OutOfMemoryError:
            raise InputError(OUT_OF_MEMORY) from None


@contextmanager
def annotating(transaction: Transaction, blocks: Iterator[Block]) -> Iterator[None]:
    """Store regions and previews while the model runs, and give up at once if that fails."""
    failed = threading.Event()

    def store() -> None:
        with ExitStack() as stack:
            writers: dict[str, ShardWriter] = {}
            for block in takewhile(lambda _: not failed.is_set(), blocks):
                if block.kind not in writers:
                    writer = ShardWriter(transaction.folder, transaction.scratch)
                    writers[block.kind] = stack.enter_context(writer)
                writers[block.kind].add(block)

    with ThreadPoolExecutor(1) as thread:
        storing = thread.submit(store)
        try:
            yield
            storing.result()
        finally:
            failed.set()
