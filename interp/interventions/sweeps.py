"""Patching and ablating one place at a time, by layer, measured in logit difference.

At each layer all the variants run together, from that layer on.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from tqdm.auto import tqdm

from interp import edits, figures
from interp.arguments import EXAMPLE, checked
from interp.encoding.encoder import Encoder
from interp.encoding.prompts import Positions, Prompt
from interp.encoding.selection import PlacedEdit
from interp.errors import InputError
from interp.examples import Example
from interp.inference.branches import answer
from interp.inference.choices import Answer
from interp.inference.differences import first_tokens, logit_differences
from interp.inference.spellings import Spelling, make_questions
from interp.interventions.places import Over, Place, default_over, find_places
from interp.layers import FINAL, Layers, Tap, choose_layers
from interp.models.model import Model
from interp.results.model_sources import examples_source, model_options, model_source
from interp.results.provenance import Provenance
from interp.results.result import Contents, Result
from interp.text import Json
from interp.tracing.requests import Request, make_requests
from interp.tracing.run import Runner

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MIN_GAP = 0.1
"""In logits: a smaller gap between the two examples is never divided by."""
_N_LARGEST = 10
_Replacement = Callable[[int, Place], Float[Tensor, "*token width"]]
"""From a layer and a place: what to put there."""


@dataclass(frozen=True, repr=False)
class Sweep(Result):
    table: pd.DataFrame
    """A line for each layer and place. `effect` is the change in logit difference."""
    note: str
    title: str
    edited: Example
    provenance: Provenance

    @property
    def largest(self) -> pd.DataFrame:
        return self.table.loc[self.table["effect"].abs().nlargest(_N_LARGEST).index]

    @property
    def figure(self) -> Figure:
        return self._draw("effect")

    def contents(self) -> Contents:
        columns = self.table.filter(["effect", "random_effect"]).columns
        return Contents(
            self.title,
            [self.note],
            tables={"largest": self.largest},
            long_tables={self.provenance.analysis: self.table},
            figures={column: partial(self._draw, column) for column in columns},
        )

    def _draw(self, column: str) -> Figure:
        return figures.effects(self.table, self.edited, column, title=self.note)


@checked(source=EXAMPLE, into=EXAMPLE)
def patching_sweep(
    model: Model,
    source: Example,
    into: Example,
    answers: Sequence[Answer],
    *,
    over: Over = None,
    layers: Layers = None,
    progress: bool = True,
) -> Sweep:
    """Patch each place of `source` into its counterfactual. `answers` are theirs, in that order.

    `recovered` is the effect as a share of the gap between the two. It is left out, with a note,
    unless the model prefers the right answer on both. A region is patched in every view of it.
    """
    sweeper = _Sweeper(model, [into, source], answers, over, layers, progress)
    target, donor = sweeper.unedited
    _check_aligned(target, donor)
    table = sweeper.sweep(lambda layer, place: donor.streams[layer][donor.places[place]])
    note = (
        f"{sweeper.compared} is {donor.logit_difference:+.2f} on {source.id} "
        f"and {target.logit_difference:+.2f} on {into.id}."
    )
    gap = donor.logit_difference - target.logit_difference
    if donor.logit_difference > 0 > target.logit_difference and gap >= MIN_GAP:
        table["recovered"] = table["effect"] / gap
    else:
        note += " The model cannot do this task, so effects are not given as shares."
    return Sweep(table, note, f"Patch: {model.name}", into, sweeper.provenance("patch"))


@checked()
def ablation_sweep(
    model: Model,
    example: Example,
    answers: Sequence[Answer],
    *,
    over: Over = None,
    layers: Layers = None,
    seed: int = 0,
    progress: bool = True,
) -> Sweep:
    """Replace each place by the mean token, beside a random edit of the same size.

    The mean is over the example's visual tokens for a region, and else over its tokens but the
    first, which is far larger than the rest in most models. The right answer comes first.
    """
    sweeper = _Sweeper(model, [example], answers, over, layers, progress)
    (target,) = sweeper.unedited

    def mean_token(layer: int, place: Place) -> Float[Tensor, " width"]:
        stream = target.streams[layer]
        if place.kind == "region":
            return stream[np.concatenate(target.prompt.visual)].float().mean(0)
        return (stream[1:] if len(stream) > 1 else stream).float().mean(0)

    table = sweeper.sweep(mean_token)
    table["random_effect"] = sweeper.sweep(mean_token, rotation_seed=seed)["effect"]
    note = f"{sweeper.compared} is {target.logit_difference:+.2f} on {example.id}."
    if target.logit_difference <= 0:
        note += " The model cannot do this task to begin with."
    provenance = sweeper.provenance("ablate", seed=seed)
    return Sweep(table, note, f"Ablate: {model.name}", example, provenance)


@dataclass(frozen=True)
class _Unedited:
    """One example's pass without an edit."""

    prompt: Prompt
    places: dict[Place, Positions]
    streams: dict[int, Float[Tensor, "token width"]] = field(repr=False)
    logit_difference: float


def _check_aligned(target: _Unedited, donor: _Unedited) -> None:
    for place, positions in target.places.items():
        same_size = len(donor.places.get(place, ())) == len(positions)
        if not same_size or (place.kind == "token" and len(donor.places) != len(target.places)):
            raise InputError(
                f"{donor.prompt.example.title} and {target.prompt.example.title} do not line up "
                f"at {place.name!r}. Patching needs equally many tokens there: use spans or "
                "regions of equal size, or equal prompts."
            )


class _Sweeper:
    """Runs the examples once as they are, and then the first of them with each edit."""

    def __init__(
        self,
        model: Model,
        examples: Sequence[Example],
        answers: Sequence[Answer],
        over: Over,
        layers: Layers,
        progress: bool,
    ) -> None:
        self._over = default_over(examples[0]) if over is None or not len(over) else over
        self._layers = [int(k) for k in choose_layers(layers, range(model.n_layers + 1))]
        self._answers = answers
        self._progress = progress
        self._encoder = Encoder(model)
        requests = list(make_requests(self._encoder, examples, tokens="all"))
        places = [find_places(self._encoder, request.prompt, self._over) for request in requests]
        self._runner = Runner(self._encoder)
        self.compared = first_tokens(self._encoder, self._spelling(examples))
        taps = [Tap("residual", layer) for layer in self._layers]
        passes = self._runner.read(requests, [*taps, FINAL])
        self.unedited = [
            _Unedited(
                request.prompt,
                its_places,
                streams={int(tap.layer): rows[tap] for tap in taps},
                logit_difference=self._differences(rows[FINAL][-1:])[0],
            )
            for request, its_places, rows in zip(requests, places, passes, strict=True)
        ]

    def sweep(self, replacement: _Replacement, rotation_seed: int | None = None) -> pd.DataFrame:
        """A line for each layer and place. With a seed, each edit is the random control of it."""
        target = self.unedited[0]
        table = pd.DataFrame(
            {"layer": layer, "place": place.name, "logit_difference": difference}
            for layer in tqdm(self._layers, "Sweeping", disable=not self._progress, delay=1)
            for place, difference in self._at_layer(layer, replacement, rotation_seed).items()
        )
        if any(place.kind == "token" for place in target.places):
            texts = self._encoder.token_texts(target.prompt.ids)
            table.insert(2, "token", [texts[position] for position in table["place"]])
        return table.assign(effect=table["logit_difference"] - target.logit_difference)

    def provenance(self, analysis: str, **more_options: Json) -> Provenance:
        model = self._encoder.model
        options = {"answers": self._answers, "over": self._over, "layers": self._layers}
        sources = [model_source(model), examples_source([run.prompt for run in self.unedited])]
        return Provenance(analysis, {**options, **more_options, **model_options(model)}, sources)

    def _spelling(self, examples: Sequence[Example]) -> Spelling:
        """The first example's answers, spelt as is likeliest over all the examples."""
        questions = [make_questions(self._encoder, [e], self._answers)[0] for e in examples]
        spellings = questions[0].spellings
        alike = [replace(question, spellings=spellings) for question in questions]
        logprobs = np.hstack(answer(self._runner, alike, edited=False).logprobs)
        return spellings[np.logaddexp.reduce(logprobs, axis=1).argmax()]

    def _at_layer(
        self, layer: int, replacement: _Replacement, rotation_seed: int | None
    ) -> dict[Place, float]:
        target = self.unedited[0]
        stream = target.streams[layer]
        last_token = np.array([len(stream) - 1])
        requests = {}
        for place, positions in target.places.items():
            values = replacement(layer, place)
            # What is the same already, as all before the first difference is, need not run.
            if torch.equal(values, stream[positions]):
                continue
            edit = edits.ablate(layer=layer, value=values)
            if rotation_seed is not None:
                edit = edits.random_like(edit, seed=rotation_seed)
            placed = PlacedEdit(edit, positions)
            requests[place] = Request(target.prompt, last_token, [placed], resume=stream)
        differences = dict.fromkeys(target.places, target.logit_difference)
        if requests:
            passes = self._runner.read(list(requests.values()), [FINAL], start=layer)
            final = torch.cat([rows[FINAL] for rows in passes])
            differences.update(zip(requests, self._differences(final), strict=True))
        return differences

    def _differences(self, final: Float[Tensor, "row width"]) -> list[float]:
        token_ids = np.tile(self.compared.token_ids, (len(final), 1))
        return logit_differences(self._runner, final, token_ids).tolist()
