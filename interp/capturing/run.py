"""`capture`: from examples to a cache, computing only what the folder does not hold yet."""

import logging
import os
import shutil
import sys
import tempfile
import warnings
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from tqdm.auto import tqdm

from caches import CacheError, Store, Transaction, read_manifest
from caches.manifest import Identity
from caches.transaction import recorded_identities
from interp.arguments import COUNT, INDEX, NAMES, TEXT, checked, list_of
from interp.cache.reading import Cache
from interp.capturing.contents import Contents, Task
from interp.capturing.distributed import fill_with_ray
from interp.capturing.filling import Destination, Progress, fill_here
from interp.capturing.jobs import Selection, layers_by_site, make_selection
from interp.capturing.previous import Previous, previous_cache
from interp.capturing.summary import MANY_IMAGE_TOKENS, summary
from interp.capturing.survey import Survey, survey_examples
from interp.capturing.update import Update
from interp.edits import Edits, check_ids, describe_edits
from interp.encoding.encoder import Encoder
from interp.encoding.selection import default_tokens
from interp.errors import InputError
from interp.examples import Example
from interp.inputs import Inputs, read_examples
from interp.layers import PATTERN, Layers, Tokens, by_depth
from interp.models.hardware import dtype_name
from interp.models.model import Model
from interp.rows.attended import Onto

log = logging.getLogger("interp")


class PartDone(Exception):
    """One shard of a run has ended well, and there is no cache to return until the others do."""


@checked(
    site=NAMES,
    workers=COUNT,
    ray_address=TEXT,
    shard=list_of(INDEX, "(number, count)", n=2),
    command=TEXT,
)
def capture(
    model: Model,
    examples: Inputs,
    *,
    tokens: Tokens | None = None,
    layers: Layers = None,
    site: str | Sequence[str] = "residual",
    pool: str | None = None,
    onto: Onto | None = None,
    edits: Edits = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    workers: int | None = None,
    ray_address: str | None = None,
    shard: tuple[int, int] | None = None,
    command: str | None = None,
    progress: bool = True,
) -> Cache:
    """Cache activations in `out`, or in a folder that lasts as long as the returned cache.

    `tokens` is "image", "last", "all", "response", "assistant", a span's name, positions or a
    slice; by default "image" if every example has one, and else "last", or an encoder's "class".
    `layers=None` is every layer. `pool` stores the tokens' "mean" (without position 0, unlike
    "mean-with-first"), the "last" of them, one row for each of the "regions", or one for each of a
    span's "parts". `onto` sums the site "pattern" onto "regions" or "spans" before it is stored.
    With `progress` it first prints how it has read the examples.

    Calling again resumes, and computes only the examples, layers and sites that were added. The
    folder keeps the layers that it has, and the returned cache shows those that were asked for.
    Anything that would replace stored rows is refused unless `overwrite` is set, which still keeps
    whatever is unchanged, and deletes the rest only once the new cache is complete.

    `workers` spreads the run over Ray, on this machine or at `ray_address`. `shard=(i, n)` computes
    part i of n, counted from 0, and raises `PartDone` if other parts are still missing. `command`
    is what the cache records as its origin, by default this call.
    """
    if shard and (not 0 <= shard[0] < shard[1] or overwrite or out is None):
        raise InputError("A shard is I/N with 0 <= I < N. It needs a folder, and cannot overwrite.")
    with ExitStack() as during_run, ExitStack() as while_cache_lives:
        spool = Path(during_run.enter_context(tempfile.TemporaryDirectory(prefix="interp-images-")))
        given = read_examples(examples, spool=None if ray_address else spool)
        check_ids(edits, {example.id for example in given})
        if tokens is None:
            tokens = default_tokens(model, given)
        selection = make_selection(tokens, pool, edits)
        wanted = layers_by_site(model.architecture, site, layers, selection)
        if out is None:
            out = tempfile.mkdtemp(prefix="interp-")
            while_cache_lives.callback(shutil.rmtree, out, ignore_errors=True)
        folder = Path(out)
        if not overwrite:
            model = _in_recorded_dtype(model, folder)
        encoder = Encoder(model)

        # Examples are checked before the weights are identified, which may mean a download.
        asked = Contents.of(model.architecture, wanted, onto)
        selection = asked.fitted(selection)
        survey = survey_examples(encoder, selection, asked.stacks, given, progress=progress)
        if progress:
            tqdm.write(summary(encoder, selection, survey), file=sys.stderr)
        _warn_about_images(model, survey)
        identity = Identity(**model.settings(), tokens=selection.tokens, pool=selection.pool)
        previous = previous_cache(folder, identity)
        contents = _with_kept_layers(asked, previous, survey, overwrite=overwrite)
        if (contents.stacks, contents.fitted(selection)) != (asked.stacks, selection):
            selection = contents.fitted(selection)
            survey = survey_examples(encoder, selection, contents.stacks, given, progress=progress)

        def fill(destination: Destination, tasks: Sequence[Task]) -> Progress:
            if workers or ray_address:
                return fill_with_ray(
                    destination,
                    model,
                    selection,
                    survey,
                    tasks,
                    n_workers=workers,
                    address=ray_address,
                )
            if any(task.taps for task in tasks):
                model.loaded()  # its progress bar comes before ours
            return fill_here(destination, encoder, selection, survey, tasks)

        if not overwrite and _is_up_to_date(folder, previous, contents, survey):
            log.info("%s holds all of this already.", folder)
        else:
            command = command or _call(model, given, selection, asked)
            update = Update(encoder, survey, contents, command, shard, fill, progress)
            _apply(update, folder, identity, overwrite=overwrite)
        cache = Cache(Store(folder), layers=wanted)
        weakref.finalize(cache.store, while_cache_lives.pop_all().close)
        return cache


def _in_recorded_dtype(model: Model, folder: Path) -> Model:
    """Where "auto" now means another dtype than it did, a resumed run keeps the old one."""
    manifest = read_manifest(folder)
    identities = [manifest.identity] if manifest else recorded_identities(folder)
    recorded = {identity["dtype"] for identity in identities if identity}
    if model.recipe.dtype != "auto" or dtype_name(model.dtype) in recorded:
        return model
    if (usable := recorded & {"float32", "bfloat16"}) and model.reloadable:
        dtype = usable.pop()
        log.info("Keeping %s, the dtype that %s was started in.", dtype, folder)
        return Model(replace(model.recipe, dtype=dtype), processor=model.processor)
    return model


def _warn_about_images(model: Model, survey: Survey) -> None:
    if survey.most_image_tokens > MANY_IMAGE_TOKENS:
        warnings.warn(
            f"An image takes {survey.most_image_tokens:,} tokens, which is slow, and more than "
            "some analyses accept. To limit that, load the model with max_image_tokens=1024, or "
            "pass --max-image-tokens.",
            stacklevel=4,
        )
    if survey.pictures and not model.architecture.vision:
        warnings.warn(
            f"The token geometry of {model.name} is unknown: its activations are cached, "
            "but they have no boxes and cannot be mapped onto regions.",
            stacklevel=4,
        )


def _with_kept_layers(
    asked: Contents, previous: Previous | None, survey: Survey, *, overwrite: bool
) -> Contents:
    """A cache keeps its layers, unless an overwrite keeps none of its examples."""
    if previous is None or (overwrite and not previous.shares_examples_with(survey.records)):
        return asked
    held = Contents.held_by(previous.manifest)
    if overwrite and PATTERN in asked.sites and asked.onto != held.onto:
        return asked
    return held.together_with(asked)


def _is_up_to_date(
    folder: Path, previous: Previous | None, contents: Contents, survey: Survey
) -> bool:
    """Then nothing is written, not even a lock."""
    if previous is None or contents != Contents.held_by(previous.manifest):
        return False
    try:
        Store(folder)
    except CacheError:
        return False
    return previous.has_records(survey.records)


def _apply(update: Update, folder: Path, identity: Identity, *, overwrite: bool) -> None:
    part = "{}-of-{}".format(*update.part) if update.part else None
    with Transaction(folder, identity, overwrite=overwrite, part=part) as transaction:
        if update.apply(transaction):
            return
    if update.part:
        raise PartDone(f"Part {update.part[0]} is done. The last part to end finishes {folder}.")
    raise CacheError(f"Some shards did not arrive in {folder}. Run again to resume.")


def _call(model: Model, examples: Sequence[Example], selection: Selection, asked: Contents) -> str:
    """This call, with its defaults filled in and its data only counted."""
    layers = by_depth(layer for layers in asked.layers.values() for layer in layers)
    arguments = [
        repr(model.name),
        f"<{len(examples)} examples>",
        f"tokens={selection.tokens!r}",
        f"layers={layers!r}",
        f"site={list(asked.layers)!r}",
        f"pool={selection.pool!r}",
        *([f"onto={selection.onto!r}"] if selection.onto else []),
        f"edits={describe_edits(selection.edits)}",
    ]
    return f"interp.capture({', '.join(arguments)})"
