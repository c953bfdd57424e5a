"""Running jobs, and turning what each pass finishes into a block for the store."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from caches import Block
from interp.capturing.jobs import Job
from interp.encoding.encoder import Encoder
from interp.encoding.rows import joined_token_rows
from interp.errors import InputError
from interp.layers import PATTERN, Tap
from interp.models.hardware import dtype_name
from interp.models.model import Model
from interp.rows.identity import RowIds, numbered_ids, pooled_ids, prefix_ids
from interp.rows.info import ROW_ID, RowInfo, as_tensors
from interp.rows.pooling import Pooling
from interp.tracing.activations import Activations, with_n_keys
from interp.tracing.relay import Relay
from interp.tracing.requests import token_keys


def compute(
    encoder: Encoder, jobs: Sequence[Job], taps: Sequence[Tap], relay: Relay
) -> Iterator[Block]:
    """Yield the jobs' rows, a pass at a time. Without taps the model is not needed."""
    if not taps:
        yield _block("tokens", encoder, jobs, {}, lambda: None)
        return
    from interp.tracing.run import Runner  # nnsight takes a second to import

    for finished in Runner(encoder).run([job.request for job in jobs], taps, relay=relay):
        done = [jobs[index] for index in finished.requests]
        rows = finished.rows
        if poolings := [job.pooled.pooling for job in done if job.pooled]:
            pooling = Pooling.joined(poolings)
            rows = {tap: pooling(values).to(values.dtype) for tap, values in rows.items()}
        patterns = {tap: values for tap, values in rows.items() if tap.site == PATTERN}
        if others := {tap: values for tap, values in rows.items() if tap not in patterns}:
            yield _block("rows", encoder, done, *_to_host(others, done, [j.n_rows for j in done]))
        else:
            yield _block("tokens", encoder, done, {}, lambda: None)
        if patterns:
            yield _pattern_block(done, patterns)


def _pattern_block(jobs: Sequence[Job], patterns: Activations) -> Block:
    """A job's entry has a line for each of its rows and keys, with a weight for each head."""
    n_heads = [values.shape[1] for values in patterns.values()]
    of_all_layers = torch.cat(list(patterns.values()), dim=1)
    lines = []
    for job, pattern in zip(jobs, of_all_layers.split([j.n_rows for j in jobs]), strict=True):
        assert job.attended
        pattern = with_n_keys(pattern, len(job.attended.tokens))
        if job.onto is not None:
            pattern = pattern @ job.onto.T.to(pattern)
        lines.append(pattern.transpose(1, 2).flatten(0, 1))
    lengths = [len(of_job) for of_job in lines]
    by_layer = dict(zip(patterns, torch.cat(lines).split(n_heads, dim=1), strict=True))
    on_host, ready = _to_host(by_layer, jobs, lengths)
    tensors = {str(tap): values for tap, values in on_host.items()}
    return Block("patterns", [job.key for job in jobs], lengths, tensors, ready)


def _block(
    kind: str, encoder: Encoder, jobs: Sequence[Job], rows: Activations, ready: Callable[[], None]
) -> Block:
    tensors = {str(tap): values for tap, values in rows.items()}
    tensors |= as_tensors(_stored_rows(encoder.model, jobs))
    tensors[ROW_ID] = torch.from_numpy(_row_ids(encoder.model, jobs))
    return Block(kind, [job.key for job in jobs], [job.n_rows for job in jobs], tensors, ready)


def _stored_rows(model: Model, jobs: Sequence[Job]) -> list[RowInfo]:
    if jobs[0].pooled or jobs[0].stack == "tower":
        return [job.stored_rows(model) for job in jobs]
    prompts = [job.request.prompt for job in jobs]
    return [joined_token_rows(prompts, [job.request.positions for job in jobs])]


def _row_ids(model: Model, jobs: Sequence[Job]) -> RowIds:
    if jobs[0].stack == "tower":
        return np.concatenate([numbered_ids(job.key, job.n_rows) for job in jobs])
    keys = [token_keys(model.architecture, job.request) for job in jobs]
    ids = prefix_ids(keys, [job.request.positions for job in jobs])
    poolings = [job.pooled.pooling for job in jobs if job.pooled]
    return pooled_ids(Pooling.joined(poolings), ids) if poolings else ids


def _to_host(
    rows: Activations, jobs: Sequence[Job], lengths: Sequence[int]
) -> tuple[Activations, Callable[[], None]]:
    """Start the copy off the device. The function waits for it, and refuses what is not finite."""
    first = next(iter(rows.values()))
    # NaN and infinity both survive a minimum or a maximum, which is one pass and no copy.
    extremes = torch.stack([bound for values in rows.values() for bound in torch.aminmax(values)])
    extremes = extremes.to("cpu", non_blocking=first.is_cuda)
    on_host = {tap: values.to("cpu", non_blocking=first.is_cuda) for tap, values in rows.items()}
    copied = torch.cuda.current_stream(first.device).record_event() if first.is_cuda else None

    def ready() -> None:
        if copied:
            copied.synchronize()
        if not extremes.isfinite().all():
            raise _not_finite(on_host, jobs, lengths)

    return on_host, ready


def _not_finite(rows: Activations, jobs: Sequence[Job], lengths: Sequence[int]) -> InputError:
    is_finite = torch.stack([values.flatten(1).isfinite().all(1) for values in rows.values()])
    by_job = is_finite.all(0).split(lengths)
    job = next(job for job, finite in zip(jobs, by_job, strict=True) if not finite.all())
    return InputError(
        f"{job.request.prompt.example.title}: its activations are not finite in "
        f"{dtype_name(next(iter(rows.values())).dtype)}. float16 overflows on many models, so use "
        "float32 or bfloat16; if you did, check the weights and the edits."
    )
