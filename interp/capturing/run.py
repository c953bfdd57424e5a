"""`capture`: from examples to a cache, computing only what the folder does not hold yet."""

import logging
import os
import shutil
import tempfile
import warnings
import weakref
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from caches import CacheError, Transaction, read_manifest
from interp.cache.reading import Cache, open_cache
from interp.capturing.filling import annotating, fill_here, sharing_order
from interp.capturing.jobs import Spec, make_spec
from interp.capturing.survey import Survey, changes, survey
from interp.edits import Edits, Tokens, check_ids
from interp.encoding.prompts import Encoder
from interp.errors import InputError
from interp.inputs import Inputs, read_examples
from interp.models.hardware import dtype_name
from interp.models.model import Model

log = logging.getLogger("interp")
_LIBRARIES = ("torch", "transformers", "nnsight", "pillow")


def capture(
    model: Model,
    examples: Inputs,
    *,
    tokens: Tokens | None = None,
    layers: Any = None,
    site: str | Sequence[str] = "residual",
    pool: str | None = None,
    edits: Edits = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    workers: int | None = None,
    ray_address: str | None = None,
    shard: tuple[int, int] | None = None,
    progress: bool = True,
) -> Cache:
    """Cache activations in `out`, or in a folder that lasts as long as the returned cache.

    `tokens` is "image", "last", "all", "response", a span's name or a list of positions; by
    default "image" if every example has one, and else "last". `layers=None` is every layer.
    `pool` stores the tokens' "mean", one row for each of the "regions", or one for each of a
    span's "parts".

    Calling again resumes, and computes only what was added. Anything that would replace stored
    results is refused unless `overwrite` is set, which still keeps whatever is unchanged.

    `workers` spreads the run over Ray. `shard=(i, n)` computes part i of n, counted from 0, and
    raises `PartDone` if other parts are still missing.
    """
    if not isinstance(model, Model):
        raise InputError("capture takes the result of interp.load_model(...) as its model.")
    if shard and (not 0 <= shard[0] < shard[1] or overwrite or out is None):
        raise InputError("A shard is I/N with 0 <= I < N. It needs a folder, and cannot overwrite.")
    with ExitStack() as stack:
        spool = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="interp-images-")))
        given = read_examples(examples, spool=None if ray_address else spool)
        check_ids(edits, {example.id for example in given})
        if tokens is None:
            tokens = "image" if all(example.images for example in given) else "last"
        spec = make_spec(model, tokens, layers, site, pool, edits)
        folder = Path(out) if out is not None else Path(tempfile.mkdtemp(prefix="interp-"))
        scrap = stack.enter_context(ExitStack())
        if out is None:
            scrap.callback(shutil.rmtree, folder, ignore_errors=True)
        encoder = Encoder(model if overwrite else _in_recorded_dtype(model, folder))
        found = survey(encoder, spec, given, progress=progress)
        if found.pictures and not model.vision:
            warnings.warn(
                f"The token geometry of {model.name} is unknown: its activations are cached, "
                "but they have no boxes and cannot be mapped onto regions.",
                stacklevel=2,
            )
        transaction = stack.enter_context(
            Transaction(folder, part=shard and "{}-of-{}".format(*shard))
        )
        stored = _begin(transaction, encoder.model, spec, found, overwrite=overwrite)
        keys = [key for key in _share(encoder, found, shard) if key not in stored]
        if workers or ray_address:
            from interp.capturing.distributed import fill_with_ray

            ray = workers, ray_address
            steps = fill_with_ray(transaction, encoder.model, spec, found, keys, *ray)
        else:
            if keys:
                encoder.model.loaded()  # its progress bar comes before ours
            steps = fill_here(transaction, encoder, spec, found, keys)
        notes = found.annotations(encoder, spec, stored) if not shard or shard[0] == 0 else iter(())
        bar = tqdm(desc="Capturing", total=len(keys), disable=not (progress and keys))
        with annotating(transaction, notes), closing(steps), bar:
            for n_done in steps:
                bar.update(n_done)
        if not transaction.finish(found.records, found.keys):
            if shard:
                raise PartDone(f"Part {shard[0]} is done. The last part to end finishes {folder}.")
            raise CacheError(f"Some shards did not arrive in {folder}. Run again to resume.")
        cache = open_cache(folder)
        weakref.finalize(cache.store, scrap.pop_all().close)
        return cache


class PartDone(Exception):
    """One shard of a run has ended well, and there is no cache to return until the others do."""


def _share(encoder: Encoder, found: Survey, shard: tuple[int, int] | None) -> list[str]:
    """This process's entries, in the order that keeps shared prefixes together."""
    keys = sorted(found.work, key=lambda key: sharing_order(encoder, found.work[key][0]))
    index, n_parts = shard or (0, 1)
    return keys[len(keys) * index // n_parts : len(keys) * (index + 1) // n_parts]


def _in_recorded_dtype(model: Model, folder: Path) -> Model:
    """Where "auto" now means another dtype than it did, a resumed run keeps the old one."""
    manifest = read_manifest(folder)
    recorded = manifest.settings["dtype"] if manifest else None
    differs = recorded in ("float32", "bfloat16") and recorded != dtype_name(model.dtype)
    if differs and model.recipe.dtype == "auto" and model.reloadable:
        log.info("Keeping %s, the dtype that %s was started in.", recorded, folder)
        return Model(replace(model.recipe, dtype=str(recorded)), processor=model.processor)
    return model


def _begin(
    transaction: Transaction, model: Model, spec: Spec, found: Survey, *, overwrite: bool
) -> set[str]:
    """Refuse a run that would lose something or not fit, and return what is already stored."""
    settings = model.settings() | {"tokens": spec.tokens, "pool": spec.pool, "layers": spec.layers}
    stored, folder = transaction.reusable(settings, overwrite=overwrite), transaction.folder
    if not overwrite and (loss := changes(transaction.finished_records(), found.records)):
        raise CacheError(
            f"{folder} {loss}. Choose another folder, or overwrite, which keeps what is unchanged."
        )
    missing = [n_rows for key, (_, n_rows, _) in found.work.items() if key not in stored]
    row_bytes = len(spec.taps) * spec.width(model) * model.dtype.itemsize + 40
    n_bytes = sum(missing) * row_bytes + 100_000 * len(found.pictures.keys() - stored)
    free = shutil.disk_usage(folder).free + transaction.n_stale_bytes
    if n_bytes > free:
        raise CacheError(
            f"This run needs about {_size(n_bytes)}, but {folder} has {_size(free)} free. "
            "Choose fewer layers or tokens, pool them, or use another disk."
        )
    log.info(
        "%d of %d distinct examples to compute, about %s.",
        len(missing),
        len(found.work),
        _size(n_bytes),
    )
    info = {
        "model": model.name,
        "revision": model.recipe.revision,
        "model_type": model.config.model_type,
        "random_weights": model.recipe.random_seed is not None,
        "n_layers": model.n_layers,
        "width": spec.width(model),
        "device": str(model.device),
        "versions": {name: version(name) for name in _LIBRARIES},
    }
    if not stored.issuperset(found.keys):
        transaction.begin(settings, info)
    return stored


def _size(n_bytes: int) -> str:
    return str(tqdm.format_sizeof(n_bytes, "B"))
