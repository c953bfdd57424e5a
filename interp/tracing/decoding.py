"""Greedy decoding on the plain path: transformers' own `generate`, edited at every step."""

import warnings
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from interp.edits import Edit
from interp.encoding.selection import PlacedEdit
from interp.errors import InputError
from interp.layers import FINAL, Tap
from interp.tracing.packing import Stretch, pass_edits
from interp.tracing.plain_path import model_inputs
from interp.tracing.requests import Request
from interp.tracing.run import Runner
from interp.tracing.visit import Visit


@dataclass(frozen=True)
class ReplyRequest:
    request: Request
    """The prompt, with the edits on its tokens."""
    steering: Sequence[Edit]
    """The edits on every new token."""
    max_new_tokens: int


@dataclass(frozen=True)
class Decoded:
    index: int
    """Its request's place in the batch."""
    token_ids: list[int]


def decode_plain(
    runner: Runner, batch: Sequence[ReplyRequest], stop_tokens: Collection[int]
) -> Iterator[Decoded]:
    """Yield each reply as it ends."""
    for index, asked in enumerate(batch):
        yield Decoded(index, _generate(runner, asked, stop_tokens))


def check_finite(final: Tensor) -> None:
    if not final.isfinite().all():
        raise InputError("The activations are not finite. Use float32 or bfloat16.")


@torch.no_grad()
def _generate(runner: Runner, asked: ReplyRequest, stop_tokens: Collection[int]) -> list[int]:
    engine = runner.engine
    prompt = asked.request.prompt
    # The checkpoint's own settings, a repetition penalty above all, would not be greedy.
    engine.twin.generation_config = GenerationConfig(
        do_sample=False,
        max_new_tokens=asked.max_new_tokens,
        eos_token_id=sorted(stop_tokens) or None,
        pad_token_id=0,
    )
    edits = [*(placed.edit for placed in asked.request.edits), *asked.steering]
    points = engine.points([Tap("residual", 0), FINAL], [edit.tap for edit in edits])
    outputs: list[Tensor] = []

    def generate(**inputs: Tensor) -> None:
        outputs.append(engine.twin.generate(**inputs))

    with warnings.catch_warnings():
        # nnsight warns when a reply ends before the loop does, which is how most replies end.
        warnings.filterwarnings("ignore", module="nnsight")
        inputs = model_inputs(runner.encoder, [prompt])
        with engine.root.trace(fn=generate, **inputs) as tracer:
            for step in tracer.iter[: asked.max_new_tokens]:
                n_running = points[0].tensor().shape[1]
                visit = _step_visit(asked, len(prompt.ids) + step, n_running)
                check_finite(engine.walk(points, visit)[FINAL])
    return list(outputs[0][0, len(prompt.ids) :].tolist())


def _step_visit(asked: ReplyRequest, n_tokens: int, n_running: int) -> Visit:
    """A step runs the last `n_running` tokens: the prompt, one new token, or with no cache all."""
    new_positions = np.arange(len(asked.request.prompt.ids), n_tokens)
    steering = [PlacedEdit(edit, new_positions) for edit in asked.steering]
    request = replace(asked.request, edits=[*asked.request.edits, *steering])
    stretch = Stretch(request, n_tokens - n_running, n_tokens, offset=0)
    return Visit(n_running, [FINAL], torch.tensor([n_running - 1]), pass_edits([stretch]))
