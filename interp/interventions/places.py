"""The places that a sweep edits in turn, and for each as many other tokens as its control."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
from jaxtyping import Bool

from interp.encoding.encoder import Encoder
from interp.encoding.patches import all_patches, select_patches
from interp.encoding.prompts import Positions, Prompt
from interp.encoding.regions import region_positions
from interp.encoding.rows import token_rows
from interp.encoding.selection import select
from interp.errors import InputError
from interp.examples import Example
from interp.layers import Regions
from interp.rows.info import RowInfo
from interp.rows.regions import region_numbers

Over = str | Sequence[str | int] | None
"""What is edited in turn: "tokens", "spans", "regions", the name of a label of regions for each of
its values, or some of "all", "last", "image", span names, region numbers and labels' values."""
_SELECTIONS = ("all", "last", "image", "response", "assistant")


@dataclass(frozen=True)
class Place:
    kind: Literal["token", "span", "region"]
    name: str | int
    """A position, a span's name, or a region's number or label."""
    is_control: bool = False

    @property
    def control(self) -> "Place":
        return replace(self, is_control=True)

    @property
    def controlled(self) -> "Place":
        """The place that it is the control of, or else itself."""
        return replace(self, is_control=False)


def default_over(example: Example) -> str:
    if example.regions is not None:
        return "regions"
    return "spans" if example.spans else "tokens"


@dataclass(frozen=True)
class Rows:
    """What a site has rows for in one prompt: its tokens, or the vision tower's patches."""

    encoder: Encoder
    prompt: Prompt
    in_tower: bool

    def __len__(self) -> int:
        return len(self._info) if self.in_tower else len(self.prompt.ids)

    @cached_property
    def is_visual(self) -> Bool[np.ndarray, " row"]:
        is_visual = np.full(len(self), self.in_tower)
        for positions in () if self.in_tower else self.prompt.visual:
            is_visual[positions] = True
        return is_visual

    def places(self, over: str | Sequence[str | int], *, from_end: bool) -> dict[Place, Positions]:
        """Those that this prompt has. `from_end` numbers tokens as -1, -2 and so on."""
        if over != "tokens":
            return dict(self._named_places(over))
        if self.in_tower:
            raise InputError("In the vision tower, sweep over regions or over 'all'.")
        first = -len(self) if from_end else 0
        return {Place("token", first + n): np.array([n]) for n in range(len(self))}

    def elsewhere(
        self, positions: Positions, swept: Positions, rng: np.random.Generator, *, any_kind: bool
    ) -> Positions:
        """As many other rows of the same kind, around a random one, or all that there are.

        They lie outside all the `swept` rows if enough do.
        The first and the last token are unlike the rest, and are never taken. With `any_kind`,
        text stands in for visual tokens if there are no others.
        """
        is_free = np.ones(len(self), bool)
        is_free[positions] = False
        is_free[[0, -1]] &= self.in_tower
        is_alike = is_free & (self.is_visual == (self.is_visual[positions].mean() > 0.5))
        in_thumbnail = self._info.thumbnail
        # A thumbnail shows the same picture, so it is no other place than the tiles.
        is_alike &= (is_alike & ~in_thumbnail).any()
        pool = np.flatnonzero(
            is_alike if is_alike.any() or not any_kind else is_free & ~in_thumbnail
        )
        if not len(pool):
            return pool
        if len(outside := np.setdiff1d(pool, swept)) >= len(positions):
            pool = outside
        boxes = self._info.box[pool]
        centres = pool[:, None] if np.isnan(boxes).any() else boxes[:, :2] + boxes[:, 2:]
        distances = np.linalg.norm(centres - rng.choice(centres), axis=1)
        return np.sort(pool[distances.argsort(kind="stable")[: len(positions)]])

    @cached_property
    def _info(self) -> RowInfo:
        if self.in_tower:
            return all_patches(self.encoder.model, self.prompt)
        return token_rows(self.prompt, np.arange(len(self)))

    def _named_places(self, over: str | Sequence[str | int]) -> Iterator[tuple[Place, Positions]]:
        example = self.prompt.example
        if over == "regions":
            over = range(0 if example.regions is None else len(example.regions))
        elif over == "spans":
            over = list(example.spans)
        for name in [over] if isinstance(over, str) else over:
            if isinstance(name, int):
                yield Place("region", name), self._touching(name)
            elif name in example.spans or name in _SELECTIONS:
                yield Place("span", name), self._selected(name)
            elif name in example.region_labels:
                for value in dict.fromkeys(map(_one_value, example.region_labels[name])):
                    if value is not None:
                        yield Place("region", str(value)), self._touching({name: value})
            elif region_numbers(example.region_labels, name):
                yield Place("region", name), self._touching(name)

    def _selected(self, name: str) -> Positions:
        if self.in_tower:
            return select_patches(
                self.encoder.model, self.prompt, "all" if name == "image" else name, None
            )
        if name == "image" and self.prompt.visual:  # with a thumbnail's, which shows it too
            return np.concatenate(self.prompt.visual)
        return select(self.encoder, self.prompt, name)

    def _touching(self, regions: Regions) -> Positions:
        if self.in_tower:
            return select_patches(self.encoder.model, self.prompt, "all", regions)
        return region_positions(self.prompt, regions)


def _one_value(value: object) -> str | int | float | None:
    return value if isinstance(value, str | int | float) else None
