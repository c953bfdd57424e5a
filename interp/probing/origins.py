"""Which groups a direction was fitted on, so that it is never scored on them.

A direction is a plain tensor that users scale, negate and convert, which would lose any mark on
it. So the directions that this process has fitted are kept here, and are known by their angle.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch.nn.functional as F
from jaxtyping import Float, Int64
from torch import Tensor

from caches import digest
from interp.cache.records import Message, Record

_MIN_COSINE = 0.9999
"""Rounding to bfloat16 keeps a direction within this."""


@dataclass(frozen=True, eq=False)
class Origin:
    keys: Int64[np.ndarray, " key"]
    """Those of `group_keys`."""
    site: str


_FITTED: deque[tuple[Float[Tensor, " d"], Origin]] = deque(maxlen=4096)


def remember(direction: Float[Tensor, "*shape"], origin: Origin) -> None:
    _FITTED.appendleft((F.normalize(direction.flatten(), dim=0), origin))


def origin_of(vector: Float[Tensor, "*shape"]) -> Origin | None:
    """That of the nearest fitted direction, and of the latest among equals."""
    unit = F.normalize(vector.flatten().double(), dim=0)
    best_cosine = _MIN_COSINE
    best = None
    for direction, origin in _FITTED:
        if len(direction) == len(unit):
            cosine = abs(float(F.normalize(direction.double(), dim=0) @ unit))
            if cosine > best_cosine + 1e-12:
                best_cosine = cosine
                best = origin
    return best


def group_keys(records: Iterable[Record]) -> Int64[np.ndarray, " key"]:
    """Hashes of their groups, their conversations, and those without a last assistant turn."""
    keys = []
    for record in records:
        images = [image["key"] for image in record.images]
        messages = record.messages
        question = messages[:-1] if messages[-1]["role"] == "assistant" else messages
        keys += [group_key(record.group), text_key(messages, images), text_key(question, images)]
    return np.unique(np.array(keys, np.int64))


def text_key(messages: Sequence[Message], images: Sequence[str]) -> int:
    return int(digest(messages, images)[:15], 16)


def group_key(group: str) -> int:
    return int(digest(group)[:15], 16)
