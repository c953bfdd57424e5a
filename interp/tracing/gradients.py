"""Gradients at some taps, from one backward pass on the plain path."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from interp.errors import OUT_OF_MEMORY, InputError
from interp.layers import FINAL, Tap
from interp.models.hardware import is_out_of_memory
from interp.tracing.activations import Activations
from interp.tracing.plain_path import batch_numbers, plain_batch
from interp.tracing.requests import Request
from interp.tracing.run import Runner

Total = Callable[[Sequence[int], Float[Tensor, "row width"]], Float[Tensor, ""]]
"""From the numbers of some requests and their wanted rows of the last layer: a sum over them."""
_SHARE_OF_A_PASS = 2
"""A backward pass keeps every block's values, so it takes fewer tokens at once."""


def gradients(
    runner: Runner, requests: Sequence[Request], taps: Sequence[Tap], total: Total, *, start: int
) -> Iterator[tuple[int, Activations]]:
    """For each request, by its number: the gradient in float32, with a row for every token."""
    engine = runner.plain_engine
    start = start if engine.can_start_at(start) else 0
    max_tokens = runner.max_tokens // _SHARE_OF_A_PASS
    for numbers in batch_numbers(engine, requests, max_tokens):
        batch = plain_batch(runner.encoder, requests, numbers, [FINAL], start)
        visit = replace(batch.visit, differentiated=dict.fromkeys(taps))
        try:
            final = engine.trace(engine.base, batch.inputs, visit)[FINAL]
            with torch.enable_grad():
                values = [value for value in visit.differentiated.values() if value is not None]
                by_tap = torch.autograd.grad(total(batch.requests, final), values)
        except (MemoryError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise InputError(
                    f"{OUT_OF_MEMORY} Gradients take more than method='exact'."
                ) from None
            raise
        lines = [gradient.float().chunk(len(batch.requests)) for gradient in by_tap]
        for number, *of_request in zip(batch.requests, *lines, strict=True):
            yield number, dict(zip(taps, of_request, strict=True))
