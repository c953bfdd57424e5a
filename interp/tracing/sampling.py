"""Choosing the next token of each reply: the likeliest, or a draw from the reply's own stream."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int64
from torch import Tensor
from transformers import (
    LogitsProcessorList,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None

    def processors(self) -> LogitsProcessorList:
        """In the order in which transformers' `generate` applies them."""
        processors = LogitsProcessorList([TemperatureLogitsWarper(float(self.temperature))])
        if self.top_k:
            processors.append(TopKLogitsWarper(self.top_k))
        if self.top_p and self.top_p < 1:
            processors.append(TopPLogitsWarper(self.top_p))
        return processors


class TokenChooser:
    """For a batch of replies, each with a seed. Without `sampling` it is greedy."""

    def __init__(self, sampling: Sampling | None, seeds: Sequence[int]) -> None:
        self._processors = sampling.processors() if sampling else None
        self._seeds = seeds
        self._streams: dict[int, torch.Generator] = {}

    def __call__(
        self, logits: Float[Tensor, "reply token"], replies: Sequence[int]
    ) -> Int64[Tensor, " reply"]:
        """`replies` are the places in the batch that these rows belong to."""
        if self._processors is None:
            return logits.argmax(-1)
        # With the largest logit at 0, no temperature is so low that a logit overflows.
        shifted = logits - logits.amax(-1, keepdim=True)
        probabilities = self._processors(None, shifted).softmax(-1)
        draws = [
            torch.multinomial(row, 1, generator=self._stream(reply, logits.device))
            for row, reply in zip(probabilities, replies, strict=True)
        ]
        return torch.cat(draws)

    def _stream(self, reply: int, device: torch.device) -> torch.Generator:
        if reply not in self._streams:
            self._streams[reply] = torch.Generator(device).manual_seed(self._seeds[reply])
        return self._streams[reply]
