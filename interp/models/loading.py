"""Finding a checkpoint and loading its weights, with errors that say what to do."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

import torch
import transformers
from safetensors import SafetensorError
from transformers.utils import cached_file

from interp.errors import InputError, LoadError, first_line, listed
from interp.models.checkpoint import weight_files
from interp.models.encoders import TWO_TOWERS, TowerName, is_encoder, sample_inputs
from interp.models.hardware import is_out_of_memory
from interp.text import Json

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

DeviceMap = str | Mapping[str, int | str | torch.device] | None


class HubOptions(TypedDict, total=False):
    revision: str | None
    trust_remote_code: bool


@dataclass(frozen=True)
class Recipe:
    """All that it takes to load the same model again, here or in another process."""

    name: str
    dtype: str | torch.dtype = "auto"
    device: str | torch.device = "auto"
    device_map: DeviceMap = None
    processor_options: Mapping[str, Json] = field(default_factory=dict)
    revision: str | None = None
    random_seed: int | None = None
    trust_remote_code: bool = False
    max_image_tokens: int | None = None
    tower: TowerName | None = None

    @property
    def hub(self) -> HubOptions:
        return HubOptions(revision=self.revision, trust_remote_code=self.trust_remote_code)


def is_path(name: str) -> bool:
    """As opposed to a name on the hub."""
    return Path(name).exists() or Path(name).is_absolute() or name.startswith((".", "~"))


def checkpoint_folder(recipe: Recipe) -> Path:
    """The folder that was named, or that of the hub's snapshot. It has config.json at least."""
    if is_path(recipe.name) and not Path(recipe.name, "config.json").is_file():
        raise OSError("it is not a folder with a config.json")
    config_file = cached_file(recipe.name, "config.json", revision=recipe.revision)
    if not config_file:
        raise OSError("it has no config.json")
    return Path(config_file).parent.absolute()


def fetch_weights(recipe: Recipe, folder: Path) -> None:
    """Download the checkpoint's safetensors files, unless they are in its folder."""
    fetch = partial(
        cached_file,
        recipe.name,
        revision=recipe.revision,
        _raise_exceptions_for_missing_entries=False,
    )
    if not weight_files(folder, fetch):
        raise LoadError(
            f"Found no model.safetensors for {recipe.name}. Check your connection. Pickled weights "
            "are not loaded: load those with transformers, and pass the model to "
            "interp.load_model.",
            recipe.name,
        )


def load_module(
    recipe: Recipe, config: PreTrainedConfig, *, dtype: torch.dtype, device: torch.device
) -> PreTrainedModel:
    """`config` is that of the whole checkpoint."""
    auto = _auto_class(config)
    if type(config) not in auto._model_mapping and not recipe.trust_remote_code:
        raise InputError(
            f"Models of the type {config.model_type} are not traced. See cache_from_arrays."
        )
    if recipe.random_seed is not None:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(recipe.random_seed)
            module = auto.from_config(
                config, dtype=dtype, trust_remote_code=recipe.trust_remote_code
            )
        return traced_part(module, recipe.tower).to(device).eval()
    with _without_load_report() if auto is transformers.AutoModel else nullcontext():
        module, report = auto.from_pretrained(
            recipe.name,
            dtype=dtype,
            device_map=recipe.device_map or device,
            use_safetensors=True,
            output_loading_info=True,
            **recipe.hub,
        )
    part = f"{recipe.tower}_model." if recipe.tower else ""
    missing = sorted(name for name in report["missing_keys"] if name.startswith(part))
    if missing and all(name.startswith("pooler.") for name in missing):  # it comes after all layers
        module.pooler = None
    elif missing and _are_of_the_head(module, missing):
        module = module.base_model
    elif missing:
        raise InputError(
            f"{recipe.name} has no weights for {listed(missing, 3)}, which would be random. "
            "Save the whole model, or load it yourself and pass it to interp.load_model."
        )
    return traced_part(module, recipe.tower).eval()


@contextmanager
def _without_load_report() -> Iterator[None]:
    """An encoder loads without its classifier, which transformers reports as if it had failed."""

    def is_needed(record: logging.LogRecord) -> bool:
        return "LOAD REPORT" not in record.getMessage() or "MISMATCH" in record.getMessage()

    logger = logging.getLogger("transformers.modeling_utils")
    logger.addFilter(is_needed)
    try:
        yield
    finally:
        logger.removeFilter(is_needed)


def traced_part(module: PreTrainedModel, tower: TowerName | None) -> PreTrainedModel:
    if hasattr(module, "ct_decompress_hook"):  # compressed-tensors unpacks at the first pass
        with torch.no_grad():
            module(**sample_inputs(module, torch.ones(1, 2, dtype=torch.int64))[0])
    return getattr(module, f"{tower}_model") if tower else module


def _auto_class(config: PreTrainedConfig) -> Any:
    if config.model_type in TWO_TOWERS or is_encoder(config):
        return transformers.AutoModel
    # AutoModelForCausalLM would drop the vision tower without a word.
    if getattr(config, "vision_config", None) is not None:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _are_of_the_head(module: PreTrainedModel, names: Sequence[str]) -> bool:
    """Whether these weights all lie outside the base model."""
    inside = f"{module.base_model_prefix}."
    return module.base_model is not module and not any(name.startswith(inside) for name in names)


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Turn what libraries raise while a model loads into a LoadError."""
    try:
        yield
    except InputError:
        raise
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise LoadError(
            f"{name} does not fit in memory. The dtype bfloat16 (--dtype bfloat16) takes half of "
            "what float32 does. Or use the device map auto, or another device.",
            name,
        ) from None
    except ImportError as error:
        missing = first_line(error).partition(". ")[0]
        raise LoadError(f"Cannot load the model {name}: {missing}. Install that.", name) from error
    except (OSError, ValueError, SafetensorError) as error:
        raise LoadError(
            f"Cannot load the model {name}: {first_line(error)}. Check the name or folder, your "
            "connection, and `hf auth login` for a gated model.",
            name,
        ) from error
