"""What the commands share. It imports nothing heavy, so that --help is quick."""

import json
import logging
import os
import shlex
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, TypeVar

import tyro

from interp.defaults import SMALL_MODELS
from interp.errors import InputError, LoadError

Options = TypeVar("Options")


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
    grid: tuple[int, int] | None = None
    """Rows and columns of regions, for images that have none."""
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
        names = ("columns", "prompt", "grid", "images", "masks")
        return read_examples(source, chat=not self.no_chat, **{n: getattr(self, n) for n in names})


def run_command(
    name: str, kind: type[Options], run: Callable[[Options], None], argv: Sequence[str] | None
) -> None:
    """Parse the options and run. What the user can put right is a line or two, not a traceback."""
    argv = sys.argv[1:] if argv is None else [*map(os.fspath, argv)]
    config = (tyro.conf.FlagCreatePairsOff,)
    options = tyro.cli(kind, prog=f"python -m {name}", args=argv, config=config)
    from caches import CacheError
    from probes import ProbeError

    log, handler = logging.getLogger("interp"), logging.StreamHandler()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: log.warning("Warning: %s", message)
            run(options)
    except (InputError, CacheError, ProbeError, OSError) as error:
        hint = ""
        if isinstance(error, LoadError) and error.model in SMALL_MODELS:
            small = shlex.join([*_without_model(argv), "--model", SMALL_MODELS[error.model]])
            hint = f"\nA small model runs on any laptop: python -m {name} {small}"
        print(f"Error: {error}{hint}", file=sys.stderr)
        raise SystemExit(1) from None
    except KeyboardInterrupt:
        print("Interrupted. The same command resumes a capture or a generation.", file=sys.stderr)
        raise SystemExit(130) from None
    finally:
        log.removeHandler(handler)


def _without_model(argv: Sequence[str]) -> list[str]:
    pairs = zip(["", *argv], argv, strict=False)
    return [word for before, word in pairs if "--model" not in (before, word.partition("=")[0])]


def words(values: Sequence[str] | None) -> list[str] | None:
    """Values given with spaces or with commas between them."""
    return None if values is None else [word for v in values for word in v.split(",") if word]
