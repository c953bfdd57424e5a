"""What is asked of the model for one prompt, and the token keys that decide what is shared."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int64, UInt64
from torch import Tensor

from caches import digest
from interp.edits import Edits, edits_for
from interp.encoding.encoder import Encoder
from interp.encoding.prompts import Positions, Prompt
from interp.encoding.selection import PlacedEdit, edits_by_layer, place_edit, select
from interp.errors import about
from interp.examples import Example
from interp.layers import Tokens
from interp.models.architecture import Architecture
from interp.tracing.plan import Nodes

_ODD_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True, eq=False)
class Request:
    prompt: Prompt
    positions: Positions
    """The tokens to read, in order."""
    edits: Sequence[PlacedEdit] = ()
    resume: Float[Tensor, "token width"] | None = None
    """For a run that starts late: the stream at that layer, ending at the last needed token.

    It has to be what the earlier blocks give, because some models run those all the same.
    """
    known: Nodes | None = None
    """The nodes of a run's warm memory that it begins with. By default all of them."""

    @property
    def tower_edits(self) -> list[PlacedEdit]:
        return [placed for placed in self.edits if placed.edit.in_tower]


def make_requests(
    encoder: Encoder,
    examples: Sequence[Example],
    *,
    tokens: Tokens,
    edits: Edits = None,
) -> Iterator[Request]:
    """Encode each example, choose its tokens and place its edits. Errors name their example."""
    for prompt in encoder.encode_all(examples):
        example = prompt.example
        with about(example.title):
            positions = select(encoder, prompt, tokens)
            placed: Sequence[PlacedEdit] = ()
            if given := edits_for(edits, example.id):
                by_layer = edits_by_layer(encoder, prompt, given)
                placed = [place_edit(encoder, prompt, edit) for edit in by_layer]
        yield Request(prompt, positions, placed)


def horizon(architecture: Architecture, prompt: Prompt) -> Positions | None:
    """The last position that each token sees, if any token sees past itself."""
    if not (architecture.vision and architecture.vision.looks_ahead and prompt.visual):
        return None
    last_seen = np.arange(len(prompt.ids))
    for positions in prompt.visual:
        last_seen[positions] = positions[-1]
    return last_seen


def n_needed(architecture: Architecture, request: Request) -> int:
    """How many tokens the wanted rows depend on."""
    if not architecture.shares_prefixes:
        return len(request.prompt.ids)
    last = request.positions[-1]
    last_seen = horizon(architecture, request.prompt)
    return int(last if last_seen is None else last_seen[last]) + 1


def token_keys(architecture: Architecture, request: Request) -> Int64[np.ndarray, " token"]:
    """One key for each needed token. Equal prefixes of keys have equal activations."""
    prompt = request.prompt
    if not (prompt.pictures or request.edits or prompt.n_bidirectional):
        return prompt.ids[: n_needed(architecture, request)]
    keys = prompt.ids.astype(np.uint64)
    for index, picture in enumerate(prompt.pictures):
        _mix(keys, prompt.visual[index] if prompt.layouts else np.array([0]), picture.digest)
    looks_ahead = bool(architecture.vision and architecture.vision.looks_ahead)
    for placed in request.edits:
        if placed.edit.in_tower:
            _mix(keys, prompt.visual[0][:1], digest(placed.edit.effect, placed.positions))
            continue
        _mix(keys, placed.positions, placed.edit.effect)
        for visual in prompt.visual if looks_ahead else ():
            # Where an image's tokens see each other, an edit to one changes them all.
            if edited := np.intersect1d(placed.positions, visual).tolist():
                _mix(keys, visual[:1], digest(placed.edit.effect, edited))
    if prompt.n_bidirectional:  # the first token depends on all those
        _mix(keys, np.array([0]), digest(keys[: prompt.n_bidirectional].tobytes()))
    return keys[: n_needed(architecture, request)].view(np.int64)


def _mix(keys: UInt64[np.ndarray, " token"], positions: Positions, content_hash: str) -> None:
    # An odd multiplier makes the order of edits matter, and keeps equal ones from cancelling.
    keys[positions] = keys[positions] * _ODD_MULTIPLIER + np.uint64(int(content_hash[:16], 16))
