"""Which tokens of a prompt are wanted, and how they become stored rows."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from interp.edits import Edit, Edits, Regions, Tokens, edits_for
from interp.encoding.prompts import Encoder, Prompt
from interp.errors import InputError
from interp.geometry import area_weights, bounding_boxes, overlaps
from interp.layers import choose_layers, site_layers

POOLS = ("mean", "regions", "parts")


@dataclass(frozen=True)
class Rows:
    """What each row stands for. -1 and NaN mean that a field does not apply."""

    position: Tensor
    token_id: Tensor
    image: Tensor
    box: Tensor

    @staticmethod
    def blank(n_rows: int) -> "Rows":
        none = torch.full((3, n_rows), -1)
        return Rows(none[0], none[1], none[2], torch.full((n_rows, 4), torch.nan))

    def __len__(self) -> int:
        return len(self.position)


def positions(encoder: Encoder, prompt: Prompt, tokens: Tokens) -> np.ndarray:
    """The chosen positions, in sequence order."""
    found, n_tokens = _positions(encoder, prompt, tokens), len(prompt.ids)
    if isinstance(tokens, str) and tokens in ("all", "last"):
        return found
    if not len(found):
        raise InputError(f"The selection {tokens!r} holds none of its tokens. Choose other tokens.")
    if found.min() < -n_tokens or found.max() >= n_tokens:
        raise InputError(f"It has {n_tokens} tokens, so not all of the positions {tokens}.")
    return np.unique(found % n_tokens)


def _positions(encoder: Encoder, prompt: Prompt, tokens: Tokens) -> np.ndarray:
    every = np.arange(len(prompt.ids))
    if not isinstance(tokens, str):
        return np.array(tokens, dtype=np.int64).reshape(-1)
    if tokens in ("all", "last"):
        return every if tokens == "all" else every[-1:].copy()
    if tokens == "image":
        if not prompt.pictures:
            raise InputError("It has no image. Choose the tokens 'last' or 'all' instead.")
        main = [at[layout.main] for at, layout in zip(prompt.visual, prompt.layouts, strict=False)]
        return np.concatenate(main or prompt.visual)
    if tokens == "response" and prompt.example.reply:
        return every[prompt.n_before_reply :]
    return np.concatenate([every[:0], *(p for p in encoder.span(prompt, tokens) if p is not None)])


def token_rows(prompt: Prompt, chosen: np.ndarray) -> Rows:
    image, box = np.full(len(prompt.ids), -1), np.full((len(prompt.ids), 4), np.nan, np.float32)
    for index, (at, layout) in enumerate(zip(prompt.visual, prompt.layouts, strict=False)):
        image[at], box[at] = index, layout.boxes.numpy()
    columns = (chosen, prompt.ids[chosen], image[chosen], box[chosen])
    return Rows(*map(torch.from_numpy, columns))


def patch_rows(encoder: Encoder, prompt: Prompt) -> Rows:
    """The vision tower's patches, without a thumbnail's."""
    model = encoder.model
    assert model.vision and model.vision.patch_boxes
    positions(encoder, prompt, "image")
    views = [(i, v) for i, layout in enumerate(prompt.layouts) for v in layout.views]
    boxes = [(i, model.vision.patch_boxes(model.config, v)) for i, v in views if not v.thumbnail]
    image = torch.cat([torch.full((len(box),), index) for index, box in boxes])
    box = torch.cat([box for _, box in boxes])
    return replace(Rows.blank(len(box)), position=torch.arange(len(box)), image=image, box=box)


def region_rows(prompt: Prompt) -> Rows:
    regions, owners = prompt.regions
    return replace(Rows.blank(len(owners)), image=owners, box=bounding_boxes(regions))


def region_weights(prompt: Prompt, rows: Rows) -> Tensor | None:
    """Area weights [region, row], or None unless the rows hold all of each image's tokens."""
    regions, owners = prompt.regions
    if not prompt.layouts:
        return None
    weights = torch.zeros(len(owners), len(rows))
    for index in owners.unique().tolist():
        own, layout, here = rows.image == index, prompt.layouts[index], owners == index
        if (rows.token_id >= 0).all():
            own &= torch.isin(rows.position, torch.from_numpy(prompt.visual[index][layout.main]))
        if own.sum() < layout.main.sum():
            return None
        weights[here.nonzero(), own.nonzero().T] = area_weights(regions[here], rows.box[own])
    return weights


def pooling(
    encoder: Encoder, prompt: Prompt, rows: Rows, tokens: Tokens, pool: str
) -> tuple[Tensor, Rows]:
    """Weights [pooled row, row], and what the pooled rows stand for."""
    if pool == "mean":
        return torch.full((1, len(rows)), 1 / len(rows)), Rows.blank(1)
    if pool == "regions":
        _need_geometry(prompt)
        weights = region_weights(prompt, rows)
        if weights is None:
            raise InputError("Pooling by regions needs the image's tokens. Choose tokens 'image'.")
        return weights, region_rows(prompt)
    if not isinstance(tokens, str) or tokens not in prompt.example.spans:
        raise InputError("Pooling by parts needs the name of one of its spans as the tokens.")
    inside = [np.isin(rows.position, [] if p is None else p) for p in encoder.span(prompt, tokens)]
    weights = torch.from_numpy(np.stack(inside)).float()
    return weights / weights.sum(1, keepdim=True).clamp(min=1), Rows.blank(len(weights))


def region_positions(prompt: Prompt, regions: Any) -> np.ndarray:
    """Every visual token that touches one of these regions, in any view."""
    _need_geometry(prompt)
    (shapes, owners), found = prompt.regions, []
    for index in np.array(regions, dtype=np.int64).reshape(-1).tolist():
        if not 0 <= index < len(owners):
            raise InputError(f"It has {len(owners)} regions, so no region {index}.")
        image = int(owners[index])
        areas = overlaps(shapes[index : index + 1], prompt.layouts[image].boxes)[0]
        # Edges that coincide up to rounding do not touch.
        found.append(prompt.visual[image][(areas > 1e-4 * areas.max()).numpy()])
    if not sum(map(len, found)):
        raise InputError(f"No visual token touches the regions {regions}.")
    return np.unique(np.concatenate(found))


def _need_geometry(prompt: Prompt) -> None:
    if prompt.pictures and not prompt.layouts:
        raise InputError("This model's token geometry is unknown, so regions cannot be placed.")


def chosen(encoder: Encoder, prompt: Prompt, tokens: Tokens, regions: Regions) -> np.ndarray:
    if regions is None:
        return positions(encoder, prompt, tokens)
    return region_positions(prompt, regions)


def place_edits(encoder: Encoder, prompt: Prompt, edits: Edits) -> list[tuple[Edit, np.ndarray]]:
    """The example's edits, checked, each with its positions."""
    model, placed = encoder.model, []
    for edit in edits_for(edits, prompt.example.id):
        if choose_layers(edit.layer, site_layers("residual", model.n_layers)) != [edit.layer]:
            raise InputError(f"An edit's layer is one number or 'final', not {edit.layer!r}.")
        # What counts from the end means the prompt's end, as it did while the reply was generated.
        explicit = None if isinstance(edit.tokens, str) else np.reshape(edit.tokens, -1)
        before = replace(prompt, ids=prompt.ids[: prompt.n_before_reply])
        from_end = edit.tokens == "last" if explicit is None else (explicit < 0).any()
        own = before if from_end else prompt
        at = chosen(encoder, own, edit.tokens, edit.regions)
        if (
            explicit is not None
            and edit.vector.ndim == 2
            and list(explicit % len(own.ids)) != list(at)
        ):
            raise InputError("An edit with a value for each token takes its positions in order.")
        if edit.vector.shape not in ((), (model.d_model,), (len(at), model.d_model)):
            raise InputError(
                f"An edit has values of shape {list(edit.vector.shape)} for {len(at)} tokens of "
                f"width {model.d_model}. Give one vector, or one for each token."
            )
        placed.append((edit, at))
    return placed
