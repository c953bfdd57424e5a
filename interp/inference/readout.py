"""What a model holds, read straight from a pass with no cache."""

from jaxtyping import Float
from torch import Tensor

from interp.arguments import checked
from interp.encoding.encoder import Encoder
from interp.encoding.patches import select_patches
from interp.encoding.selection import edited_tokens
from interp.errors import InputError, about
from interp.examples import Example
from interp.layers import PATTERN, Layer, Regions, Tap, Tokens
from interp.models.model import Model
from interp.tracing.requests import Request
from interp.tracing.run import Runner


@checked()
def activations(
    model: Model,
    example: Example,
    *,
    layer: Layer,
    site: str = "residual",
    tokens: Tokens = "all",
    regions: Regions = None,
) -> Float[Tensor, "token *shape"]:
    """The rows of the very tokens that an edit with these arguments acts on."""
    if site == PATTERN:
        raise InputError("The site 'pattern' is read with interp.attention.")
    (chosen,) = model.architecture.choose_layers(site, [layer])
    tap = Tap(site, chosen)
    encoder = Encoder(model)
    with about(example.title):
        prompt = encoder.encode(example)
        if model.architecture.site(site).stack == "tower":
            request = Request(prompt, select_patches(model, prompt, tokens, regions))
        else:
            request = Request(prompt, edited_tokens(encoder, prompt, tokens, regions))
    (rows,) = Runner(encoder).read([request], [tap])
    return rows[tap].float().cpu()
