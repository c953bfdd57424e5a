"""Attribution patching (Syed et al., 2023): every effect from a gradient, and then a check.

An effect is estimated as (fill - row) . d metric / d row. With several steps, that gradient is the
mean along the way from the rows to the fill, at one layer at a time (Marks et al., 2025).
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from tqdm.auto import tqdm

from interp.errors import InputError
from interp.interventions.cases import Case
from interp.interventions.fills import Fill
from interp.interventions.replacing import replacing
from interp.interventions.sweeping import Cells, Effects, Sweeper, Unit
from interp.interventions.unedited import Unedited
from interp.layers import Tap
from interp.tracing.activations import Activations
from interp.tracing.gradients import gradients
from interp.tracing.requests import Request

_RANDOM_SHARE = 1 / 3
"""Of the cells that are measured exactly. The rest are those with the largest estimates."""


def estimate_effects(sweeper: Sweeper, fill: Fill, steps: int) -> Effects:
    if sweeper.metric == "kl":
        raise InputError("The gradient of the KL divergence is 0, so it takes method='exact'.")
    effects = sweeper.empty_effects()
    with tqdm(desc="Gradients", total=len(effects), disable=not sweeper.progress, delay=1) as bar:
        for first, unedited in sweeper.windows():
            for number, tap, gradient in _mean_gradients(sweeper, unedited, fill, steps):
                case = unedited.cases[number]
                units = list(sweeper.units[tap])
                of_layer = effects[first + number, sweeper.taps.index(tap)]
                for index, place in enumerate(sweeper.places):
                    if place in case.places:
                        positions = case.places[place]
                        before = unedited.rows[case][tap][positions].float()
                        terms = (fill(unedited, case, tap, place) - before) * gradient[positions]
                        by_unit = terms.reshape(*terms.shape[:2], -1).sum((0, 2)).cpu().numpy()
                        of_layer[index, : len(units)] = (
                            by_unit.sum() if units == [None] else by_unit[np.array(units)]
                        )
            bar.update(len(unedited.cases))
    return effects


def cells_to_check(
    sweeper: Sweeper, estimates: Effects, n_exact: int, seed: int
) -> tuple[Cells, Cells]:
    """Those with the largest estimates, and a random sample of the rest that are not 0."""
    sizes = np.abs(np.nansum(estimates, axis=0)) / np.isfinite(estimates).sum(0).clip(min=1)
    sizes[:, [place.is_control for place in sweeper.places]] = 0
    ranked = np.argsort(-sizes, axis=None, kind="stable")[: np.count_nonzero(sizes)]
    n_largest = n_exact - int(n_exact * _RANDOM_SHARE)
    largest, sampled = np.zeros((2, *sizes.shape), bool)
    largest.flat[ranked[:n_largest]] = True
    sampled.flat[
        np.random.default_rng(seed).permutation(ranked[n_largest:])[: n_exact - n_largest]
    ] = True
    return largest, sampled


def with_their_controls(sweeper: Sweeper, cells: Cells) -> Cells:
    index_of = {place: index for index, place in enumerate(sweeper.places)}
    return cells[:, [index_of[place.controlled] for place in sweeper.places]]


def agreement(estimates: Effects, exact: Effects, largest: Cells, sampled: Cells) -> str:
    """A sentence or two on how far the estimates can be trusted."""
    checked = largest | sampled
    if checked.sum() < 3:
        return "Effects are estimated from gradients, and too few were measured to check them."
    estimated, measured = (
        np.nanmean(effects[:, checked], axis=0) for effects in (estimates, exact)
    )
    errors = np.abs(estimated - measured)
    with np.errstate(invalid="ignore", divide="ignore"):
        correlation = np.corrcoef(estimated, measured)[0, 1]
    note = (
        f"Effects are estimated from gradients. The {largest.sum()} largest and {sampled.sum()} "
        "others "
        f"were then measured exactly: the correlation is {correlation:.3f}, and the largest error "
        f"{errors.max():.3g}, against a largest effect of {np.abs(measured).max():.3g}."
    )
    missed = np.abs(measured[sampled[checked]]).max(initial=0) > np.median(
        np.abs(measured[largest[checked]])
    )
    doubts = {
        "the correlation is low": not correlation >= 0.9,
        "an error is over half the largest effect": errors.max() > np.abs(measured).max() / 2,
        "a random place has one of the larger effects": missed,
    }
    if reasons := [reason for reason, holds in doubts.items() if holds]:
        note += (
            f" The estimates are unreliable here, since {' and '.join(reasons)}. Use more steps, "
            "or method='exact'."
        )
    return note


def _mean_gradients(
    sweeper: Sweeper, unedited: Unedited, fill: Fill, steps: int
) -> Iterator[tuple[int, Tap, Float[Tensor, "row *shape"]]]:
    """By the number of the case."""
    cases = unedited.cases
    if steps == 1:
        for number, by_tap in _gradients(
            sweeper, cases, [c.request for c in cases], sweeper.taps, 0
        ):
            yield from ((number, tap, gradient) for tap, gradient in by_tap.items())
        return
    for tap in sweeper.taps:
        totals: dict[int, Tensor] = {}
        for share in (np.arange(steps) + 0.5) / steps:
            requests = [
                _part_way(unedited, case, tap, sweeper.units[tap], fill, share) for case in cases
            ]
            for number, by_tap in _gradients(
                sweeper, cases, requests, [tap], unedited.start_of(tap)
            ):
                totals[number] = totals.get(number, 0) + by_tap[tap] / steps
        yield from ((number, tap, gradient) for number, gradient in totals.items())


def _part_way(
    unedited: Unedited, case: Case, tap: Tap, units: Sequence[Unit], fill: Fill, share: float
) -> Request:
    """With all its places moved this share of the way to their fill."""
    before = unedited.rows[case][tap].float()
    after = before.clone()
    for place, positions in case.places.items():
        if not place.is_control:
            after[positions] = fill(unedited, case, tap, place).float()
    chosen = [unit for unit in units if unit is not None] or None
    edit = replacing(unedited, tap, np.arange(len(before)), before.lerp(after, share), chosen)
    stream = unedited.rows[case][Tap("residual", unedited.start_of(tap))]
    return replace(case.request, edits=[edit], resume=stream)


def _gradients(
    sweeper: Sweeper,
    cases: Sequence[Case],
    requests: Sequence[Request],
    taps: Sequence[Tap],
    start: int,
) -> Iterator[tuple[int, Activations]]:
    return gradients(
        sweeper.runner, requests, taps, partial(_total_metric, sweeper, cases), start=start
    )


def _total_metric(
    sweeper: Sweeper,
    cases: Sequence[Case],
    numbers: Sequence[int],
    final: Float[Tensor, "row width"],
) -> Float[Tensor, ""]:
    token_ids = np.concatenate([cases[number].token_ids for number in numbers])
    rows = torch.arange(len(final))
    if sweeper.metric == "logprob":
        return sweeper.runner.logits(final).log_softmax(-1)[rows, token_ids].sum()
    logits = sweeper.runner.logits(final, token_ids.tolist())
    return (logits[rows, 2 * rows] - logits[rows, 2 * rows + 1]).sum()
