"""Computing and storing what a cache lacks, a bounded window at a time."""

import threading
from collections.abc import Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from caches import Block, ShardWriter, Transaction
from caches.manifest import Identity
from interp.capturing.computing import compute
from interp.capturing.contents import Task
from interp.capturing.jobs import Job, Selection, make_jobs
from interp.capturing.survey import Entry, Survey
from interp.encoding.encoder import Encoder
from interp.errors import OUT_OF_MEMORY, InputError
from interp.examples import Example
from interp.layers import StackName, Tap
from interp.models.hardware import is_out_of_memory
from interp.tracing.relay import Relay

WINDOW_TOKENS = 2**19
Progress = Generator[int, None, None]
"""How many more entries are finished, step by step."""


@dataclass(frozen=True)
class Destination:
    """Where any process puts its shards."""

    folder: Path
    scratch: Path
    identity: Identity

    @classmethod
    def of(cls, transaction: Transaction) -> "Destination":
        folder = transaction.folder.absolute()
        return cls(folder, transaction.scratch.absolute(), transaction.identity)


@dataclass(frozen=True)
class Window:
    """Entries that are planned as one prefix tree."""

    stack: StackName
    taps: tuple[Tap, ...]
    examples: dict[str, Example]
    """By the key of the entry that each gives."""


def windows(
    tasks: Sequence[Task], entries: Mapping[str, Entry], max_tokens: int
) -> Iterator[Window]:
    """Each task's consecutive entries, in groups of about `max_tokens` tokens."""
    for task in tasks:
        examples: dict[str, Example] = {}
        n_tokens = 0
        for key in task.keys:
            examples[key] = entries[key].example
            n_tokens += entries[key].n_tokens
            if n_tokens >= max_tokens:
                yield Window(task.stack, task.taps, examples)
                examples = {}
                n_tokens = 0
        if examples:
            yield Window(task.stack, task.taps, examples)


def fill_here(
    destination: Destination,
    encoder: Encoder,
    selection: Selection,
    survey: Survey,
    tasks: Sequence[Task],
) -> Progress:
    for task in tasks:
        yield from fill(
            destination,
            encoder,
            selection,
            [*windows([task], survey.entries, WINDOW_TOKENS)],
            survey.jobs,
        )


def fill(
    destination: Destination,
    encoder: Encoder,
    selection: Selection,
    of_one_task: Sequence[Window],
    ready_jobs: dict[str, Job],
) -> Progress:
    """Compute and store consecutive windows. Jobs are taken out of `ready_jobs`, or else made."""
    relay = Relay()
    with ShardWriter(destination.folder, destination.scratch, destination.identity) as writer:
        for number, window in enumerate(of_one_task):
            later = _nearest_and_furthest(of_one_task[number + 1 :])
            relay.upcoming = [
                job.request for job in make_jobs(encoder, selection, later, window.stack)
            ]
            jobs = _jobs(encoder, selection, window, ready_jobs)
            try:
                for block in compute(encoder, jobs, window.taps, relay):
                    writer.add(block)
                    if block.kind != "patterns":  # their entries' rows come as well
                        yield len(block.keys)
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
                raise InputError(OUT_OF_MEMORY) from None


def _nearest_and_furthest(later: Sequence[Window]) -> list[Example]:
    """Of all later examples, these share the longest and the shortest prefix with earlier ones."""
    if not later:
        return []
    return [next(iter(later[0].examples.values())), next(reversed(later[-1].examples.values()))]


def _jobs(
    encoder: Encoder, selection: Selection, window: Window, ready_jobs: dict[str, Job]
) -> list[Job]:
    unmade = [example for key, example in window.examples.items() if key not in ready_jobs]
    new_jobs = make_jobs(encoder, selection, unmade, window.stack)
    jobs = [ready_jobs.pop(key) if key in ready_jobs else next(new_jobs) for key in window.examples]
    for job, key in zip(jobs, window.examples, strict=True):
        if job.key != key:
            raise InputError(f"{job.request.prompt.example.title} changed during the run.")
    return jobs


@contextmanager
def annotating(destination: Destination, blocks: Iterator[Block]) -> Iterator[None]:
    """Store regions and previews while the model runs, and give up at once if that fails."""
    given_up = threading.Event()

    def store() -> None:
        with ShardWriter(destination.folder, destination.scratch, identity=None) as writer:
            for block in blocks:
                if given_up.is_set():
                    return
                writer.add(block)

    with ThreadPoolExecutor(1) as thread:
        storing = thread.submit(store)
        try:
            yield
            storing.result()
        finally:
            given_up.set()
