"""Reading a cache, with no model and none of the original files."""

import io
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from caches import Entries, Store
from interp.errors import InputError, listed
from interp.examples import Reply
from interp.layers import Layer, choose_layers, describe


@dataclass(frozen=True)
class Record:
    """A stored example."""

    id: str
    group: str
    labels: dict[str, Any]
    region_labels: dict[str, list[Any]] = field(repr=False)
    messages: list[dict[str, str]] = field(repr=False)
    reply: Reply | None = field(repr=False)
    rows: str = field(repr=False)
    content: str = field(repr=False)
    images: Sequence[dict[str, Any]] = field(default=(), repr=False)
    regions: Sequence[str] = field(default=(), repr=False)


def open_cache(folder: "str | os.PathLike[str] | Cache") -> "Cache":
    return folder if isinstance(folder, Cache) else Cache(Store(Path(folder)))


class Cache:
    """A finished cache, or some of its examples. Activations come back in float32.

    Where a method takes `pool`, None gives the stored rows, "regions" a row for each region, and
    "mean" or "concat" one row for each example.
    """

    def __init__(
        self, store: Store, records: list[Record] | None = None, site: str | None = None
    ) -> None:
        self.store, self.folder, self._records = store, store.folder, records
        self.settings, self.info = store.manifest.settings, store.manifest.info
        self.sites: list[str] = list(self.settings["layers"])
        self.site = site or self.sites[0]
        if self.site not in self.sites:
            raise InputError(f"{self.folder} has no site {site!r}. It has {listed(self.sites)}.")
        self.layers: list[Layer] = self.settings["layers"][self.site]

    def __len__(self) -> int:
        return self.store.manifest.n_examples if self._records is None else len(self._records)

    def __repr__(self) -> str:
        return (
            f"Cache({self.folder}: {len(self):,} examples from {self.model_name}, "
            f"{self.settings['tokens']} tokens, {self.site} layers {describe(self.layers)})"
        )

    @property
    def model_name(self) -> str:
        return str(self.info["model"] + " with random weights" * self.info["random_weights"])

    @cached_property
    def examples(self) -> list[Record]:
        """The stored records, in input order."""
        return [*map(_record, self.store.records())] if self._records is None else self._records

    @cached_property
    def _by_id(self) -> dict[str, Record]:
        return {record.id: record for record in self.examples}

    def example(self, id: str) -> Record:
        if str(id) not in self._by_id:
            raise InputError(f"There is no example {id!r}. The cache has {listed(self._by_id, 5)}.")
        return self._by_id[str(id)]

    def select(self, which: Iterable[str] | Callable[[Record], bool]) -> "Cache":
        """The examples with these ids, or those for which a function is true."""
        ids = [which] if isinstance(which, str) else which
        records = filter(ids, self.examples) if callable(ids) else map(self.example, ids)
        return Cache(self.store, list(records), self.site)

    def at(self, site: str | None) -> "Cache":
        """The same examples at another of the cache's sites."""
        return self if site in (None, self.site) else Cache(self.store, self.examples, site)

    def split(self, *shares: float, seed: int = 0) -> list["Cache"]:
        """Parts with these shares of the groups, and at least one each. No group is divided."""
        groups = sorted({record.group for record in self.examples})
        if not shares or min(shares) <= 0 or len(groups) < len(shares):
            raise InputError(
                f"Cannot split {len(groups)} groups into the shares {shares}. Each part needs a "
                "positive share and a group of its own."
            )
        counts = np.ones(len(shares), int)
        for _ in groups[len(shares) :]:
            counts[np.argmin((counts + 0.5) / shares)] += 1
        order = np.random.default_rng(seed).permutation(len(groups))
        part = dict(zip(groups, np.repeat(range(len(shares)), counts)[order], strict=True))
        own = [[r for r in self.examples if part[r.group] == n] for n in range(len(shares))]
        return [Cache(self.store, records, self.site) for records in own]

    def read(self, id: str, layer: Layer, *, site: str | None = None) -> Tensor:
        """One example's rows as [token, d_model], in sequence order."""
        return self.select([id]).at(site).vectors(layer)

    def regions(self, id: str, layer: Layer, *, site: str | None = None) -> Tensor:
        """One example's regions as [region, d_model], each the area-weighted mean of its tokens."""
        if not self.example(id).regions:
            raise InputError(f"Example {id!r} has no regions.")
        return self.select([id]).at(site).vectors(layer, pool="regions")

    def token_boxes(self, id: str) -> Tensor:
        """The boxes of the visual tokens among the example's rows, as [visual token, 4]."""
        record = self.example(id)
        boxes = self.store.read([record.rows], "box")
        if record.images and not record.images[0]["tiles"]:
            raise InputError(f"The token geometry of {self.info['model']} is unknown.")
        if self.settings["pool"]:
            raise InputError("This cache was pooled before storage, so its rows are not tokens.")
        return boxes[boxes.isfinite().all(1)]

    def region_boxes(self, id: str) -> Tensor:
        """[region, 4]. For a mask, the smallest box around it."""
        return self.store.read(self.example(id).regions[:1], "box").reshape(-1, 4)

    def image(self, id: str, index: int = 0) -> Image.Image:
        """The stored preview of an image. `example(id).images[index]["size"]` is the real size."""
        images = self.example(id).images
        if not 0 <= index < len(images):
            raise InputError(f"Example {id!r} has {len(images)} images.")
        jpeg = self.store.read([images[index]["key"]], "jpeg")
        return Image.open(io.BytesIO(jpeg.numpy().tobytes()), formats=["JPEG"])

    def read_layer(self, layer: Layer, *, pool: str | None = None) -> tuple[Tensor, pd.DataFrame]:
        """A whole layer as [row, d_model], and a table of what each row is."""
        return self.vectors(layer, pool=pool), self.table(pool=pool)

    def vectors(self, layer: Layer, *, pool: str | None = None) -> Tensor:
        name = f"{self.site}/{choose_layers([layer], self.layers)[0]}"
        rows = self._entries.read(name, torch.float32)
        if pool is None or pool == self.settings["pool"]:
            return rows
        if pool == "concat":
            if len(set(self.n_rows)) > 1:
                raise InputError("Rows are concatenated only if all examples have equally many.")
            return rows.view(len(self), -1)
        if pool == "mean":
            return torch.segment_reduce(rows, "mean", lengths=torch.tensor(self.n_rows))
        if pool != "regions":
            raise InputError(f"There is no pool {pool!r}. Use 'regions', 'mean' or 'concat'.")
        return self.pool_regions(rows)

    def pool_regions(self, rows: Tensor, order: Tensor | None = None) -> Tensor:
        """Area-weighted region vectors from a layer's rows, or from `rows[order]`."""
        row, starts, weights = self._weights
        row = row if order is None else order[row]
        return F.embedding_bag(row, rows, starts, mode="sum", per_sample_weights=weights)

    @cached_property
    def _entries(self) -> Entries:
        return self.store.select([record.rows for record in self.examples])

    @cached_property
    def n_rows(self) -> list[int]:
        return [self.store.n_rows(record.rows) for record in self.examples]

    @property
    def has_region_vectors(self) -> bool:
        # A record names the entry of its regions' boxes, and that of their weights if it has any.
        n_entries = {len(record.regions) for record in self.examples} - {0}
        return self.settings["pool"] == "regions" or n_entries == {2}

    @cached_property
    def _weights(self) -> tuple[Tensor, Tensor, Tensor]:
        if not self.has_region_vectors:
            raise InputError(
                "This cache cannot give region vectors. They need examples with regions, the "
                "tokens 'image' or 'all', and a model whose token geometry is known."
            )
        keys = [record.regions[1] for record in self.examples if record.regions]
        has = torch.tensor([bool(record.regions) for record in self.examples])
        n_rows, n_weights = torch.tensor(self.n_rows), torch.tensor([*map(self.store.n_rows, keys)])
        owner = torch.arange(len(keys)).repeat_interleave(n_weights)
        row = self.store.read(keys, "row") + (n_rows.cumsum(0) - n_rows)[has][owner]
        region = self.store.read(keys, "region") + (owner << 32)
        starts = region.diff(prepend=torch.tensor([-1])).nonzero()[:, 0]
        return row, starts, self.store.read(keys, "weight")

    def table(self, *, pool: str | None = None) -> pd.DataFrame:
        """One line for each row of `vectors`: its id, group, place and labels."""
        from interp.cache.tables import row_table

        return row_table(self, pool)

    def batches(
        self, layer: Layer, batch_size: int = 4096, *, pool: str | None = None, seed: int = 0
    ) -> Iterator[tuple[Tensor, pd.DataFrame]]:
        """Every row once, shuffled across shards, holding about 16 batches in memory at a time."""
        from interp.cache.tables import shuffled_batches

        return shuffled_batches(self, layer, batch_size, pool, seed)

    def chunks(self, n_rows: int) -> list["Cache"]:
        """Consecutive parts of about `n_rows` stored rows each."""
        part = (np.cumsum(self.n_rows) - self.n_rows) // max(n_rows, 1)
        cuts = [0, *(np.flatnonzero(np.diff(part)) + 1), len(part)]
        own = [self.examples[start:stop] for start, stop in pairwise(cuts)]
        return [Cache(self.store, records, self.site) for records in own]

    def to_transformer_lens(self) -> Any:
        """An `ActivationCache` of [example, row, d_model] tensors. Needs the `lens` extra."""
        from interp.cache.tables import activation_cache

        return activation_cache(self)

    def verify(self) -> None:
        """Check every stored byte against its hash. Reads check only what they touch."""
        self.store.verify()


def _record(fields: dict[str, Any]) -> Record:
    if reply := fields["reply"]:
        fields["reply"] = Reply(reply["text"], tuple(reply["token_ids"]), reply["finished"])
    return Record(**fields)
