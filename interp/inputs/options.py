"""What `read_examples` was told about all rows."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from interp.inputs.templates import Template
from interp.text import plain_name


@dataclass(frozen=True)
class Options:
    columns: Mapping[str, str]
    """The column that the user named for a field, as in {"prompt": "question"}."""
    prompt: str | None
    """For rows that have no prompt or messages."""
    grid: tuple[int, int] | None
    """(rows, columns), for rows that have no regions."""
    base: Path
    """The folder that paths of images and masks are relative to."""
    masks: bool
    """Whether COCO's outlines are taken rather than its boxes."""
    chat: bool
    thinking: bool = False
    bos: bool | None = None
    date: str | None = None
    prefill: str | None = None
    data_name: str | None = None
    template: Template | None = None
    label_columns: Sequence[str] = ()
    """Columns that are labels, whatever their names suggest."""
    _warned: set[str] = field(default_factory=set)

    @cached_property
    def defaults(self) -> dict[str, bool | str]:
        """The fields that are set for rows that lack them, where that differs from `Example`."""
        given = {
            "chat": None if self.chat else False,
            "thinking": self.thinking or None,
            "bos": self.bos,
            "date": self.date,
            "prefill": self.prefill,
            "data_name": self.data_name,
        }
        return {name: value for name, value in given.items() if value is not None}

    @cached_property
    def as_labels(self) -> set[str]:
        return {plain_name(column) for column in self.label_columns}

    @cached_property
    def in_template(self) -> set[str]:
        return {plain_name(column) for column in self.template.columns} if self.template else set()

    @cached_property
    def nested_names(self) -> set[str]:
        """The names with a dot, such as "positive.prompt", among all that the user gave."""
        names = {*map(plain_name, self.columns.values()), *self.as_labels, *self.in_template}
        return {name for name in names if "." in name}

    @cached_property
    def nested_columns(self) -> set[str]:
        return {name.partition(".")[0] for name in self.nested_names}

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=2)
