"""Laying requests out in one pass: their edits and, on the tree, their embeddings and positions."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int64
from torch import Tensor

from interp.edits import Edit
from interp.encoding.pictures import Picture
from interp.encoding.prompts import Prompt
from interp.tracing.engine import Engine
from interp.tracing.mixers import on_device
from interp.tracing.requests import Request
from interp.tracing.vision import PictureView, Tower
from interp.tracing.visit import PassEdit


class Stretch(NamedTuple):
    """The tokens of one request that run in a pass, side by side in its flattened batch."""

    request: Request
    start: int
    stop: int
    """Positions in the request's prompt."""
    offset: int
    """Where the token at `start` lies in the pass."""
    n_later: int = 0
    """The request's needed tokens that are left for a later pass."""

    def holds(self, positions: Int64[np.ndarray, " n"]) -> np.ndarray:
        return np.asarray((positions >= self.start) & (positions < self.stop))

    def in_pass(self, positions: Int64[np.ndarray, " n"]) -> Int64[np.ndarray, " n"]:
        return positions - self.start + self.offset


@dataclass(frozen=True)
class _ViewInPass:
    view: PictureView
    tokens: slice
    """Which of the view's tokens run."""
    places: Int64[np.ndarray, " token"]
    """Where those lie in the pass."""


def pass_edits(stretches: Sequence[Stretch]) -> list[PassEdit]:
    """Each edit once, with all the tokens of the pass that it acts on, in each request's order."""
    tokens: dict[tuple[int, Edit], list[np.ndarray]] = defaultdict(list)
    chosen: dict[tuple[int, Edit], list[np.ndarray]] = defaultdict(list)
    for stretch in stretches:
        for turn, placed in enumerate(stretch.request.edits):
            if placed.edit.in_tower:
                continue
            running = np.flatnonzero(stretch.holds(placed.positions))
            tokens[turn, placed.edit].append(stretch.in_pass(placed.positions[running]))
            chosen[turn, placed.edit].append(running)
    return [
        PassEdit(edit, _joined(tokens[turn, edit]), _joined(chosen[turn, edit]))
        for turn, edit in sorted(tokens, key=lambda key: key[0])
    ]


def tower_edits(request: Request) -> list[PassEdit]:
    """For a pass in which the tower sees all the views of this one prompt."""
    return [
        PassEdit(
            placed.edit, torch.from_numpy(placed.positions), torch.arange(len(placed.positions))
        )
        for placed in request.tower_edits
    ]


def _joined(parts: Sequence[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.concatenate(parts))


def resumed_stream(stretches: Sequence[Stretch]) -> Float[Tensor, "token width"]:
    """The stream that a pass over the tree starts from."""
    parts = []
    for stretch in stretches:
        assert stretch.request.resume is not None
        end = len(stretch.request.resume) - stretch.n_later
        parts.append(stretch.request.resume[end - (stretch.stop - stretch.start) : end])
    return torch.cat(parts)


def needed_pictures(stretches: Sequence[Stretch]) -> Iterator[Picture]:
    return (needed.view.picture for needed in _views_in_pass(stretches))


def _views_in_pass(stretches: Sequence[Stretch]) -> Iterator[_ViewInPass]:
    for stretch in stretches:
        prompt = stretch.request.prompt
        if not prompt.pictures:
            continue
        for image, (layout, positions) in enumerate(
            zip(prompt.layouts, prompt.visual, strict=True)
        ):
            running = stretch.holds(positions)
            for index in np.unique(layout.view_of[running]).tolist():
                in_view = layout.view_of == index
                tokens = np.flatnonzero(running[in_view])
                yield _ViewInPass(
                    PictureView(stretch.request, image, index),
                    slice(tokens[0], tokens[-1] + 1),
                    stretch.in_pass(positions[in_view & running]),
                )


@torch.no_grad()
def decoder_inputs(
    engine: Engine, tower: Tower | None, stretches: Sequence[Stretch]
) -> dict[str, object]:
    """One packed row. Without a tower, image features are left out: the pass starts after them."""
    ids = np.concatenate([s.request.prompt.ids[s.start : s.stop] for s in stretches])
    positions = [position_ids(engine, s.request.prompt)[..., s.start : s.stop] for s in stretches]
    table = engine.twin.get_input_embeddings()
    # Gemma 3 numbers its image token past the end of the table. Features replace it anyway.
    device = table.weight.device
    embeddings = table(on_device(np.where(ids < len(table.weight), ids, 0), device))
    inputs: dict[str, object] = {
        "inputs_embeds": embeddings[None],
        "position_ids": on_device(np.concatenate(positions, axis=-1), device),
        "use_cache": False,
    }
    views = list(_views_in_pass(stretches))
    if views and tower:
        whole = tower.features([needed.view for needed in views])
        features = torch.cat([x[needed.tokens] for x, needed in zip(whole, views, strict=True)])
        places = on_device(np.concatenate([needed.places for needed in views]), device)
        embedded, *for_later_blocks = features.unbind(1)
        embeddings[places] = embedded.to(embeddings)
        if for_later_blocks:
            is_visual = places.new_zeros(len(ids), dtype=torch.bool).index_fill(0, places, True)
            inputs["visual_pos_masks"] = is_visual[None]
            inputs["deepstack_visual_embeds"] = for_later_blocks
    return inputs


def position_ids(engine: Engine, prompt: Prompt) -> Int64[np.ndarray, "*axis 1 token"]:
    """For the whole prompt. M-RoPE has three axes."""
    architecture = engine.architecture
    in_line = np.arange(len(prompt.ids))[None]
    if not (architecture.vision and architecture.vision.mrope):
        return in_line
    if not prompt.pictures:
        return np.broadcast_to(in_line, (3, *in_line.shape))
    assert architecture.tower
    merge = architecture.tower.config.spatial_merge_size
    views = [view for layout in prompt.layouts for view in layout.views]
    is_visual = np.isin(in_line, np.concatenate(prompt.visual))
    positions, _ = engine.twin.base_model.get_rope_index(
        torch.from_numpy(prompt.ids[None]),
        mm_token_type_ids=torch.from_numpy(is_visual).int(),
        image_grid_thw=torch.tensor([[1, v.n_rows * merge, v.n_columns * merge] for v in views]),
    )
    return np.asarray(positions.numpy())
