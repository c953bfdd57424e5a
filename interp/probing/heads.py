"""A linear head that remembers which model, layer and rows it was fitted on."""

import warnings
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from interp.cache.reading import Cache
from interp.errors import InputError
from interp.layers import Layer
from interp.probing import targets
from probes import LinearHead


class Head(LinearHead):
    """Made by `fit_probes`, or read with `Head.load(folder)`."""

    @property
    def layer(self) -> Layer:
        return self.source["layer"]

    def __repr__(self) -> str:
        kind = f"{len(self.classes)} classes" if self.classes else "regression"
        return (
            f"Head({self.source['target']!r}, {kind}, layer {self.layer} of {self.source['model']})"
        )

    def outputs(
        self, cache: Cache, *, layer: Layer | None = None, transfer: bool = False
    ) -> Tensor:
        """Probabilities or values for every row of `cache.table(pool=head.source["pool"])`."""
        cache, layer = self._checked(cache, layer, transfer)
        pool = self.source["pool"]
        usable = cache.select(lambda record: bool(record.regions) or pool != "regions")
        return torch.cat(
            [self._on(part.vectors(layer, pool=pool)) for part in usable.chunks(2**14)]
        )

    def score(
        self,
        cache: Cache,
        target: str | None = None,
        *,
        layer: Layer | None = None,
        transfer: bool = False,
        strict: bool = True,
    ) -> pd.DataFrame:
        """Accuracy and AUROC, or R², by row and by example, with 95% intervals over groups.

        For a label of examples, an example's prediction is the mean over its rows. For a label of
        regions, each example weighs the same. Another model or layer needs `transfer=True`.
        If `strict`, it is an error when over a tenth of the labels are classes that it lacks.
        """
        cache, layer = self._checked(cache, layer, transfer)
        rows = targets.labelled(cache, target or self.source["target"], self.source["pool"])
        y, classify = rows.encoded_for(self.classes, strict=strict), self.classes is not None
        outputs = torch.cat([self._on(x[0]) for x in rows.batches([layer])])
        groups, sizes = rows.table["group"].to_numpy(), rows.table.groupby("id", sort=False).size()
        lengths, firsts = (
            torch.tensor(sizes.to_numpy()),
            np.cumsum(sizes.to_numpy()) - sizes.to_numpy(),
        )
        levels = {"row": (outputs, y, groups, None)}
        if any(rows.target in record.region_labels for record in rows.cache.examples):
            levels["example"] = outputs, y, groups, np.repeat(1 / sizes.to_numpy(), sizes)  # type: ignore[assignment]
        else:
            means = torch.segment_reduce(outputs, "mean", lengths=lengths)
            levels["example"] = means, y[firsts], groups[firsts], None
        lines = []
        for by, (own, truth, group, weights) in levels.items():
            found = targets.score(own, truth, group, classify=classify, weights=weights)
            line: dict[str, Any] = {"by": by, "n": len(y) if by == "row" else len(sizes)}
            line.update(zip(("accuracy" if classify else "r2", "low", "high"), found, strict=True))
            lines.append(line | ({"auroc": targets.auroc(own, truth, weights)} if classify else {}))
        return pd.DataFrame(lines).set_index("by")

    def _on(self, x: Tensor) -> Tensor:
        if x.shape[1] != self.weight.shape[1]:
            raise InputError(
                f"The head takes rows of width {self.weight.shape[1]}, not {x.shape[1]}."
            )
        return self(x)

    def _checked(self, cache: Cache, layer: Layer | None, transfer: bool) -> tuple[Cache, Layer]:
        if not transfer and cache.settings["weights"] != self.source["weights"]:
            raise InputError(
                f"The head was fitted on other weights ({self.source['model']}, "
                f"{self.source['weights']:.8}) than this cache's ({cache.model_name}, "
                f"{cache.settings['weights']:.8}). Pass transfer=True to apply it anyway."
            )
        if not transfer and layer not in (None, self.layer):
            raise InputError(
                f"The head was fitted at layer {self.layer}, not {layer}. "
                "Pass transfer=True to apply it anyway."
            )
        if not transfer and (tokens := cache.settings["tokens"]) != self.source["tokens"]:
            fitted = self.source["tokens"]
            warnings.warn(
                f"The head was fitted on the tokens {fitted!r}, not {tokens!r}.", stacklevel=3
            )
        return cache.at(self.source["site"]), self.layer if layer is None else layer


def source_of(rows: targets.Labelled, layer: Layer) -> dict[str, Any]:
    cache = rows.cache
    return {
        "target": rows.target,
        "layer": layer,
        "site": cache.site,
        "pool": rows.pool,
        "stored_pool": cache.settings["pool"],
        **{name: cache.settings[name] for name in ("weights", "dtype", "tokens", "preprocessing")},
        "model": cache.model_name,
        "n_layers": cache.info["n_layers"],
    }
