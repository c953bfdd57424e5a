"""Options that mean the same in every command that reads examples."""

import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import interp
from interp.errors import InputError

if TYPE_CHECKING:
    from interp import Example
    from interp.inputs import Inputs
    from interp.mazes import Maze


@dataclass(frozen=True, kw_only=True)
class InputOptions:
    inputs: list[str] = field(default_factory=lambda: ["mazes"])
    """mazes, actions, or paths: CSV, TSV, JSON Lines, Parquet, Arrow, text, COCO, a folder of
    images or a saved data set. With --split, the name of a data set on the hub."""
    columns: dict[str, str] = field(default_factory=dict)
    """Fields and the columns that hold them, as in: --columns prompt question group author."""
    label_columns: list[str] = field(default_factory=list)
    """Columns that are only labels, though their names suggest something for the model."""
    template: str | None = None
    """A prompt made of columns, such as 'Where is {name}?'. Each column becomes a span."""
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
    thinking: bool = False
    """Turn on the chat template's thinking, for rows that do not say."""
    bos: bool | None = None
    """Whether prompts begin with the BOS token. By default the template or tokenizer decides."""
    date: str | None = None
    """As YYYY-MM-DD: today's date, for a chat template that asks for it."""
    prefill: str | None = None
    """The beginning of the assistant's turn, for rows that have none."""
    limit: int | None = None
    """Read only the first so many rows."""
    sample: int | None = None
    """Read only so many rows, drawn at random by --seed."""
    split: str | None = None
    """The split of a data set, such as train. Needs the datasets extra."""
    dataset_config: str | None = None
    """The configuration of a data set on the hub."""
    dataset_revision: str | None = None
    """The branch, tag or commit of a data set on the hub."""
    n_mazes: int = 12
    """With --inputs mazes: how many, over four levels."""
    maze_size: int = 13
    """With --inputs mazes: their rows and columns."""
    move_start: bool = False
    """With --inputs mazes: put S anywhere, and not always at the top left."""
    cell_size: int = 40
    """With --inputs mazes: in pixels. 32 gives each cell one token of Qwen3.5."""
    layouts: Path | None = None
    """With --inputs actions: a JSON file of layouts."""
    seed: int = 0
    """For --sample, mazes, layouts and anything else that is drawn at random."""

    @property
    def is_mazes(self) -> bool:
        return self.inputs == ["mazes"]

    def files(self) -> list[Path]:
        """The local files that were named as input. Folders and data sets are not among them."""
        if self.is_mazes:
            return []
        if self.inputs == ["actions"]:
            return [self.layouts] if self.layouts else []
        paths = (Path(name).expanduser() for name in self.inputs)
        return [path for path in paths if path.is_file()]

    def mazes(self, n_mazes: int) -> "list[Maze]":
        return interp.mazes.graded(
            n_mazes, size=self.maze_size, seed=self.seed, move_start=self.move_start
        )

    def examples(self) -> "Iterable[Example]":
        """A list, or for all the mazes an iterator, since there may be many."""
        from interp.mazes import actions

        if self.is_mazes:
            examples = interp.mazes.examples(self.mazes(self.n_mazes), cell_size=self.cell_size)
            if self.limit is None and self.sample is None:
                return (self._read([example])[0] for example in examples)
            return self._read(examples)
        if self.inputs == ["actions"]:
            path = self.layouts
            layouts = actions.read_layouts(path) if path else actions.study_layouts(self.seed)
            return self._read(actions.action_examples(layouts))
        if not self.inputs:
            raise InputError("--inputs takes mazes, actions, or one or more paths.")
        if len(self.inputs) == 1:
            return self._read(self.inputs[0])
        return self._read([Path(name) for name in self.inputs])

    def _read(self, source: "Inputs") -> "list[Example]":
        for name, text in (("template", self.template), ("prefill", self.prefill)):
            if text and "\\n" in text:
                warnings.warn(
                    f"--{name} has a backslash and an n, which the model reads as they are. "
                    "For a line break, quote it as $'...\\n...' in the shell.",
                    stacklevel=1,
                )
        return interp.read_examples(
            source,
            columns=self.columns,
            label_columns=self.label_columns,
            template=self.template,
            prompt=self.prompt,
            grid=_grid(self.grid) if self.grid else None,
            images=self.images,
            masks=self.masks,
            chat=not self.no_chat,
            thinking=self.thinking,
            bos=self.bos,
            date=self.date,
            prefill=self.prefill,
            limit=self.limit,
            sample=self.sample,
            seed=self.seed,
            split=self.split,
            config=self.dataset_config,
            revision=self.dataset_revision,
        )


def _grid(words: list[str]) -> tuple[int, int]:
    numbers = re.fullmatch(r"(\d+)[ ,xX](\d+)", " ".join(words))
    if not numbers:
        raise InputError("--grid takes rows and columns, such as 4x6.")
    return int(numbers[1]), int(numbers[2])
