"""One example's regions, compared with each other."""

import torch.nn.functional as F
from torch import Tensor

from interp.cache.reading import Cache
from interp.layers import Layer


def region_similarity(cache: Cache, id: str, layer: Layer) -> Tensor:
    """The cosine of each of an example's regions with each other one, as [region, region]."""
    unit = F.normalize(cache.regions(id, layer), dim=1)
    return unit @ unit.T
