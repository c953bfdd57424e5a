"""Data sets of Hugging Face's `datasets`: in memory, saved to disk, or on the hub."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from interp.errors import InputError, first_line, listed
from interp.inputs.arrow import table_rows
from interp.text import Row

if TYPE_CHECKING:
    from datasets import Dataset, DatasetDict


@dataclass(frozen=True)
class Subset:
    """Which part of a data set is read."""

    split: str | None = None
    config: str | None = None
    revision: str | None = None

    @property
    def is_given(self) -> bool:
        return self != Subset()


def is_dataset(source: object) -> bool:
    """Without importing `datasets`, which whoever holds one has done."""
    module = sys.modules.get("datasets")
    kinds = [
        getattr(module, name, ()) for name in ("Dataset", "DatasetDict", "IterableDatasetDict")
    ]
    return isinstance(source, tuple(kinds))


def is_saved_dataset(folder: Path) -> bool:
    """Whether `save_to_disk` wrote it."""
    has_one_split = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return has_one_split or (folder / "dataset_dict.json").is_file()


def read_saved(folder: Path, subset: Subset) -> Iterable[Row]:
    datasets = _import_datasets()
    try:
        data = datasets.load_from_disk(str(folder))
    except (OSError, ValueError, KeyError) as error:
        raise InputError(f"Cannot read the data set {folder}: {first_line(error)}.") from None
    return dataset_rows(data, subset, f"{folder.name} row")


def read_named(name: str, subset: Subset) -> Iterable[Row]:
    """A data set on the hub, or a folder that is laid out like one."""
    if subset.split is None:
        raise InputError(f"A config or revision needs a split of {name}, such as train.")
    datasets = _import_datasets()
    try:
        data = datasets.load_dataset(
            name, subset.config, split=subset.split, revision=subset.revision
        )
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        raise InputError(f"Cannot load the data set {name}: {first_line(error)}.") from None
    return dataset_rows(data, Subset(), f"{name} row")


def dataset_rows(data: "Dataset | DatasetDict", subset: Subset, origin: str) -> Iterable[Row]:
    if subset.config or subset.revision:
        raise InputError("A config or revision is for a data set on the hub, given by its name.")
    if isinstance(data, dict):
        data = _one_split(data, subset.split)
    elif subset.split:
        raise InputError(f"The data set is one split already. Leave out split {subset.split!r}.")
    is_streamed = not hasattr(data, "format")
    if (
        is_streamed or data.format["type"] == "custom"
    ):  # its rows exist only once they are asked for
        return (Row(f"{origin} {index}", row) for index, row in enumerate(data))
    return table_rows(data.with_format("arrow")[:], origin)


def _one_split(splits: "DatasetDict", split: str | None) -> "Dataset":
    if split is None and len(splits) == 1:
        (split,) = splits
    if split not in splits:
        raise InputError(f"The data set has the splits {listed(splits)}. Give one as its split.")
    return splits[split]


def _import_datasets() -> ModuleType:
    try:
        import datasets
    except ImportError:
        raise InputError("Reading this needs an extra: pip install 'interp[datasets]'.") from None
    return datasets
