"""Options that mean the same in every command that runs a model."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import interp
from interp.errors import InputError

if TYPE_CHECKING:
    from interp import Example, Model


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    model: str | None = None
    """A hub name or a folder. By default Qwen/Qwen3.5-4B for images, and
    Qwen/Qwen2.5-0.5B-Instruct for text."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """auto is the checkpoint's bfloat16 where the hardware multiplies it, and else float32."""
    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""
    device_map: str | None = None
    """Passed to transformers: auto spreads one model over several GPUs."""
    revision: str | None = None
    """The hub branch, tag or commit."""
    processor_options: str | None = None
    """Settings of the image processor as JSON, such as '{"size": {"longest_edge": 1024}}'."""
    random_seed: int | None = None
    """Give the architecture random weights from this seed, as a control."""
    trust_remote_code: bool = False
    """Run code that comes with the checkpoint."""

    def open_model(self, default: str, *, for_mazes: bool = False) -> "Model":
        """The model, whose weights load only if they turn out to be needed."""
        import transformers

        from interp.models.loading import Recipe

        transformers.logging.set_verbosity_error()
        try:
            processor_options = dict(json.loads(self.processor_options or "{}"))
        except (ValueError, TypeError):
            raise InputError("--processor-options takes a JSON object, in single quotes.") from None
        recipe = Recipe(
            self.model or default,
            dtype=self.dtype,
            device=self.device,
            device_map=self.device_map,
            processor_options=processor_options,
            revision=self.revision,
            random_seed=self.random_seed,
            trust_remote_code=self.trust_remote_code,
        )
        model = interp.Model(recipe)
        if not for_mazes or processor_options:
            return model
        maze_options = interp.mazes.processor_options(model.architecture.model_type)
        recipe = replace(model.recipe, processor_options=maze_options)
        return interp.Model(recipe, processor=model.processor)


@dataclass(frozen=True, kw_only=True)
class InputOptions:
    inputs: str = "mazes"
    """mazes, actions, or a path: CSV, TSV, JSON Lines, text, COCO, or a folder of images."""
    columns: dict[str, str] = field(default_factory=dict)
    """Fields and the columns that hold them, as in: --columns prompt question group author."""
    prompt: str | None = None
    """The prompt for rows, or images, that have none."""
    grid: list[str] | None = None
    """Rows and columns of regions, as 4x6 or 4 6, for images that have none."""
    images: Path | None = None
    """The folder that image paths are relative to. By default the input file's."""
    masks: bool = False
    """Use a COCO file's outlines rather than its boxes."""
    no_chat: bool = False
    """Give the model the bare text, without its chat template."""
    n_mazes: int = 12
    """With --inputs mazes: how many, over four levels."""
    maze_size: int = 13
    """With --inputs mazes: their rows and columns."""
    layouts: Path | None = None
    """With --inputs actions: a JSON file of layouts."""
    seed: int = 0
    """For mazes, layouts and anything else that is drawn at random."""

    def examples(self) -> "Iterable[Example]":
        """A list, or for mazes an iterator, since there may be many."""
        from interp.mazes import actions

        if self.inputs == "mazes":
            mazes = interp.mazes.graded(self.n_mazes, size=self.maze_size, seed=self.seed)
            return interp.mazes.examples(mazes)
        source: str | list[Example] = self.inputs
        if self.inputs == "actions":
            path = self.layouts
            layouts = actions.read_layouts(path) if path else actions.study_layouts(self.seed)
            source = actions.action_examples(layouts)
        return interp.read_examples(
            source,
            columns=self.columns,
            prompt=self.prompt,
            grid=_grid(self.grid) if self.grid else None,
            images=self.images,
            masks=self.masks,
            chat=not self.no_chat,
        )


def _grid(words: list[str]) -> tuple[int, int]:
    numbers = re.fullmatch(r"(\d+)[ ,xX](\d+)", " ".join(words))
    if not numbers:
        raise InputError("--grid takes rows and columns, such as 4x6.")
    return int(numbers[1]), int(numbers[2])
