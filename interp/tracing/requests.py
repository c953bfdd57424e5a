"""What is asked of the model for one prompt, and the token keys that decide what is shared."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from caches import digest
from interp.edits import Edit
from interp.encoding.prompts import Prompt
from interp.models.model import Model


@dataclass(frozen=True, eq=False)
class Request:
    prompt: Prompt
    rows: np.ndarray
    """The positions to read, in order."""
    edits: Sequence[tuple[Edit, np.ndarray]] = ()
    resume: Tensor | None = None
    """For a run that starts at a later layer: the stream there, for the last needed tokens."""


def horizon(model: Model, prompt: Prompt) -> np.ndarray | None:
    """The last position that each token sees, if any token sees past itself."""
    if not (model.vision and model.vision.looks_ahead and prompt.visual):
        return None
    last = np.arange(len(prompt.ids))
    for at in prompt.visual:
        last[at] = at[-1]
    return last


def n_needed(model: Model, request: Request) -> int:
    """How many tokens the wanted rows depend on."""
    if not model.branches:
        return len(request.prompt.ids)
    ahead, last = horizon(model, request.prompt), request.rows[-1]
    return int(last if ahead is None else ahead[last]) + 1


def token_keys(model: Model, request: Request) -> np.ndarray:
    """One key for each needed token. Equal prefixes of keys have equal activations."""
    prompt, ahead = request.prompt, horizon(model, request.prompt)
    keys = prompt.ids.astype(np.uint64)
    owners = prompt.visual if prompt.layouts else [np.array([0])] * len(prompt.pictures)
    for picture, at in zip(prompt.pictures, owners, strict=True):
        _stir(keys, at, picture.digest)
    for edit, at in request.edits:
        _stir(keys, at, edit.effect)
        for visual in prompt.visual if ahead is not None else ():
            # Where an image's tokens see each other, an edit to one changes them all.
            if inside := np.intersect1d(at, visual).tolist():
                _stir(keys, visual[:1], digest(edit.effect, inside))
    return keys[: n_needed(model, request)].view(np.int64)


def _stir(keys: np.ndarray, at: np.ndarray, content: str) -> None:
    # An odd multiplier makes the order of edits matter, and keeps equal ones from cancelling.
    keys[at] = keys[at] * np.uint64(0x9E3779B97F4A7C15) + np.uint64(int(content[:16], 16))
