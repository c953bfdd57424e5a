"""Some cases run once as they are. Each edited variant then runs only what its edits can change:
the blocks from its layer on, and the tokens from its first edited one on.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from interp.encoding.patches import all_patches
from interp.encoding.selection import PlacedEdit
from interp.errors import OUT_OF_MEMORY, InputError
from interp.inference.differences import logit_differences
from interp.inference.vocabulary import FinalRows, predictions
from interp.interventions.cases import Case, Metric
from interp.layers import FINAL, PATTERN, Tap, depth
from interp.models.hardware import is_out_of_memory
from interp.tracing.activations import Activations
from interp.tracing.decoding import check_finite
from interp.tracing.plan import n_common
from interp.tracing.requests import Request, token_keys
from interp.tracing.run import Runner
from interp.tracing.tree_path import KeptState

_WINDOW_BYTES = 2**30


@dataclass(frozen=True)
class Variant:
    case: Case
    edits: Sequence[PlacedEdit]


def case_windows(
    runner: Runner, cases: Sequence[Case], taps: Sequence[Tap]
) -> Iterator[list[Case]]:
    """Consecutive cases that fill about one pass, and whose rows at these taps fit in memory."""
    architecture = runner.engine.architecture
    n_values = sum(prod(architecture.row_shape(tap)) for tap in taps)
    n_values += (
        3 * architecture.decoder.n_blocks * architecture.decoder.width
    )  # stream, keys, values
    max_tokens = min(runner.max_tokens, _WINDOW_BYTES // (2 * 4 * n_values))
    window: list[Case] = []
    n_tokens = 0
    for case in cases:
        if window and n_tokens + len(case.prompt.ids) > max_tokens:
            yield window
            window = []
            n_tokens = 0
        window.append(case)
        n_tokens += len(case.prompt.ids)
    yield window


def read_every_row(
    runner: Runner, cases: Sequence[Case], taps: Sequence[Tap], kept: KeptState | None = None
) -> dict[Case, Activations]:
    """At taps of either stack."""
    model = runner.encoder.model
    in_tower = [tap for tap in taps if model.architecture.site(tap.site).stack == "tower"]
    rows: dict[Case, Activations] = {case: {} for case in cases}
    if in_decoder := [tap for tap in taps if tap not in in_tower]:
        whole = [replace(c.request, positions=np.arange(len(c.request.prompt.ids))) for c in cases]
        try:
            rows.update(zip(cases, runner.read(whole, in_decoder, kept=kept), strict=True))
        except (MemoryError, RuntimeError) as error:
            raise InputError(OUT_OF_MEMORY) if is_out_of_memory(error) else error from None
    if in_tower:
        patches = [Request(case.prompt, all_patches(model, case.prompt).position) for case in cases]
        for case, of_tower in zip(cases, runner.read(patches, in_tower), strict=True):
            rows[case] |= of_tower
    return rows


class Unedited:
    def __init__(
        self,
        runner: Runner,
        cases: Sequence[Case],
        metric: Metric,
        taps: Sequence[Tap],
        edit_numbers: Iterator[int],
    ) -> None:
        """It keeps the cases' rows at these taps, and those of their sources."""
        self.cases = cases
        self.edit_numbers = edit_numbers
        """One for each edit of the whole sweep, which tells it from the others."""
        self._runner = runner
        self._metric = metric
        architecture = runner.engine.architecture
        # A recurrent state cannot be kept for every token, so there earlier tokens run again.
        can_keep = runner.engine.on_tree and not architecture.is_recurrent
        self._kept = KeptState() if can_keep else None
        streams = [Tap("residual", self.start_of(tap)) for tap in taps]
        wanted = dict.fromkeys([*(tap for tap in taps if tap.site != PATTERN), *streams, FINAL])
        sources = [case.source for case in cases if case.source]
        self.rows = read_every_row(runner, [*cases, *sources], list(wanted), self._kept)
        self._numbers = {case: number for number, case in enumerate(cases)}
        self._keys = {case: token_keys(architecture, case.request) for case in cases}
        scored = cases if metric == "kl" else [*cases, *sources]
        values = self._measure(scored, [self.final(case) for case in scored])
        self.values = dict(zip(scored, values.tolist(), strict=True))
        """The metric, of the sources too."""

    def start_of(self, tap: Tap) -> int:
        """The first block of the decoder that an edit there can change."""
        architecture = self._runner.engine.architecture
        in_tower = architecture.site(tap.site).stack == "tower"
        return 0 if in_tower else depth(tap.layer, architecture.decoder.n_blocks)

    def final(self, case: Case) -> Float[Tensor, "row width"]:
        return self.rows[case][FINAL][case.request.positions]

    def effects(self, variants: Sequence[Variant], start: int) -> Float[np.ndarray, " variant"]:
        """The change in the metric. No edit lies before the block `start`."""
        cases = [variant.case for variant in variants]
        requests = [replace(v.case.request, edits=v.edits) for v in variants]
        finals = [rows[FINAL] for rows in self.read(cases, requests, [FINAL], start)]
        return self._measure(cases, finals) - [self.values[case] for case in cases]

    def read(
        self, cases: Sequence[Case], requests: Sequence[Request], taps: Sequence[Tap], start: int
    ) -> list[Activations]:
        """The rows that edited requests of these cases want."""
        architecture = self._runner.engine.architecture
        resuming = []
        for case, request in zip(cases, requests, strict=True):
            known = None
            if self._kept:
                n_unchanged = n_common(self._keys[case], token_keys(architecture, request))
                known = self._kept.paths[self._numbers[case]][
                    : min(n_unchanged, request.positions[0])
                ]
            stream = self.rows[case][Tap("residual", start)]
            resuming.append(replace(request, resume=stream, known=known))
        warm = self._kept.memory if self._kept else None
        return self._runner.read(resuming, taps, start=start, warm=warm)

    def _measure(
        self, cases: Sequence[Case], finals: Sequence[Float[Tensor, "row width"]]
    ) -> Float[np.ndarray, " case"]:
        final = torch.cat(list(finals))
        check_finite(final)
        if self._metric == "logit_difference":
            return logit_differences(self._runner, final, np.array([c.token_ids for c in cases]))
        rows = np.arange(len(final))
        if self._metric == "logprob":
            token_ids = np.concatenate([case.token_ids for case in cases])
            logprobs = predictions(self._runner, FinalRows(final, rows), rows, token_ids).logprob
            return np.bincount(np.repeat(range(len(cases)), [*map(len, finals)]), logprobs)
        states = torch.cat([self.final(case) for case in self.cases])
        unedited = FinalRows(states, np.array([self._numbers[case] for case in cases]))
        return predictions(self._runner, FinalRows(final, rows), rows, 0 * rows, unedited).kl
