"""One example's regions, compared with each other."""

import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from interp.arguments import checked
from interp.cache.reading import Cache
from interp.layers import Layer


@checked()
def region_similarity(cache: Cache, id: str, layer: Layer) -> Float[Tensor, "region region"]:
    """The cosine of each of an example's regions with each other one."""
    unit = F.normalize(cache.regions(id, layer).flatten(1), dim=1)
    return unit @ unit.T
