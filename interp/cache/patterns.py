"""An example's stored attention patterns."""

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from caches import Store
from interp.cache.records import Record
from interp.errors import InputError, about
from interp.layers import PATTERN, Layer, Tap
from interp.rows.attended import Attended, Onto
from interp.rows.info import RowInfo


class StoredPatterns:
    def __init__(self, store: Store, record: Record) -> None:
        assert record.attended and record.rows
        self._store = store
        self._record = record
        self._entry = store.entries([record.rows])
        self.summed_onto = store.manifest.sites[PATTERN].get("onto")
        self.attended = _attended(store, record)

    def read(self, layer: Layer, onto: Onto | None) -> Float[Tensor, "token head key"]:
        """Sums have the further, last column that `Attended.weights` describes."""
        self.check(onto)
        (n_rows,) = self._entry.lengths("position")
        stored = self._entry.read(str(Tap(PATTERN, layer)))
        pattern = stored.unflatten(0, (n_rows, -1)).transpose(1, 2)
        if self.summed_onto or onto is None:
            return pattern.contiguous()
        with about(f"Example {self._record.id!r}"):
            return pattern @ self.attended.weights(onto).T

    def stored_weights(self, onto: Onto) -> Float[Tensor, "place stored_key"]:
        """`Attended.weights`, for the keys as they are stored."""
        self.check(onto)
        weights = self.attended.weights(onto)
        return torch.eye(len(weights)) if self.summed_onto else weights

    def even(self) -> Float[Tensor, " key"]:
        """The mean over the stored rows of a head that attends equally to all earlier tokens."""
        assert self._record.attended
        return self._store.entries([self._record.attended["tokens"]]).read("even")

    def check(self, onto: Onto | None) -> None:
        if self.summed_onto and onto != self.summed_onto:
            raise InputError(
                f"This cache's patterns were summed onto {self.summed_onto} before they were "
                f"stored, so they can be read only with onto={self.summed_onto!r}."
            )


def _attended(store: Store, record: Record) -> Attended:
    assert record.attended
    keys = store.entries([record.attended["tokens"]])
    fields = {name: keys.read(name).numpy() for name in ("token_id", "image", "box", "thumbnail")}
    tokens = RowInfo(position=np.arange(len(fields["image"])), **fields)
    spans = {
        name: np.concatenate([np.arange(*ends) for ends in stretches])
        for name, stretches in record.attended["spans"].items()
    }
    if record.attended["coverage"] is None:
        return Attended(tokens, None, spans)
    terms = store.entries([record.attended["coverage"]])
    (n_regions,) = store.entries([str(record.regions)]).lengths("box")
    coverage = torch.zeros(n_regions, len(tokens))
    coverage[terms.read("region"), terms.read("row")] = terms.read("weight")
    return Attended(tokens, coverage, spans)
