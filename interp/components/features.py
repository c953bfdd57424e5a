"""A cache's rows as the features of a sparse autoencoder, which is trained elsewhere."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from scipy.sparse import csr_array, vstack
from torch import Tensor

from interp import figures
from interp.arguments import checked
from interp.cache.reading import Cache
from interp.cache.rows_to_show import row_text
from interp.cache.tables import label_name
from interp.dictionaries import SAE, Dictionary
from interp.errors import InputError
from interp.layers import Layer
from interp.probing import targets
from interp.results.provenance import Provenance, cache_sources, subset_option
from interp.results.result import Contents, Result
from probes import metrics
from probes.head import Classes

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CHUNK_ROWS = 4096
_ROWS_AT_ONCE = 256
_N_EXAMPLES = 5


@dataclass(frozen=True, repr=False)
class Features(Result):
    """The features of a sparse autoencoder that tell a label best.

    Columns:
        feature, class: The feature's number, and the class that it was chosen for.
        active: The share of tokens on which it is above 0.
        auroc, low, high, correlation: How well it tells the label, on held-out groups.
        highest_at: The token on which it is highest, in its context.
    """

    table: pd.DataFrame
    """A line for each chosen feature: how often it is `active`, and how well it tells the label."""
    examples: pd.DataFrame
    """For each of them the tokens where it is highest, from distinct examples."""
    activations: pd.DataFrame
    """The table of the pooled rows, with a column for each of them."""
    unexplained: float
    """The reconstruction's squared error, as a share of the tokens' variance."""
    notes: list[str]
    provenance: Provenance

    def contents(self) -> Contents:
        highest = self.examples.drop_duplicates("feature").set_index("feature")["text"]
        shown = self.table.assign(highest_at=self.table["feature"].map(highest))
        long_tables = {"examples": self.examples, "activations": self.activations}
        return Contents(
            "Sparse features",
            self.notes,
            {"features": shown},
            long_tables,
            {"features": self._draw},
        )

    def _draw(self) -> Figure:
        return figures.features(self.table, self.examples)


@checked(sae=SAE)
def features(
    cache: Cache,
    sae: object,
    *,
    layer: Layer,
    label: str | None = None,
    top: int = 10,
    seed: int = 0,
) -> Features:
    """The `top` features for each class of a label, or for a number, or else the most active.

    `sae` is a sparse autoencoder, with `encode` and `decode`. Tokens are encoded one by one, and
    only then pooled: onto regions for a label of regions, and by their mean for a label of
    examples. Features are chosen by their correlation with the label on half of the groups, and
    scored on the other half. Position 0 takes no part.
    """
    if cache.settings["pool"] not in (None, "last"):
        raise InputError(
            "A sparse autoencoder reads single tokens, but this cache was pooled before storage. "
            "Capture it with no pool."
        )
    dictionary = Dictionary(sae)
    width = prod(cache.shape_at(layer))
    dictionary.check_width(width)
    encoder = _Encoder(dictionary, layer)
    if label is None:
        rows = None
        totals = sum(tokens.sum(0) for _, tokens in encoder.tokens(cache))
        table = pd.DataFrame({"feature": np.argsort(-np.asarray(totals))[:top]})
    else:
        name, of_regions = label_name(cache, label)
        of_tokens = any(name in record.token_labels for record in cache.examples)
        rows = targets.rows_to_fit(cache, name, None if of_regions or of_tokens else "mean")
        cache = rows.cache
        classes = targets.find_classes(rows, "auto")
        choosing, _ = cache.select(rows.table["id"].unique()).split(1, 1, seed=seed)
        table = _most_correlated(encoder, replace(rows, cache=choosing), classes, top)

    chosen = table["feature"].unique()
    scan = _scan(encoder, cache, chosen)
    by_token = pd.DataFrame(scan.tokens, columns=chosen)
    table["active"] = table["feature"].map((by_token[scan.is_used] != 0).mean())
    pool = rows.pool if rows else "mean"
    pooling = cache.pooling(pool)
    pooled = pooling(torch.from_numpy(scan.tokens)).numpy() if pooling else scan.tokens
    activations = cache.table(pool=pool).join(
        pd.DataFrame(pooled, columns=chosen).add_prefix("feature_")
    )
    notes = [
        f"At layer {layer}, the reconstruction leaves {scan.unexplained:.1%} of the variance "
        f"unexplained, with {scan.n_active:.1f} features active a token."
    ]
    if scan.unexplained > 0.5:
        notes.append("That is poor: check that the sae is for this model, site and layer.")
    if rows:
        is_held_out = ~rows.table["id"].isin([record.id for record in choosing.examples]).to_numpy()
        values = pd.DataFrame(pooled[rows.is_kept][is_held_out], columns=chosen)
        y = rows.encoded_for(classes)[is_held_out]
        table = table.join(_held_out_scores(table, values, y, rows.groups[is_held_out], classes))
        notes.append(
            f"Features for {rows.target} were chosen on half of the groups, and are scored on the "
            f"other {len(set(rows.groups[is_held_out])):,}."
        )
    options = {
        "sae": dictionary.fingerprint(width)[:8],
        "layer": layer,
        "label": label,
        "top": top,
        "seed": seed,
    }
    provenance = Provenance(
        "features", {**options, "examples": subset_option(cache)}, cache_sources([cache])
    )
    examples = _highest(cache, by_token[scan.is_used])
    return Features(table, examples, activations, scan.unexplained, notes, provenance)


@dataclass(frozen=True)
class _Encoder:
    dictionary: Dictionary
    layer: Layer

    def tokens(self, cache: Cache) -> Iterator[tuple[Cache, csr_array]]:
        """A few examples at a time, with the features [token, feature] of their stored rows."""
        for chunk in cache.chunks(_CHUNK_ROWS):
            yield chunk, self.of(chunk.vectors(self.layer).flatten(1), _is_used(chunk))

    def of(self, rows: Float[Tensor, "token width"], is_used: np.ndarray) -> csr_array:
        pieces = [
            csr_array(self.dictionary.features(x).cpu().numpy()) for x in rows.split(_ROWS_AT_ONCE)
        ]
        return csr_array(vstack(pieces).multiply(is_used[:, None]))


def _is_used(cache: Cache) -> np.ndarray:
    """No dictionary is trained on position 0, whose norm is far larger than the rest."""
    return ~cache.at_first_token()


def _most_correlated(
    encoder: _Encoder, rows: targets.Labelled, classes: Classes | None, top: int
) -> pd.DataFrame:
    y = targets.encode(rows.values, classes).double().numpy()
    y = (y - y.mean(0)) / y.std(0).clip(min=1e-30)
    sums = squares = products = np.zeros(1)
    n_rows = 0
    n_labelled = 0
    for chunk, tokens in encoder.tokens(rows.cache):
        pooling = chunk.pooling(rows.pool)
        pooled = pooling.as_matrix() @ tokens if pooling else tokens
        labelled = pooled[rows.is_kept[n_rows : n_rows + pooled.shape[0]]].astype(float)
        sums = sums + labelled.sum(0)
        squares = squares + labelled.power(2).sum(0)
        products = products + labelled.T @ y[n_labelled : n_labelled + labelled.shape[0]]
        n_rows += pooled.shape[0]
        n_labelled += labelled.shape[0]
    spread = np.sqrt((squares / len(y) - (sums / len(y)) ** 2).clip(min=0))
    correlations = products / len(y) / np.where(spread > 0, spread, np.inf)[:, None]
    if classes is None:
        return pd.DataFrame({"feature": np.argsort(-np.abs(correlations[:, 0]))[:top]})
    best = np.argsort(-correlations, axis=0)[:top]
    return pd.DataFrame(
        {"class": pd.Series(classes).repeat(len(best)).tolist(), "feature": best.T.ravel()}
    )


@dataclass(frozen=True)
class _Scan:
    tokens: Float[np.ndarray, "token chosen"]
    is_used: np.ndarray
    unexplained: float
    n_active: float


def _scan(encoder: _Encoder, cache: Cache, chosen: np.ndarray) -> _Scan:
    parts = []
    n_active = 0
    squared_error = 0.0
    squares = 0.0
    total = torch.zeros(1, dtype=torch.float64)
    for chunk in cache.chunks(_CHUNK_ROWS):
        rows = chunk.vectors(encoder.layer).flatten(1)
        tokens = encoder.of(rows, _is_used(chunk))
        parts.append(tokens[:, chosen].toarray())
        n_active += tokens.count_nonzero()
        for x in rows[_is_used(chunk)].split(_ROWS_AT_ONCE):
            squared_error += float((encoder.dictionary.reconstruction(x) - x).square().sum())
            squares += float(x.double().square().sum())
            total = total + x.double().sum(0)
    is_used = _is_used(cache)
    n_tokens = max(int(is_used.sum()), 1)
    variance = squares - float(total.square().sum()) / n_tokens
    return _Scan(
        np.concatenate(parts), is_used, squared_error / max(variance, 1e-30), n_active / n_tokens
    )


def _held_out_scores(
    table: pd.DataFrame,
    values: pd.DataFrame,
    y: targets.Targets,
    groups: np.ndarray,
    classes: Classes | None,
) -> pd.DataFrame:
    lines = []
    for line in table.to_dict("records"):
        x = torch.tensor(values[[line["feature"]]].to_numpy())
        truth = y[:, [list(classes).index(line["class"])]] if classes else y
        scores = {"correlation": float(torch.cat([x, truth], dim=1).T.corrcoef()[0, 1])}
        if classes:
            scores |= dict(
                zip(("auroc", "low", "high"), metrics.auroc(x, truth, groups), strict=True)
            )
        lines.append(scores)
    return pd.DataFrame(lines)


def _highest(cache: Cache, by_token: pd.DataFrame) -> pd.DataFrame:
    tokens = cache.table()
    lines = []
    for feature, values in by_token.items():
        ranked = tokens.loc[values[values > 0].sort_values(ascending=False).index].drop_duplicates(
            "id"
        )
        for index, row in ranked.head(_N_EXAMPLES).iterrows():
            place = row.filter(["id", "position", "image", "x0", "y0", "x1", "y1"])
            lines.append(
                {
                    "feature": feature,
                    "activation": values[index],
                    "text": row_text(cache, tokens, index),
                    **place,
                }
            )
    return pd.DataFrame(lines, columns=None if lines else ["feature", "activation", "text"])
