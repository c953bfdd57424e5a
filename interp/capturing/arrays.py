"""`cache_from_arrays`: a cache of activations that were computed somewhere else."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from numpy.typing import ArrayLike
from torch import Tensor

from caches import (
    Block,
    CacheError,
    Manifest,
    ShardWriter,
    Store,
    Transaction,
    digest,
    read_manifest,
)
from caches.manifest import Identity, Info, Run, Settings, SiteInfo
from interp.arguments import DICT, TEXT, checked, one_of
from interp.cache.reading import Cache
from interp.cache.records import ImageRecord, Record
from interp.capturing.groups import group_of, pixels_hash, stored_messages
from interp.capturing.survey import preview_block, region_tensors
from interp.defaults import VERSION
from interp.encoding.pictures import Pictures
from interp.encoding.prompts import Prompt
from interp.encoding.regions import regions_of
from interp.errors import InputError, about
from interp.examples import Example
from interp.inputs import Inputs, read_examples
from interp.layers import Layer, Tap, by_depth
from interp.rows.identity import numbered_ids
from interp.rows.info import ROW_ID, RowInfo, as_tensors

Rows = Literal["examples", "tokens", "regions"]
_Values = Float[Tensor, "row width"]
_SELECTIONS: dict[str, tuple[str, str | None]] = {
    "examples": ("last", None),
    "tokens": ("all", None),
    "regions": ("image", "regions"),
}
"""The `tokens` and `pool` of a capture that gives rows of that kind."""
_EXAMPLES_A_BLOCK = 256


@dataclass(frozen=True)
class _Entry:
    prompt: Prompt
    values: dict[Layer, _Values]
    info: RowInfo
    key: str


@checked(arrays=DICT, rows=one_of(*_SELECTIONS), model_name=TEXT)
def cache_from_arrays(
    arrays: Mapping[Layer, ArrayLike | Sequence[ArrayLike]],
    examples: Inputs,
    *,
    rows: Rows = "examples",
    model_name: str = "arrays",
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
) -> Cache:
    """A cache for every analysis, from a dict of `arrays` by layer, in the order of `examples`.

    Each layer has [example, width]. With `rows` of "tokens" or "regions" it has a [row, width] for
    each example: its tokens from position 0 on, or its regions. The examples bring the labels,
    groups, text and images. Caches count as those of one model if their `model_name` is the same.
    """
    given = read_examples(examples)
    layers = _layers(arrays)
    items = {layer: _by_example(arrays[layer], layer, len(given)) for layer in layers}
    pictures = Pictures()
    entries: list[_Entry] = []
    for number, example in enumerate(given):
        with about(example.title):
            values = {k: _as_rows(items[k][number], k, rows) for k in layers}
            entries.append(_entry(example, values, rows, pictures, like=entries[:1]))

    folder = Path(tempfile.mkdtemp(prefix="interp-") if out is None else out)
    if read_manifest(folder) and not overwrite:
        raise CacheError(f"{folder} holds a cache already. Choose another folder, or overwrite.")
    _write(folder, entries, rows, model_name, overwrite=overwrite)
    cache = Cache(Store(folder))
    if out is None:
        weakref.finalize(cache.store, shutil.rmtree, folder, ignore_errors=True)
    return cache


def _layers(arrays: Mapping[Layer, object]) -> list[Layer]:
    others = [
        k for k in arrays if k != "final" and not (isinstance(k, int | np.integer) and k >= 0)
    ]
    if others or not arrays:
        raise InputError(f"arrays takes layers as its keys, such as 0 or 'final', not {others}.")
    return by_depth(k if k == "final" else int(k) for k in arrays)


def _by_example(given: Any, layer: Layer, n_examples: int) -> Any:
    """Indexed by position, which pandas is not."""
    items = given.to_numpy() if isinstance(given, pd.DataFrame | pd.Series) else given
    is_dense = not getattr(items, "is_sparse", False)
    if not (is_dense and isinstance(items, np.ndarray | Tensor | list | tuple)):
        raise InputError(
            f"Layer {layer} takes a dense array or a list, not a {type(given).__name__}."
        )
    if (n_items := len(items) if getattr(items, "ndim", 1) else 0) != n_examples:
        raise InputError(f"Layer {layer} has {n_items:,} items for {n_examples:,} examples.")
    return items


def _as_rows(given: ArrayLike, layer: Layer, rows: Rows) -> _Values:
    try:
        tensor = given if isinstance(given, Tensor) else torch.tensor(np.asarray(given))
    except (TypeError, ValueError):
        raise InputError(f"At layer {layer} it has no array of numbers.") from None
    if tensor.is_complex():
        raise InputError(f"At layer {layer} its values are complex.")
    if tensor.ndim != (1 if rows == "examples" else 2) or not tensor.numel():
        raise InputError(
            f"At layer {layer} it has the shape {list(tensor.shape)}. rows='examples' takes "
            "[width] for each example, and 'tokens' and 'regions' take [row, width]."
        )
    values = torch.atleast_2d(tensor.detach()).to("cpu", torch.float32)
    if not values.isfinite().all():
        raise InputError(f"At layer {layer} its values are not all finite.")
    return values


def _entry(
    example: Example,
    values: dict[Layer, _Values],
    rows: Rows,
    pictures: Pictures,
    like: Sequence[_Entry],
) -> _Entry:
    """Its widths have to be `like` those of the first."""
    if example.token_labels:
        raise InputError("Its token_labels need a tokenizer to be placed. Leave them out.")
    prompt = Prompt(example, "", np.empty(0, np.int64), [*map(pictures.get, example.images)])
    info = RowInfo.blank(len(next(iter(values.values()))))
    if rows == "tokens":
        info = replace(info, position=np.arange(len(info)))
    if rows == "regions":
        info = regions_of(prompt).info
    for layer, of_layer in values.items():
        width = (like[0].values[layer] if like else of_layer).shape[1]
        if of_layer.shape != (len(info), width):
            raise InputError(
                f"At layer {layer} it has the shape {list(of_layer.shape)}, and not "
                f"{[len(info), width]} as its {rows} and the other arrays have it."
            )
    return _Entry(prompt, values, info, digest(list(values), *values.values(), info.box))


def _blocks(entries: Sequence[_Entry]) -> Iterator[Block]:
    distinct = list({entry.key: entry for entry in entries}.values())
    for start in range(0, len(distinct), _EXAMPLES_A_BLOCK):
        part = distinct[start : start + _EXAMPLES_A_BLOCK]
        tensors = as_tensors([entry.info for entry in part])
        ids = [numbered_ids(entry.key, len(entry.info)) for entry in part]
        tensors[ROW_ID] = torch.from_numpy(np.concatenate(ids))
        for layer in part[0].values:
            tensors[str(Tap("residual", layer))] = torch.cat([e.values[layer] for e in part])
        yield Block("rows", [e.key for e in part], [len(e.info) for e in part], tensors)


def _record(entry: _Entry, rows: Rows, annotations: dict[str, Block]) -> Record:
    """Adds the example's previews and regions to the annotations."""
    prompt = entry.prompt
    example = prompt.example
    for picture in prompt.pictures:
        if picture.digest not in annotations:
            annotations[picture.digest] = preview_block(picture)
    regions = None
    if rows == "regions":
        tensors = region_tensors(prompt)
        regions = digest("regions", *tensors.values())
        annotations[regions] = Block("regions", [regions], [len(entry.info)], tensors)
    messages = stored_messages(prompt)
    return Record(
        id=example.id,
        group=group_of(prompt, messages),
        labels=example.labels,
        region_labels=example.region_labels if regions else {},
        messages=messages,
        reply=None,
        content=" ".join(part[:8] for part in (digest(messages), pixels_hash(prompt), digest())),
        images=[ImageRecord(key=p.digest, size=p.size, tiles=[]) for p in prompt.pictures],
        regions=regions,
        rows=entry.key,
    )


def _write(
    folder: Path, entries: Sequence[_Entry], rows: Rows, model_name: str, *, overwrite: bool
) -> None:
    tokens, pool = _SELECTIONS[rows]
    weights = digest("arrays", model_name)
    identity = Identity(
        weights=weights, dtype="float32", preprocessing={}, tokens=tokens, pool=pool
    )
    annotations: dict[str, Block] = {}
    records = b"".join(_record(entry, rows, annotations).to_line() for entry in entries)
    widths = {layer: values.shape[1] for layer, values in entries[0].values.items()}
    width = next(iter(widths.values()))
    site = SiteInfo(stack="decoder", row_shape=[width])
    if others := {str(layer): [other] for layer, other in widths.items() if other != width}:
        site["other_shapes"] = others
    info = Info(
        model=model_name,
        revision=None,
        model_type="arrays",
        random_weights=False,
        n_layers=max((layer for layer in widths if layer != "final"), default=0),
        width=width,
        device="cpu",
        versions={"interp": VERSION},
        runs=[Run(command=f"interp.cache_from_arrays(<{len(entries)} examples>)", interp=VERSION)],
    )
    with Transaction(folder, identity, overwrite=overwrite, part=None) as transaction:
        needs: dict[str, frozenset[str]] = {}
        for of_rows, blocks in ((identity, _blocks(entries)), (None, annotations.values())):
            with ShardWriter(folder, transaction.scratch, of_rows) as writer:
                for block in blocks:
                    writer.add(block)
                    needs |= dict.fromkeys(block.keys, frozenset(block.tensors))

        def manifest(shards: dict[str, int]) -> Manifest:
            return Manifest(
                settings=Settings(**identity, layers={"residual": list(widths)}),
                sites={"residual": site},
                info=info,
                examples=transaction.write_side_file("examples", ".jsonl", records),
                vocabulary=transaction.write_side_file("vocabulary", ".json", b"{}"),
                n_examples=len(entries),
                shards=shards,
            )

        transaction.finish(needs, manifest)
