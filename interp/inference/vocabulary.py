"""From the last layer to log-probabilities: each distinct row once, and a few rows at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int64
from torch import Tensor

from interp.errors import InputError
from interp.layers import FINAL
from interp.rows.identity import prefix_ids
from interp.tracing.decoding import check_finite
from interp.tracing.requests import Request, token_keys
from interp.tracing.run import Runner

CPU_LOGITS = 2**22
GPU_LOGITS = 2**26
"""How many are held at once."""
_MIN_ROWS = 96
"""With fewer rows at once, reading the head's weights takes longer than the products."""


@dataclass(frozen=True)
class FinalRows:
    """The normed last layer at the wanted rows of some requests."""

    states: Float[Tensor, "distinct width"]
    state_of: Int64[np.ndarray, " row"]
    """For the requests' rows end to end. Those of a shared prefix have one state."""


@dataclass(frozen=True)
class Predictions:
    """In nats, for each token that was looked up."""

    logprob: Float[np.ndarray, " token"]
    entropy: Float[np.ndarray, " token"]
    """Of the distribution that it was looked up in."""
    unedited_logprob: Float[np.ndarray, " token"]
    kl: Float[np.ndarray, " token"]
    """KL(unedited || edited) of that distribution. Without an unedited one, these two are 0."""


def final_rows(runner: Runner, requests: Sequence[Request], *, start: int = 0) -> FinalRows:
    lengths = [len(request.positions) for request in requests]
    row_ids = np.arange(sum(lengths))
    if runner.engine.on_tree:
        keys = [token_keys(runner.engine.architecture, request) for request in requests]
        row_ids = prefix_ids(keys, [request.positions for request in requests])
    _, first_copies, state_of = np.unique(row_ids, return_index=True, return_inverse=True)
    read = runner.read(requests, [FINAL], start=start)
    states = torch.cat([rows[FINAL] for rows in read])[first_copies]
    check_finite(states)
    return FinalRows(states, state_of)


def predictions(
    runner: Runner,
    final: FinalRows,
    rows: Int64[np.ndarray, " token"],
    token_ids: Int64[np.ndarray, " token"],
    unedited: FinalRows | None = None,
) -> Predictions:
    """Look up each token in the distribution of its row. `unedited` has the same rows."""
    reference_of = np.zeros(len(final.states), np.int64)
    if unedited:
        reference_of[final.state_of] = unedited.state_of
    # States with one reference stand together, so that its logits are computed about once.
    state_order = np.argsort(reference_of, kind="stable")
    rank = np.argsort(state_order)[final.state_of[rows]]
    token_order = np.argsort(rank)
    sorted_ranks = rank[token_order]

    scores = np.zeros((4, len(rows)))
    logprob, entropy, unedited_logprob, kl = scores
    n_at_once = _rows_at_once(runner)
    for first in range(0, len(state_order), n_at_once):
        states = state_order[first : first + n_at_once]
        tokens = token_order[slice(*sorted_ranks.searchsorted([first, first + n_at_once]))]
        in_piece = rank[tokens] - first
        logprobs = _logprobs(runner, final.states[states])
        logprob[tokens] = logprobs[in_piece, token_ids[tokens]].cpu()
        entropy[tokens] = -torch.linalg.vecdot(logprobs.exp(), logprobs).cpu().numpy()[in_piece]
        if unedited:
            references, reference = np.unique(reference_of[states], return_inverse=True)
            before = _logprobs(runner, unedited.states[references])[reference]
            unedited_logprob[tokens] = before[in_piece, token_ids[tokens]].cpu()
            divergence = torch.linalg.vecdot(before.exp(), before.sub_(logprobs)).clamp(min=0)
            kl[tokens] = divergence.cpu().numpy()[in_piece]
    if not np.isfinite(scores).all():
        raise InputError("The logits are not finite. Use float32 or bfloat16.")
    return Predictions(logprob, entropy, unedited_logprob, kl)


def _rows_at_once(runner: Runner) -> int:
    n_logits = CPU_LOGITS if runner.engine.twin.device.type == "cpu" else GPU_LOGITS
    return max(n_logits // runner.engine.architecture.vocabulary_size, _MIN_ROWS)


def _logprobs(runner: Runner, states: Float[Tensor, "row width"]) -> Float[Tensor, "row token"]:
    return runner.logits(states).log_softmax(-1)
