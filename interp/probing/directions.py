"""What to erase or steer with, fitted from a cache."""

from typing import TYPE_CHECKING

import torch
from jaxtyping import Float
from torch import Tensor

from interp.arguments import checked
from interp.cache.reading import Cache
from interp.errors import InputError, listed
from interp.layers import Layer
from interp.probing import targets
from interp.text import Label
from probes.design import with_rows

if TYPE_CHECKING:
    from concept_erasure import LeaceEraser


@checked()
def fit_eraser(cache: Cache, target: str, *, layer: Layer) -> "LeaceEraser":
    """LEACE (Belrose et al., 2023): the least change after which no linear head beats a constant.

    That holds exactly on these rows, and on others as far as they are alike. It is applied with
    `edits.erase`.
    """
    from concept_erasure import LeaceFitter  # slow to import

    from interp.probing.erasers import Eraser

    rows = targets.rows_to_fit(cache, target, pool=None)
    y = targets.encode(rows.values, targets.find_classes(rows, "auto")).double()
    # The fitter drops directions by an absolute tolerance, so rare classes are scaled up.
    y = y / y.std(0)
    fitter = LeaceFitter(rows.width, y.shape[1], dtype=torch.float64, svd_tol=1e-6)
    for batch in with_rows(rows.batches([layer])):
        (x,) = batch.x
        if len(x):
            fitter.update(x.double(), y[batch.rows])
    return Eraser(**vars(fitter.eraser), site=cache.site)


@checked()
def mean_difference(
    cache: Cache, target: str, toward: Label, away: Label, *, layer: Layer
) -> Float[Tensor, "*shape"]:
    """The mean row of the class `toward` minus that of the class `away`."""
    rows = targets.rows_to_fit(cache, target, pool=None)
    names = [str(value) for value in rows.values]
    in_class = targets.encode(names, [str(toward), str(away)])
    if not in_class.any(0).all():
        known = listed(dict.fromkeys(names))
        raise InputError(f"{target!r} needs rows of both {toward!r} and {away!r}. It has {known}.")
    share_of_class = in_class / in_class.sum(0)
    row_weights = share_of_class @ torch.tensor([1.0, -1.0])
    difference = torch.zeros(rows.width)
    for batch in with_rows(rows.batches([layer])):
        (x,) = batch.x
        difference += row_weights[batch.rows] @ x
    return difference.view(cache.row_shape)
