"""Working through a data set a window at a time, with shared prefixes kept together."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np
from tqdm.auto import tqdm

from caches import digest
from interp.inference.saved_windows import Arrays, read_windows, write_window
from interp.models.model import Model
from interp.tracing.plan import n_common
from interp.tracing.requests import Request, token_keys

log = logging.getLogger("interp")
_Item = TypeVar("_Item")
_CPU_TOKENS = 2**13
_GPU_TOKENS = 2**17
_MAX_PREFIX_SHARE = 1 / 32
"""A window runs its first prefix again, so it goes on until that is at most this much of it."""
_WINDOW_BYTES = 2**29


@dataclass(frozen=True)
class Work:
    """What one example asks of the model."""

    request: Request
    """Its prompt, with its edits."""
    n_rows: int
    """How many rows of the model's width are held for it at once."""
    details: object = None
    """Whatever else its result depends on, as JSON."""


def windows(model: Model, work: Sequence[Work]) -> Iterator[list[int]]:
    """The numbers of examples that run together."""
    keys = [token_keys(model.architecture, item.request) for item in work]
    min_tokens = _CPU_TOKENS if model.device.type == "cpu" else _GPU_TOKENS
    max_rows = _WINDOW_BYTES // (4 * model.d_model)
    window: list[int] = []
    n_tokens = 0
    n_rows = 0
    for index in sorted(range(len(work)), key=lambda index: keys[index].tobytes()):
        n_shared = n_common(keys[window[-1]], keys[index]) if window else 0
        is_long = n_tokens >= max(min_tokens, n_shared / _MAX_PREFIX_SHARE)
        if window and (is_long or n_rows + work[index].n_rows > max_rows):
            yield window
            window = []
            n_tokens = 0
            n_rows = 0
        window.append(index)
        n_tokens += len(keys[index]) - n_shared
        n_rows += work[index].n_rows
    if window:
        yield window


def in_windows(
    model: Model,
    items: Sequence[_Item],
    describe: Callable[[_Item], Work],
    compute: Callable[[Sequence[_Item]], Sequence[Arrays]],
    *,
    title: str,
    progress: bool,
    folder: Path | None = None,
) -> list[Arrays]:
    """Each item's result, in order. With a `folder`, what it holds is not computed again."""
    work = [describe(item) for item in items]
    results: dict[int, Arrays] = {}
    if folder:
        settings = digest(model.settings())
        keys = [_identity(model, settings, item) for item in work]
        saved = read_windows(folder, set(keys))
        results = {index: saved[key] for index, key in enumerate(keys) if key in saved}
    if results:
        log.info("%d of %d examples are in %s already.", len(results), len(items), folder)
    lacking = [index for index in range(len(items)) if index not in results]
    with tqdm(
        desc=title, total=len(items), initial=len(results), disable=not progress, delay=1
    ) as bar:
        for window in windows(model, [work[index] for index in lacking]):
            indices = [lacking[place] for place in window]
            results.update(zip(indices, compute([items[i] for i in indices]), strict=True))
            if folder:
                write_window(folder, {keys[index]: results[index] for index in indices})
            bar.update(len(window))
    return [results[index] for index in range(len(items))]


def _identity(model: Model, settings: str, work: Work) -> str:
    request = work.request
    keys = token_keys(model.architecture, request)
    return digest(settings, keys, request.prompt.ids, np.asarray(request.positions), work.details)
