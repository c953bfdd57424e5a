"""What to erase or steer with, fitted from a cache."""

from typing import Any

import torch
from torch import Tensor

from interp.cache.reading import Cache
from interp.errors import InputError, listed
from interp.layers import Layer
from interp.probing import targets


def fit_eraser(cache: Cache, target: str, *, layer: Layer) -> Any:
    """LEACE (Belrose et al., 2023): the least change after which no linear head beats a constant.

    That holds exactly on these rows, and on others as far as they are alike. It is applied with
    `edits.erase`.
    """
    from concept_erasure import LeaceFitter

    rows = targets.labelled(cache, target, None)
    y = targets.encode(rows.values, targets.find_classes(rows, "auto")).double()
    # The fitter drops directions by an absolute tolerance, so rare classes are scaled up.
    y, start = y / y.std(0), 0
    fitter = LeaceFitter(rows.width, y.shape[1], dtype=torch.float64, svd_tol=1e-6)
    for x in rows.batches([layer]):
        if x.shape[1]:
            fitter.update(x[0].double(), y[start : (start := start + x.shape[1])])
    return fitter.eraser


def mean_difference(cache: Cache, target: str, toward: Any, away: Any, *, layer: Layer) -> Tensor:
    """The mean row of the class `toward` minus that of the class `away`, as [d_model]."""
    rows = targets.labelled(cache, target, None)
    y = targets.encode([str(value) for value in rows.values], [str(toward), str(away)])
    if not y.any(0).all():
        known = listed(dict.fromkeys(map(str, rows.values)))
        raise InputError(f"{target!r} needs rows of both {toward!r} and {away!r}. It has {known}.")
    weights, total, start = y / y.sum(0) @ torch.tensor([1.0, -1.0]), torch.zeros(rows.width), 0
    for x in rows.batches([layer]):
        total += weights[start : (start := start + x.shape[1])] @ x[0]
    return total
