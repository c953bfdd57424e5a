"""The whole similarity analysis of a cache: curves, heatmaps and CKA, beside other caches."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

import pandas as pd
import torch

from interp import figures
from interp.arguments import CACHE_OR_FOLDER, FUNCTION, ID, INDEX, checked, dict_of
from interp.cache.reading import Cache, Record, open_cache
from interp.cache.tables import label_name
from interp.devices import analysis_device
from interp.display import layer_names
from interp.errors import InputError, about
from interp.layers import Layers, choose_layers
from interp.results.files import file_name
from interp.results.provenance import Provenance, cache_sources, subset_option
from interp.results.result import Contents, Result
from interp.similarity.cka import layer_cka
from interp.similarity.class_matrix import class_matrix
from interp.similarity.curves import Contrast, measure_curves, similarity_curves
from interp.similarity.differences import differences_table
from interp.similarity.findings import findings, headline, trends
from interp.similarity.labels import default_by, default_label
from interp.text import Label

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_HEATMAPS = 4
_MAX_CLASSES_DRAWN = 24


@dataclass(frozen=True, repr=False)
class Similarity(Result):
    """Similarity by layer, with findings, heatmaps and CKA."""

    curves: pd.DataFrame
    """The table of `similarity_curves`."""
    differences: pd.DataFrame
    """Each gap at the last layer minus the first, and in one condition minus another, by group."""
    classes: pd.DataFrame | None
    """The `class_matrix` of the deepest layer, over all conditions."""
    beside: Mapping[str, pd.DataFrame]
    """The same for each other cache."""
    cka: Mapping[str | None, pd.DataFrame]
    """The table of `layer_cka` with each other cache, and under None with itself."""
    cache: Cache
    references: Mapping[str, int]
    """For each example that has a heatmap: the region that the others are compared with."""
    title: str
    notes: Sequence[str]
    provenance: Provenance
    more_tables: Mapping[str, pd.DataFrame] = field(default_factory=dict)

    @property
    def table(self) -> pd.DataFrame:
        """Every difference at the deepest layer."""
        table = headline(self.curves)
        for name, curves in self.beside.items():
            at_that_layer = curves[layer_names(curves) == layer_names(self.curves).iloc[-1]]
            values = at_that_layer[["condition", "measure", "value"]]
            table = table.merge(values.rename(columns={"value": f"value in {name}"}), how="left")
        return table

    def contents(self) -> Contents:
        long_tables = {"similarity": self.curves, "differences": self.differences}
        if self.beside:
            long_tables["beside"] = pd.concat(self.beside, names=["cache"]).reset_index(level=0)
        drawings = self._curve_figures()
        if self.classes is not None:
            long_tables["class-matrix"] = self.classes.reset_index(
                names="class", allow_duplicates=True
            )
            commonest = self.classes.iloc[:_MAX_CLASSES_DRAWN, :_MAX_CLASSES_DRAWN]
            drawings["class-matrix"] = partial(
                figures.matrix, commonest, x="Class", y="Class", legend="Mean cosine across groups"
            )
        for name, scores in self.cka.items():
            stem = "cka" if name is None else f"cka-{list(self.beside).index(name) + 1}"
            across = "Layer" if name is None else f"Layer of {name}"
            long_tables[stem] = scores.reset_index(names="layer")
            drawings[stem] = partial(
                figures.matrix, scores, x=across, y="Layer", legend="Debiased linear CKA"
            )
        tables = {"headline": self.table, **self.more_tables}
        return Contents(
            self.title,
            self.notes,
            tables,
            long_tables,
            drawings,
            findings=list(findings(self.curves)) or None,
            defined_by=[similarity_curves],
        )

    def _curve_figures(self) -> dict[str, Callable[[], Figure]]:
        main, *others = sorted(self.curves["kind"].unique(), key=lambda kind: kind != "gap")
        of_kind = partial(figures.similarity, self.curves, beside=self.beside)
        drawings: dict[str, Callable[[], Figure]] = {main: partial(of_kind, main)}
        for id, region in self.references.items():
            drawings[f"heatmaps-{file_name(id)}"] = partial(
                figures.heatmaps, self.cache, id, region
            )
        drawings |= {kind: partial(of_kind, kind) for kind in others}
        if "gap" in drawings and "centred" in self.curves:
            drawings["cosines"] = partial(figures.cosines, self.curves)
        return drawings


@checked(
    cache=CACHE_OR_FOLDER,
    beside=dict_of(CACHE_OR_FOLDER, "a dict of caches by name"),
    example=ID,
    region=INDEX | FUNCTION,
)
def similarity_analysis(
    cache: Cache | str | os.PathLike[str],
    label: str | None = None,
    *,
    by: str | None = None,
    classes: Sequence[Label] = (),
    leave_out: Sequence[Label] = (),
    layers: Layers = None,
    controls: bool = True,
    contrasts: Mapping[str, Contrast] | None = None,
    beside: Mapping[str, Cache | str | os.PathLike[str]] | None = None,
    example: str | None = None,
    region: int | Callable[[Record], int] = 0,
    seed: int = 0,
    device: str | torch.device = "auto",
    progress: bool = True,
) -> Similarity:
    """`similarity_curves` as a result, with findings, heatmaps and, with `controls`, CKA.

    `by`, `classes`, `leave_out` and `contrasts` are as there. The caches `beside`, such as one of
    random weights, are measured alike and drawn alongside. Heatmaps show how like `region` the
    other regions are, in `example` or else in the first example of each condition.
    """
    cache = open_cache(cache)
    others = {name: open_cache(other).at(cache.site) for name, other in (beside or {}).items()}
    label = label_name(cache, label)[0] if label else default_label(cache, by or "condition")
    by = by or default_by(cache, label)
    chosen_layers = choose_layers(layers, cache.layers)
    cache = Cache(cache.store, cache.examples, cache.site, {cache.site: chosen_layers})
    references = _references(cache, example, region)
    measure = partial(
        measure_curves,
        label=label,
        leave_out=leave_out,
        by=by,
        classes=classes,
        layers=None if layers is None else chosen_layers,
        controls=controls,
        contrasts=contrasts or {},
        device=analysis_device(device),
        progress=progress,
    )
    curves, gaps = measure(cache)
    differences = differences_table(gaps)
    other_curves = {}
    for other_name, other in others.items():
        with about(f"The cache {other_name!r}"):
            other_curves[other_name] = measure(other).curves

    compared = f"classes of {label}" if label else "places"
    notes = [
        f"{cache.model_name} at layer {chosen_layers[-1]}, comparing {compared}, with 95% "
        "intervals over groups.",
        *findings(curves),
        *trends(curves, differences),
    ]
    if "null" in headline(curves):
        notes.append("null is what would give a difference anyway, and excess is value minus null.")
    by_class = None
    if label:
        try:
            by_class = class_matrix(cache, label, layer=chosen_layers[-1])
        except InputError as error:
            notes.append(f"No class matrix: {error}")
        else:
            by_class = by_class if by_class.notna().any(axis=None) else None
    cka: dict[str | None, pd.DataFrame] = {}
    for name in [None, *others] if controls else ():
        try:
            second = None if name is None else others[name]
            cka[name] = layer_cka(cache, second, seed=seed, device=device)
        except InputError as error:
            notes.append(f"No CKA with {name or 'itself'}: {error}")

    options = {
        "label": label,
        "by": by,
        "site": cache.site,
        "layers": chosen_layers,
        "controls": controls,
        "classes": classes,
        "leave_out": leave_out,
        "contrasts": list(contrasts or ()),
        "beside": list(others),
        "example": example,
        "region": list(dict.fromkeys(references.values())),
        "seed": seed,
        "examples": subset_option(cache),
    }
    provenance = Provenance("similarity", options, cache_sources([cache, *others.values()]))
    title = f"Similarity by {label}" if label else "Similarity"
    return Similarity(
        curves,
        differences,
        by_class,
        other_curves,
        cka,
        cache,
        references,
        title,
        notes,
        provenance,
    )


def _references(
    cache: Cache, example: str | None, region: int | Callable[[Record], int]
) -> dict[str, int]:
    if not cache.has_region_vectors:
        return {}
    first_of_condition: dict[str, Record] = {}
    for record in [cache.example(example)] if example else cache.examples:
        if record.regions:
            first_of_condition.setdefault(str(record.labels.get("condition")), record)
    references = {}
    for record in list(first_of_condition.values())[:_MAX_HEATMAPS]:
        number = region(record) if callable(region) else region
        n_regions = len(cache.region_boxes(record.id))
        if not 0 <= number < n_regions:
            raise InputError(
                f"Example {record.id!r} has {n_regions} regions, so no region {number} to draw "
                "a heatmap for."
            )
        references[record.id] = number
    return references
