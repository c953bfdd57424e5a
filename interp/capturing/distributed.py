"""Spreading a capture over Ray workers, each with a model, all writing to one shared folder."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import torch

from caches import CacheError
from interp.capturing.contents import Task
from interp.capturing.filling import WINDOW_TOKENS, Destination, Progress, Window, fill, windows
from interp.capturing.jobs import Selection
from interp.capturing.local_ray import start_local_ray
from interp.capturing.survey import Survey
from interp.edits import edits_for
from interp.encoding.encoder import Encoder
from interp.errors import InputError
from interp.images import ImageSource
from interp.models.hardware import dtype_name
from interp.models.loading import Recipe
from interp.models.model import Model, ModelSettings
from interp.models.sites import BUILT_IN, SITES, Site, register_site

if TYPE_CHECKING:
    from ray import ObjectRef
    from ray.actor import ActorHandle

_WINDOWS_PER_WORKER = 4
_RETRIES = 3


class _Worker:
    def __init__(
        self, recipe: Recipe, settings: ModelSettings, sites: Sequence[Site], n_threads: int
    ) -> None:
        self._recipe = recipe
        self._settings = settings
        self._model: Model | None = None
        for site in sites:
            register_site(site)
        torch.set_num_threads(n_threads)

    def fill(self, destination: Destination, selection: Selection, window: Window) -> int:
        if not destination.scratch.is_dir():
            raise CacheError(
                f"A worker cannot see {destination.folder}. Use a folder that all nodes share."
            )
        if self._model is None:
            model = Model(self._recipe)
            if model.settings() != self._settings:
                raise InputError(
                    f"A worker loaded other weights or another processor as {model.name}."
                )
            self._model = model
        return sum(fill(destination, Encoder(self._model), selection, [window], {}))


@dataclass(frozen=True)
class _Crew:
    n_workers: int
    on_gpus: bool
    n_threads: int
    """Of each worker."""


def fill_with_ray(
    destination: Destination,
    model: Model,
    selection: Selection,
    survey: Survey,
    tasks: Sequence[Task],
    *,
    n_workers: int | None,
    address: str | None,
) -> Progress:
    """Hand out runs of neighbouring examples, so that shared prefixes stay together.

    Ray restarts a worker that dies and gives it its window again. Shards commit whole, so at worst
    some rows are stored twice.
    """
    if not model.reloadable:
        raise InputError(
            "Workers load the model by name. Save this one, and load it from its folder."
        )
    if not tasks:
        return

    def submit(worker: "ActorHandle", window: Window) -> "ObjectRef":
        examples = {key: e.with_images(_absolute) for key, e in window.examples.items()}
        edits = {e.id: edits_for(selection.edits, e.id) for e in examples.values()}
        return worker.fill.remote(
            destination, replace(selection, edits=edits), replace(window, examples=examples)
        )

    with _connected_ray(address, n_workers) as ray:
        crew = _crew(ray, model, n_workers)
        workers = _start_workers(ray, model, crew)
        n_tokens = sum(survey.entries[key].n_tokens for task in tasks for key in task.keys)
        max_tokens = min(n_tokens // (_WINDOWS_PER_WORKER * crew.n_workers), WINDOW_TOKENS)
        try:
            pool = ray.util.ActorPool(workers)
            yield from pool.map_unordered(submit, list(windows(tasks, survey.entries, max_tokens)))
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None
        except ray.exceptions.RayActorError:
            raise CacheError(
                f"A worker died more than {_RETRIES} times, perhaps for lack of memory. "
                "Finished shards are kept: run again with fewer workers to resume."
            ) from None
        finally:
            for worker in workers:
                ray.kill(worker)


def _crew(ray: ModuleType, model: Model, n_workers: int | None) -> _Crew:
    resources = ray.cluster_resources()
    # Ray counts the GPU of Apple silicon too, which is not CUDA.
    is_apple = sys.platform == "darwin" and len(ray.nodes()) == 1
    n_gpus = 0 if str(model.recipe.device) == "cpu" or is_apple else int(resources.get("GPU", 0))
    n_cpus = int(resources.get("CPU", 0))
    n_workers = n_workers or n_gpus or len(ray.nodes())
    if n_workers > (n_gpus or n_cpus):
        raise InputError(f"{n_workers} workers need a GPU or a CPU each, but Ray has {resources}.")
    node_cpus = [int(cpus) for node in ray.nodes() if (cpus := node["Resources"].get("CPU"))]
    n_threads = max(1, min([n_cpus // n_workers, *node_cpus]))
    return _Crew(n_workers, on_gpus=n_gpus > 0, n_threads=n_threads)


def _start_workers(ray: ModuleType, model: Model, crew: _Crew) -> "list[ActorHandle]":
    name = str(Path(model.name).absolute()) if Path(model.name).exists() else model.name
    device = "cuda" if crew.on_gpus else "cpu"
    recipe = replace(model.recipe, name=name, dtype=dtype_name(model.dtype), device=device)
    needs = {"num_gpus": 1, "num_cpus": 0} if crew.on_gpus else {"num_cpus": crew.n_threads}
    actor = ray.remote(**needs, max_restarts=_RETRIES, max_task_retries=_RETRIES)(_Worker)
    arguments = (
        recipe,
        model.settings(),
        [SITES[n] for n in SITES.keys() - BUILT_IN],
        crew.n_threads,
    )
    return [actor.remote(*arguments) for _ in range(crew.n_workers)]


def _absolute(image: ImageSource) -> ImageSource:
    return Path(image).absolute() if isinstance(image, str | os.PathLike) else image


@contextmanager
def _connected_ray(address: str | None, n_workers: int | None) -> Iterator[ModuleType]:
    """The caller's own Ray, the cluster at `address`, or a local one that stays on loopback."""
    try:
        import ray
    except ImportError:
        raise InputError("Workers need Ray: in interp's clone, pip install '.[ray]'.") from None
    if ray.is_initialized():
        yield ray
        return
    try:
        if address:
            ray.init(address, logging_level="error", log_to_driver=False)
        else:
            start_local_ray(n_cpus=max(torch.get_num_threads(), n_workers or 1))
        yield ray
    finally:
        ray.shutdown()
