"""Path patching (Wang et al., 2022): what a head does through some later heads alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np
from jaxtyping import Float

from interp.arguments import INDEX, INPUTS, checked, list_of, one_of
from interp.edits import Units
from interp.encoding.encoder import Encoder
from interp.errors import InputError
from interp.inputs import Inputs
from interp.interventions import fills
from interp.interventions.cases import (
    SWEEP_ANSWERS,
    Metric,
    SweepAnswers,
    given_examples,
    make_cases,
    with_places,
)
from interp.interventions.places import Over
from interp.interventions.replacing import replace_with, replacing
from interp.interventions.sweep_result import Sweep, sweep_result
from interp.interventions.sweeping import Sweeper
from interp.interventions.sweeps import METRIC, chosen_units, units_by_tap
from interp.interventions.unedited import Unedited, Variant
from interp.layers import Layers, Tap
from interp.models.model import Model
from interp.models.sites import ATTENTION_INPUTS
from interp.text import Json
from interp.tracing.run import Runner

_VARIANTS_AT_ONCE = 256
"""Each holds its receivers' rows for all its tokens."""


@checked(
    source=INPUTS,
    into=INPUTS,
    answers=SWEEP_ANSWERS,
    receivers=list_of(list_of(INDEX, "(layer, head)", n=2), "a list of (layer, head)"),
    via=one_of(*ATTENTION_INPUTS),
    metric=METRIC,
)
def path_patching_sweep(
    model: Model,
    source: Inputs,
    into: Inputs,
    answers: SweepAnswers = None,
    *,
    receivers: Sequence[tuple[int, int]] = (),
    via: Literal["queries", "keys", "values"] = "queries",
    over: Over = None,
    layers: Layers = None,
    heads: Units = None,
    metric: Metric = "logit_difference",
    progress: bool = True,
) -> Sweep:
    """Patch each earlier head, but let it reach only the queries, keys or values of `receivers`.

    `via` says which of the three. The heads get their values in `source`. All other heads are held
    as they are in `into`, while MLPs follow the change. What the receivers then get is patched into
    a run of its own. Without receivers, the path leads straight to the logits. Heads that share
    keys and values with a receiver receive through them too. `over`, `metric` and all else are as
    in `patching_sweep`.
    """
    architecture = model.architecture
    receiving: dict[Tap, Sequence[int]] = {}
    n_sharing = 1
    for tap in (Tap(via, layer) for layer in sorted({layer for layer, _ in receivers})):
        numbers = [head for layer, head in receivers if layer == tap.layer]
        of_queries = Tap("queries", tap.layer)
        n_heads = architecture.row_shape(of_queries)[0]
        n_sharing = n_heads // architecture.row_shape(tap)[0]
        receiving[tap] = sorted(
            {n // n_sharing for n in chosen_units(numbers, n_heads, of_queries)}
        )
    n_before = max((layer for layer, _ in receivers), default=model.n_layers)
    frozen = [Tap("heads", layer) for layer in range(n_before)]
    units = units_by_tap(architecture, "heads", layers, heads, None)
    units = {tap: of_tap for tap, of_tap in units.items() if tap in frozen}
    if not units:
        raise InputError(f"No chosen layer lies before the last of the receivers, at {n_before}.")
    runner = Runner(Encoder(model))
    cases = make_cases(
        runner, given_examples(into), given_examples(source, answers), answers, metric
    )
    cases = with_places(runner.encoder, cases, over or "all", in_tower=False)
    cases, notes = fills.aligned(cases)
    sweeper = Sweeper(runner, cases, metric, units, progress, [*frozen, *receiving])
    paths = _Paths(frozen, receiving)
    effects = sweeper.measure(partial(replace_with, fills.from_source), measurement=paths.effects)

    names = ", ".join(f"{layer}.{head}" for layer, head in receivers)
    end = f"the {via} of {names}" if receivers else "the logits"
    note = f"The paths lead to {end}."
    if n_sharing > 1:
        note += f" Heads share their {via} in groups of {n_sharing}, and the whole group receives."
    options: dict[str, Json] = {"answers": answers, "over": over, "heads": heads}
    options |= {"receivers": receivers, "via": via}
    return sweep_result(
        sweeper, effects, "paths", options, title=f"Path patching to {end}", notes=[note, *notes]
    )


@dataclass(frozen=True)
class _Paths:
    frozen: Sequence[Tap]
    receiving: Mapping[Tap, Sequence[int]]

    def effects(
        self, unedited: Unedited, variants: Sequence[Variant], start: int
    ) -> Float[np.ndarray, " variant"]:
        direct = [self._with_other_heads_held(unedited, variant, start) for variant in variants]
        if not self.receiving:
            return unedited.effects(direct, start)
        firsts = range(0, len(direct), _VARIANTS_AT_ONCE)
        parts = (direct[first : first + _VARIANTS_AT_ONCE] for first in firsts)
        return np.concatenate([self._through_receivers(unedited, part, start) for part in parts])

    def _with_other_heads_held(self, unedited: Unedited, variant: Variant, start: int) -> Variant:
        (sending,) = variant.edits
        first = _first_changed(variant)
        changed = np.arange(first, len(variant.case.request.prompt.ids))
        rows = unedited.rows[variant.case]
        held = [
            replacing(unedited, tap, changed, rows[tap][first:]) for tap in self.frozen[start + 1 :]
        ]
        return Variant(variant.case, [sending, *held])

    def _through_receivers(
        self, unedited: Unedited, direct: Sequence[Variant], start: int
    ) -> Float[np.ndarray, " variant"]:
        later = [tap for tap in self.receiving if unedited.start_of(tap) > start]
        cases = [variant.case for variant in direct]
        requests = [
            replace(
                variant.case.request,
                edits=variant.edits,
                positions=np.arange(_first_changed(variant), len(variant.case.request.prompt.ids)),
            )
            for variant in direct
        ]
        received = unedited.read(cases, requests, later, start)
        patched = [
            Variant(
                case,
                [
                    replacing(unedited, tap, request.positions, rows[tap], self.receiving[tap])
                    for tap in later
                ],
            )
            for case, request, rows in zip(cases, requests, received, strict=True)
        ]
        return unedited.effects(patched, unedited.start_of(later[0]))


def _first_changed(variant: Variant) -> int:
    """The first token that can see what the sender is patched at."""
    prompt = variant.case.prompt
    first = int(variant.edits[0].positions[0])
    if first < prompt.n_bidirectional:
        return 0
    # In some families the tokens of an image see each other.
    return next((int(visual[0]) for visual in prompt.visual if first in visual), first)
