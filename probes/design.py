"""Training features, in the form that makes fitting quick."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

Source = Tensor | Callable[[], Iterable[Tensor]]
"""[layer, row, d], or a function that yields it in batches of rows, once for each pass."""
_EXACT_WIDTH = 1024
_N_COMPONENTS = 512


def batches_of(source: Source) -> Iterable[Tensor]:
    return [source] if isinstance(source, Tensor) else source()


class Design:
    """The features' means and spreads, and the leading eigenvectors of their correlations.

    The eigenvectors only speed up the fit, so for wide features a few rough ones will do.
    """

    def __init__(self, source: Source) -> None:
        self._source, self._held, self.n_rows = source, None, 0
        total = torch.zeros((), dtype=torch.float64)
        for x in batches_of(source):
            self.n_rows += x.shape[1]
            for part in x.split(1024, dim=1):
                total = total + part.sum(1, keepdim=True, dtype=torch.float64)
        self.mean = (total / self.n_rows).float()
        """[layer, 1, d]"""
        if isinstance(source, Tensor):
            self._held = [source - self.mean]
        spread = self._average(lambda x: x.norm(dim=1, keepdim=True).square()).sqrt()
        # What varies by rounding alone is constant, and must not be scaled up into a feature.
        size = self.mean.abs().maximum(self.mean.square().mean(2, keepdim=True).sqrt())
        self.scale = torch.where(spread > 1e-5 * size, 1 / spread, 0)
        self.variances, self.components = self._eigenvectors()

    def batches(self) -> Iterator[tuple[Tensor, slice]]:
        """Centred features, and which rows they are."""
        start = 0
        for x in self._held or (x - self.mean for x in batches_of(self._source)):
            yield x, slice(start, start := start + x.shape[1])

    def _average(self, term: Callable[[Tensor], Tensor]) -> Tensor:
        return torch.as_tensor(sum(term(x) for x, _ in self.batches())) / self.n_rows

    def _eigenvectors(self) -> tuple[Tensor, Tensor]:
        """Variances [layer, component], ascending, and components [layer, component, d]."""
        (n_layers, _, width), scale = self.mean.shape, self.scale
        if width <= _EXACT_WIDTH:
            values, vectors = _eigh(self._average(lambda x: x.mT @ x) * scale * scale.mT)
            return values, vectors.mT.contiguous()
        rng = torch.Generator().manual_seed(0)
        basis = torch.randn(n_layers, width, _N_COMPONENTS, generator=rng)
        for _ in range(2):
            scaled = basis * scale.mT
            basis = torch.linalg.qr(self._average(lambda x: x.mT @ (x @ scaled)) * scale.mT).Q  # noqa: B023
        scaled = basis * scale.mT
        values, vectors = _eigh(self._average(lambda x: (part := x @ scaled).mT @ part))
        return values, vectors.mT @ basis.mT


def _eigh(matrices: Tensor) -> tuple[Tensor, Tensor]:
    try:
        values, vectors = torch.linalg.eigh(matrices)
    except torch.linalg.LinAlgError:  # float32 can fail to converge on very many equal values
        values, vectors = torch.linalg.eigh(matrices.double())
    return values.float().clamp(min=0), vectors.float()
