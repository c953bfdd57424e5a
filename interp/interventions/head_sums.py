"""What some attention heads write to the stream, as one vector."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from interp.arguments import HEAD_PAIRS, checked
from interp.cache.first_tokens import without_stray_rows
from interp.cache.reading import Cache
from interp.encoding.encoder import Encoder
from interp.errors import InputError
from interp.layers import Tap
from interp.models.model import Model
from interp.probing.origins import Origin, group_keys, remember
from interp.tracing.run import Runner

_CHUNK_ROWS = 2**14


@checked(heads=HEAD_PAIRS)
def sum_of_heads(
    model: Model, cache: Cache, heads: Sequence[tuple[int, int]]
) -> Float[Tensor, " d_model"]:
    """The sum of what these (layer, head) pairs write to the stream, as a mean over a cache's rows.

    The cache has the site "heads". At the last token of few-shot prompts, this is the function
    vector of Todd et al. (2024). `steering_sweep` knows the groups that it came from.
    """
    cache = cache.at("heads")
    if cache.settings["weights"] != model.weights_id():
        raise InputError(f"The cache is of other weights than those of {model.name}.")
    runner = Runner(Encoder(model))
    runner.check_sites(["attention"])
    total = torch.zeros(model.d_model)
    for layer in dict.fromkeys(layer for layer, _ in heads):
        chosen = sorted({head for its_layer, head in heads if its_layer == layer})
        means = _mean_row(cache, layer)
        if chosen[-1] >= len(means):
            raise InputError(
                f"The heads of layer {layer} are 0 to {len(means) - 1}, not {chosen[-1]}."
            )
        kept = torch.zeros_like(means)
        kept[chosen] = means[chosen]
        total += _projected(runner, layer, kept)
    remember(total, Origin(group_keys(cache.examples), "residual"))
    return total


def _mean_row(cache: Cache, layer: int) -> Float[Tensor, "head d_head"]:
    is_kept = torch.from_numpy(without_stray_rows(cache, None))
    chunks = cache.chunks(_CHUNK_ROWS)
    by_chunk = is_kept.split([sum(chunk.n_rows) for chunk in chunks])
    sums = [
        c.vectors(layer)[kept].double().sum(0) for c, kept in zip(chunks, by_chunk, strict=True)
    ]
    return (torch.stack(sums).sum(0) / is_kept.sum()).float()


@torch.no_grad()
def _projected(
    runner: Runner, layer: int, heads: Float[Tensor, "head d_head"]
) -> Float[Tensor, " d_model"]:
    """Without the projection's bias, which belongs to no head."""
    project = runner.engine.module_at(Tap("heads", layer))
    writer = runner.engine.module_at(Tap("attention", layer))
    if project not in writer.modules():
        raise InputError("In this model a norm follows attention, so heads do not add up.")
    model = runner.encoder.model
    rows = torch.stack([heads.flatten(), torch.zeros(heads.numel())])
    written, bias = project(rows.to(next(project.parameters()).device, model.dtype)).float().cpu()
    return written - bias
