"""Identifying weights by their content."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from accelerate.utils.modeling import get_state_dict_offloaded_model
from huggingface_hub.constants import HF_ASSETS_CACHE
from transformers.utils import cached_file

from caches import digest
from interp.errors import LoadError

_NOT_BEHAVIOUR = ("_name_or_path", "transformers_version", "dtype", "use_cache", "architectures")


def weight_files(name: str, revision: str | None) -> list[Path]:
    """The checkpoint's safetensors files, downloaded if need be."""

    def find(file: str) -> str | None:
        found = cached_file(
            name, file, revision=revision, _raise_exceptions_for_missing_entries=False
        )
        return str(found) if found else None

    if single := find("model.safetensors"):
        return [Path(single)]
    if index := find("model.safetensors.index.json"):
        files = sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values()))
        return [Path(cached_file(name, file, revision=revision)) for file in files]
    raise LoadError(
        f"Found no model.safetensors for {name}. Check your connection. Pickled weights are not "
        "loaded: load those with transformers, and pass the model to interp.load_model.",
        name,
    )


def files_id(files: list[Path], config_file: Path) -> str:
    """transformers also applies an adapter, and may run code, that lies beside the weights."""
    folder, config = config_file.parent, json.loads(config_file.read_bytes())
    beside = [*folder.glob("adapter_*"), *(folder.glob("*.py") if "auto_map" in config else ())]
    return digest([_sha256(file) for file in [*files, *sorted(beside)]], _behaviour(config))


def tensors_id(module: Any) -> str:
    tensors = module.state_dict()
    if any(tensor.is_meta for tensor in tensors.values()):
        tensors = get_state_dict_offloaded_model(module)
    return digest(list(tensors), *tensors.values(), switches(module))


def switches(module: Any) -> list[Any]:
    """What changes a model's outputs without a tensor changing: its configuration and adapters."""
    adapters = [
        repr((part.active_adapters, part.disable_adapters, getattr(part, "scaling", None)))
        for part in module.modules()
        if hasattr(part, "adapter_layer_names")
    ]
    return [_behaviour(json.loads(module.config.to_json_string())), adapters]


def _behaviour(config: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _behaviour(value) if isinstance(value, dict) else value
        for name, value in config.items()
        if name not in _NOT_BEHAVIOUR
    }


def _sha256(file: Path) -> str:
    """The hub names blobs by this hash. Other files are hashed once for each version of them."""
    blob = file.readlink() if file.is_symlink() else file
    if blob.parent.name == "blobs" and len(blob.name) == 64:
        return blob.name
    file = file.resolve()
    stat = file.stat()
    version = digest(str(file), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino)
    note = Path(HF_ASSETS_CACHE, "interp", version)
    if note.is_file() and len(known := note.read_text()) == 64:
        return known
    with file.open("rb") as stream:
        found = hashlib.file_digest(stream, "sha256").hexdigest()
    with suppress(OSError):  # a read-only home only costs the time to hash again
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(found)
    return found
