"""What a model is made of, and how it will read an example."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from interp import figures
from interp.encoding.prompts import Encoder
from interp.encoding.selection import region_rows
from interp.errors import about
from interp.examples import Example
from interp.models.model import Model


@dataclass(frozen=True)
class Inspection:
    architecture: dict[str, Any]
    tokens: pd.DataFrame
    """The prompt as stretches of text and of visual tokens."""
    figure: Any
    """The token grid over the first image, if there is one."""

    def __str__(self) -> str:
        lines = [f"{name}: {value}" for name, value in self.architecture.items()]
        return "\n".join([*lines, "", self.tokens.to_string(index=False)])


def inspect(model: Model, example: Example) -> Inspection:
    """The architecture and one example's token layout. The model does not run."""
    with about(example.title):
        prompt = Encoder(model).encode(example)
        regions = None if example.regions is None else region_rows(prompt)
    kinds = getattr(model.text_config, "layer_types", None) or ["full_attention"] * model.n_layers
    architecture = {
        "Model": f"{model.name} ({model.config.model_type})",
        "Blocks": ", ".join(f"{kinds.count(kind)} {kind}" for kind in dict.fromkeys(kinds)),
        "Width": model.d_model,
        "Shared prefixes": "run once" if model.branches else "not shared for this architecture",
    }
    if model.sees:
        tower = model.config.vision_config
        n_blocks = getattr(tower, "depth", None) or getattr(tower, "num_hidden_layers", "?")
        architecture["Vision tower"] = (
            f"{n_blocks} blocks of width {getattr(tower, 'hidden_size', '?')}"
        )
        architecture["Token geometry"] = "known" if model.vision else "unknown"
    names = np.full(len(prompt.ids), "", object)
    for index, (layout, at) in enumerate(zip(prompt.layouts, prompt.visual, strict=False)):
        for number, view in enumerate(layout.views):
            box = ", ".join(f"{edge:.0f}" for edge in view.box)
            kind = "thumbnail" if view.thumbnail else "tokens"
            names[at[layout.view_of == number]] = (
                f"image {index}: {view.n_rows}x{view.n_columns} {kind} over ({box})"
            )
    lines = []
    for at in np.split(np.arange(len(names)), np.flatnonzero(names[1:] != names[:-1]) + 1):
        text = repr(model.tokenizer.decode(prompt.ids[at]))
        text = text if len(text) <= 70 else f"{text[:40]} ... {text[-25:]}"
        lines.append({"start": at[0], "n_tokens": len(at), "content": names[at[0]] or text})
    figure = None
    if prompt.layouts:
        own = () if regions is None else regions.box[regions.image == 0]
        layout = prompt.layouts[0]
        figure = figures.token_grid(prompt.pictures[0].open(), layout.boxes[layout.main], own)
    return Inspection(architecture, pd.DataFrame(lines), figure)
