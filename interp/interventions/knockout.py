"""Attention knockout (Geva et al., 2023): at which layers later tokens read a place."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np

from interp.arguments import COUNT, INPUTS, RULES, SWITCH, checked, one_of
from interp.changes import Cut
from interp.edits import Edit
from interp.encoding.encoder import Encoder
from interp.encoding.prompts import Positions
from interp.encoding.selection import PlacedEdit, select
from interp.errors import InputError, about, listed
from interp.inputs import Inputs
from interp.interventions.cases import (
    SWEEP_ANSWERS,
    Case,
    Metric,
    SweepAnswers,
    given_examples,
    make_cases,
    with_controls,
    with_places,
)
from interp.interventions.places import Over, Place, Rows, default_over
from interp.interventions.sweep_result import Sweep, sweep_result
from interp.interventions.sweeping import Spot, Sweeper, Unit
from interp.interventions.sweeps import METRIC
from interp.interventions.unedited import Unedited, Variant
from interp.layers import PATTERN, Layer, Layers, Tap, Tokens, stored_tokens
from interp.models.model import Model
from interp.text import Json
from interp.tracing.run import Runner


@checked(
    examples=INPUTS,
    answers=SWEEP_ANSWERS,
    query=RULES["tokens"],
    window=COUNT | one_of("rest"),
    by_head=SWITCH,
    metric=METRIC,
)
def knockout_sweep(
    model: Model,
    examples: Inputs,
    answers: SweepAnswers = None,
    *,
    over: Over = None,
    query: Tokens | None = None,
    layers: Layers = None,
    window: int | Literal["rest"] = 1,
    by_head: bool = False,
    metric: Metric = "logit_difference",
    controls: bool = True,
    seed: int = 0,
    progress: bool = True,
) -> Sweep:
    """Block attention from the tokens `query` to each place, at each layer in turn.

    `over` is by default the image, if there is one. `query` is by default all the other text after
    the place begins. The block lasts for `window` layers of softmax attention, or for the "rest" of
    them. With `by_head` it is in one head at a time. `control` blocks as many other tokens, for the
    same queries: visual ones if there are others, and else text. `answers` and `metric` are as in
    `ablation_sweep`.
    """
    architecture = model.architecture
    softmax_layers = architecture.layers(PATTERN)
    taps = [Tap(PATTERN, layer) for layer in architecture.choose_layers(PATTERN, layers)]
    runner = Runner(Encoder(model))
    cases = make_cases(runner, given_examples(examples, answers), None, answers, metric)
    first = cases[0].prompt.example
    over = over or ("image" if first.images else default_over(first))
    cases = with_places(runner.encoder, cases, over, in_tower=False)
    cases, unread = _without_unread_places(runner.encoder, cases, query)
    if controls:
        cases = with_controls(runner.encoder, cases, in_tower=False, any_kind=True, seed=seed)
    queries = {case: _queries(runner.encoder, case, query) for case in cases}
    units: dict[Tap, Sequence[Unit]] = {
        tap: range(architecture.row_shape(tap)[0]) if by_head else [None] for tap in taps
    }
    n_blocked = len(softmax_layers) if window == "rest" else window
    blocked = {k: softmax_layers[n : n + n_blocked] for n, k in enumerate(softmax_layers)}
    sweeper = Sweeper(runner, cases, metric, units, progress)
    effects = sweeper.measure(partial(_block, blocked, queries, is_after_place=query is None))

    extent = "from each layer on" if window == "rest" else f"in {window} layers from each"
    notes = [f"Attention is blocked {'at one layer at a time' if window == 1 else extent}."]
    if unread:
        notes.append(f"No query comes after {listed(unread)}, which is left out.")
    if len(softmax_layers) < model.n_layers:
        notes.append(
            f"Only {len(softmax_layers)} of the {model.n_layers} blocks have softmax attention. "
            "The others still carry what is blocked."
        )
    options: dict[str, Json] = {"answers": answers, "over": over, "window": window, "seed": seed}
    options |= {"query": None if query is None else stored_tokens(query), "by_head": by_head}
    options["controls"] = controls
    title = "Attention knockout" if window == 1 else f"Attention knockout, {extent}"
    return sweep_result(sweeper, effects, "knockout", options, title=title, notes=notes)


def _without_unread_places(
    encoder: Encoder, cases: Sequence[Case], query: Tokens | None
) -> tuple[list[Case], list[str | int]]:
    """Nothing can be blocked where no query follows. Also names the places that no case keeps."""
    kept = []
    for case in cases:
        queries = _queries(encoder, case, query)
        places = {
            place: keys
            for place, keys in case.places.items()
            if (
                _blocked_queries(case, place, queries, query is None) >= _first_reader(case, keys)
            ).any()
        }
        kept.append(replace(case, places=places))
    read = {place for case in kept for place in case.places}
    unread = {place.name: None for case in cases for place in case.places if place not in read}
    if not read:
        raise InputError(
            f"No query comes after {listed(unread)}, so no attention to it can be blocked. Choose "
            "an earlier place, or queries that follow it."
        )
    return kept, list(unread)


def _blocked_queries(
    case: Case, place: Place, queries: Positions, is_after_place: bool
) -> Positions:
    if not is_after_place:
        return queries
    keys = case.places[place.controlled]
    return np.setdiff1d(
        queries[queries >= _first_reader(case, keys)], [keys[0], *case.places[place]]
    )


def _first_reader(case: Case, keys: Positions) -> int:
    return 0 if keys[0] < case.prompt.n_bidirectional else int(keys[0])


def _queries(encoder: Encoder, case: Case, query: Tokens | None) -> Positions:
    """The tokens of an answer that is scored whole go with the prompt's last."""
    n_tokens = len(case.prompt.ids)
    if query is None:
        positions = np.flatnonzero(~Rows(encoder, case.prompt, in_tower=False).is_visual)
    else:
        with about(case.prompt.example.title):
            positions = select(encoder, case.prompt, query)
    return np.union1d(positions, case.request.positions) if n_tokens - 1 in positions else positions


def _block(
    blocked_from: Mapping[Layer, Sequence[Layer]],
    queries_of: Mapping[Case, Positions],
    unedited: Unedited,
    spot: Spot,
    heads: Sequence[Unit],
    *,
    is_after_place: bool,
) -> list[Variant | None]:
    case, tap, place = spot
    queries = _blocked_queries(case, place, queries_of[case], is_after_place)
    if not len(queries):
        return [None] * len(heads)
    cut = Cut(case.places[place].tolist())
    variants: list[Variant | None] = []
    for head in heads:
        edit = Edit(cut, layer=tap.layer, site=PATTERN, heads=None if head is None else [head])
        edits = [PlacedEdit(edit.at(layer), queries) for layer in blocked_from[tap.layer]]
        variants.append(Variant(case, edits))
    return variants
