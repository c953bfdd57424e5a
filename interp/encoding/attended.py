"""What a prompt's tokens stand for as the keys of attention."""

import numpy as np
import torch

from interp.encoding.encoder import Encoder
from interp.encoding.prompts import Prompt
from interp.encoding.regions import regions_of
from interp.encoding.rows import token_rows
from interp.encoding.selection import select
from interp.errors import InputError
from interp.geometry import overlaps
from interp.rows.attended import Attended

MAX_PATTERN_BYTES = 2**32
"""Of one example, which a pass holds before it pools or sums them."""


def attended(encoder: Encoder, prompt: Prompt, n_keys: int) -> Attended:
    tokens = token_rows(prompt, np.arange(n_keys))
    spans = {name: select(encoder, prompt, name) for name in prompt.example.spans}
    if prompt.example.regions is None or prompt.lacks_geometry:
        return Attended(tokens, None, spans)
    regions = regions_of(prompt)
    coverage = torch.zeros(len(regions), n_keys)
    for image in regions.image.unique().tolist():
        on_image = (regions.image == image).nonzero()
        keys = torch.from_numpy(np.flatnonzero(tokens.image == image))
        if len(keys):
            boxes = torch.from_numpy(tokens.box)[keys]
            areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
            coverage[on_image, keys] = (
                overlaps(regions.shapes[on_image[:, 0]], boxes) / areas
            ).float()
    return Attended(tokens, coverage, spans)


def check_pattern_size(n_rows: int, n_keys: int, n_heads: int) -> None:
    """`n_heads` counts those of all the wanted layers."""
    n_bytes = torch.float32.itemsize * n_rows * n_keys * n_heads
    if n_bytes > MAX_PATTERN_BYTES:
        raise InputError(
            f"The patterns of {n_rows:,} tokens over {n_keys:,} keys take {n_bytes / 2**30:.0f} "
            f"GB, and the limit is {MAX_PATTERN_BYTES // 2**30}. Choose fewer tokens or layers."
        )
