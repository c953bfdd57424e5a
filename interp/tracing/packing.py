"""The decoder's inputs for one pass over the tree: embeddings, positions and edits, packed."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from interp.edits import Edit
from interp.encoding.prompts import Picture, Prompt
from interp.models.model import Model
from interp.tracing.engine import Changes, Engine
from interp.tracing.plan import Branch
from interp.tracing.requests import Request
from interp.tracing.vision import Tower

Work = Sequence[tuple[Request, Branch]]


def needed_views(work: Work) -> Iterator[tuple[Picture, int, np.ndarray, np.ndarray]]:
    """Each view with tokens in this pass: which of its tokens, and their nodes."""
    for request, branch in work:
        prompt = request.prompt
        for picture, layout, at in zip(prompt.pictures, prompt.layouts, prompt.visual, strict=True):
            running = (at >= branch.start) & (at < len(branch.path))
            for view in np.unique(layout.view_of[running]).tolist():
                own = layout.view_of == view
                yield picture, view, np.flatnonzero(running[own]), branch.path[at[own & running]]


@torch.no_grad()
def decoder_inputs(
    model: Model, engine: Engine, tower: Tower | None, work: Work, first_node: int
) -> dict[str, Any]:
    """Without a tower, image features are left out: the pass starts at a later layer."""
    ids = np.concatenate([r.prompt.ids[b.start : len(b.path)] for r, b in work])
    places = [position_ids(model, engine, r.prompt)[..., b.start : len(b.path)] for r, b in work]
    table = engine.twin.get_input_embeddings()
    # Gemma 3 numbers its image token past the end of the table. Features replace it anyway.
    tokens = torch.from_numpy(np.where(ids < len(table.weight), ids, 0))
    embeds = table(tokens.to(table.weight.device))
    inputs = {
        "inputs_embeds": embeds[None],
        "position_ids": torch.from_numpy(np.concatenate(places, axis=-1)),
        "use_cache": False,
    }
    views = list(needed_views(work))
    if views and tower:
        features = tower.features([(picture, view) for picture, view, _, _ in views])
        used = torch.cat([f[v[2][0] : v[2][-1] + 1] for f, v in zip(features, views, strict=True)])
        at = torch.from_numpy(np.concatenate([nodes for *_, nodes in views]) - first_node)
        embeds[at] = used[:, 0].to(embeds)
        if used.shape[1] > 1:
            is_visual = torch.zeros(len(ids), dtype=torch.bool).index_fill(0, at, True)
            inputs["visual_pos_masks"] = is_visual[None]
            inputs["deepstack_visual_embeds"] = list(used[:, 1:].unbind(1))
    return inputs


def position_ids(model: Model, engine: Engine, prompt: Prompt) -> np.ndarray:
    """[1, token], or [axis, 1, token] for M-RoPE, computed from the whole prompt."""
    plain = np.arange(len(prompt.ids))[None]
    if not (model.vision and model.vision.mrope):
        return plain
    if not prompt.pictures:
        return np.broadcast_to(plain, (3, *plain.shape))
    merge = model.config.vision_config.spatial_merge_size
    grids = [[1, v.n_rows * merge, v.n_columns * merge] for a in prompt.layouts for v in a.views]
    is_visual = np.isin(plain, np.concatenate(prompt.visual))
    found, _ = engine.base._module.get_rope_index(
        torch.from_numpy(prompt.ids[None]),
        mm_token_type_ids=torch.from_numpy(is_visual).int(),
        image_grid_thw=torch.tensor(grids),
    )
    return np.asarray(found.numpy())


def changes(work: Work, first_node: int) -> Changes:
    """Each edit once, with all the tokens of this pass that it acts on."""
    found: dict[tuple[int, Edit], list[np.ndarray]] = defaultdict(list)
    for request, branch in work:
        for order, (edit, at) in enumerate(request.edits):
            rows = np.flatnonzero((at >= branch.start) & (at < len(branch.path)))
            found[order, edit].append(np.stack([branch.path[at[rows]] - first_node, rows]))
    in_order = sorted(found.items(), key=lambda item: item[0][0])
    joined = [(edit, torch.from_numpy(np.concatenate(parts, 1))) for (_, edit), parts in in_order]
    return [(edit, both[0], both[1]) for edit, both in joined]


def resumed(work: Work) -> Tensor:
    """The stream that the pass starts from."""
    parts = []
    for request, branch in work:
        assert request.resume is not None
        skipped = len(branch.path) - len(request.resume)
        parts.append(request.resume[branch.start - skipped :])
    return torch.cat(parts)
