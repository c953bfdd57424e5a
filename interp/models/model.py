"""A model: its configuration and processor at once, its weights when they are first needed."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers.utils import cached_file

from interp.errors import InputError, LoadError, first_line, listed
from interp.models import weights
from interp.models.families import TREE_DECODERS, VISION_FAMILIES, length_dependent
from interp.models.hardware import choose_device, choose_dtype, dtype_name
from interp.models.processors import load_processor, preprocessing, with_options


@dataclass(frozen=True)
class Recipe:
    """All that it takes to load the same model again, here or in another process."""

    name: str
    dtype: str | torch.dtype = "auto"
    device: str | torch.device = "auto"
    device_map: Any = None
    processor_options: Mapping[str, Any] = field(default_factory=dict)
    revision: str | None = None
    random_seed: int | None = None
    trust_remote_code: bool = False

    @property
    def hub(self) -> dict[str, Any]:
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}


class Model:
    """Made by `load_model`."""

    def __init__(self, recipe: Recipe, module: Any = None, processor: Any = None) -> None:
        self.name, self._module, self.handed_in = recipe.name, module, module is not None
        self._as_loaded: str | None = None
        with _loading(self.name):
            if module is None:
                self._config_file = _config_file(recipe)
                if self._config_file.parent.parent.name == "snapshots":
                    recipe = replace(recipe, revision=self._config_file.parent.name)
                self.config = transformers.AutoConfig.from_pretrained(self.name, **recipe.hub)
                self.device = choose_device(recipe.device)
                self.dtype = choose_dtype(recipe.dtype, self.config, self.device)
            else:
                self.config, self.device, self.dtype = module.config, module.device, module.dtype
            self.sees = hasattr(self.config, "vision_config")
            if processor is None:
                processor = load_processor(self.name, self.config, sees=self.sees, **recipe.hub)
        self.recipe = recipe
        self.processor = with_options(processor, recipe.processor_options)
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)
        self.text_config = self.config.get_text_config()
        if self.config.is_encoder_decoder or not _is_causal(self.text_config):
            raise InputError(f"{self.name} is not a causal decoder, the only kind that is traced.")
        self.vision = VISION_FAMILIES.get(self.config.model_type)
        self.n_layers: int = self.text_config.num_hidden_layers
        self.d_model: int = self.text_config.hidden_size

    def __repr__(self) -> str:
        return (
            f"Model({self.name!r}, {self.n_layers} layers of width {self.d_model}, "
            f"{dtype_name(self.dtype)} on {self.device})"
        )

    @property
    def branches(self) -> bool:
        """Whether prefixes can be shared, and tokens after the last wanted one left out."""
        known = self.text_config.model_type in TREE_DECODERS and (self.vision or not self.sees)
        return bool(known) and not length_dependent(self.text_config)

    @property
    def module(self) -> Any:
        """The transformers model."""
        module = self.loaded()
        if self.private:
            # From here on the user can change the weights, so the files may not speak for them.
            self._as_loaded = weights.tensors_id(module)
        return module

    @cached_property
    def nnsight(self) -> Any:
        """The model under nnsight, with stock kernels, for traces of your own."""
        from nnsight import NNsight  # importing it changes torch, so only on request

        return NNsight(self.module)

    def settings(self) -> dict[str, Any]:
        """All about the model that its outputs depend on. Its name and device are not among it."""
        return {
            "weights": self.weights_id(),
            "dtype": dtype_name(self.dtype),
            "preprocessing": preprocessing(self.processor),
        }

    def weights_id(self) -> str:
        """A hash of the weights and the configuration, as they are now."""
        if self.handed_in or self.recipe.random_seed is not None:
            return weights.tensors_id(self.loaded())
        if self._as_loaded and (now := weights.tensors_id(self._module)) != self._as_loaded:
            return now
        return self._files_id

    @property
    def private(self) -> bool:
        """Whether the user has never had the weights in hand."""
        return not self.handed_in and self._as_loaded is None

    @property
    def reloadable(self) -> bool:
        """Whether the recipe still gives these very weights."""
        return self.private or self._as_loaded == weights.tensors_id(self._module)

    @cached_property
    def _files_id(self) -> str:
        with _loading(self.name):
            files = weights.weight_files(self.name, self.recipe.revision)
        return weights.files_id(files, self._config_file)

    def loaded(self) -> Any:
        """The transformers model, for code that will not change it."""
        if self._module is None:
            with _loading(self.name):
                self._module = self._load().eval()
        self.device, self.dtype = self._module.device, self._module.dtype
        return self._module

    def _load(self) -> Any:
        recipe, kind = self.recipe, "ImageTextToText" if self.sees else "CausalLM"
        auto = getattr(transformers, f"AutoModelFor{kind}")
        if recipe.random_seed is not None:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(recipe.random_seed)
                remote = recipe.trust_remote_code
                module = auto.from_config(self.config, dtype=self.dtype, trust_remote_code=remote)
            return module.to(self.device)
        self.weights_id()  # now, while the files are the ones that are about to be read
        module, report = auto.from_pretrained(
            self.name,
            dtype=self.dtype,
            device_map=recipe.device_map or self.device,
            use_safetensors=True,
            output_loading_info=True,
            **recipe.hub,
        )
        if missing := sorted(report["missing_keys"]):
            raise InputError(
                f"{self.name} has no weights for {listed(missing, 3)}, which would be random. "
                "Save the whole model, or load it yourself and pass it to interp.load_model."
            )
        return module


def load_model(
    model: str | os.PathLike[str] | Any,
    *,
    dtype: str | torch.dtype = "auto",
    device: str | torch.device = "auto",
    device_map: Any = None,
    processor: Any = None,
    processor_options: Mapping[str, Any] | None = None,
    revision: str | None = None,
    random_seed: int | None = None,
    trust_remote_code: bool = False,
) -> Model:
    """Load a hub name or a folder, or wrap a transformers model without changing it.

    `processor` is a tokenizer or processor to use in place of the checkpoint's, and
    `processor_options` are settings of its image processor. With `random_seed` the architecture
    gets freshly initialised weights, as a control.
    """
    module: Any = model if isinstance(model, torch.nn.Module) else None
    name = os.fspath(model) if module is None else module.config.name_or_path
    options = dict(processor_options or {})
    recipe = Recipe(
        str(name), dtype, device, device_map, options, revision, random_seed, trust_remote_code
    )
    if module is not None:
        if (dtype, device, device_map, random_seed) != ("auto", "auto", None, None):
            raise InputError(
                "A model that is already loaded is never changed, so dtype, device, device_map "
                "and random_seed do not apply. Convert it first, or give its name."
            )
        if not name and processor is None:
            raise InputError("This model has no name to find a tokenizer by. Pass processor=.")
    loaded = Model(recipe, module, processor)
    loaded.loaded()
    return loaded


def _config_file(recipe: Recipe) -> Path:
    folder = Path(recipe.name)
    is_path = folder.exists() or folder.is_absolute() or recipe.name.startswith((".", "~"))
    if is_path and not (folder / "config.json").is_file():
        raise OSError("it is not a folder with a config.json")
    if not (found := cached_file(recipe.name, "config.json", revision=recipe.revision)):
        raise OSError("it has no config.json")
    return Path(found)


def _is_causal(config: Any) -> bool:
    masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    both_ways = getattr(config, "use_bidirectional_attention", False)
    return not (masked or both_ways) and getattr(config, "is_causal", True)


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except torch.OutOfMemoryError:
        advice = "Use the device cpu, or the device map auto."
        raise LoadError(f"{name} does not fit in the GPU's memory. {advice}", name) from None
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        raise LoadError(
            f"Cannot load the model {name}: {first_line(error)}. Check the name or folder, your "
            "connection, and `hf auth login` for a gated model.",
            name,
        ) from error
