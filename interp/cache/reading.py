"""Reading a cache, with no model and none of the original files."""

import io
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Protocol
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from PIL import Image
from torch import Tensor

from caches import CacheError, Store, digest
from caches.manifest import row_shape
from interp.arguments import (
    CACHE_OR_FOLDER,
    COUNT,
    FUNCTION,
    ID,
    INDEX,
    NOTHING,
    POSITIVE,
    TABLE,
    TEXT,
    checked,
    list_of,
    of_class,
)
from interp.cache.added_labels import AddedLabels, read_added, store_added
from interp.cache.batches import Rows, shuffled_batches
from interp.cache.groups import joined_groups
from interp.cache.new_labels import new_labels
from interp.cache.patterns import StoredPatterns
from interp.cache.records import Record, parse_record
from interp.cache.stored_rows import BOX, StoredRows, chunk_cuts
from interp.cache.transformer_lens import activation_cache
from interp.errors import InputError, listed
from interp.geometry import Boxes, Masks
from interp.layers import PATTERN, Layer, StackName, Tap, choose_layers, depth, describe
from interp.rows.attended import Onto
from interp.rows.identity import RowIds
from interp.rows.pooling import Pooling
from interp.rows.regions import unpacked_masks
from interp.rows.spec import RowSpec
from interp.text import Label, spellings_of

if TYPE_CHECKING:
    from transformer_lens import ActivationCache

_BATCHES_IN_MEMORY = 16
_LABELS = TABLE | of_class("Series", "a Series") | of_class("Scores", "what interp.score returns")


class _HasTable(Protocol):
    @property
    def table(self) -> pd.DataFrame: ...


@dataclass(frozen=True)
class _Records:
    """Those of a whole store."""

    as_captured: dict[str, Record]
    added: AddedLabels
    labelled: list[Record]


_RECORDS: WeakKeyDictionary[Store, _Records] = WeakKeyDictionary()
"""Parsed once for all the caches on one store."""


def _records(store: Store) -> _Records:
    if store not in _RECORDS:
        records = [parse_record(line, store.manifest) for line in store.records()]
        added = read_added(store.folder, records, digest(store.manifest.identity))
        _RECORDS[store] = _Records({r.id: r for r in records}, added, [*map(added.on, records)])
    return _RECORDS[store]


@checked(folder=CACHE_OR_FOLDER)
def open_cache(folder: "str | os.PathLike[str] | Cache") -> "Cache":
    """The finished cache in a folder. It needs no model, and no write access."""
    return folder if isinstance(folder, Cache) else Cache(Store(Path(folder)))


class Cache:
    """A finished cache, or some of its examples. Activations come back in float32.

    Where a method takes `pool`, None gives the stored rows, "regions" a row for each region, and
    "mean", "last" or "concat" one row for each example. A mean leaves out position 0, unless that
    is all there is or was chosen by its number; "mean-with-first" keeps it.
    """

    def __init__(
        self,
        store: Store,
        records: list[Record] | None = None,
        site: str | None = None,
        layers: Mapping[str, list[Layer]] | None = None,
    ) -> None:
        """`records` and `layers`, by site, narrow it to a part of the store."""
        self.store = store
        self.folder = store.folder
        self.info = store.manifest.info
        self.settings = store.manifest.settings.copy()
        self.settings["layers"] = dict(layers or self.settings["layers"])
        self.sites = list(self.settings["layers"])
        self.site = site or self.sites[0]
        if self.site not in self.sites:
            raise InputError(f"{self.folder} has no site {site!r}. It has {listed(self.sites)}.")
        self.layers: list[Layer] = self.settings["layers"][self.site]
        self._records = records

    def __len__(self) -> int:
        return self.store.manifest.n_examples if self._records is None else len(self._records)

    def __repr__(self) -> str:
        layers = self.settings["layers"]
        held = "; ".join(f"{site} layers {describe(layers[site])}" for site in self.sites)
        return (
            f"Cache({self.folder}: {len(self):,} examples from {self.model_name}, "
            f"{self.settings['tokens']} tokens, {held})"
        )

    @property
    def model_name(self) -> str:
        name = self.info["model"]
        return f"{name} with random weights" if self.info["random_weights"] else name

    @property
    def row_shape(self) -> tuple[int, ...]:
        """The shape of one row at this site: (d_model,) for the residual stream."""
        shapes = {self.shape_at(layer) for layer in self.layers}
        if len(shapes) > 1:
            raise InputError(f"The rows of {self.site!r} differ by layer. Use shape_at(layer).")
        return shapes.pop()

    @checked()
    def shape_at(self, layer: Layer) -> tuple[int, ...]:
        """The same at one layer. It can differ, as Qwen3.5's two kinds of heads do."""
        return row_shape(self.store.manifest.sites[self.site], self._tap(layer).layer)

    @cached_property
    def width(self) -> int:
        """The number of values in one row, at the widest layer."""
        return max(prod(self.shape_at(layer)) for layer in self.layers)

    @property
    def stack(self) -> StackName:
        return self.store.manifest.sites[self.site]["stack"]

    def depth_of(self, layer: Layer) -> int:
        """Its number in a table. A tower's depth is not stored, so its deepest layer stands in."""
        if self.stack == "decoder":
            return depth(layer, self.info["n_layers"])
        stored = self.store.manifest.settings["layers"][self.site]
        return depth(layer, max((k for k in stored if k != "final"), default=0))

    @checked()
    def row_spec(self, layer: Layer) -> RowSpec:
        """How the rows of one layer were made."""
        return RowSpec.from_json({**self.settings, **self._tap(layer)._asdict()})

    @cached_property
    def fingerprint(self) -> str:
        """A hash of its examples, their labels and their rows. Additions leave it as it is."""
        records = _records(self.store)
        examples = [
            (
                r.id,
                r.group,
                r.labels,
                r.region_labels,
                r.token_labels,
                r.regions,
                *r.keys(self.stack),
            )
            for r in (records.as_captured[record.id] for record in self.examples)
        ]
        changes = [records.added.n_changes] if records.added.n_changes else []
        return digest(self.store.manifest.identity, examples, *changes)

    @cached_property
    def examples(self) -> list[Record]:
        """The stored records, in input order."""
        if self._records is not None:
            return self._records
        return list(_records(self.store).labelled)

    @checked(labels=_LABELS, prefix=TEXT)
    def add_labels(
        self, labels: pd.DataFrame | pd.Series | _HasTable, *, prefix: str = ""
    ) -> "Cache":
        """Store more labels in the cache's folder, and return the cache.

        `labels` is a table with the column `id`, a named Series by id, or scores. Those of answers
        give `prediction`, `prediction_logprob`, `confidence`, `correct` and `right_logprob`. Those
        of tokens label each stored token, and give examples `mean_logprob` and the like. Each name
        gets `prefix` in front. The labels last until their example changes.
        """
        as_captured = _records(self.store).as_captured
        records = {record.id: as_captured[record.id] for record in self.examples}
        table = labels if isinstance(labels, pd.DataFrame | pd.Series) else labels.table
        has_token_rows = self.stack == "decoder" and self.settings["pool"] in (None, "last")
        new = new_labels(table, records, self.table if has_token_rows else None, prefix)
        if Store(self.folder).manifest != self.store.manifest:
            raise CacheError(f"{self.folder} has changed since it was opened. Open it again.")
        store_added(self.folder, as_captured, digest(self.store.manifest.identity), new)
        del _RECORDS[self.store]
        labelled = {record.id: record for record in _records(self.store).labelled}
        self._records = [labelled[id] for id in records]
        for name in ("examples", "fingerprint", "_by_id", "_rows"):
            vars(self).pop(name, None)
        return self

    @checked()
    def example(self, id: str) -> Record:
        """One example's stored record, with its `id`, `group`, `labels`, `messages` and `reply`."""
        if str(id) not in self._by_id:
            raise InputError(f"There is no example {id!r}. The cache has {listed(self._by_id, 5)}.")
        return self._by_id[str(id)]

    @checked(which=TEXT.called("an id") | list_of(ID, "a list of ids") | FUNCTION)
    def select(self, which: Iterable[str] | Callable[[Record], bool]) -> "Cache":
        """The examples whose ids are in `which`, once each, or for which that function is true."""
        if callable(which):
            return self.with_records(filter(which, self.examples))
        ids = [which] if isinstance(which, str) else dict.fromkeys(map(str, which))
        return self.with_records(map(self.example, ids))

    @checked()
    def by(self, label: str) -> dict[Label, "Cache"]:
        """A cache for each value of a label of examples, by that value."""
        parts: dict[Label, list[Record]] = {}
        for record in self.examples:
            names = spellings_of(label, record.labels)
            if names and (value := record.labels[names[-1]]) is not None:
                key = value if isinstance(value, Label) else str(value)
                parts.setdefault(key, []).append(record)
        if not parts:
            known = sorted({name for record in self.examples for name in record.labels})
            raise InputError(f"No example has the label {label!r}. They have {listed(known)}.")
        return {value: self.with_records(records) for value, records in parts.items()}

    @checked(site=TEXT | NOTHING)
    def at(self, site: str | None) -> "Cache":
        """The same examples at another of the cache's sites."""
        if site in (None, self.site):
            return self
        return Cache(self.store, self.examples, site, self.settings["layers"])

    @checked(shares=list_of(POSITIVE, "numbers above 0, as in split(0.8, 0.2)"))
    def split(self, *shares: float, seed: int = 0) -> list["Cache"]:
        """Parts with these `shares` of the groups, and at least one each. No group is divided.

        Groups that have an example with the same rows in common count as one.
        """
        joined = self.joined_groups
        groups = sorted(set(joined.values()))
        if not shares or min(shares) <= 0 or len(groups) < len(shares):
            raise InputError(
                f"Cannot split {len(groups)} groups into the shares {shares}. Each part needs a "
                "positive share and a group of its own."
            )
        # Sainte-Laguë: each further group goes to the part that is furthest below its share.
        counts = np.ones(len(shares), int)
        for _ in range(len(groups) - len(shares)):
            counts[np.argmin((counts + 0.5) / shares)] += 1
        parts = np.repeat(range(len(shares)), counts)
        order = np.random.default_rng(seed).permutation(len(groups))
        part_of = dict(zip(groups, parts[order], strict=True))
        return [
            self.with_records(
                record for record in self.examples if part_of[joined[record.group]] == part
            )
            for part in range(len(shares))
        ]

    @cached_property
    def joined_groups(self) -> dict[str, str]:
        """For each group, the one that stands for all that copies of an example link it with."""
        if not self.examples:
            return {}
        ids = self.row_ids(pool="concat", by_entry=not self.has_row_ids)
        return joined_groups([record.group for record in self.examples], ids)

    @property
    def has_row_ids(self) -> bool:
        return self._rows.has_row_ids

    def row_ids(self, *, pool: str | None = None, by_entry: bool = False) -> RowIds:
        """A number for each row of `vectors`, which is the same wherever the activations are.

        Format 1 can give them only `by_entry`, equal for examples whose rows are all equal.
        """
        return self._rows.row_ids(pool, by_entry=by_entry)

    def at_first_token(self, *, pool: str | None = None) -> Bool[np.ndarray, " row"]:
        """Which rows of `vectors` hold position 0, with its huge norm, unasked."""
        return self._rows.at_first_token(pool)

    def chunks(self, n_rows: int) -> list["Cache"]:
        """Consecutive parts of about `n_rows` stored rows each."""
        return [self.with_records(self.examples[cut]) for cut in chunk_cuts(self.n_rows, n_rows)]

    @checked()
    def read(
        self, id: str, layer: Layer, *, site: str | None = None
    ) -> Float[Tensor, "token *shape"]:
        """One example's rows in sequence order, as [token, *row_shape]."""
        return self.select([id]).at(site).vectors(layer)

    @checked()
    def regions(
        self, id: str, layer: Layer, *, site: str | None = None
    ) -> Float[Tensor, "region *shape"]:
        """One example's regions, each the area-weighted mean of its tokens."""
        if not self.example(id).regions:
            raise InputError(f"Example {id!r} has no regions.")
        return self.select([id]).at(site).vectors(layer, pool="regions")

    @checked()
    def attention(
        self, id: str, layer: Layer, *, onto: Onto | None = None
    ) -> Float[Tensor, "token head key"]:
        """[token, head, key] for the keys of `keys(id)`, or summed `onto` "regions" or "spans"."""
        pattern = self.patterns(id).read(self.at(PATTERN)._tap(layer).layer, onto)
        return pattern[..., :-1] if onto else pattern

    @checked()
    def keys(self, id: str) -> pd.DataFrame:
        """The tokens that an example's attention patterns are over.

        Columns:
            position, token_id, token_text: Of a token.
            image, thumbnail: Which image it is part of, and whether of that image's thumbnail.
            x0, y0, x1, y1: Its box, in the image's pixels.
        """
        tokens = self.patterns(id).attended.tokens
        table = pd.DataFrame({name: x for name, x in vars(tokens).items() if name != "box"})
        table.insert(2, "token_text", table["token_id"].map(self.store.vocabulary))
        return table.assign(**dict(zip(BOX, tokens.box.T, strict=True)))

    def patterns(self, id: str) -> StoredPatterns:
        return StoredPatterns(self.store, self.at(PATTERN).example(id))

    @checked()
    def token_boxes(self, id: str) -> Boxes:
        """The boxes of the visual tokens among the example's rows."""
        images = self.example(id).images
        if images and not images[0]["tiles"]:
            raise InputError(f"The token geometry of {self.info['model']} is unknown.")
        if self.settings["pool"]:
            raise InputError("This cache was pooled before storage, so its rows are not tokens.")
        boxes = self.select([id])._rows.entries.read("box")
        return boxes[boxes.isfinite().all(1)]

    @checked()
    def region_boxes(self, id: str) -> Boxes:
        """For a mask, the smallest box around it."""
        key = self.example(id).regions
        return self.store.entries([key] if key else []).read("box").reshape(-1, 4)

    @checked()
    def region_shapes(self, id: str) -> Boxes | Masks:
        """For drawing: the boxes, or if the regions are masks, those at the size of the preview."""
        record = self.example(id)
        entry = self.store.entries([record.regions] if record.regions else [])
        if not record.regions or not entry.have("mask"):
            return self.region_boxes(id)
        image = int(entry.read("image")[0])  # masks are all of one size
        size = self.image(id, image).size
        scale = size[0] / record.images[image]["size"][0]
        return unpacked_masks(entry.read("mask"), self.region_boxes(id) * scale, size)

    @checked(index=INDEX)
    def image(self, id: str, index: int = 0) -> Image.Image:
        """The stored preview of an example's image number `index`.

        `example(id).images[index]["size"]` is the real size.
        """
        return Image.open(io.BytesIO(self.jpeg(id, index)), formats=["JPEG"])

    def jpeg(self, id: str, index: int = 0) -> bytes:
        """The same preview as a file's content."""
        images = self.example(id).images
        if not 0 <= index < len(images):
            raise InputError(f"Example {id!r} has {len(images)} images.")
        return self.store.entries([images[index]["key"]]).read("jpeg").numpy().tobytes()

    @checked()
    def read_layer(self, layer: Layer, *, pool: str | None = None) -> Rows:
        """A whole layer's vectors, and a table of what each row is."""
        return Rows(self.vectors(layer, pool=pool), self.table(pool=pool))

    @checked()
    def vectors(self, layer: Layer, *, pool: str | None = None) -> Float[Tensor, "row *shape"]:
        """A whole layer, as [row, *row_shape]."""
        if self.site == PATTERN:
            raise InputError(
                "Patterns differ in length. Read each with cache.attention(id, layer)."
            )
        return self._rows.vectors(self._tap(layer), pool)

    @checked()
    def table(self, *, pool: str | None = None) -> pd.DataFrame:
        """One line for each row of `vectors`, with a column for each label too.

        Columns:
            id, group: Of its example.
            region: The number of a region.
            position, token_id, token_text: Of a token.
            image, thumbnail: Which image it is part of, and whether of that image's thumbnail.
            x0, y0, x1, y1: Its box, in the image's pixels.
        """
        return self._rows.table(pool)

    @checked(batch_size=COUNT)
    def batches(
        self, layer: Layer, batch_size: int = 4096, *, pool: str | None = None, seed: int = 0
    ) -> Iterator[Rows]:
        """Every row once, shuffled across shards, as pairs of `batch_size` vectors and their table.

        About 16 batches are in memory at a time.
        """
        if batch_size < 1:
            raise InputError(f"A batch needs at least one row, not {batch_size}.")
        rng = np.random.default_rng(seed)
        usable = [record.id for record in self.examples if record.regions or pool != "regions"]
        shuffled = self.select(rng.permutation(usable).tolist())
        chunks = shuffled.chunks(_BATCHES_IN_MEMORY * max(batch_size, *self.n_rows))
        return shuffled_batches((c.read_layer(layer, pool=pool) for c in chunks), batch_size, rng)

    @property
    def n_rows(self) -> list[int]:
        """The number of stored rows of each example."""
        return self._rows.lengths

    @property
    def has_region_vectors(self) -> bool:
        return self.site != PATTERN and self._rows.has_region_vectors

    def pooling(self, pool: str | None) -> Pooling | None:
        """Which stored rows make each row of `vectors`. None if they are the same."""
        return self._rows.pooling(pool)

    @property
    def region_pooling(self) -> Pooling:
        """The area weights that turn a layer's stored rows into its regions' vectors."""
        return self._rows.region_pooling

    def to_transformer_lens(self) -> "ActivationCache":
        """An `ActivationCache` of [example, row, d_model] tensors. Needs the `lens` extra."""
        if len(set(self.n_rows)) > 1 or self.stack != "decoder":
            raise InputError(
                "An ActivationCache holds a decoder's layers, with equally many rows for each "
                "example. Use cache.select([id]).to_transformer_lens() for one at a time."
            )
        sites = [
            part
            for part in map(self.at, self.sites)
            if part.stack == "decoder" and part.site != PATTERN
        ]
        activations = {
            Tap(part.site, layer): part.vectors(layer).unflatten(0, (len(self), -1))
            for part in sites
            for layer in part.layers
        }
        return activation_cache(activations, self.info["n_layers"])

    def verify(self) -> None:
        """Check every stored byte against its hash. Reads check only what they touch."""
        self.store.verify()

    def with_records(self, records: Iterable[Record]) -> "Cache":
        return Cache(self.store, list(records), self.site, self.settings["layers"])

    def _tap(self, layer: Layer) -> Tap:
        (chosen,) = choose_layers([layer], self.layers)
        return Tap(self.site, chosen)

    @cached_property
    def _by_id(self) -> dict[str, Record]:
        return {record.id: record for record in self.examples}

    @cached_property
    def _rows(self) -> StoredRows:
        return StoredRows(self.store, self.examples, self.stack)
