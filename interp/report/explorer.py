"""What the report's explorer needs: pictures, regions, and their similarities at one byte each."""

import base64
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from interp.cache.reading import Cache, Record
from interp.cache.tables import BOX, tile_tokens
from interp.layers import Layer

_BUDGET_BYTES = 4_500_000
MAX_REGIONS = 2048


def explorer_data(cache: Cache, n_images: int) -> dict[str, Any] | None:
    """Examples spread evenly through the cache. Without regions, the visual tokens stand in."""
    by_region = cache.has_region_vectors
    if not by_region and (
        cache.settings["pool"] or cache.settings["tokens"] not in ("image", "all")
    ):
        return None
    usable = [
        r for r in cache.examples if (r.regions if by_region else r.images and r.images[0]["tiles"])
    ]
    at = np.unique(np.linspace(0, len(usable) - 1, max(0, min(n_images, len(usable)))).round())
    items = [_item(cache, usable[int(n)], by_region, _BUDGET_BYTES // len(at)) for n in at]
    return {"cache": cache.folder.name, "items": items} if items else None


def _item(cache: Cache, record: Record, by_region: bool, budget: int) -> dict[str, Any]:
    part, pool = cache.select([record.id]), "regions" if by_region else None
    table = part.table(pool=pool)
    rows = np.arange(len(table)) if by_region else tile_tokens(table)
    image = int(table["image"].iloc[rows[0]])
    on_image = rows[table["image"].to_numpy()[rows] == image]
    rows = on_image[:MAX_REGIONS]
    n_layers = np.clip(budget // (len(rows) * (len(rows) + 1) // 2), 1, len(cache.layers))
    layers = [
        cache.layers[int(n)] for n in np.linspace(len(cache.layers) - 1, 0, n_layers).round()[::-1]
    ]
    tokens = part.table() if not cache.settings["pool"] else table[:0]
    tokens = tokens.iloc[tile_tokens(tokens)]
    labels = record.region_labels.items() if by_region else ()
    limits = [f"the first {len(rows)} of {len(on_image)} regions"] * (len(rows) < len(on_image))
    limits += [f"{len(layers)} of {len(cache.layers)} layers"] * (len(layers) < len(cache.layers))
    return {
        "id": record.id,
        "text": "\n\n".join(f"{turn['role']}: {turn['content']}" for turn in record.messages),
        "size": record.images[image]["size"],
        "jpeg": _encoded(cache.store.read([record.images[image]["key"]], "jpeg")),
        "regions": table[BOX].to_numpy(float)[rows].round(1).tolist(),
        "names": [", ".join(f"{k} {v[n]}" for k, v in labels if v[n] is not None) for n in rows],
        "tokens": tokens.loc[tokens["image"] == image, BOX].to_numpy(float).round(1).tolist(),
        "layers": [_layer(layer, part.vectors(layer, pool=pool)[rows]) for layer in layers],
        "note": f"To keep the file small, this shows {' and '.join(limits)}." if limits else "",
    }


def _layer(layer: Layer, x: torch.Tensor) -> dict[str, Any]:
    """The lower triangle, row by row, in 255 steps from its least value to 1."""
    unit = F.normalize(x, dim=1)
    values = (unit @ unit.T)[tuple(torch.tril_indices(len(x), len(x)))]
    low = min(float(values.min()), 1 - 1e-6)
    steps = ((values - low) / (1 - low) * 255).round().clamp(0, 255).to(torch.uint8)
    return {"name": str(layer), "low": low, "steps": _encoded(steps)}


def _encoded(data: torch.Tensor) -> str:
    return base64.b64encode(data.numpy().tobytes()).decode()
