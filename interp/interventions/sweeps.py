"""Patching and ablating one place at a time, by layer, over a data set."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Literal, get_args

import numpy as np

from interp.arguments import COUNT, INDEX, INPUTS, checked, one_of
from interp.edits import Units
from interp.encoding.encoder import Encoder
from interp.errors import InputError
from interp.inputs import Inputs
from interp.interventions import attribution, fills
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
from interp.interventions.places import Over, default_over
from interp.interventions.replacing import replace_with
from interp.interventions.sweep_result import Sweep, sweep_result
from interp.interventions.sweeping import Sweeper, Unit
from interp.layers import PATTERN, Layers, Tap, choose_layers
from interp.models.architecture import Architecture
from interp.models.model import Model
from interp.models.sites import ATTENTION_INPUTS
from interp.results.model_sources import examples_source
from interp.text import Json
from interp.tracing.run import Runner

Method = Literal["exact", "attribution"]
METRIC = one_of(*get_args(Metric))
_BY_HEAD = ("heads", *ATTENTION_INPUTS)
_RULES = {
    "answers": SWEEP_ANSWERS,
    "metric": METRIC,
    "method": one_of(*get_args(Method)),
    "steps": COUNT,
    "n_exact": INDEX,
}


@checked(source=INPUTS, into=INPUTS, **_RULES)
def patching_sweep(
    model: Model,
    source: Inputs,
    into: Inputs,
    answers: SweepAnswers = None,
    *,
    site: str = "residual",
    over: Over = None,
    layers: Layers = None,
    heads: Units = None,
    neurons: Units = None,
    metric: Metric = "logit_difference",
    method: Method = "exact",
    steps: int = 1,
    n_exact: int = 24,
    seed: int = 0,
    progress: bool = True,
) -> Sweep:
    """Patch each place of `source` into its counterfactual, `into`: one example each, or lists.

    `answers` are the source's and then the counterfactual's: one pair for all, a list of pairs, or
    the name of a label of the sources. The `metric` is the "logit_difference" of their first
    tokens, the "logprob" of the whole first answer, or the "kl" of the next token from the unedited
    model, which needs no answers.

    The places, `over`, are "tokens", "spans", "regions", a label of regions, or a list of "all",
    "last", "image", spans, regions' numbers and labels' values. At the sites "heads", "queries",
    "keys", "values" and "neurons", each head or neuron is patched on its own, by default `over` all
    tokens at once. A region is patched in every view of it. `recovered` is the effect as a share of
    the gap between the two. It is left out, with a note, unless the model prefers the right answer
    on both.

    The `method` "attribution" estimates all effects from a gradient, or from integrated gradients
    in `steps`. It then measures `n_exact` of them exactly: the largest, and a random sample of the
    rest.
    """
    runner = Runner(Encoder(model))
    units = units_by_tap(model.architecture, site, layers, heads, neurons)
    cases = make_cases(
        runner, given_examples(into), given_examples(source, answers), answers, metric
    )
    over = over or _default_over(cases[0], units)
    cases = with_places(runner.encoder, cases, over, in_tower=site == "vision")
    cases, notes = fills.aligned(cases)
    sweeper = Sweeper(runner, cases, metric, units, progress)
    options = {"answers": answers, "site": site, "over": over, "heads": heads, "neurons": neurons}
    return _run(sweeper, fills.from_source, "patch", options, method, steps, n_exact, seed, notes)


@checked(example=INPUTS, fill=one_of("mean", "zero"), reference=INPUTS, **_RULES)
def ablation_sweep(
    model: Model,
    example: Inputs,
    answers: SweepAnswers = None,
    *,
    site: str = "residual",
    over: Over = None,
    layers: Layers = None,
    heads: Units = None,
    neurons: Units = None,
    fill: Literal["mean", "zero"] = "mean",
    reference: Inputs | None = None,
    metric: Metric = "logit_difference",
    method: Method = "exact",
    steps: int = 1,
    n_exact: int = 24,
    controls: bool = True,
    seed: int = 0,
    progress: bool = True,
) -> Sweep:
    """Replace each place in one example, or in each of many, by the mean of other examples.

    Those are the `reference`, or else the rest. With `fill="zero"` it is zeros instead. If all
    prompts are equally long, the mean is taken at each position, and otherwise over visual tokens
    or over text. `control` is the same edit on as many tokens elsewhere. The right answer comes
    first. `over`, `metric`, `method`, `steps` and `n_exact` are as in `patching_sweep`.
    """
    if reference is not None and fill != "mean":
        raise InputError("reference is what the mean is taken over, so it needs fill='mean'.")
    runner = Runner(Encoder(model))
    in_tower = site == "vision"
    units = units_by_tap(model.architecture, site, layers, heads, neurons)
    cases = make_cases(runner, given_examples(example, answers), None, answers, metric)
    over = over or _default_over(cases[0], units)
    cases = with_places(runner.encoder, cases, over, in_tower=in_tower)
    if controls:
        cases = with_controls(runner.encoder, cases, in_tower=in_tower, any_kind=False, seed=seed)
    sweeper = Sweeper(runner, cases, metric, units, progress)
    options: dict[str, Json] = {"answers": answers, "site": site, "over": over, "fill": fill}
    options |= {"heads": heads, "neurons": neurons, "controls": controls, "seed": seed}
    if fill == "zero":
        return _run(sweeper, fills.zeros, "ablate", options, method, steps, n_exact, seed)
    others = None
    if reference is not None:
        others = make_cases(runner, given_examples(reference), None, None, "kl")
        options["reference"] = examples_source([case.prompt for case in others]).fingerprint[:8]
    mean = fills.MeanOfOthers(runner, cases, others, sweeper.taps, in_tower=in_tower)
    return _run(sweeper, mean, "ablate", options, method, steps, n_exact, seed, [mean.note])


def units_by_tap(
    architecture: Architecture, site: str, layers: Layers, heads: Units, neurons: Units
) -> dict[Tap, Sequence[Unit]]:
    """The layers to sweep, each with its heads or neurons if those are edited one by one."""
    if site == PATTERN:
        raise InputError("Attention patterns are swept with knockout_sweep.")
    if (heads is not None and site not in _BY_HEAD) or (neurons is not None and site in _BY_HEAD):
        raise InputError(f"The site {site!r} has no {'neurons' if site in _BY_HEAD else 'heads'}.")
    if (found := architecture.site(site)).is_stream:
        chosen = choose_layers(layers, range(architecture.stack(found.stack).n_blocks + 1))
    else:
        chosen = architecture.choose_layers(site, layers)
    given = neurons if heads is None else heads
    units: dict[Tap, Sequence[Unit]] = {}
    for tap in (Tap(site, layer) for layer in chosen):
        units[tap] = [None]
        if given is not None or site in (*_BY_HEAD, "neurons"):
            units[tap] = chosen_units(given, architecture.row_shape(tap)[0], tap)
    return units


def chosen_units(given: Units, n_units: int, tap: Tap) -> Sequence[int]:
    units = range(n_units) if given is None else np.unique(given).tolist()
    if units[-1] >= n_units:
        raise InputError(f"The heads or neurons of {tap} are 0 to {n_units - 1}, not {units[-1]}.")
    return units


def _default_over(case: Case, units: Mapping[Tap, Sequence[Unit]]) -> str:
    tap, of_tap = next(iter(units.items()))
    over = default_over(case.prompt.example)
    return "all" if of_tap[0] is not None or (tap.site == "vision" and over != "regions") else over


def _run(
    sweeper: Sweeper,
    fill: fills.Fill,
    analysis: str,
    options: Mapping[str, Json],
    method: Method,
    steps: int,
    n_exact: int,
    seed: int,
    notes: Sequence[str] = (),
) -> Sweep:
    intervene = partial(replace_with, fill)
    unit_name = "head" if sweeper.taps[0].site in _BY_HEAD else "neuron"
    if method == "exact":
        if steps != 1:
            raise InputError("steps are those of integrated gradients, in method='attribution'.")
        effects = sweeper.measure(intervene)
        return sweep_result(sweeper, effects, analysis, options, unit_name=unit_name, notes=notes)
    estimates = attribution.estimate_effects(sweeper, fill, steps)
    largest, sampled = attribution.cells_to_check(sweeper, estimates, n_exact, seed)
    is_exact = attribution.with_their_controls(sweeper, largest | sampled)
    exact = sweeper.measure(intervene, is_exact)
    mean_estimates = np.nansum(estimates, axis=0) / np.isfinite(estimates).sum(0).clip(min=1)
    return sweep_result(
        sweeper,
        np.where(is_exact, exact, estimates),
        analysis,
        {**options, "method": method, "steps": steps, "n_exact": n_exact, "seed": seed},
        unit_name=unit_name,
        notes=[*notes, attribution.agreement(estimates, exact, largest, sampled)],
        more_columns={"estimate": mean_estimates, "is_exact": is_exact},
    )
