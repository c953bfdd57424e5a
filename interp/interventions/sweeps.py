"""Patching and ablating one place at a time, by layer, measured in logit difference.

At each layer all the variants run as one prefix tree, from that layer on.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from tqdm.auto import tqdm

from interp import edits
from interp.encoding import selection
from interp.encoding.prompts import Encoder, Prompt
from interp.errors import InputError, about
from interp.examples import Example
from interp.inference.readout import answer_tokens, differences
from interp.layers import FINAL, Tap, choose_layers
from interp.models.model import Model
from interp.tracing.requests import Request
from interp.tracing.run import Runner

MIN_GAP = 0.1
"""In logits: a smaller gap between the two examples is never divided by."""
Over = str | Sequence[str | int] | None
"""What is edited in turn: "regions", "tokens", "spans", or span names and region numbers."""


@dataclass(frozen=True)
class Sweep:
    table: pd.DataFrame
    """A line for each layer and place. `effect` is the change in logit difference."""
    note: str

    @property
    def largest(self) -> pd.DataFrame:
        return self.table.loc[self.table["effect"].abs().nlargest(10).index]

    def __repr__(self) -> str:
        return f"{self.note}\nThe largest effects:\n{self.largest.to_string(index=False)}"


def patching_sweep(
    model: Model,
    source: Example,
    into: Example,
    answers: Sequence[str],
    *,
    over: Over = None,
    layers: Any = None,
    progress: bool = True,
) -> Sweep:
    """Patch each place of `source` into its counterfactual. `answers` are theirs, in that order.

    `recovered` is the effect as a share of the gap between the two. It is left out, with a note,
    unless the model prefers the right answer on both. A region is patched in every view of it.
    """
    run = _Run(model, [into, source], answers, over, layers)
    theirs, (after, before) = run.places(1), run.unedited
    for place, at in run.own.items():
        if len(theirs.get(place, ())) != len(at) or (run.by_token and len(theirs) != len(run.own)):
            raise InputError(
                f"{source.title} and {into.title} do not line up at {place!r}. Patching needs "
                "equally many tokens there: use spans or regions of equal size, or equal prompts."
            )
    table = run.sweep(lambda n, place: run.streams[1][n, theirs[place]], progress)
    found = f"{before:+.2f} on {source.id} and {after:+.2f} on {into.id}"
    note = f"{answers[0]!r} minus {answers[1]!r} is {found}."
    if before > 0 > after and before - after >= MIN_GAP:
        return Sweep(table.assign(recovered=table["effect"] / (before - after)), note)
    return Sweep(
        table, f"{note} The model cannot do this task, so effects are not given as shares."
    )


def ablation_sweep(
    model: Model,
    example: Example,
    answers: Sequence[str],
    *,
    over: Over = None,
    layers: Any = None,
    seed: int = 0,
    progress: bool = True,
) -> Sweep:
    """Replace each place by the mean token, beside a random edit of the same size.

    The mean is over the example's visual tokens for a region, and else over its tokens but the
    first, which is far larger than the rest in most models. The right answer comes first.
    """
    run = _Run(model, [example], answers, over, layers)
    prompt, stream = run.prompts[0], run.streams[0]

    def mean(n: int, place: Any) -> Tensor:
        of_image = isinstance(place, int) and not run.by_token
        rows = (
            stream[n, np.concatenate(prompt.visual)]
            if of_image
            else stream[n, min(1, len(prompt.ids) - 1) :]
        )
        return rows.float().mean(0)

    table = run.sweep(mean, progress).assign(
        random_effect=run.sweep(mean, progress, seed)["effect"]
    )
    note = f"{answers[0]!r} minus {answers[1]!r} is {run.unedited[0]:+.2f} on {example.id}."
    return Sweep(
        table, note + " The model cannot do this task to begin with." * (run.unedited[0] <= 0)
    )


class _Run:
    """The unedited passes. The first example is the one that is edited."""

    def __init__(
        self,
        model: Model,
        examples: Sequence[Example],
        answers: Sequence[str],
        over: Over,
        layers: Any,
    ) -> None:
        self.encoder, first = Encoder(model), examples[0]
        self.over = over or (
            "regions" if first.regions is not None else "spans" if first.spans else "tokens"
        )
        self.by_token, self.prompts = self.over == "tokens", []
        self.layers = [int(layer) for layer in choose_layers(layers, [*range(model.n_layers + 1)])]
        for example in examples:
            with about(example.title):
                self.prompts.append(self.encoder.encode(example))
        self.own, self.tokens = self.places(0), answer_tokens(model, self.prompts[0], answers)
        self.runner = Runner(self.encoder)
        taps: list[Tap] = [("residual", layer) for layer in self.layers]
        requests = [Request(prompt, np.arange(len(prompt.ids))) for prompt in self.prompts]
        self.streams = self.runner.read(requests, taps + FINAL)
        finals = [stream[-1:, -1:] for stream in self.streams]
        self.unedited: list[float] = differences(self.runner, finals, self.tokens).tolist()

    def places(self, index: int) -> dict[Any, np.ndarray]:
        prompt: Prompt = self.prompts[index]
        with about(prompt.example.title):
            if self.by_token:
                return {at: np.array([at]) for at in range(len(prompt.ids))}
            names: Any = [self.over] if isinstance(self.over, str) else self.over
            if self.over in ("regions", "spans"):
                names = (
                    range(len(prompt.regions[1]))
                    if self.over == "regions"
                    else prompt.example.spans
                )
            if not names:
                raise InputError("It has no spans. Give it some, or sweep over 'tokens'.")
            return {
                name: selection.chosen(
                    self.encoder, prompt, name, None if isinstance(name, str) else name
                )
                for name in names
            }

    def sweep(
        self, values: Callable[[int, Any], Tensor], progress: bool, seed: int | None = None
    ) -> pd.DataFrame:
        prompt, lines = self.prompts[0], []
        last = np.array([len(prompt.ids) - 1])
        for n, layer in enumerate(tqdm(self.layers, "Sweeping", disable=not progress, delay=1)):
            stream, requests = self.streams[0][n], {}
            for place, at in self.own.items():
                new = values(n, place)
                # What is the same already, as all before the first difference is, need not run.
                if not torch.equal(new, stream[at]):
                    edit = edits.patch(new, layer=layer)
                    edit = edit if seed is None else edits.random_like(edit, seed=seed)
                    requests[place] = Request(prompt, last, [(edit, at)], stream)
            finals = self.runner.read([*requests.values()], FINAL, start=layer)
            edited = differences(self.runner, finals, self.tokens).tolist() if finals else []
            found = dict(zip(requests, edited, strict=True))
            lines += [(layer, place, found.get(place, self.unedited[0])) for place in self.own]
        table = pd.DataFrame(lines, columns=["layer", "place", "logit_difference"])
        if self.by_token:
            table.insert(
                2,
                "token",
                [self.encoder.model.tokenizer.decode([id]) for id in prompt.ids] * len(self.layers),
            )
        return table.assign(effect=table["logit_difference"] - self.unedited[0])
