"""Probes and similarity for each attention head on its own."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd
from jaxtyping import Float
from torch import Tensor

from interp import figures
from interp.arguments import COUNT, NAMES, TEXT, checked
from interp.cache.reading import Cache, Record
from interp.errors import InputError, listed
from interp.layers import PATTERN, Layer, Layers, Tap, choose_layers
from interp.probing.fitting import fit_probes
from interp.probing.result import Probes
from interp.probing.verdict import MIN_GROUPS
from interp.results.provenance import Provenance, cache_sources, subset_option
from interp.results.result import Contents, Result
from interp.similarity.curves import similarity_curves
from probes import LinearHead

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_N_SHOWN = 10


class AttentionHead(NamedTuple):
    layer: Layer
    head: int


@dataclass(frozen=True, repr=False)
class ByHead(Result):
    """An analysis of each attention head. Probes and similarity have their usual columns.

    Columns:
        layer, head: The block and the head, from 0.
        attention, low, high: The head's mean attention to the place, with a 95% interval.
        expected: What the place would get if the head's attention were even.
        excess, excess_low, excess_high: Attention minus `expected`, with its interval.
        share, area_share: The place's part of the attention to the image, or for a span to all
            tokens, and that part for a head that attends evenly.
        n_examples, n_groups: How many take part.
    """

    table: pd.DataFrame
    """The analysis' usual table, with a line for each `layer` and `head`."""
    ranked_by: str
    shown: Sequence[str]
    """Columns of the table."""
    legend: str
    notes: Sequence[str]
    provenance: Provenance
    probes: Mapping[tuple[Layer, int], LinearHead] = field(default_factory=dict)
    """By layer and head. Each takes that head's rows, and has a `direction`."""
    baseline: float | None = None
    """For probes. Colours run from it to a perfect score, so that noise does not fill the scale."""
    defined_by: Sequence[object] = ()

    @property
    def best(self) -> pd.DataFrame:
        """The lines of the ten highest heads."""
        return self.table.sort_values(self.ranked_by, ascending=False).head(_N_SHOWN)

    @checked(n=COUNT)
    def top_heads(self, n: int) -> list[tuple[int, int]]:
        """The `n` highest, as (layer, head). Judge them on other examples than chose them."""
        means = self.table.groupby(["layer", "head"])[self.ranked_by].mean()
        return [(int(layer), int(head)) for layer, head in means.nlargest(n).index]

    def contents(self) -> Contents:
        best = self.best.filter(["layer", "head", *self.shown])
        drawings = {"by-head": self._draw}
        return Contents(
            f"{self.legend}, by head",
            self.notes,
            {"best": best},
            {"by-head": self.table},
            drawings,
            defined_by=self.defined_by,
        )

    def _draw(self) -> Figure:
        if "expected" in self.table and len(self.table) <= _N_SHOWN:
            return figures.chosen_heads(self.table, legend=self.legend)
        if self.baseline is None:
            return figures.by_head(self.table, self.ranked_by, legend=self.legend)
        legend = f"{self.legend}, from the best baseline up"
        figure = figures.by_head(self.table, self.ranked_by, legend=legend)
        figure.axes[0].images[0].set_clim(self.baseline, 1)
        return figure


class _HeadsAsLayers(Cache):
    """A cache whose layers 0, 1, 2 and so on are these heads of another."""

    def __init__(self, whole: Cache, heads: Sequence[AttentionHead]) -> None:
        super().__init__(whole.store, whole.examples, whole.site, whole.settings["layers"])
        self.heads = heads
        self.layers = list(range(len(heads)))
        self._whole = whole

    @classmethod
    def of(cls, cache: Cache, layers: Layers) -> _HeadsAsLayers:
        if len(cache.shape_at(cache.layers[0])) != 2 and "heads" in cache.sites:
            cache = cache.at("heads")
        if cache.site == PATTERN or len(cache.shape_at(cache.layers[0])) != 2:
            raise InputError(f"The site {cache.site!r} has no heads. Capture the site 'heads'.")
        chosen = choose_layers(layers, cache.layers)
        return cls(
            cache, [AttentionHead(k, head) for k in chosen for head in range(cache.shape_at(k)[0])]
        )

    def shape_at(self, layer: Layer) -> tuple[int, ...]:
        return self._whole.shape_at(self.heads[int(layer)].layer)[1:]

    def vectors(self, layer: Layer, *, pool: str | None = None) -> Float[Tensor, "row d_head"]:
        head = self.heads[int(layer)]
        return self._rows.vectors(Tap(self.site, head.layer), pool, part=head.head)

    def with_records(self, records: Iterable[Record]) -> Cache:
        return _HeadsAsLayers(self._whole.with_records(records), self.heads)

    def named(self, table: pd.DataFrame) -> pd.DataFrame:
        heads = pd.DataFrame([self.heads[number] for number in table["layer"]], table.index)
        return heads.join(table.drop(columns=["layer", "normed"])).reset_index(drop=True)


@checked(target=NAMES)
def probes_by_head(
    cache: Cache, target: str | Sequence[str], *, layers: Layers = None, **options: Any
) -> ByHead:
    """`fit_probes`, with its `options`, on each head's output, and corrected for their number."""
    if {"split", "beside"} & set(options):
        raise InputError(
            "probes_by_head takes no split or beside. A label named split is followed."
        )
    heads = _HeadsAsLayers.of(cache, layers)
    probes = fit_probes(heads, target, **options)
    table = heads.named(probes.curve)
    first = table.iloc[0]
    best = heads.heads[int(probes.best.layer)]
    score = probes.chosen
    baseline = first.score - first.get("margin", float("nan"))
    notes = [
        f"With the head that tuning groups chose ({best.layer}.{best.head} for the first split), "
        f"{first.metric} for {first.target} is {score.value:.3f} ({score.low:.3f} to "
        f"{score.high:.3f}) on {first.n_groups:,} test groups. The highest lines flatter, being "
        "the "
        f"highest of {len(table):,}."
    ]
    if "beats_baselines" in table and first.n_groups < MIN_GROUPS:
        notes.append("There are too few groups to say whether any head beats the baselines.")
    elif "beats_baselines" in table:
        notes.append(
            f"{table['beats_baselines'].sum():,} heads beat every baseline, corrected for their "
            "number. "
            f"The best baseline is {first.best_baseline}, at {baseline:.3f}."
        )
    options = {
        **probes.provenance.options,
        "layers": sorted({str(head.layer) for head in heads.heads}),
    }
    return ByHead(
        table,
        ranked_by="score",
        shown=["score", "low", "high", "auroc", "margin", "beats_baselines"],
        legend=f"Test {first.metric} for {first.target}",
        notes=[*notes, *probes.left_out],
        provenance=replace(probes.provenance, analysis="probe-by-head", options=options),
        probes={
            heads.heads[int(n)]: LinearHead(**vars(replace(p, source={})))
            for n, p in probes.heads.items()
        },
        defined_by=[Probes],
        baseline=baseline if baseline < 1 else None,
    )


@checked(measure=TEXT)
def similarity_by_head(
    cache: Cache,
    label: str | None = None,
    *,
    measure: str | None = None,
    layers: Layers = None,
    **options: Any,
) -> ByHead:
    """`similarity_curves`, with its `options`, on each head's output.

    Heads are ranked by the excess of one `measure`, which by default is the first of the gaps.
    """
    heads = _HeadsAsLayers.of(cache, layers)
    table = heads.named(similarity_curves(heads, label, **options))
    names = table.sort_values("kind", key=lambda kind: kind != "gap", kind="stable")[
        "measure"
    ].unique()
    measure = measure or names[0]
    if measure not in names:
        raise InputError(f"There is no measure {measure!r} here. Use one of {listed(names)}.")
    table = table[table["measure"] == measure].reset_index(drop=True)
    has_null = "excess" in table and table["excess"].notna().any()
    notes = [f"{measure} in each head's output. Intervals are 95%, and each holds on its own."]
    recorded = {
        "label": label,
        "measure": measure,
        "site": heads.site,
        "examples": subset_option(cache),
    }
    recorded |= {
        "layers": sorted({str(head.layer) for head in heads.heads}),
        "options": repr({name: value for name, value in options.items() if name != "device"}),
    }
    return ByHead(
        table,
        ranked_by="excess" if has_null else "value",
        shown=["condition", "value", "low", "high", "null", "excess", "centred", "beyond_controls"],
        legend=f"{measure} beyond its null" if has_null else measure,
        notes=notes,
        provenance=Provenance("similarity-by-head", recorded, cache_sources([cache])),
        defined_by=[similarity_curves],
    )
