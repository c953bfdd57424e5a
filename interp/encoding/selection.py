"""Which tokens of a prompt are read, and which are edited."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from interp.changes import Cut
from interp.edits import Edit
from interp.encoding.encoder import Encoder
from interp.encoding.patches import select_patches
from interp.encoding.prompts import Positions, Prompt
from interp.encoding.regions import region_positions
from interp.errors import InputError
from interp.examples import Example
from interp.layers import CLASS_TOKEN, Regions, Tokens, as_slice, is_named
from interp.models.architecture import Architecture
from interp.models.encoders import CLASS, REGISTER, TOKEN_IDS
from interp.models.model import Model


@dataclass(frozen=True, eq=False)
class PlacedEdit:
    edit: Edit
    positions: Positions
    """Of tokens, or in the vision tower of patches."""


def select(encoder: Encoder, prompt: Prompt, tokens: Tokens, regions: Regions = None) -> Positions:
    """The tokens that touch `regions` if those are given, and else `tokens`, in sequence order."""
    if regions is not None:
        return region_positions(prompt, regions)
    if isinstance(tokens, str) and tokens == "last":
        return np.array([len(prompt.ids) - 1])
    if (stretch := as_slice(tokens)) is not None:
        positions = np.arange(len(prompt.ids))[stretch]
    elif isinstance(tokens, str):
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
    if name == "image":
        return _image_positions(prompt)
    if name == "response" and prompt.example.reply:
        return np.arange(prompt.n_before_reply, n_tokens)
    if name in (CLASS_TOKEN, "registers") and name not in prompt.example.spans:
        return _leading_positions(encoder.model, prompt, name)
    parts = encoder.span(prompt, name)
    if name == "assistant" and name not in prompt.example.spans:
        parts.append(np.arange(prompt.n_before_reply, n_tokens))
    return np.unique(np.concatenate([np.empty(0, np.int64), *parts]))


def _leading_positions(model: Model, prompt: Prompt, name: str) -> Positions:
    """An encoder's class token, or its registers."""
    if model.architecture.reads_text:
        has_class = name == CLASS_TOKEN and prompt.ids[0] == model.tokenizer.cls_token_id
        positions = np.arange(1 if has_class else 0)
    else:
        positions = np.flatnonzero(
            prompt.ids == TOKEN_IDS[CLASS if name == CLASS_TOKEN else REGISTER]
        )
    if not len(positions):
        raise InputError(f"It has no span {name!r}, and {model.name} gives it no such token.")
    return positions


def default_tokens(model: Model, examples: Sequence[Example]) -> str:
    if all(example.images for example in examples):
        return "image"
    has_class = model.architecture.looks_both_ways and model.tokenizer.cls_token_id is not None
    return CLASS_TOKEN if has_class else "last"


def _image_positions(prompt: Prompt) -> Positions:
    """Every visual token that is not a thumbnail's."""
    if not prompt.pictures:
        raise InputError("It has no image. Choose the tokens 'last' or 'all' instead.")
    if prompt.lacks_geometry:
        return np.concatenate(prompt.visual)
    pairs = zip(prompt.visual, prompt.layouts, strict=True)
    return np.concatenate([positions[~layout.in_thumbnail] for positions, layout in pairs])


def edited_tokens(encoder: Encoder, prompt: Prompt, tokens: Tokens, regions: Regions) -> Positions:
    """The tokens that an edit acts on, which are the same in a replay as they were in `generate`.

    So what counts from the end means the prompt's end. An edit on the "response" also acts on the
    token before it, from which the first token of the response is predicted.
    """
    if _counts_from_the_end(tokens):
        prompt = replace(prompt, ids=prompt.ids[: prompt.n_before_reply])
    positions = select(encoder, prompt, tokens, regions)
    if regions is None and isinstance(tokens, str) and tokens == "response" and positions[0] > 0:
        return np.concatenate([positions[:1] - 1, positions])
    return positions


def check_nothing_wanted_is_cut(prompt: Prompt, tokens: Tokens) -> None:
    """Refuse rows that would lack reasoning which the user gave, and would expect in them."""
    if not prompt.lost_reasoning:
        return
    turn = prompt.lost_reasoning[-1] + 1
    in_last_turn = turn == len(prompt.example.turns)
    if tokens == "all" or (in_last_turn and (tokens == "last" or not is_named(tokens))):
        raise InputError(
            f"The model's chat template cuts the reasoning of turn {turn}, "
            f"so the tokens {tokens!r} would be without it. Remove the reasoning, choose the "
            "tokens 'response', or give the last turn as prefill, with thinking on."
        )


def at_each_layer(architecture: Architecture, edits: Iterable[Edit]) -> Iterator[Edit]:
    """An edit at "all" layers becomes one for each. "final" is no layer of its own there."""
    for edit in edits:
        if edit.layer == "all":
            yield from (edit.at(k) for k in architecture.layers(edit.site) if k != "final")
        elif isinstance(edit.layer, tuple):
            yield from map(edit.at, edit.layer)
        else:
            yield edit


def _with_keys_placed(encoder: Encoder, prompt: Prompt, edit: Edit) -> Edit:
    """An edit that blocks attention gets the positions of its keys in this prompt."""
    cut = edit.change
    if not isinstance(cut, Cut):
        return edit
    if _counts_from_the_end(cut.tokens):
        prompt = replace(prompt, ids=prompt.ids[: prompt.n_before_reply])
    positions = select(encoder, prompt, cut.tokens, cut.regions)
    return replace(edit, change=replace(cut, positions=positions.tolist()))


def edits_by_layer(encoder: Encoder, prompt: Prompt, edits: Iterable[Edit]) -> Iterator[Edit]:
    """Each with one layer, and with its keys, if it has some."""
    placed = (_with_keys_placed(encoder, prompt, edit) for edit in edits)
    return at_each_layer(encoder.model.architecture, placed)


def place_edit(encoder: Encoder, prompt: Prompt, edit: Edit) -> PlacedEdit:
    """The edit with its positions in this prompt, checked against the model."""
    n_valued = check_edit(encoder.model.architecture, edit)
    if edit.in_tower:
        positions = select_patches(encoder.model, prompt, edit.tokens, edit.regions)
    else:
        positions = edited_tokens(encoder, prompt, edit.tokens, edit.regions)
    if n_valued is None:
        return PlacedEdit(edit, positions)
    if edit.regions is None and not isinstance(edit.tokens, str | slice):
        n_tokens = prompt.n_before_reply if _counts_from_the_end(edit.tokens) else len(prompt.ids)
        as_given = np.reshape(edit.tokens, -1) % n_tokens
        if not np.array_equal(as_given, positions):
            raise InputError("An edit with a value for each token takes its positions in order.")
    if n_valued != len(positions):
        raise InputError(
            f"An edit has values for {n_valued} tokens, but acts on {len(positions)}. "
            "Say which with tokens= or regions=, or set them all alike with ablate(value=)."
        )
    return PlacedEdit(edit, positions)


def check_edit(architecture: Architecture, edit: Edit) -> int | None:
    """Refuse an edit that does not fit the model. Returns how many tokens it has values for."""
    return edit.n_tokens(architecture.row_shape(edit.tap))


def _counts_from_the_end(tokens: Tokens) -> bool:
    if (stretch := as_slice(tokens)) is not None:
        return any(bound is not None and bound < 0 for bound in (stretch.start, stretch.stop))
    return tokens == "last" if isinstance(tokens, str) else bool((np.array(tokens) < 0).any())
