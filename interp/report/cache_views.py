"""What the explorer shows of a cache: similarity, probes' outputs, attention and tokens' labels."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from interp.cache.reading import Cache, Record
from interp.cache.tables import BOX, thumbnails_onto_tiles
from interp.layers import PATTERN, Layer
from interp.probing.heads import Head
from interp.report.sections import Section
from interp.results import views
from interp.results.views import LayerCosines, Part, Shown, View
from interp.rows.attended import Onto

_MAX_CLASSES = 12
Heads = Mapping[Layer, Head]


class CacheViews:
    def __init__(self, cache: Cache, sections: Sequence[Section]) -> None:
        """Of the sections' probes, those are shown that were fitted on rows like this cache's."""
        self.cache = cache
        sites = [site for site in cache.sites if site != PATTERN]
        self._rows = cache.at(sites[0]) if sites else None
        self._probes = [s.heads for s in sections if s.heads and _can_show(s, cache)]

    @cached_property
    def examples(self) -> list[Record]:
        """Those that there is something to show of."""
        cache = self.cache
        rows = self._rows
        has_regions = rows is not None and rows.has_region_vectors
        has_visual_tokens = not cache.settings["pool"] and cache.settings["tokens"] in (
            "image",
            "all",
        )
        lengths = rows.n_rows if rows and not cache.settings["pool"] else [1] * len(cache)

        def has_view(record: Record, n_tokens: int) -> bool:
            has_boxes = record.images and record.images[0]["tiles"]
            if record.attended or (has_regions and record.regions):
                return True
            if rows and has_visual_tokens and has_boxes:
                return True
            return n_tokens > 1 and bool(self._probes or record.token_labels)

        return [r for r, n in zip(cache.examples, lengths, strict=True) if has_view(r, n)]

    def shown(self, record: Record, cosine_bytes: int) -> Shown:
        example = _Example(self.cache.select([record.id]), record)
        example_views: list[View] = []
        if self._rows:
            example_views += example.at(self._rows.site).similarity(cosine_bytes)
        for heads in self._probes:
            example_views += example.at(next(iter(heads.values())).spec.site).probe_outputs(heads)
        if record.attended:
            example_views += example.at(PATTERN).attention()
        if self._rows and record.token_labels and self._rows.stack == "decoder":
            example_views += example.at(self._rows.site).token_labels()
        for view in example_views:
            view["note"] = f"{self.cache.model_name}. {view['note']}".strip()
            if len(record.images) > 1:
                view["note"] += f" This is image {example.image + 1} of {len(record.images)}."
        return views.of_record(record, example.picture, example_views)


def _can_show(section: Section, cache: Cache) -> bool:
    head = next(iter(section.heads.values()))
    if head.query is not None or head.pool == "concat" or head.differences(cache):
        return False
    at_site = cache.at(head.spec.site)
    if cache.info["model_type"] == "arrays":  # only a name, maybe the default, says whose they are
        sources = section.provenance.sources if section.provenance else ()
        if at_site.fingerprint not in {source.fingerprint for source in sources}:
            return False
    return set(section.heads) <= set(at_site.layers)


@dataclass(frozen=True)
class _Example:
    cache: Cache
    """Of this example alone."""
    record: Record

    def at(self, site: str) -> "_Example":
        return _Example(self.cache.at(site), self.record)

    @cached_property
    def _image_of_region(self) -> np.ndarray:
        keys = [self.record.regions] if self.record.regions else []
        return self.cache.store.entries(keys).read("image").numpy() if keys else np.zeros(1, int)

    @property
    def image(self) -> int:
        """The one that is shown: that of the first region."""
        return int(self._image_of_region[0])

    @property
    def size(self) -> Sequence[int] | None:
        return self.record.images[self.image]["size"] if self.record.images else None

    @property
    def picture(self) -> views.Picture | None:
        if self.size is None:
            return None
        tokens = self.cache.keys(self.record.id) if self.record.attended else self._tokens
        boxes = np.empty((0, 4))
        if tokens is not None and len(rows := views.visual_rows(tokens, self.image)):
            boxes = tokens[BOX].to_numpy(float)[rows]
        return views.picture_of(self.cache.jpeg(self.record.id, self.image), self.size, boxes)

    def similarity(self, n_bytes: int) -> Iterator[View]:
        """Of regions, or else of visual tokens."""
        pool = "regions" if self.cache.has_region_vectors else None
        for part in self._parts(pool):
            n_places = len(part.rows)
            if "paths" not in part.places or n_places < 2:
                continue
            every_layer = self.cache.layers
            kept = views.evenly_spaced(
                len(every_layer), n_bytes // (n_places * (n_places + 1) // 2)
            )
            layers = [every_layer[index] for index in kept]
            note = "Neighbours share visual tokens, so they would be somewhat alike in noise too."
            note += views.layers_note(len(layers), len(every_layer))
            yield View(
                name=f"Similarity, on {part.where}",
                legend="Cosine with the reference",
                note=note + part.note,
                places=part.places,
                layers=[*map(str, layers)],
                cosines=[_cosines(self.cache.vectors(k, pool=pool)[part.rows]) for k in layers],
            )

    def probe_outputs(self, heads: Heads) -> Iterator[View]:
        first = next(iter(heads.values()))
        pool = "regions" if "regions" in (first.pool, first.spec.pool) else None
        parts = self._parts(pool)
        if not parts:
            return
        names = [*map(str, first.classes or first.targets)]
        order = [1, 0] if first.classes and len(names) == 2 else range(len(names))[:_MAX_CLASSES]
        outputs = [head(self.cache.vectors(k, pool=pool).flatten(1)) for k, head in heads.items()]
        values = torch.stack(outputs).mT[:, list(order)].numpy()
        note = "The probe has not seen this example's group."
        if first.seen_groups is None or not first.held_out(self.cache).examples:
            note = "The probe was fitted or tuned on this example's group, which flatters it."
        if (truth := self.record.labels.get(first.target)) is not None:
            note += f" Its true {first.target} is {truth}."
        if pool is None and first.pool:
            note += f" It was fitted on pooled tokens ({first.pool}), and here reads each alone."
        if len(order) < len(names):
            note += f" This shows the first {len(order)} of {len(names):,} outputs."
        for part in parts:
            yield views.value_view(
                f"Probe for {first.target}",
                "Probability" if first.classes else "Predicted value",
                part,
                values,
                layers=list(heads),
                option_name="Class" if first.classes else "Target",
                options=[names[index] for index in order],
                is_probability=bool(first.classes),
                note=note,
            )

    def attention(self) -> Iterator[View]:
        """From the last of the stored rows."""
        id = self.record.id
        summed_onto = self.cache.patterns(id).summed_onto
        if summed_onto == "spans":
            return
        onto: Onto | None = "regions" if summed_onto else None
        by_layer = [self.cache.attention(id, k, onto=onto)[-1] for k in self.cache.layers]
        by_head = torch.nn.utils.rnn.pad_sequence(by_layer, True, torch.nan)  # heads may vary
        values = torch.cat([by_head.nanmean(1, keepdim=True), by_head], dim=1).numpy()
        if onto:
            parts = self._region_parts()
        else:
            keys = self.cache.keys(id)
            values = thumbnails_onto_tiles(keys, values)
            parts = views.token_parts(keys, self.size, self.image)
        is_mean = self.cache.settings["pool"] not in (None, "last")
        source = "pooled over the chosen tokens" if is_mean else "from the last chosen token"
        for part in parts:
            yield views.value_view(
                "Attention",
                "Attention",
                part,
                values,
                layers=self.cache.layers,
                option_name="Head",
                options=["Mean of all", *map(str, range(by_head.shape[1]))],
                note=f"Attention {source}. It shows where a head looks, not that this matters.",
            )

    def token_labels(self) -> Iterator[View]:
        numbers = pd.DataFrame(self.record.token_labels).select_dtypes(["number", "bool"])
        for part in self._parts(None) if numbers.size else ():
            values = numbers.to_numpy(float).T[None]
            yield views.value_view(
                "Labels of tokens", "Value", part, values, option_name="Label", options=[*numbers]
            )

    @cached_property
    def _tokens(self) -> pd.DataFrame | None:
        return None if self.cache.settings["pool"] else self.cache.table()

    def _parts(self, pool: str | None) -> list[Part]:
        if pool == "regions":
            return self._region_parts()
        return (
            [] if self._tokens is None else views.token_parts(self._tokens, self.size, self.image)
        )

    def _region_parts(self) -> list[Part]:
        if not self.record.regions or self.size is None:
            return []
        shapes = np.asarray(self.cache.region_shapes(self.record.id))
        regions = np.flatnonzero(self._image_of_region == self.image)
        return [views.region_part(shapes, self.size, self.record.region_labels, regions)]


def _cosines(x: Float[Tensor, "place *shape"]) -> LayerCosines:
    unit = F.normalize(x.flatten(1), dim=1)
    rows, columns = torch.tril_indices(len(x), len(x))
    cosines = (unit @ unit.T)[rows, columns]
    least = min(float(cosines.min()), 1 - 1e-6)
    steps = ((cosines - least) / (1 - least) * 255).round().clamp(0, 255).to(torch.uint8)
    return LayerCosines(least=least, steps=views.as_base64(steps.numpy().tobytes()))
