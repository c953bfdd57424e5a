"""The model's own forward pass, for architectures whose prefixes cannot safely be shared."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from interp.encoding.prompts import Encoder, Prompt
from interp.layers import Tap
from interp.models.families import length_dependent
from interp.tracing import packing
from interp.tracing.engine import Engine, Visit
from interp.tracing.plan import Branch
from interp.tracing.requests import Request


def run_unshared(
    encoder: Encoder, engine: Engine, requests: Sequence[Request], taps: Sequence[Tap], budget: int
) -> Iterator[tuple[list[int], Tensor]]:
    """Text in right-padded batches sorted by length, and anything with an image on its own."""
    model = encoder.model
    alone = model.sees or length_dependent(model.text_config)
    order = sorted(range(len(requests)), key=lambda index: -len(requests[index].prompt.ids))
    while order:
        width = len(requests[order[0]].prompt.ids)
        n_rows = 1 if alone else max(budget // width, 1)
        batch, order = order[:n_rows], order[n_rows:]
        work = [
            (requests[i], Branch(i, 0, row * width + np.arange(len(requests[i].prompt.ids))))
            for row, i in enumerate(batch)
        ]
        rows = torch.from_numpy(np.concatenate([branch.path[r.rows] for r, branch in work]))
        visit = Visit(taps, rows.to(model.device), packing.changes(work, 0))
        inputs = stock_inputs(encoder, [request.prompt for request, _ in work])
        yield batch, engine.trace(engine.base, {**inputs, "use_cache": False}, visit)


def stock_inputs(encoder: Encoder, prompts: Sequence[Prompt]) -> dict[str, Any]:
    rows = [torch.from_numpy(prompt.ids) for prompt in prompts]
    pad = torch.nn.utils.rnn.pad_sequence
    inputs = {
        "input_ids": pad(rows, batch_first=True),
        "attention_mask": pad([torch.ones_like(row) for row in rows], batch_first=True),
    }
    first = prompts[0]
    if first.pictures:
        processed = encoder.process(first.example, first.text, first.pictures)
        for name, value in processed.to(encoder.model.dtype).items():
            if name.endswith("token_type_ids"):
                value = F.pad(value, (0, len(first.ids) - first.n_before_reply))
            inputs.setdefault(name, value)
    return inputs
