"""Training features, in the form that makes fitting quick."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

Features = Float[Tensor, "layer row d"]
Weights = Float[Tensor, "layer output feature"]
Source = Features | Callable[[], Iterable[Features]]
"""Features in memory, or a function that yields them in batches of rows, once for each pass."""
EXACT_WIDTH = 1024
"""Up to this width all eigenvectors are computed, and beyond it `_N_COMPONENTS` rough ones."""
_N_COMPONENTS = 512
_ROWS_TO_AGREE = 3
"""With so many rows for each feature, any two sets of rows have much the same eigenvectors."""


class Batch(NamedTuple):
    x: Features
    rows: slice
    """Where its rows lie among those of all batches."""


def batches_of(source: Source) -> Iterable[Features]:
    return [source] if isinstance(source, Tensor) else source()


def with_rows(batches: Iterable[Features]) -> Iterator[Batch]:
    """Consecutive batches, each with the rows that it holds."""
    start = 0
    for x in batches:
        stop = start + x.shape[1]
        yield Batch(x, slice(start, stop))
        start = stop


class _Eigen(NamedTuple):
    values: Float[Tensor, "layer component"]
    vectors: Float[Tensor, "layer component d"]


class Design:
    """The features' means and spreads, and the leading eigenvectors of their correlations.

    The eigenvectors only speed up the fit, so for wide features a few rough ones will do. Where
    they span all the rows, and those are in memory, the rows are rotated onto them. That changes
    neither loss nor penalty, and leaves no more features than rows.
    """

    n_rows: int
    mean: Float[Tensor, "layer 1 d"]
    scale: Float[Tensor, "layer 1 d"]
    """One over each feature's standard deviation, and zero for a constant feature."""
    variances: Float[Tensor, "layer component"]
    """Of the standardised features along each component, ascending."""
    components: Float[Tensor, "layer component d"]
    is_rotated: bool

    def __init__(self, source: Source, *, like: "Design | None" = None) -> None:
        """Fits run on the device of the features. `like` is of other rows of the same features."""
        self.n_rows = 0
        total = torch.zeros((), dtype=torch.float64)
        for x in batches_of(source):
            self.n_rows += x.shape[1]
            for part in x.split(1024, dim=1):
                total = total + part.sum(1, keepdim=True, dtype=torch.float64)
        self.mean = (total / self.n_rows).float()
        self.device = self.mean.device
        self._centred = _centred(source, self.mean)
        self.scale = self._inverse_spread()
        width = self.mean.shape[2]
        if like and min(like.n_rows, self.n_rows) >= _ROWS_TO_AGREE * width:
            eigen = _Eigen(like.variances, like.components)
        elif self.n_rows < width and self.n_rows <= EXACT_WIDTH:
            eigen = self._eigenvectors_from_rows()
        else:
            eigen = (
                self._exact_eigenvectors() if width <= EXACT_WIDTH else self._rough_eigenvectors()
            )
        self.variances = eigen.values
        self.components = eigen.vectors
        self.is_rotated = False
        if isinstance(self._centred, Tensor) and min(width, self.n_rows) <= EXACT_WIDTH:
            self._centred = self._centred @ (self.components * self.scale).mT
            self.is_rotated = True

    @property
    def n_features(self) -> int:
        return self.components.shape[1 if self.is_rotated else 2]

    def batches(self) -> Iterator[Batch]:
        """One pass over the centred features: rotated, or else still to be scaled."""
        return with_rows(batches_of(self._centred))

    def scaled(self, weights: Weights) -> Weights:
        """For `batches`. This is the same as standardising the features, and much cheaper."""
        return weights if self.is_rotated else weights * self.scale

    def to_raw(self, weights: Weights) -> Weights:
        """From the features that are fitted to those that were given."""
        return (weights @ self.components if self.is_rotated else weights) * self.scale

    def from_raw(self, raw: Weights) -> Weights:
        weights = torch.where(self.scale > 0, raw / self.scale, 0)
        return weights @ self.components.mT if self.is_rotated else weights

    def _average(self, sum_over_rows: Callable[[Features], Tensor]) -> Tensor:
        total = sum(sum_over_rows(batch.x) for batch in self.batches())
        return torch.as_tensor(total) / self.n_rows

    def _inverse_spread(self) -> Float[Tensor, "layer 1 d"]:
        spread = self._average(lambda x: x.norm(dim=1, keepdim=True).square()).sqrt()
        # What varies by rounding alone is constant, and must not be scaled up into a feature.
        typical_size = self.mean.square().mean(2, keepdim=True).sqrt()
        size = self.mean.abs().maximum(typical_size)
        return torch.where(spread > 1e-5 * size, 1 / spread, 0)

    def _exact_eigenvectors(self) -> _Eigen:
        correlations = self._average(_gram) * self.scale * self.scale.mT
        eigen = _eigh(correlations)
        return _Eigen(eigen.values, eigen.vectors.contiguous())

    def _eigenvectors_from_rows(self) -> _Eigen:
        """Few rows span few directions, and no weight lies outside those."""
        x = (torch.cat([batch.x for batch in self.batches()], dim=1) * self.scale).double()
        squares, in_rows = torch.linalg.eigh(x @ x.mT)
        is_resolved = squares > 1e-12 * squares[:, -1:]
        vectors = in_rows.mT @ x * torch.where(is_resolved, squares.rsqrt(), 0)[..., None]
        return _Eigen((squares.clamp(min=0) / self.n_rows).float(), vectors.float())

    def _rough_eigenvectors(self) -> _Eigen:
        """Randomised subspace iteration, which never forms the [d, d] correlations."""
        n_layers, _, width = self.mean.shape
        rng = torch.Generator().manual_seed(0)
        basis = torch.randn(n_layers, width, _N_COMPONENTS, generator=rng).to(self.device)
        for _ in range(2):
            basis = torch.linalg.qr(self._correlations_times(basis)).Q
        scaled = basis * self.scale.mT
        within_basis = _eigh(self._average(lambda x: _gram(x @ scaled)))
        return _Eigen(within_basis.values, within_basis.vectors @ basis.mT)

    def _correlations_times(
        self, basis: Float[Tensor, "layer d component"]
    ) -> Float[Tensor, "layer d component"]:
        scaled = basis * self.scale.mT
        return self._average(lambda x: x.mT @ (x @ scaled)) * self.scale.mT


def _centred(source: Source, mean: Float[Tensor, "layer 1 d"]) -> Source:
    if isinstance(source, Tensor):
        return source - mean
    return lambda: (x - mean for x in source())


def _gram(x: Features) -> Float[Tensor, "layer d d"]:
    return x.mT @ x


def _eigh(matrices: Float[Tensor, "layer d d"]) -> _Eigen:
    try:
        values, vectors = torch.linalg.eigh(matrices)
    except torch.linalg.LinAlgError:  # float32 can fail to converge on very many equal values
        values, vectors = torch.linalg.eigh(matrices.double())
    return _Eigen(values.float().clamp(min=0), vectors.float().mT)
