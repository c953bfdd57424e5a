"""Which tokens of a prompt are read, and which are edited."""

from dataclasses import dataclass, replace

import numpy as np

from interp.edits import Edit
from interp.encoding.encoder import Encoder
from interp.encoding.prompts import Positions, Prompt
from interp.encoding.regions import region_positions
from interp.errors import InputError
from interp.layers import Regions, Tokens, choose_layers
from interp.models.architecture import Architecture


@dataclass(frozen=True, eq=False)
class PlacedEdit:
    edit: Edit
    positions: Positions


def select(encoder: Encoder, prompt: Prompt, tokens: Tokens, regions: Regions = None) -> Positions:
    """The tokens that touch `regions` if those are given, and else `tokens`, in sequence order."""
    if regions is not None:
        return region_positions(prompt, regions)
    if isinstance(tokens, str):
        positions = _named_positions(encoder, prompt, tokens)
    else:
        positions = _numbered_positions(tokens, len(prompt.ids))
    if not len(positions):
        raise InputError(f"The selection {tokens!r} holds none of its tokens. Choose other tokens.")
    return positions


def _numbered_positions(tokens: Tokens, n_tokens: int) -> Positions:
    positions = np.array(tokens, dtype=np.int64).reshape(-1)
    if ((positions < -n_tokens) | (positions >= n_tokens)).any():
        raise InputError(f"It has {n_tokens} tokens, so not all of the positions {tokens}.")
    return np.unique(positions % n_tokens)


def _named_positions(encoder: Encoder, prompt: Prompt, name: str) -> Positions:
    n_tokens = len(prompt.ids)
    if name == "all":
        return np.arange(n_tokens)
    if name == "last":
        return np.array([n_tokens - 1])
    if name == "image":
        return _image_positions(prompt)
    if name == "response" and prompt.example.reply:
        return np.arange(prompt.n_before_reply, n_tokens)
    return np.unique(np.concatenate([np.empty(0, np.int64), *encoder.span(prompt, name)]))


def _image_positions(prompt: Prompt) -> Positions:
    """Every visual token that is not a thumbnail's."""
    if not prompt.pictures:
        raise InputError("It has no image. Choose the tokens 'last' or 'all' instead.")
    if prompt.lacks_geometry:
        return np.concatenate(prompt.visual)
    pairs = zip(prompt.visual, prompt.layouts, strict=True)
    return np.concatenate([positions[~layout.in_thumbnail] for positions, layout in pairs])


def place_edit(encoder: Encoder, prompt: Prompt, edit: Edit) -> PlacedEdit:
    """The edit with its positions in this prompt, checked against the model."""
    n_valued = check_edit(encoder.model.architecture, edit)
    if _counts_from_the_end(edit.tokens):
        # That is the prompt's end, as it was while the reply was generated.
        prompt = replace(prompt, ids=prompt.ids[: prompt.n_before_reply])
    positions = select(encoder, prompt, edit.tokens, edit.regions)
    if n_valued is None:
        return PlacedEdit(edit, positions)
    if not isinstance(edit.tokens, str):
        as_given = np.reshape(edit.tokens, -1) % len(prompt.ids)
        if not np.array_equal(as_given, positions):
            raise InputError("An edit with a value for each token takes its positions in order.")
    if n_valued != len(positions):
        raise InputError(
            f"An edit has values for {n_valued} tokens, but acts on {len(positions)}. "
            "Give one row, or one for each token."
        )
    return PlacedEdit(edit, positions)


def check_edit(architecture: Architecture, edit: Edit) -> int | None:
    """Refuse an edit that does not fit the model. Returns how many tokens it has values for."""
    if architecture.site(edit.site).stack != "decoder":
        raise InputError(f"The site {edit.site!r} is in the vision tower, which is not edited.")
    if choose_layers(edit.layer, architecture.layers(edit.site)) != [edit.layer]:
        raise InputError(f"An edit's layer is one number or 'final', not {edit.layer!r}.")
    return edit.change.n_tokens(architecture.row_shape(edit.site))


def _counts_from_the_end(tokens: Tokens) -> bool:
    return tokens == "last" if isinstance(tokens, str) else bool((np.array(tokens) < 0).any())
