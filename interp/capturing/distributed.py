"""Spreading a capture over Ray workers, each with a model, all writing to one shared folder."""

import math
import os
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from caches import CacheError, Transaction
from interp.capturing.filling import WINDOW_TOKENS, fill, windows
from interp.capturing.jobs import Spec
from interp.capturing.survey import Survey
from interp.edits import edits_for
from interp.encoding.prompts import Encoder
from interp.errors import InputError
from interp.examples import Example
from interp.models.hardware import dtype_name
from interp.models.model import Model, Recipe

_SHARES_PER_WORKER = 4
_RETRIES = 3


class _Worker:
    def __init__(self, recipe: Recipe, settings: dict[str, Any], n_threads: int) -> None:
        self._recipe, self._settings = recipe, settings
        self._model: Model | None = None
        torch.set_num_threads(n_threads)

    def fill(self, folder: Path, scratch: Path, spec: Spec, examples: Mapping[str, Example]) -> int:
        if not scratch.is_dir():
            raise CacheError(f"A worker cannot see {folder}. Use a folder that all nodes share.")
        if self._model is None:
            model = Model(self._recipe)
            if model.settings() != self._settings:
                raise InputError(
                    f"A worker loaded other weights or another processor as {model.name}."
                )
            self._model = model
        return sum(fill(folder, scratch, Encoder(self._model), spec, examples, {}))


def fill_with_ray(
    transaction: Transaction,
    model: Model,
    spec: Spec,
    found: Survey,
    keys: Sequence[str],
    n_workers: int | None,
    address: str | None,
) -> Generator[int, None, None]:
    """Hand out runs of neighbouring examples, so that shared prefixes stay together.

    Ray restarts a worker that dies and gives it its share again. Shards commit whole, so at worst
    some rows are stored twice.
    """
    if not model.reloadable:
        raise InputError(
            "Workers load the model by name. Save this one, and load it from its folder."
        )
    if not keys:
        return
    with _ray(address, n_workers) as ray:
        resources = ray.cluster_resources()
        n_gpus = 0 if str(model.recipe.device) == "cpu" else int(resources.get("GPU", 0))
        n_workers = n_workers or n_gpus or len(ray.nodes())
        if n_workers > (n_gpus or resources["CPU"]):
            raise InputError(
                f"{n_workers} workers need a GPU or a CPU each, but Ray has {resources}."
            )
        name = str(Path(model.name).absolute()) if Path(model.name).exists() else model.name
        recipe = replace(
            model.recipe,
            name=name,
            dtype=dtype_name(model.dtype),
            device="cuda" if n_gpus else "cpu",
        )
        smallest = min(node["Resources"].get("CPU") or math.inf for node in ray.nodes())
        n_cpus = max(1, int(min(resources["CPU"] // n_workers, smallest)))
        needs = {"num_gpus": 1, "num_cpus": 0} if n_gpus else {"num_cpus": n_cpus}
        actor = ray.remote(**needs, max_restarts=_RETRIES, max_task_retries=_RETRIES)(_Worker)
        workers = [actor.remote(recipe, model.settings(), n_cpus) for _ in range(n_workers)]
        n_tokens = sum(found.work[key][2] for key in keys) // (_SHARES_PER_WORKER * n_workers)
        places = transaction.folder.absolute(), transaction.scratch.absolute()

        def submit(worker: Any, share: list[str]) -> Any:
            examples = {key: found.work[key][0].with_images(_absolute) for key in share}
            edits = {e.id: edits_for(spec.edits, e.id) for e in examples.values()}
            return worker.fill.remote(*places, replace(spec, edits=edits), examples)

        try:
            shares = list(windows(found, keys, min(n_tokens, WINDOW_TOKENS)))
            yield from ray.util.ActorPool(workers).map_unordered(submit, shares)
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


def _absolute(image: Any) -> Any:
    return Path(image).absolute() if isinstance(image, str | os.PathLike) else image


@contextmanager
def _ray(address: str | None, n_workers: int | None) -> Iterator[Any]:
    """The caller's own Ray, the cluster at `address`, or a local one that stays on loopback."""
    try:
        import ray
    except ImportError:
        raise InputError("Workers need Ray: in interp's clone, pip install '.[ray]'.") from None
    if ray.is_initialized():
        yield ray
        return
    quiet = {"logging_level": "error", "log_to_driver": False}
    try:
        if address:
            ray.init(address, **quiet)
        else:
            private = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
            # Ray finds its address by a route to a public DNS server unless it is told that this is
            # no cluster. Its API server asks cloud metadata services where it runs even with the
            # dashboard and usage reports off, and has no switch, so it is not started.
            with (
                mock.patch.dict(os.environ, private),
                mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
                mock.patch("ray._private.node.Node.start_api_server"),
            ):
                n_cpus = max(torch.get_num_threads(), n_workers or 1)
                local = {"num_cpus": n_cpus, "resources": {"TPU": 0}, "object_store_memory": 2**30}
                ray.init("local", include_dashboard=False, **local, **quiet)
        yield ray
    finally:
        ray.shutdown()
