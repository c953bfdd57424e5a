"""Bringing a folder up to date with a survey: refuse a loss, compute what is lacking, publish."""

import json
import logging
import shutil
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import partial
from importlib.metadata import version
from math import prod

from tqdm.auto import tqdm

from caches import CacheError, Inventory, Manifest, Transaction, digest
from caches.manifest import MANIFEST, SHARDS, Info, Run, Settings
from caches.shards import shard_paths
from interp.cache.added_labels import LABELS, store_added
from interp.capturing.contents import Contents, Task
from interp.capturing.filling import Destination, Progress, annotating
from interp.capturing.previous import Previous, loss, orphaned_records, previous_cache
from interp.capturing.survey import Survey
from interp.defaults import VERSION
from interp.encoding.encoder import Encoder

log = logging.getLogger("interp")
_LIBRARIES = ("torch", "transformers", "nnsight", "pillow")
_PREVIEW_BYTES = 100_000


@dataclass(frozen=True)
class Update:
    encoder: Encoder
    survey: Survey
    contents: Contents
    command: str
    part: tuple[int, int] | None
    """(i, n) computes only part i of n."""
    fill: Callable[[Destination, Sequence[Task]], Progress]
    progress: bool

    def apply(self, transaction: Transaction) -> bool:
        """Returns whether the cache is finished, which it is not while other parts are missing."""
        inventory = transaction.inventory()
        self._replaceable_cache(transaction, self.contents)
        architecture = self.encoder.model.architecture
        contents = self.contents.with_complete_layers(architecture, self.survey, inventory)
        needs = contents.needs(self.survey)
        tasks = contents.tasks(self.survey, inventory, self._keys_of_this_part())
        annotations = self._lacking_annotations(inventory)

        value_bytes = self.encoder.model.dtype.itemsize
        n_bytes = sum(contents.n_bytes(task, self.survey, value_bytes) for task in tasks)
        n_bytes += _PREVIEW_BYTES * len(self.survey.pictures.keys() & annotations)
        _check_space(transaction, n_bytes + transaction.n_bytes_to_copy(inventory, needs))
        self._compute(transaction, tasks, annotations, n_bytes)
        if not transaction.finish(needs, partial(self._manifest, transaction, contents)):
            return False
        if (transaction.folder / LABELS).exists():  # those of rows that are gone go too
            records = {record.id: record for record in self.survey.records}
            store_added(transaction.folder, records, digest(transaction.identity))
        return True

    def _replaceable_cache(self, transaction: Transaction, contents: Contents) -> Previous | None:
        """The folder's cache as it is now. Without overwrite, it must lose nothing by this run."""
        folder = transaction.folder
        previous = previous_cache(folder, transaction.identity)
        if transaction.overwrite:
            return previous
        old_records = previous.records if previous else orphaned_records(folder)
        if finding := loss(old_records, self.survey.records):
            raise CacheError(
                f"{folder} {finding}. Choose another folder, or overwrite, which keeps what is "
                "unchanged."
            )
        if previous is None:
            return None
        if contents.together_with(Contents.held_by(previous.manifest)) != contents:
            raise CacheError(f"Another run has just added layers to {folder}. Run this one again.")
        return previous

    def _keys_of_this_part(self) -> list[str]:
        """In the order that keeps shared prefixes together."""
        entries = self.survey.entries
        keys = sorted(entries, key=lambda key: entries[key].beginning)
        index, n_parts = self.part or (0, 1)
        return keys[len(keys) * index // n_parts : len(keys) * (index + 1) // n_parts]

    def _lacking_annotations(self, inventory: Inventory) -> list[str]:
        """The first part stores them all."""
        if self.part and self.part[0] > 0:
            return []
        needs = self.survey.annotation_needs()
        return [key for key, names in needs.items() if inventory.lacking(key, names)]

    def _compute(
        self, transaction: Transaction, tasks: list[Task], annotations: list[str], n_bytes: int
    ) -> None:
        n_to_run = sum(len(task.keys) for task in tasks if task.taps)
        log.info(
            "%d of %d distinct examples to compute, about %s.",
            n_to_run,
            len(self.survey.entries),
            _size(n_bytes),
        )
        destination = Destination.of(transaction)
        steps = self.fill(destination, tasks)
        n_entries = sum(len(task.keys) for task in tasks)
        bar = tqdm(desc="Capturing", total=n_entries, disable=not (self.progress and n_to_run))
        with annotating(destination, self.survey.annotations(annotations)), closing(steps), bar:
            for n_done in steps:
                bar.update(n_done)

    def _manifest(
        self,
        transaction: Transaction,
        contents: Contents,
        shards: dict[str, int],
    ) -> Manifest:
        # Asked again, since other parts may have finished another cache in the meantime.
        previous = self._replaceable_cache(transaction, contents)
        records = b"".join(record.to_line() for record in self.survey.records)
        vocabulary = self.encoder.texts_by_id(self.survey.token_ids)
        return Manifest(
            settings=Settings(
                **transaction.identity,
                layers=contents.layers,
                rendering=asdict(self.survey.rendering),
            ),
            sites=contents.sites,
            info=self._info(contents, previous),
            examples=transaction.write_side_file("examples", ".jsonl", records),
            vocabulary=transaction.write_side_file(
                "vocabulary", ".json", json.dumps(vocabulary).encode()
            ),
            n_examples=len(self.survey.records),
            shards=shards,
        )

    def _info(self, contents: Contents, previous: Previous | None) -> Info:
        """A cache that keeps some of its rows keeps the provenance of its first run."""
        run = Run(command=self.command, interp=VERSION)
        data = [name for name in self.survey.data_names if name]
        if previous and previous.shares_examples_with(self.survey.records):
            info = previous.manifest.info.copy()
            info["data"] = data
            if loss(previous.records, self.survey.records):
                info["runs"] = []  # a command may hold the prompt of an example that is removed
            if run not in info["runs"][-1:]:
                info["runs"] = [*info["runs"], run]
            return info
        model = self.encoder.model
        first_site = next(iter(contents.sites.values()))
        return Info(
            model=model.name,
            revision=model.recipe.revision,
            model_type=model.architecture.model_type,
            random_weights=model.recipe.random_seed is not None,
            n_layers=model.n_layers,
            width=prod(first_site["row_shape"]),
            device=str(model.device),
            versions={"interp": VERSION} | {name: version(name) for name in _LIBRARIES},
            runs=[run],
            data=data,
        )


def _check_space(transaction: Transaction, n_bytes: int) -> None:
    folder = transaction.folder
    n_free = shutil.disk_usage(folder).free
    if n_bytes <= n_free:
        return
    finding = f"This run needs about {_size(n_bytes)}, but {folder} has {_size(n_free)} free."
    advice = "Choose fewer layers or tokens, pool them, or use another disk."
    n_old = sum(path.stat().st_size for path in shard_paths(folder))
    if transaction.overwrite and n_old:
        advice += (
            f" The old cache's {_size(n_old)} are freed only once the new one is complete. To give "
            f"it up first, delete {folder / SHARDS} and {folder / MANIFEST}, and run again."
        )
    raise CacheError(f"{finding} {advice}")


def _size(n_bytes: int) -> str:
    return str(tqdm.format_sizeof(n_bytes, "B"))
