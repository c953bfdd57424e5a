"""Finding a checkpoint and loading its weights, with errors that say what to do."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

import torch
import transformers
from safetensors import SafetensorError
from transformers.utils import cached_file

from interp.errors import InputError, LoadError, first_line, listed
from interp.models.checkpoint import weight_files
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

    @property
    def hub(self) -> HubOptions:
        return HubOptions(revision=self.revision, trust_remote_code=self.trust_remote_code)


def checkpoint_folder(recipe: Recipe) -> Path:
    """The folder that was named, or that of the hub's snapshot. It has config.json at least."""
    folder = Path(recipe.name)
    is_path = folder.exists() or folder.is_absolute() or recipe.name.startswith((".", "~"))
    if is_path and not (folder / "config.json").is_file():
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
    recipe: Recipe,
    config: PreTrainedConfig,
    *,
    sees: bool,
    dtype: torch.dtype,
    device: torch.device,
) -> PreTrainedModel:
    # AutoModelForCausalLM would drop the vision tower without a word.
    auto = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    if recipe.random_seed is not None:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(recipe.random_seed)
            module = auto.from_config(
                config, dtype=dtype, trust_remote_code=recipe.trust_remote_code
            )
        return module.to(device).eval()
    module, report = auto.from_pretrained(
        recipe.name,
        dtype=dtype,
        device_map=recipe.device_map or device,
        use_safetensors=True,
        output_loading_info=True,
        **recipe.hub,
    )
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"{recipe.name} has no weights for {listed(missing, 3)}, which would be random. "
            "Save the whole model, or load it yourself and pass it to interp.load_model."
        )
    return module.eval()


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
