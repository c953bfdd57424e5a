"""The keys of an attention pattern, and how its weights are summed onto regions or spans."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from jaxtyping import Float, Int64
from torch import Tensor

from interp.errors import InputError
from interp.rows.info import RowInfo

Onto = Literal["regions", "spans"]


@dataclass(frozen=True)
class Attended:
    """An example's tokens, from the first up to the last that a chosen row can see."""

    tokens: RowInfo
    coverage: Float[Tensor, "region key"] | None
    """The share of each visual token's box that each region covers, in every view."""
    spans: Mapping[str, Int64[np.ndarray, " position"]]

    def weights(self, onto: Onto) -> Float[Tensor, "place key"]:
        """A row for each region or span, and a last one for the whole image or the whole text."""
        if onto == "regions":
            if self.coverage is None:
                raise InputError("It has no regions, or the model's token geometry is unknown.")
            return torch.cat([self.coverage, torch.from_numpy(self.tokens.image >= 0)[None]])
        if not self.spans:
            raise InputError("It has no spans to sum attention onto. Give it some.")
        in_span = [np.isin(self.tokens.position, positions) for positions in self.spans.values()]
        return torch.tensor(np.array([*in_span, np.ones(len(self.tokens))]), dtype=torch.float32)
