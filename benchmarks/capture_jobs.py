"""Capturing every layer. Our time runs from examples to a finished cache on disk."""

import sys
import time
from dataclasses import dataclass, replace
from functools import partial

import torch

import interp
from benchmarks import peers
from benchmarks.timing import Result, timed
from benchmarks.workloads import Workload


@dataclass(frozen=True)
class Size:
    n_examples: int
    batch_sizes: tuple[int, ...]
    """Each library gets the best of them."""
    by_hand: tuple[int, ...] = ()
    """The same for the hand-made code, where that differs."""


def compare(model, workload: Workload, size: Size, options):
    def ours(examples):
        return interp.capture(model, examples, tokens=workload.tokens, progress=False)

    examples = workload.examples
    warm_up = examples if options.device != "cpu" else [replace(examples[0], id="warm")]
    ours(warm_up)
    seconds, cache = timed(partial(ours, examples))
    result = Result(seconds, {})
    middle = model.n_layers // 2
    expected = cache.vectors(middle)

    def time_of(name, run, batch_sizes):
        """None if its rows differ from ours."""
        runs = [timed(partial(run, batch_size)) for batch_size in batch_sizes]
        got = torch.cat([rows[middle - 1] for rows in runs[0][1]]).float()
        difference = float((got - expected).norm() / expected.norm())
        if not difference < (1e-4 if model.dtype == torch.float32 else 0.1):
            result.notes.append(f"{name} differs by {difference:.0e}, and is left out")
            return None
        best = min(seconds for seconds, _ in runs)
        print(f"{name}: {best:.3g} s, interp: {result.ours:.3g} s", file=sys.stderr, flush=True)
        return best

    if workload.shares_by:
        by_hand = partial(peers.BY_HAND[workload.shares_by], model, workload)
        result.by_hand = time_of("by hand", by_hand, size.by_hand or size.batch_sizes)
    for name, peer in peers.PEERS.items():
        if name.lower() not in options.peers:
            continue
        try:
            peer(model, warm_up, workload.tokens, size.batch_sizes[0])
        except Exception as error:  # a peer that cannot do a job is named in the table
            result.notes.append(f"no {name}: {str(error).strip().splitlines()[0][:60]}")
            continue
        run = partial(peer, model, examples, workload.tokens)
        if best := time_of(name, run, size.batch_sizes):
            result.libraries[name] = best
    return result


def host(make, model, options):
    """CPU time, of all threads, with a model that costs nothing."""
    examples = make(round(8000 * options.scale)).examples
    conversations = [
        [{**turn, "content": turn["content"][0]["text"]} for turn in example.turns]
        for example in examples
    ]
    render = partial(model.tokenizer.apply_chat_template, conversations, add_generation_prompt=True)
    n_threads = torch.get_num_threads()
    torch.set_num_threads(1)  # idle threads of torch would spin, and count as work
    interp.capture(model, examples[:1], progress=False)
    ours, _ = timed(lambda: interp.capture(model, examples, progress=False), time.process_time)
    theirs, rendered = timed(render, time.process_time)
    torch.set_num_threads(n_threads)
    n_tokens = sum(map(len, rendered["input_ids"])) / len(examples)
    notes = [
        f"{ours / theirs:.2f} times its CPU time",
        f"{ours / len(examples) * 1e6:.0f} µs for a prompt of {n_tokens:.0f} tokens",
    ]
    return Result(ours, {"apply_chat_template": theirs}, notes)
