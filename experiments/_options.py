"""Options that mean the same in every command that runs a model."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from interp.errors import InputError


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

    def open_model(self, default: str, *, for_mazes: bool = False, **changes: Any) -> Any:
        """The model, whose weights load only if they turn out to be needed."""
        import transformers

        from interp import mazes
        from interp.models.model import Model, Recipe

        transformers.logging.set_verbosity_error()
        try:
            options = dict(json.loads(self.processor_options or "{}"))
        except (ValueError, TypeError):
            raise InputError("--processor-options takes a JSON object, in single quotes.") from None
        names = ("dtype", "device", "device_map", "revision", "random_seed", "trust_remote_code")
        fields = {name: getattr(self, name) for name in names} | changes
        model = Model(Recipe(self.model or default, processor_options=options, **fields))
        if for_mazes and not options:
            own = mazes.processor_options(model.config.model_type)
            return Model(replace(model.recipe, processor_options=own), processor=model.processor)
        return model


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

    def examples(self) -> Iterable[Any]:
        """A list, or for mazes an iterator, since there may be many."""
        from interp import mazes
        from interp.inputs import read_examples
        from interp.mazes import actions

        source: Any = self.inputs
        if source == "mazes":
            return mazes.examples(mazes.graded(self.n_mazes, size=self.maze_size, seed=self.seed))
        if source == "actions":
            path = self.layouts
            layouts = actions.read_layouts(path) if path else actions.study_layouts(self.seed)
            source = actions.action_examples(layouts)
        grid = re.fullmatch(r"(\d+)[ ,xX](\d+)", " ".join(self.grid or ()))
        if self.grid and not grid:
            raise InputError("--grid takes rows and columns, such as 4x6.")
        given = {name: getattr(self, name) for name in ("columns", "prompt", "images", "masks")}
        given["grid"] = grid and (int(grid[1]), int(grid[2]))
        return read_examples(source, chat=not self.no_chat, **given)
