"""Options that mean the same in every command that reads examples."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import interp
from interp.errors import InputError

if TYPE_CHECKING:
    from interp import Example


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
