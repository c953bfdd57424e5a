"""Which heads attend to a region or a span, beside what its size alone would give it."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from interp.arguments import REGIONS, checked
from interp.cache.patterns import StoredPatterns
from interp.cache.reading import Cache, Record
from interp.components.by_head import ByHead
from interp.errors import InputError, listed
from interp.layers import PATTERN, Layer, Layers, Regions, Tap, choose_layers
from interp.results.provenance import Provenance, cache_sources, subset_option
from interp.rows.attended import Onto
from interp.rows.regions import region_numbers
from probes.intervals import column_means, group_numbers

_CHUNK_ROWS = 256
_KeyWeights = Float[Tensor, "2 key"]
"""For the place, and for all of the image or of the text."""


@checked(on=REGIONS)
def rank_heads(cache: Cache, on: Regions, *, layers: Layers = None) -> ByHead:
    """Each head's mean attention from the stored tokens to a span, to regions, or to the "image".

    Regions are given by number or by label, as in "bus". Examples that lack the place take no part.
    `expected` is what the place would get if the head's attention to the image, or for a span to
    all tokens, were even. `excess` is the rest. `share` of that attention stands beside
    `area_share`.
    """
    cache = cache.at(PATTERN)
    chosen = choose_layers(layers, cache.layers)
    weights: dict[str, _KeyWeights] = {}
    area_shares = []
    for record in cache.examples:
        if place := _place(record, cache.patterns(record.id), on):
            weights[record.id], area_share = place
            area_shares.append(area_share)
    if not weights:
        spans = {
            name for r in cache.examples for name in (r.attended["spans"] if r.attended else ())
        }
        raise InputError(
            f"No example has {on!r} among its regions, before the stored tokens, or among the "
            "spans "
            f"{listed(sorted(spans))}."
        )
    cache = cache.select(list(weights))
    group = group_numbers([cache.joined_groups[record.group] for record in cache.examples])
    tables = []
    for layer in chosen:
        on_place, on_whole = torch.stack(list(_attention(cache, layer, weights)), dim=1).numpy()
        expected = on_whole * np.array(area_shares)[:, None]
        attention = column_means(on_place, group)
        excess = column_means(on_place - expected, group)
        columns = {"layer": layer, "head": range(on_place.shape[1]), "attention": attention.value}
        columns |= {"low": attention.low, "high": attention.high, "expected": expected.mean(0)}
        columns |= {"excess": excess.value, "excess_low": excess.low, "excess_high": excess.high}
        tables.append(
            pd.DataFrame(columns).assign(share=attention.value / on_whole.mean(0).clip(min=1e-30))
        )
    table = pd.concat(tables, ignore_index=True)
    table = table.assign(
        area_share=np.mean(area_shares), n_examples=len(cache), n_groups=group.max() + 1
    )
    note = (
        f"Attention to {on!r}, which is {np.mean(area_shares):.1%} of the whole, in {len(cache):,} "
        "examples. expected is what its size alone would give it. Intervals are 95% over groups, "
        "and each holds on its own."
    )
    options = {"on": on, "layers": chosen, "examples": subset_option(cache)}
    return ByHead(
        table,
        ranked_by="attention",
        shown=["attention", "low", "high", "expected", "excess_low", "share", "area_share"],
        legend=f"Attention to {on}",
        notes=[note],
        provenance=Provenance("attention", options, cache_sources([cache])),
    )


def _place(
    record: Record, patterns: StoredPatterns, on: Regions
) -> tuple[_KeyWeights, float] | None:
    """With its share of the whole. The image's whole is all the tokens."""
    attended = patterns.attended
    is_visual = torch.from_numpy(attended.tokens.image >= 0).float()
    onto: Onto = "regions"
    if isinstance(on, str) and on in attended.spans:
        onto = "spans"
        rows = [list(attended.spans).index(on)]
    elif on == "image" and is_visual.any():
        patterns.check(None)
        return torch.stack([is_visual, torch.ones_like(is_visual)]), float(is_visual.mean())
    else:
        n_regions = (
            0 if attended.coverage is None or not is_visual.any() else len(attended.coverage)
        )
        rows = [n for n in region_numbers(record.region_labels, on) if n < n_regions]
    if not rows:
        return None
    of_tokens = attended.weights(onto)
    of_stored = patterns.stored_weights(onto)
    area_share = float(of_tokens[rows].sum() / of_tokens[-1].sum())
    return torch.stack([of_stored[rows].sum(0), of_stored[-1]]), area_share


def _attention(
    cache: Cache, layer: Layer, weights: dict[str, _KeyWeights]
) -> Iterator[Float[Tensor, "2 head"]]:
    """For each example, as a mean over its stored tokens."""
    name = str(Tap(PATTERN, layer))
    for chunk in cache.chunks(_CHUNK_ROWS):
        entries = cache.store.entries([str(record.rows) for record in chunk.examples])
        patterns = entries.read(name).split(entries.lengths(name))
        for record, n_rows, pattern in zip(chunk.examples, chunk.n_rows, patterns, strict=True):
            yield weights[record.id] @ pattern.unflatten(0, (n_rows, -1)).mean(0)
