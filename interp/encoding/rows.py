"""From a prompt's chosen tokens to rows: what each row stands for, and how they are pooled."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch

from interp.encoding.encoder import Encoder
from interp.encoding.prompts import Positions, Prompt
from interp.encoding.regions import need_geometry, regions_of
from interp.errors import InputError
from interp.layers import Tokens
from interp.rows.info import RowInfo
from interp.rows.pooling import Pooling, example_pooling, mean_leaves_out_first

POOLS = ("mean", "mean-with-first", "last", "regions", "parts")


@dataclass(frozen=True)
class PooledRows:
    pooling: Pooling
    info: RowInfo


def token_rows(prompt: Prompt, positions: Positions) -> RowInfo:
    """A row for each of these tokens."""
    return joined_token_rows([prompt], [positions])


def joined_token_rows(prompts: Sequence[Prompt], positions: Sequence[Positions]) -> RowInfo:
    """The same for several prompts, end to end."""
    pairs = list(zip(prompts, positions, strict=True))
    rows = RowInfo.blank(sum(map(len, positions)))
    np.concatenate(positions, out=rows.position)
    np.concatenate([prompt.ids[chosen] for prompt, chosen in pairs], out=rows.token_id)
    first_row = 0
    for prompt, chosen in pairs:
        for image, layout in enumerate(prompt.layouts):
            _, row, token = np.intersect1d(chosen, prompt.visual[image], return_indices=True)
            rows.image[first_row + row] = image
            rows.box[first_row + row] = layout.boxes.numpy()[token]
            rows.thumbnail[first_row + row] = layout.in_thumbnail[token]
        first_row += len(chosen)
    return rows


def pooled_rows(
    encoder: Encoder, prompt: Prompt, rows: RowInfo, *, tokens: Tokens, pool: str
) -> PooledRows:
    """`rows` are those of the selection `tokens`, and `pool` is one of POOLS."""
    if pool == "last":
        last = RowInfo(*(values[-1:] for values in vars(rows).values()))
        return PooledRows(Pooling.means([len(rows)], len(rows) - 1), last)
    if pool in ("mean", "mean-with-first"):
        begins_at_0 = rows.position[0] == 0 and rows.token_id[0] >= 0
        like = "all" if mean_leaves_out_first(tokens) else 0
        return _mean_of(len(rows), bool(begins_at_0), pool, like)
    if pool == "regions":
        need_geometry(prompt)
        pooling = encoder.area_weights.pooling(prompt, rows)
        if pooling is None:
            raise InputError("Pooling by regions needs the image's tokens. Choose tokens 'image'.")
        return PooledRows(pooling, regions_of(prompt).info)
    if not isinstance(tokens, str) or tokens not in prompt.example.spans:
        raise InputError("Pooling by parts needs the name of one of its spans as the tokens.")
    in_part = np.stack([np.isin(rows.position, part) for part in encoder.span(prompt, tokens)])
    if pool == "parts":  # as in a mean, position 0 is left out unless it is all that there is
        in_part[:, rows.position == 0] &= in_part.sum(1, keepdims=True) == 1
    counts = torch.from_numpy(in_part).float()
    weights = counts / counts.sum(1, keepdim=True).clamp(min=1)
    pooling = Pooling.from_matrix(weights)
    info = RowInfo.blank(len(weights))
    info.position[pooling.draws_on(rows.position == 0)] = 0
    return PooledRows(pooling, info)


@lru_cache(1024)
def _mean_of(n_rows: int, begins_at_0: bool, pool: str, tokens: str | int) -> PooledRows:
    pooling = example_pooling([n_rows], [0 if begins_at_0 else -1], pool=pool, tokens=tokens)
    info = RowInfo.blank(1)
    if begins_at_0 and n_rows == 1 and pool == "mean":
        info.position[0] = 0
    return PooledRows(pooling, info)
