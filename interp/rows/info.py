"""What each row of activations stands for."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np
import torch
from jaxtyping import Bool, Float32, Int64
from torch import Tensor


@dataclass(frozen=True)
class RowInfo:
    """A value for each row. -1 and NaN mean that a field does not apply."""

    position: Int64[np.ndarray, " row"]
    """A pooled row has 0 if position 0 is in it unasked."""
    token_id: Int64[np.ndarray, " row"]
    image: Int64[np.ndarray, " row"]
    """Which of the example's images the row lies on."""
    box: Float32[np.ndarray, "row 4"]
    thumbnail: Bool[np.ndarray, " row"]
    """Whether the row is from a second, coarser view of what the image's tiles show."""

    @classmethod
    def blank(cls, n_rows: int) -> "RowInfo":
        position, token_id, image = np.full((3, n_rows), -1)
        box = np.full((n_rows, 4), np.nan, np.float32)
        return cls(position, token_id, image, box, thumbnail=np.zeros(n_rows, bool))

    def __len__(self) -> int:
        return len(self.position)


ROW_ID = "row_id"
_FIELDS = [field.name for field in fields(RowInfo)]
INFO_TENSORS = (*_FIELDS, ROW_ID)


def as_tensors(parts: Sequence[RowInfo]) -> dict[str, Tensor]:
    """Each field, with the parts end to end."""
    return {
        name: torch.from_numpy(np.concatenate([getattr(part, name) for part in parts]))
        for name in _FIELDS
    }
