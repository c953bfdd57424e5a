"""Saving a few files together, so that a write that fails leaves the earlier ones whole."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from probes.errors import ProbeError


@contextmanager
def staged(folder: str | os.PathLike[str]) -> Iterator[Path]:
    """A place to write. Once all is written, its files take their places in `folder`."""
    folder = Path(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as name:
            yield Path(name)
            for path in [path for path in Path(name).rglob("*") if path.is_file()]:
                target = folder / path.relative_to(name)
                target.parent.mkdir(parents=True, exist_ok=True)
                path.replace(target)
    except OSError as error:
        raise ProbeError(f"Could not write to {folder}: {error}.") from error
