"""What a model holds and would say, read straight from a pass with no cache."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from interp.edits import Edits, Regions, Tokens, check_ids
from interp.encoding import selection
from interp.encoding.prompts import Encoder, Prompt
from interp.errors import InputError, about
from interp.examples import Example
from interp.inputs import Inputs, read_examples
from interp.layers import FINAL, Layer, Tap, choose_layers, site_layers
from interp.models.model import Model
from interp.tracing.requests import Request
from interp.tracing.run import Runner


def residual_taps(model: Model, layers: Any) -> list[Tap]:
    return [("residual", k) for k in choose_layers(layers, site_layers("residual", model.n_layers))]


def activations(
    model: Model, example: Example, *, layer: Layer, tokens: Tokens = "all", regions: Regions = None
) -> Tensor:
    """[token, d_model] for the very tokens that an edit with these arguments acts on."""
    encoder = Encoder(model)
    with about(example.title):
        prompt = encoder.encode(example)
        request = Request(prompt, selection.chosen(encoder, prompt, tokens, regions))
    return Runner(encoder).read([request], residual_taps(model, [layer]))[0][0].float().cpu()


def answer_tokens(model: Model, prompt: Prompt, answers: Sequence[str]) -> list[int]:
    """The first token of each of two answers, as it would follow the prompt."""
    if isinstance(answers, str) or len(answers) != 2 or not all(answers):
        raise InputError(f"Give two answers to compare, not {answers!r}.")
    tail, found = prompt.text[-200:], []
    for answer in answers:
        # After "Assistant:" or a bare word, a model writes a space before its next word.
        spaced = " " * (not tail[-1:].isspace() and answer[0].isalnum()) + answer
        before, after = model.tokenizer([tail, tail + spaced], add_special_tokens=False)[
            "input_ids"
        ]
        if after[: len(before)] != before or len(after) == len(before):
            raise InputError(
                f"The answer {answer!r} merges with the prompt's end. End it on a word."
            )
        found.append(after[len(before)])
    if found[0] == found[1]:
        raise InputError(
            f"{answers[0]!r} and {answers[1]!r} begin with the same token. Choose others."
        )
    return found


def differences(runner: Runner, finals: Sequence[Tensor], tokens: Sequence[int]) -> Tensor:
    """The first token's logit minus the second's, from each [1, 1, d] normed state."""
    logits = runner.engine.logits(torch.cat(list(finals), dim=1)[0], tokens).cpu()
    if not logits.isfinite().all():
        raise InputError("The logits are not finite. Use float32 or bfloat16.")
    return logits[:, 0] - logits[:, 1]


def logit_difference(
    model: Model, examples: Inputs, answers: Sequence[str], *, edits: Edits = None
) -> pd.Series:
    """For each example, the next-token logit of the first answer minus that of the second."""
    encoder, given, requests, tokens = Encoder(model), read_examples(examples), [], []
    check_ids(edits, {example.id for example in given})
    for example in given:
        with about(example.title):
            prompt = encoder.encode(example)
            placed = selection.place_edits(encoder, prompt, edits)
            requests.append(Request(prompt, np.array([len(prompt.ids) - 1]), placed))
            tokens.append(answer_tokens(model, prompt, answers))
    runner = Runner(encoder)
    pairs = zip(runner.read(requests, FINAL), tokens, strict=True)
    values = [float(differences(runner, [final], own)) for final, own in pairs]
    return pd.Series(values, [example.id for example in given], name="logit_difference")


def logit_lens(
    model: Model,
    example: Example,
    *,
    tokens: Tokens = "last",
    regions: bool = False,
    layers: Any = None,
    top: int = 5,
) -> pd.DataFrame:
    """The likeliest tokens when a layer goes straight through the final norm and the head.

    It has a line for each layer, rank and position, or with `regions` area-weighted region.
    """
    encoder, taps = Encoder(model), residual_taps(model, layers)
    with about(example.title):
        prompt = encoder.encode(example)
        at = selection.positions(encoder, prompt, "image" if regions else tokens)
        rows = selection.token_rows(prompt, at)
        weights = (
            selection.pooling(encoder, prompt, rows, "image", "regions")[0] if regions else None
        )
    runner, lines = Runner(encoder), []
    for (_, layer), x in zip(taps, runner.read([Request(prompt, at)], taps)[0], strict=True):
        x = x if weights is None else weights.to(x.device) @ x.float()
        x = x if layer == "final" else runner.engine.normed(x)
        best = [runner.engine.logits(part).softmax(-1).topk(top) for part in x.split(256)]
        ids, shares = (torch.cat([own[n] for own in best]).tolist() for n in (1, 0))
        for row, place in enumerate(range(len(x)) if regions else at.tolist()):
            line = {"layer": layer, "region" if regions else "position": place}
            lines += [
                line | {"rank": rank, "token": model.tokenizer.decode([id]), "probability": share}
                for rank, (id, share) in enumerate(zip(ids[row], shares[row], strict=True), 1)
            ]
    return pd.DataFrame(lines)
