"""An example's attention patterns, straight from a pass."""

import torch
from jaxtyping import Float
from torch import Tensor

from interp.arguments import checked
from interp.edits import Edits
from interp.encoding.attended import attended, check_pattern_size
from interp.encoding.encoder import Encoder
from interp.errors import about
from interp.examples import Example
from interp.layers import PATTERN, Layers, Tap, Tokens
from interp.models.model import Model
from interp.rows.attended import Onto
from interp.tracing.activations import with_n_keys
from interp.tracing.requests import make_requests
from interp.tracing.run import Runner


@checked()
def attention(
    model: Model,
    example: Example,
    *,
    layers: Layers = None,
    tokens: Tokens = "last",
    onto: Onto | None = None,
    edits: Edits = None,
) -> Float[Tensor, "layer head token key"]:
    """How much each of `tokens` attends to each token, or with `onto` to each region or span.

    `layers` are by default all that have softmax attention: `model.architecture.layers("pattern")`.
    A region gets each visual token's weight times the share of that token which it covers.
    """
    architecture = model.architecture
    taps = [Tap(PATTERN, layer) for layer in architecture.choose_layers(PATTERN, layers)]
    encoder = Encoder(model)
    (request,) = make_requests(encoder, [example], tokens=tokens, edits=edits)
    n_keys = len(request.prompt.ids)
    with about(example.title):
        n_heads = sum(architecture.row_shape(tap)[0] for tap in taps)
        check_pattern_size(len(request.positions), n_keys, n_heads)
        weights = attended(encoder, request.prompt, n_keys).weights(onto)[:-1] if onto else None
    (rows,) = Runner(encoder).read([request], taps)
    patterns = torch.stack([with_n_keys(rows[tap].cpu(), n_keys).transpose(0, 1) for tap in taps])
    return patterns if weights is None else patterns @ weights.T
