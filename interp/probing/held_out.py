"""No stored row that a head was fitted on is scored as held out.

Groups keep most such rows apart. But tokens that follow the same prefix have the same activations
in any example: a template's, a span's before the question, or those of a copy in another group.
"""

import logging
from dataclasses import dataclass, replace

import numpy as np
import torch
from jaxtyping import Int64
from torch import Tensor

from interp.cache.reading import Cache
from interp.errors import InputError
from interp.probing.splits import Split
from interp.probing.targets import Labelled, labelled

log = logging.getLogger("interp")


@dataclass(frozen=True)
class HeldOut:
    rows: Split[Labelled]
    seen_rows: Int64[Tensor, " row"]
    """The ids of the training and tuning rows."""
    ids_by_entry: bool
    notes: list[str]


def without_seen_rows(caches: Split[Cache], like: Labelled) -> HeldOut:
    """Each part's rows, chosen as `like` chooses them, without those that an earlier part has."""
    by_entry = not all(cache.has_row_ids for cache in caches)
    train, tune, test = (
        replace(
            labelled(cache, like.target, like.pool),
            leaves_out_first_token=like.leaves_out_first_token,
        )
        for cache in caches
    )
    trained = train.row_ids(by_entry=by_entry)
    tune_ids = tune.row_ids(by_entry=by_entry)
    seen = np.union1d(trained, tune_ids)
    repeats = {
        "tuning": np.isin(tune_ids, trained),
        "test": np.isin(test.row_ids(by_entry=by_entry), seen),
    }
    notes = []
    for part, is_repeat in repeats.items():
        if len(is_repeat) and is_repeat.all():
            raise InputError(
                f"Every {part} row is the same stored row as one that the head is fitted on, so "
                "nothing is held out. A token's activations depend only on the tokens up to it: "
                "choose later tokens, or use more distinct examples."
            )
        if is_repeat.any():
            notes.append(
                f"{is_repeat.sum():,} of {len(is_repeat):,} {part} rows are left out, since they "
                "are the same stored rows as some that the head is fitted on."
            )
            log.warning(notes[-1])
    n_groups = len({record.group for cache in caches for record in cache.examples})
    n_joined = sum(len(set(cache.joined_groups.values())) for cache in caches if len(cache))
    if n_joined < n_groups:
        notes.append(
            f"{n_groups:,} groups count as {n_joined:,}, since examples in them have the same rows."
        )
    rows = Split(train, tune.without(repeats["tuning"]), test.without(repeats["test"]))
    return HeldOut(rows, torch.from_numpy(seen), by_entry, notes)
