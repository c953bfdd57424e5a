"""The scores of finished windows on disk, by their examples' content, so that a run resumes."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
from safetensors.numpy import load, save

from caches import digest

Arrays = Mapping[str, np.ndarray]
"""One example's scores by name."""
_COMPUTED = ".computed"


def write_window(folder: Path, by_key: Mapping[str, Arrays]) -> None:
    content = save(
        {
            f"{key}/{name}": np.ascontiguousarray(values)
            for key, arrays in by_key.items()
            for name, values in arrays.items()
        }
    )
    (folder / _COMPUTED).mkdir(parents=True, exist_ok=True)
    (folder / _COMPUTED / f"{digest(content)}.safetensors").write_bytes(content)


def read_windows(folder: Path, keys: Collection[str]) -> dict[str, Arrays]:
    """A file's name is its hash. One that a kill or a full disk has cut short is passed over."""
    by_key: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
    for path in (folder / _COMPUTED).glob("*.safetensors"):
        content = path.read_bytes()
        if digest(content) != path.stem:
            continue
        for full_name, values in load(content).items():
            key, name = full_name.split("/")
            if key in keys:
                by_key[key][name] = values
    return dict(by_key)
