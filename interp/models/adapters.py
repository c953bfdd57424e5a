"""A folder or a hub name that holds only an adapter, and names the model that it is for."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from transformers.utils import cached_file

from caches import digest
from interp.errors import InputError, listed
from interp.models.checkpoint import file_sha256
from interp.models.loading import is_path

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_CONFIG = "adapter_config.json"
_WEIGHTS = "adapter_model.safetensors"


@dataclass(frozen=True)
class Adapter:
    folder: Path
    base_name: str
    base_revision: str | None
    has_tokenizer: bool

    @property
    def id(self) -> str:
        """A hash of its files, as they now are."""
        return digest([file_sha256(self.folder / name) for name in (_CONFIG, _WEIGHTS)])

    def load_into(self, module: PreTrainedModel) -> None:
        """transformers only warns of weights that fit no module, and then runs the base model."""
        report = module.load_adapter(str(self.folder))
        if stray := sorted({*report.unexpected_keys, *report.missing_keys}):
            raise InputError(
                f"The adapter in {self.folder} does not fit {type(module).__name__} at "
                f"{listed(stray, 3)}. Merge it into its model with peft, and save that."
            )


def find_adapter(name: str, revision: str | None) -> Adapter | None:
    """None if it is a whole model, or nothing at all."""

    def fetched(file: str) -> str | None:
        return cached_file(
            name, file, revision=revision, _raise_exceptions_for_missing_entries=False
        )

    if (is_path(name) and not Path(name).is_dir()) or not (config_file := fetched(_CONFIG)):
        return None
    if fetched("model.safetensors.index.json") or fetched("model.safetensors"):
        return None
    config = json.loads(Path(config_file).read_bytes())
    if config.get("peft_type") != "LORA":
        raise InputError(f"{name} is an adapter of the type {config.get('peft_type')}, not LoRA.")
    if not fetched(_WEIGHTS):
        raise InputError(f"{name} has no {_WEIGHTS}. Pickled weights are not loaded.")
    if not config.get("base_model_name_or_path"):
        raise InputError(f"{name} names no model. Set base_model_name_or_path in its {_CONFIG}.")
    return Adapter(
        Path(config_file).parent.absolute(),
        config["base_model_name_or_path"],
        config.get("revision"),
        has_tokenizer=bool(fetched("tokenizer_config.json")),
    )
