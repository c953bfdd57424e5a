"""An example as tokens, with the place and the box of every visual token."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Bool, Int64

from interp.encoding.pictures import Picture
from interp.examples import Example
from interp.geometry import Boxes
from interp.models.views import View

Positions = Int64[np.ndarray, " token"]


@dataclass(frozen=True, eq=False)
class Layout:
    """What the processor does with every image of one size."""

    views: list[View]
    text: str
    """What replaces the image's placeholder."""
    pixel_shape: tuple[int, ...]

    @cached_property
    def boxes(self) -> Boxes:
        """The box of each token."""
        return torch.cat([view.token_boxes for view in self.views])

    @cached_property
    def shows_image(self) -> Bool[np.ndarray, " token_with_the_images_id"]:
        return np.concatenate([view.shows_image for view in self.views])

    @cached_property
    def view_of(self) -> Int64[np.ndarray, " token"]:
        """The view of each token."""
        return np.repeat(np.arange(len(self.views)), [view.n_tokens for view in self.views])

    @cached_property
    def in_thumbnail(self) -> Bool[np.ndarray, " token"]:
        return np.array([view.thumbnail for view in self.views])[self.view_of]


@dataclass(frozen=True, eq=False)
class Prompt:
    example: Example
    text: str
    """With one placeholder for each image."""
    ids: Int64[np.ndarray, " token"]
    pictures: Sequence[Picture] = ()
    layouts: Sequence[Layout] = ()
    """One for each picture, or none if the model's geometry is unknown."""
    visual: Sequence[Positions] = ()
    """The positions of each picture's tokens; all in one array if the geometry is unknown."""
    bos_shift: int = 0
    """1 if a BOS token was put before the tokens of `text`, and -1 if theirs was taken away."""
    lost_reasoning: Sequence[int] = ()
    """The turns whose reasoning the chat template has cut."""
    n_bidirectional: int = 0
    """The first so many tokens all see each other."""

    @property
    def lacks_geometry(self) -> bool:
        """Whether it has visual tokens whose boxes are unknown."""
        return bool(self.pictures) and not self.layouts

    @property
    def n_before_reply(self) -> int:
        reply = self.example.reply
        return len(self.ids) - (len(reply.token_ids) if reply else 0)
