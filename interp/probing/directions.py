"""What to erase or steer with, fitted from a cache."""

from typing import TYPE_CHECKING, Literal, get_args

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from scipy.sparse import csc_array
from torch import Tensor

from interp.arguments import checked, one_of
from interp.cache.reading import Cache
from interp.cache.tables import find_label
from interp.errors import InputError, listed
from interp.layers import Layer, Layers, choose_layers
from interp.probing import targets
from interp.probing.fitting import fit_probes
from interp.probing.heads import Head
from interp.probing.origins import Origin, group_keys, remember
from interp.probing.targets import Labelled
from interp.text import Label
from probes.design import with_rows

if TYPE_CHECKING:
    from concept_erasure import LeaceEraser

Method = Literal["means", "pairs", "component", "probe"]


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
    fitter = LeaceFitter(rows.width(layer), y.shape[1], dtype=torch.float64, svd_tol=1e-6)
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
    (vector,) = steering_vectors(cache, target, toward, away, layers=[layer]).values()
    return vector


@checked(method=one_of(*get_args(Method)))
def steering_vectors(
    cache: Cache,
    target: str,
    toward: Label,
    away: Label,
    *,
    method: Method = "means",
    layers: Layers = None,
    pair_by: str = "group",
) -> dict[Layer, Float[Tensor, "*shape"]]:
    """For each layer, a vector that leads from the class `away` to the class `toward`.

    The `method` "means" is the difference of the class means. "pairs" takes that difference within
    each group that has both classes, or each value of the label `pair_by`, and averages over those.
    "component" is the first principal axis of those differences, uncentred. "probe" is the
    direction of a logistic probe. The last two are as long as the mean difference is along them.

    Without `layers`, those at which the classes do not differ at all are left out.
    """
    rows = targets.rows_to_fit(cache, target, pool=None)
    names = [str(value) for value in rows.values]
    is_toward, is_away = (np.equal(names, str(name)) for name in (toward, away))
    if not (is_toward.any() and is_away.any()) or (is_toward & is_away).any():
        known = listed(dict.fromkeys(names))
        raise InputError(f"{target!r} needs rows of both {toward!r} and {away!r}. It has {known}.")
    is_paired = method in ("pairs", "component")
    pairs = _pairs(rows, pair_by) if is_paired else np.zeros(len(rows), int)
    contrasts = _contrasts(pairs, is_toward, is_away)
    if not contrasts.shape[0]:
        raise InputError(
            f"No {pair_by} has rows of both {toward!r} and {away!r}, so there are no pairs. Give "
            "the two of a pair one group, or name the label that they share as pair_by."
        )
    chosen = choose_layers(layers, cache.layers)
    used = rows.cache.select(rows.table["id"][is_toward | is_away].unique())
    heads = {}
    if method == "probe":
        heads = fit_probes(
            used, target, layers=chosen, task="classification", folds=1, baselines=False
        ).heads
    origin = Origin(group_keys(used.examples), cache.site)
    vectors = {}
    for layer in chosen:
        differences = _differences(rows, contrasts, layer)
        vector = differences.mean(0)
        if method == "component":
            vector = _along(torch.linalg.svd(differences, full_matrices=False).Vh[0], vector)
        elif method == "probe":
            vector = _along(_between(heads[layer], toward, away), vector)
        if vector.any() or layers is not None:
            vectors[layer] = vector.view(cache.shape_at(layer))
        remember(vector, origin)
    return vectors


def _pairs(rows: Labelled, pair_by: str) -> Int[np.ndarray, " row"]:
    """A number for each row's pair, and -1 for a row that has none."""
    column = pair_by if pair_by in ("group", "id") else find_label(rows.cache, pair_by)[0]
    return np.asarray(
        pd.factorize(rows.table[column].dropna().map(str).reindex(rows.table.index))[0]
    )


def _contrasts(
    pairs: Int[np.ndarray, " row"],
    is_toward: Bool[np.ndarray, " row"],
    is_away: Bool[np.ndarray, " row"],
) -> csc_array:
    """[pair, row]: the weights that give each whole pair's difference of class means."""
    whole = np.setdiff1d(np.intersect1d(pairs[is_toward], pairs[is_away]), [-1])
    contrasts = csc_array((len(whole), len(pairs)), dtype=np.float32)
    for sign, in_class in ((1, is_toward), (-1, is_away)):
        row = np.flatnonzero(in_class & np.isin(pairs, whole))
        pair = whole.searchsorted(pairs[row])
        weight = (sign / np.bincount(pair)[pair]).astype(np.float32)
        contrasts += csc_array((weight, (pair, row)), contrasts.shape)
    return contrasts


def _differences(rows: Labelled, contrasts: csc_array, layer: Layer) -> Float[Tensor, "pair d"]:
    differences = torch.zeros(contrasts.shape[0], rows.width(layer))
    origin = None
    for batch in with_rows(rows.batches([layer])):
        (x,) = batch.x
        # Measured from one of the rows, equal rows differ by exactly 0 and not by rounding.
        origin = x[:1].clone() if origin is None and len(x) else origin
        if origin is not None:
            differences += torch.from_numpy(contrasts[:, batch.rows] @ (x - origin).numpy())
    return differences


def _between(head: Head, toward: Label, away: Label) -> Float[Tensor, " d"]:
    weights = dict(zip(map(str, head.classes or ()), head.weight, strict=True))
    return weights[str(toward)] - weights[str(away)]


def _along(axis: Float[Tensor, " d"], vector: Float[Tensor, " d"]) -> Float[Tensor, " d"]:
    unit = F.normalize(axis, dim=0)
    return (vector @ unit) * unit
