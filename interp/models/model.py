"""A model: its architecture and processor at once, its weights when they are first needed."""

from __future__ import annotations

import os
import weakref
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

import torch
import transformers

from caches import digest
from interp.arguments import (
    COUNT,
    DICT,
    FUNCTION,
    INDEX,
    PATH,
    SWITCH,
    TEXT,
    checked,
    of_class,
    one_of,
)
from interp.defaults import ModelFacts
from interp.devices import choose_device
from interp.errors import InputError
from interp.models import weights
from interp.models.adapters import Adapter, find_adapter
from interp.models.architecture import architecture_of
from interp.models.calls import Watcher
from interp.models.checkpoint import (
    FileState,
    checkpoint_id,
    file_state,
    was_rewritten,
    weight_files,
)
from interp.models.encoders import TowerName, tower_config
from interp.models.hardware import choose_dtype, dtype_name
from interp.models.loading import (
    DeviceMap,
    Recipe,
    checkpoint_folder,
    fetch_weights,
    load_module,
    loading,
    traced_part,
)
from interp.models.processors import (
    Processor,
    as_processor,
    check_areas,
    load_processor,
    preprocessing,
    with_image_limit,
    with_options,
)
from interp.text import Json

if TYPE_CHECKING:
    from nnsight import NNsight
    from transformers import PreTrainedModel


class ModelSettings(TypedDict):
    """All about a model that its outputs depend on. Its name and device are not among it."""

    weights: str
    dtype: str
    preprocessing: Mapping[str, Json]


class Model:
    """Made by `load_model`."""

    def __init__(
        self,
        recipe: Recipe,
        module: PreTrainedModel | None = None,
        processor: Processor | None = None,
    ) -> None:
        self.name = recipe.name or type(module).__name__
        self.folder: Path | None = None
        """Where its checkpoint lies. A model that was handed over has none."""
        self.adapter: Adapter | None = None
        """If the name is that of an adapter alone. The folder is then that of its base model."""
        if module is not None:
            tower_config(module.config, recipe.tower)
            module = traced_part(module, recipe.tower)
        self._module = module
        self._exposed = module is not None
        """Whether the user has had the weights in hand, and so may have changed them."""
        self.tree_fault: str | None = None
        """What the tracer found against the prefix tree in the loaded model."""
        self._id_as_loaded = ""
        self._structure_as_loaded = "" if module is None else weights.structure_id(module)
        self._file_states: dict[Path, FileState] = {}
        with loading(self.name):
            if module is None:
                recipe = self._find_files(recipe)
                source = self._checkpoint
                self._whole_config = transformers.AutoConfig.from_pretrained(
                    source.name, **source.hub
                )
                self.config = tower_config(self._whole_config, recipe.tower)
                self.device = choose_device(recipe.device)
                self.dtype = choose_dtype(recipe.dtype, self.config, self.device)
            else:
                self.config = module.config
                self.device = module.device
                self.dtype = module.dtype
            model = weakref.proxy(self)  # a cycle would keep the weights until it is collected
            self.architecture = architecture_of(self.config, Watcher(lambda: model.loaded()))
            if processor is None:
                processor = self._load_processor(recipe)
            processor = as_processor(processor, self.architecture)
        self.recipe = recipe
        processor = with_options(processor, recipe.processor_options)
        check_areas(processor, recipe.processor_options)
        self.processor = with_image_limit(
            processor, self.architecture.vision, recipe.max_image_tokens
        )
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)
        self.bos_token_id: int | None = self.tokenizer.bos_token_id
        if self.bos_token_id is None:
            self.bos_token_id = self.architecture.bos_token_id

    def _find_files(self, recipe: Recipe) -> Recipe:
        """Returns the recipe with the very revision that was found."""
        self.adapter = find_adapter(recipe.name, recipe.revision)
        self._checkpoint = recipe
        if adapter := self.adapter:
            self._checkpoint = replace(
                recipe, name=adapter.base_name, revision=adapter.base_revision
            )
        with loading(self._checkpoint.name):
            self.folder = checkpoint_folder(self._checkpoint)
        self._checkpoint = _pinned(self._checkpoint, self.folder)
        return _pinned(recipe, adapter.folder) if adapter else self._checkpoint

    def _load_processor(self, recipe: Recipe) -> Processor:
        """An adapter may bring a tokenizer, with a chat template of its own."""
        source = self._checkpoint if self.adapter else recipe
        if not (self.adapter and self.adapter.has_tokenizer):
            return load_processor(source.name, self.config, self.architecture, **source.hub)
        tokenizer = transformers.AutoTokenizer.from_pretrained(recipe.name, **recipe.hub)
        if not self.sees:
            return tokenizer
        processor = load_processor(source.name, self.config, self.architecture, **source.hub)
        processor.tokenizer = tokenizer
        processor.chat_template = tokenizer.chat_template or processor.chat_template
        return processor

    def __repr__(self) -> str:
        return (
            f"Model({self.name!r}, {self.n_layers} layers of width {self.d_model}, "
            f"{dtype_name(self.dtype)} on {self.device}, {self.path})"
        )

    @property
    def path(self) -> str:
        """Which way it runs, and why."""
        return f"plain path, since {self.why_plain}" if self.why_plain else "shares prefixes"

    @property
    def why_plain(self) -> str | None:
        """Why it does not share prefixes. Its self-check, before the first pass, can add one."""
        return self.architecture.why_plain or self.tree_fault

    def check_vocabulary(self) -> None:
        if self.architecture.is_encoder or self.loaded().get_output_embeddings() is None:
            raise InputError(
                f"{self.name} is an encoder or has no vocabulary head, so it has no logits, "
                "answers, replies or "
                "lens. Its activations can be captured, edited and analysed."
            )

    @property
    def n_layers(self) -> int:
        """Its number of blocks."""
        return self.architecture.decoder.n_blocks

    @property
    def d_model(self) -> int:
        """The width of its residual stream."""
        return self.architecture.decoder.width

    @property
    def sees(self) -> bool:
        """Whether it takes images."""
        return self.architecture.sees

    @property
    def module(self) -> PreTrainedModel:
        """The transformers model. If you change it, it no longer counts as its checkpoint."""
        self._exposed = True
        return self.loaded()

    @cached_property
    def nnsight(self) -> NNsight:
        """The model under nnsight, with stock kernels, for traces of your own."""
        from nnsight import NNsight  # importing it has global side effects

        return NNsight(self.module)

    def loaded(self) -> PreTrainedModel:
        """The transformers model, for code that will not change it."""
        if self._module is None:
            self._module = self._load()
        self.device = self._module.device
        self.dtype = self._module.dtype
        return self._module

    def _load(self) -> PreTrainedModel:
        is_random = self.recipe.random_seed is not None
        if not is_random:
            self._recipe_id()  # now, while the files are the ones that are about to be read
            assert self.folder
            self._file_states = {file: file_state(file) for file in weight_files(self.folder)}
        with loading(self.name):
            module = load_module(
                self._checkpoint, self._whole_config, dtype=self.dtype, device=self.device
            )
            if self.adapter and not is_random:
                self.adapter.load_into(module)
        if is_random:
            self._id_as_loaded = weights.tensors_id(module)
        self._structure_as_loaded = weights.structure_id(module)
        return module

    def identifying_facts(self) -> ModelFacts:
        is_random = self.recipe.random_seed is not None
        shape = (self.architecture.model_type, self.n_layers, self.d_model)
        return ModelFacts(self.name, shape, is_random)

    def settings(self) -> ModelSettings:
        return ModelSettings(
            weights=self.weights_id(),
            dtype=dtype_name(self.dtype),
            preprocessing=preprocessing(self.processor),
        )

    def weights_id(self) -> str:
        """A hash of the weights and the configuration, as they are now."""
        if self.reloadable:
            return self._recipe_id()
        tensors = weights.tensors_id(self.loaded())
        structure = weights.structure_id(self.loaded())
        return tensors if structure == self._structure_as_loaded else digest(tensors, structure)

    @property
    def reloadable(self) -> bool:
        """Whether the recipe gives these very weights."""
        if self.folder is None:
            return False
        # Weights may be mapped from their files, and then change when those are written in place.
        if any(was_rewritten(file, state) for file, state in self._file_states.items()):
            return False
        if not self._exposed:
            return True
        module = self.loaded()
        if weights.structure_id(module) != self._structure_as_loaded:
            return False
        if self.recipe.random_seed is not None:
            return weights.tensors_id(module) == self._id_as_loaded
        try:
            same_files = self._files_id() == self._id_as_loaded
            return same_files and weights.equals_files(module, weight_files(self.folder))
        except OSError:  # the checkpoint has been removed since
            return False

    def _recipe_id(self) -> str:
        """The identity of the weights as they are when loaded. A checkpoint need not load."""
        if self.recipe.random_seed is not None:
            self.loaded()
        elif not self._id_as_loaded:
            assert self.folder
            with loading(self.name):
                fetch_weights(self._checkpoint, self.folder)
                self._id_as_loaded = self._files_id()
        return self._id_as_loaded

    def _files_id(self) -> str:
        assert self.folder
        of_checkpoint = checkpoint_id(self.folder)
        if self.adapter or self.recipe.tower:
            return digest(of_checkpoint, self.adapter and self.adapter.id, self.recipe.tower)
        return of_checkpoint


def _pinned(recipe: Recipe, folder: Path) -> Recipe:
    return replace(recipe, revision=folder.name) if folder.parent.name == "snapshots" else recipe


def with_random_weights(model: Model, seed: int) -> Model:
    """The same architecture and processor, untrained."""
    if model.folder is not None:
        return Model(replace(model.recipe, random_seed=seed), processor=model.processor)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        module = type(model.loaded())(model.config).to(model.device, model.dtype).eval()
    return Model(replace(model.recipe, random_seed=seed, tower=None), module, model.processor)


@checked(
    model=PATH.called("a name or a folder") | of_class("Module", "a transformers model"),
    dtype=TEXT | of_class("dtype", "a torch.dtype"),
    device_map=TEXT | DICT,
    processor=FUNCTION.called("a tokenizer or processor"),
    processor_options=DICT,
    max_image_tokens=COUNT,
    revision=TEXT,
    random_seed=INDEX,
    trust_remote_code=SWITCH,
    tower=one_of("vision", "text"),
)
def load_model(
    model: str | os.PathLike[str] | PreTrainedModel,
    *,
    dtype: str | torch.dtype = "auto",
    device: str | torch.device = "auto",
    device_map: DeviceMap = None,
    processor: Processor | None = None,
    processor_options: Mapping[str, Json] | None = None,
    max_image_tokens: int | None = None,
    revision: str | None = None,
    random_seed: int | None = None,
    trust_remote_code: bool = False,
    tower: TowerName | None = None,
) -> Model:
    """Load a hub name or a folder, or wrap a transformers model without changing it.

    `processor` is a tokenizer or processor to use in place of the checkpoint's, and
    `processor_options` are settings of its image processor. `max_image_tokens` shrinks larger
    images to at most that many visual tokens, in any known family. With `random_seed` the
    architecture gets freshly initialised weights, as a control. `tower` chooses half of CLIP or
    SigLIP.

    `dtype` "auto" is the checkpoint's bfloat16 where the hardware multiplies it, and else float32.
    `device_map`, `revision` and `trust_remote_code` are as in transformers.
    """
    module: PreTrainedModel | None = model if isinstance(model, torch.nn.Module) else None
    name = os.fspath(model) if module is None else module.config.name_or_path
    if module is not None:
        if (dtype, device, device_map, random_seed) != ("auto", "auto", None, None):
            raise InputError(
                "A model that is already loaded is never changed, so dtype, device, device_map "
                "and random_seed do not apply. Convert it first, or give its name."
            )
        if not name and processor is None:
            raise InputError("This model has no name to find a tokenizer by. Pass processor=.")
    recipe = Recipe(
        str(name),
        dtype=dtype,
        device=device,
        device_map=device_map,
        processor_options=dict(processor_options or {}),
        revision=revision,
        random_seed=random_seed,
        trust_remote_code=trust_remote_code,
        max_image_tokens=max_image_tokens,
        tower=tower,
    )
    loaded = Model(recipe, module, processor)
    loaded.loaded()
    return loaded
