"""Decoding on the plain path: transformers' own `generate`, edited at every step."""

import warnings
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from interp.errors import InputError
from interp.layers import FINAL, PATTERN, Tap
from interp.tracing.continuations import OpenPrompt
from interp.tracing.packing import Stretch, pass_edits, tower_edits
from interp.tracing.plain_path import model_inputs
from interp.tracing.run import Runner
from interp.tracing.sampling import Sampling, TokenChooser
from interp.tracing.visit import Visit


@dataclass(frozen=True)
class ReplyRequest:
    prompt: OpenPrompt
    max_new_tokens: int
    sample: int
    """Its number among the replies to this prompt."""
    seed: int


@dataclass(frozen=True)
class Decoded:
    index: int
    """Its request's place in the batch."""
    token_ids: list[int]


def decode_plain(
    runner: Runner,
    batch: Sequence[ReplyRequest],
    stop_tokens: Collection[int],
    sampling: Sampling | None,
) -> Iterator[Decoded]:
    """Yield each reply as it ends."""
    for index, asked in enumerate(batch):
        yield Decoded(index, _generate(runner, asked, stop_tokens, sampling))


def check_finite(final: Tensor) -> None:
    if not final.isfinite().all():
        raise InputError("The activations are not finite. Use float32 or bfloat16.")


@torch.no_grad()
def _generate(
    runner: Runner, asked: ReplyRequest, stop_tokens: Collection[int], sampling: Sampling | None
) -> list[int]:
    engine = runner.engine
    prompt = asked.prompt.request.prompt
    edited_taps = [placed.edit.tap for placed in asked.prompt.request.edits]
    # The checkpoint's own settings, a repetition penalty above all, would change the choices.
    engine.twin.generation_config = GenerationConfig(
        do_sample=False,
        max_new_tokens=asked.max_new_tokens,
        eos_token_id=sorted(stop_tokens) or None,
        pad_token_id=0,
        # The model's KV cache is filled before these are edited.
        use_cache=not any(tap.site in ("keys", "values", PATTERN) for tap in edited_taps),
    )
    points = engine.points([Tap("residual", 0), FINAL], edited_taps)
    in_decoder = [point for point in points if not point.in_tower]
    in_tower = [point for point in points if point.in_tower]
    tower_visit = Visit(0, [], torch.empty(0), tower_edits(asked.prompt.request))
    choose = TokenChooser(sampling, [asked.seed])
    outputs: list[Tensor] = []

    def only_the_chosen(input_ids: Tensor, scores: Tensor) -> Tensor:
        return torch.full_like(scores, -torch.inf).index_fill(1, choose(scores, [0]), 0)

    def generate(**inputs: Tensor) -> None:
        processors = LogitsProcessorList([only_the_chosen])
        outputs.append(engine.twin.generate(**inputs, logits_processor=processors))

    with warnings.catch_warnings():
        # nnsight warns when a reply ends before the loop does, which is how most replies end.
        warnings.filterwarnings("ignore", module="nnsight")
        inputs = model_inputs(runner.encoder, [prompt])
        with engine.root.trace(fn=generate, **inputs) as tracer:
            for step in tracer.iter[: asked.max_new_tokens]:
                if step == 0 or not engine.twin.generation_config.use_cache:
                    engine.walk(in_tower, tower_visit)
                n_running = in_decoder[0].tensor().shape[1]
                visit = _step_visit(asked.prompt, len(prompt.ids) + step, n_running)
                check_finite(engine.walk(in_decoder, visit)[FINAL])
    return list(outputs[0][0, len(prompt.ids) :].tolist())


def _step_visit(prompt: OpenPrompt, n_tokens: int, n_running: int) -> Visit:
    """A step runs the last `n_running` tokens: the prompt, one new token, or with no cache all."""
    request = replace(prompt.request, edits=prompt.edits_until(n_tokens))
    stretch = Stretch(request, n_tokens - n_running, n_tokens, offset=0)
    return Visit(n_running, [FINAL], torch.tensor([n_running - 1]), pass_edits([stretch]))
