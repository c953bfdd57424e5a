"""The general path: the model's own forward pass, on right-padded batches."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import takewhile

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from interp.encoding.encoder import Encoder
from interp.encoding.prompts import Prompt
from interp.layers import Tap
from interp.models.encoders import pixel_inputs
from interp.tracing.engine import Engine
from interp.tracing.mixers import on_device
from interp.tracing.packing import Stretch, pass_edits, tower_edits
from interp.tracing.requests import Request
from interp.tracing.visit import Visit


@dataclass(frozen=True)
class Batch:
    requests: list[int]
    """By their numbers. Each has a line, and all lines are equally long."""
    inputs: dict[str, object]
    visit: Visit


def batch_numbers(engine: Engine, requests: Sequence[Request], max_tokens: int) -> list[list[int]]:
    """Prompts of like length share a batch of up to `max_tokens`, if the model allows padding."""
    lengths = [len(request.prompt.ids) for request in requests]
    order = sorted(range(len(requests)), key=lambda index: -lengths[index])
    batches = []
    n_done = 0
    while n_done < len(order):
        n_lines = max(max_tokens // lengths[order[n_done]], 1) if engine.can_pad else 1
        numbers = order[n_done : n_done + n_lines]
        if not engine.architecture.reads_text:
            shapes = [requests[index].prompt.layouts[0].pixel_shape for index in numbers]
            numbers = numbers[: len(list(takewhile(shapes[0].__eq__, shapes)))]
        batches.append(numbers)
        n_done += len(numbers)
    return batches


def plain_batch(
    encoder: Encoder,
    requests: Sequence[Request],
    numbers: list[int],
    taps: Sequence[Tap],
    start: int,
) -> Batch:
    """Of the requests with these numbers, of which the first is the longest."""
    model = encoder.model
    batch = [requests[index] for index in numbers]
    width = len(batch[0].prompt.ids)
    stretches = [
        Stretch(request, 0, len(request.prompt.ids), offset=row * width)
        for row, request in enumerate(batch)
    ]
    rows = np.concatenate([stretch.in_pass(stretch.request.positions) for stretch in stretches])
    visit = Visit(
        n_tokens=len(batch) * width,
        taps=taps,
        rows=on_device(rows, model.device),
        edits=[*tower_edits(batch[0]), *pass_edits(stretches)],
    )
    if start:
        visit = replace(visit, start=start, resume=_padded_streams(batch, width))
    inputs = model_inputs(encoder, [request.prompt for request in batch])
    no_cache = {} if model.architecture.is_encoder else {"use_cache": False}
    return Batch(numbers, inputs | no_cache, visit)


def _padded_streams(batch: Sequence[Request], width: int) -> Float[Tensor, "token width"]:
    """No wanted row depends on the tokens that a request's stream leaves out at its end."""
    streams = []
    for request in batch:
        assert request.resume is not None
        streams.append(F.pad(request.resume, (0, 0, 0, width - len(request.resume))))
    return torch.cat(streams)


def model_inputs(encoder: Encoder, prompts: Sequence[Prompt]) -> dict[str, object]:
    """What the processor would give the model. Text with an image comes alone."""
    model = encoder.model
    if not model.architecture.reads_text:
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            prepared = threads.map(
                lambda prompt: encoder.pixels(prompt.pictures[0].open()), prompts
            )
        pixels = [of_image["pixel_values"] for of_image in prepared]
        return pixel_inputs(model.config, torch.cat(pixels).to(model.dtype))
    sequences = [torch.from_numpy(prompt.ids) for prompt in prompts]
    masks = [torch.ones_like(ids) for ids in sequences]
    inputs: dict[str, object] = {
        "input_ids": pad_sequence(sequences, batch_first=True),
        "attention_mask": pad_sequence(masks, batch_first=True),
    }
    prompt = prompts[0]
    if model.architecture.is_prefix_model:
        is_causal = torch.arange(len(prompt.ids)) >= prompt.n_bidirectional
        inputs["token_type_ids"] = is_causal[None].long()
    if prompt.pictures:
        processed = encoder.process(prompt.example, prompt.text, prompt.pictures)
        for name, value in processed.to(model.dtype).items():
            if name.endswith("token_type_ids") and name not in inputs:
                n_after = len(prompt.ids) - prompt.bos_shift - value.shape[-1]
                value = F.pad(value, (prompt.bos_shift, n_after))
            if name == "cross_attention_mask":  # tokens that follow see what the last one does
                rows = torch.arange(len(prompt.ids)) - prompt.bos_shift
                value = value[:, rows.clamp(0, value.shape[1] - 1)]
            if name != "labels":
                inputs.setdefault(name, value)
    return inputs
