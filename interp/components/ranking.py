"""Which heads attend to a region or a span, beside what its size alone would give it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from interp.arguments import HEAD_PAIRS, REGIONS, checked
from interp.cache.patterns import StoredPatterns
from interp.cache.reading import Cache, Record
from interp.components.by_head import ByHead
from interp.display import counted, with_interval
from interp.errors import InputError, listed
from interp.layers import PATTERN, Layer, Layers, Regions, Tap, choose_layers
from interp.results.provenance import Provenance, cache_sources, subset_option
from interp.rows.attended import Onto
from interp.rows.regions import region_numbers
from probes.intervals import column_means, group_numbers

_CHUNK_ROWS = 256


class _Place(NamedTuple):
    weights: Float[Tensor, "2 key"]
    """For the place, and for all of the image or of the text."""
    share: float | None
    """Of that whole, for an even head. None if it follows from the keys that each row sees."""
    is_in_image: bool


@checked(on=REGIONS, only=HEAD_PAIRS)
def rank_heads(
    cache: Cache,
    on: Regions,
    *,
    layers: Layers = None,
    only: Sequence[tuple[int, int]] | None = None,
) -> ByHead:
    """Each head's mean attention from the stored tokens to a span, to regions, or to the "image".

    `on` is a span's name, "image", or regions by number or by label, as in "bus". Examples that
    lack the place take no part. `only` names the (layer, head) pairs to measure, such as the
    `top_heads` of other examples.
    """
    cache = cache.at(PATTERN)
    chosen = choose_layers([layer for layer, _ in only] if only else layers, cache.layers)
    are_means = cache.settings["pool"] not in (None, "last")
    places = ((r.id, _place(r, cache.patterns(r.id), on, are_means)) for r in cache.examples)
    weights = {id: place for id, place in places if place}
    if not weights:
        raise InputError(_nothing_named(cache, on))
    cache = cache.select(list(weights))
    group = group_numbers([cache.joined_groups[record.group] for record in cache.examples])
    tables = []
    for layer in chosen:
        on_place, on_whole, expected, area_share = np.stack(
            list(_attention(cache, layer, weights)), 1
        )
        attention = column_means(on_place, group)
        excess = column_means(on_place - expected, group)
        columns = {"layer": layer, "head": range(on_place.shape[1]), "attention": attention.value}
        columns |= {"low": attention.low.clip(0), "high": attention.high.clip(max=1)}
        columns |= {"expected": expected.mean(0)}
        columns |= {"excess": excess.value, "excess_low": excess.low, "excess_high": excess.high}
        tables.append(
            pd.DataFrame(columns).assign(
                share=attention.value / on_whole.mean(0).clip(min=1e-30),
                area_share=area_share.mean(),
            )
        )
    table = pd.concat(tables, ignore_index=True)
    if only:
        by_head = table.set_index(["layer", "head"])
        pairs = [*dict.fromkeys(map(tuple, only))]
        if lacking := [pair for pair in pairs if pair not in by_head.index]:
            raise InputError(f"only names the head {lacking[0]}, which this model lacks.")
        table = by_head.loc[pairs].reset_index()
    table = table.assign(n_examples=len(cache), n_groups=group.max() + 1)
    whole = "the image" if any(place.is_in_image for place in weights.values()) else "all tokens"
    top = table.loc[table["attention"].idxmax()]
    finding = (
        f"Of {len(table):,} heads, head {top.layer:.0f}.{top['head']:.0f} attends most to {on!r} "
        f"in {counted(len(cache), 'example')}: {with_interval(top.attention, top.low, top.high)}. "
        "That is "
        f"{top.share:.1%} of its attention to {whole}, where an even head would give "
        f"{top.area_share:.1%}."
    )
    note = (
        "Where excess_low is above 0, a head gives it more than its size would. Intervals are 95% "
        "over groups, and each holds on its own."
    )
    options = {"only": only, "on": on, "layers": chosen, "examples": subset_option(cache)}
    return ByHead(
        table,
        ranked_by="attention",
        shown=["attention", "low", "high", "expected", "excess_low", "share", "area_share"],
        legend=f"Attention to {on}",
        notes=[finding, note],
        provenance=Provenance("attention", options, cache_sources([cache])),
    )


def _nothing_named(cache: Cache, on: Regions) -> str:
    spans = {name for r in cache.examples if r.attended for name in r.attended["spans"]}
    by_label = (values for r in cache.examples for values in r.region_labels.values())
    labels = {str(value) for values in by_label for value in values}
    return (
        f"No stored token can attend to {on!r}. The examples' spans are {listed(sorted(spans))}, "
        f"and their regions are labelled {listed(sorted(labels))}."
    )


def _place(record: Record, patterns: StoredPatterns, on: Regions, are_means: bool) -> _Place | None:
    """A region's whole is the image. That of the image or of a span is all the tokens."""
    attended = patterns.attended
    is_visual = torch.from_numpy(attended.tokens.image >= 0).float()
    is_span = isinstance(on, str) and on in attended.spans
    if on == "image" and not is_span and is_visual.any():
        patterns.check(None)
        of_tokens = of_stored = torch.stack([is_visual, torch.ones_like(is_visual)])
        rows = [0]
    else:
        if is_span:
            rows = [list(attended.spans).index(str(on))]
        elif attended.coverage is not None and is_visual.any():
            numbers = region_numbers(record.region_labels, on)
            rows = [number for number in numbers if number < len(attended.coverage)]
        else:
            rows = []
        if not rows:
            return None
        onto: Onto = "spans" if is_span else "regions"
        of_tokens = attended.weights(onto)
        of_stored = patterns.stored_weights(onto)
    even = of_tokens @ patterns.even()
    share = float(even[rows].sum() / even[-1]) if patterns.summed_onto or are_means else None
    weights = torch.stack([of_stored[rows].sum(0), of_stored[-1]])
    return _Place(weights, share, is_in_image=not is_span and on != "image")


def _attention(
    cache: Cache, layer: Layer, weights: dict[str, _Place]
) -> Iterator[Float[np.ndarray, "4 head"]]:
    """On the place, on the whole, as expected, and the place's share. For each example a mean."""
    name = str(Tap(PATTERN, layer))
    for chunk in cache.chunks(_CHUNK_ROWS):
        entries = cache.store.entries([str(record.rows) for record in chunk.examples])
        patterns = entries.read(name).split(entries.lengths(name))
        for record, n_rows, pattern in zip(chunk.examples, chunk.n_rows, patterns, strict=True):
            place = weights[record.id]
            by_row = pattern.unflatten(0, (n_rows, -1))
            on_place, on_whole = (place.weights @ by_row).unbind(1)
            seen_of_place, seen = (
                place.weights @ (by_row > 0).any(2, keepdim=True).float()
            ).unbind(1)
            share = (
                torch.full_like(seen, place.share)
                if place.share is not None
                else seen_of_place / seen.clamp(min=1)
            )
            terms = [on_place, on_whole, on_whole * share, share.expand_as(on_place)]
            yield torch.stack(terms).mean(1).numpy()
