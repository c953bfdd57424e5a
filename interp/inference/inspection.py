"""What a model is made of, and how it will read an example."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from interp import figures
from interp.arguments import checked
from interp.encoding.encoder import Encoder
from interp.encoding.prompts import Prompt
from interp.encoding.regions import regions_of
from interp.errors import about
from interp.examples import Example
from interp.models.model import Model

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_CHARACTERS = 70


@dataclass(frozen=True)
class Inspection:
    architecture: dict[str, str | int]
    tokens: pd.DataFrame
    """The prompt as stretches of text and of visual tokens."""
    figure: Figure | None
    """The token grid over the first image, if there is one."""

    def __str__(self) -> str:
        facts = [f"{name}: {value}" for name, value in self.architecture.items()]
        return "\n".join([*facts, "", self.tokens.to_string(index=False)])


@checked()
def inspect(model: Model, example: Example) -> Inspection:
    """The architecture and one example's token layout. The model does not run."""
    with about(example.title):
        prompt = Encoder(model).encode(example)
        figure = _token_grid(prompt) if prompt.layouts else None
    return Inspection(_facts(model), _stretches(model, prompt), figure)


def _facts(model: Model) -> dict[str, str | int]:
    architecture = model.architecture
    kinds = Counter(architecture.block_kinds)
    shared = f"not shared, since {model.why_plain}" if model.why_plain else "run once"
    facts: dict[str, str | int] = {
        "Model": f"{model.name} ({architecture.model_type})",
        "Blocks": ", ".join(f"{count} {kind}" for kind, count in kinds.items()),
        "Width": model.d_model,
        "Shared prefixes": shared,
    }
    if tower := architecture.tower:
        facts["Vision tower"] = f"{tower.n_blocks} blocks of width {tower.width}"
    if architecture.sees:
        facts["Token geometry"] = "known" if architecture.vision else "unknown"
    return facts


def _stretches(model: Model, prompt: Prompt) -> pd.DataFrame:
    view_names = np.full(len(prompt.ids), "", object)
    for image, layout in enumerate(prompt.layouts):
        for index, view in enumerate(layout.views):
            box = ", ".join(f"{edge:.0f}" for edge in view.box)
            kind = "thumbnail" if view.thumbnail else "tokens"
            name = f"image {image}: {view.n_rows}x{view.n_columns} {kind} over ({box})"
            view_names[prompt.visual[image][layout.view_of == index]] = name
    changes = np.flatnonzero(view_names[1:] != view_names[:-1]) + 1
    return pd.DataFrame(
        {
            "start": positions[0],
            "n_tokens": len(positions),
            "content": view_names[positions[0]] or _excerpt(model, prompt.ids[positions]),
        }
        for positions in np.split(np.arange(len(view_names)), changes)
    )


def _excerpt(model: Model, ids: np.ndarray) -> str:
    text = repr(model.tokenizer.decode(ids))
    return text if len(text) <= _MAX_CHARACTERS else f"{text[:40]} ... {text[-25:]}"


def _token_grid(prompt: Prompt) -> Figure:
    layout = prompt.layouts[0]
    region_boxes = np.empty((0, 4), np.float32)
    if prompt.example.regions is not None:
        regions = regions_of(prompt).info
        region_boxes = regions.box[regions.image == 0]
    token_boxes = layout.boxes[~layout.in_thumbnail]
    return figures.token_grid(prompt.pictures[0].open(), token_boxes, region_boxes)
