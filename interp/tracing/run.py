"""Running requests: on the tree where the model allows it, and else on the plain path."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import torch
from jaxtyping import Float
from torch import Tensor

from interp.encoding.encoder import Encoder
from interp.errors import OUT_OF_MEMORY, InputError
from interp.layers import Tap, depth
from interp.models.hardware import is_out_of_memory
from interp.models.model import Model
from interp.tracing.activations import Activations, Finished
from interp.tracing.engine import Engine
from interp.tracing.engines import checked_engine
from interp.tracing.lanes import Lanes
from interp.tracing.mixers import Memory
from interp.tracing.plain_path import Batch, batch_numbers, plain_batch
from interp.tracing.relay import Relay
from interp.tracing.requests import Request
from interp.tracing.tree_path import KeptState, TreeRun
from interp.tracing.vision import Tower

CPU_TOKENS = 1024
GPU_TOKENS = 8192
_CPU_VALUES = 2**19


def tokens_per_pass(model: Model) -> int:
    """On a CPU a pass should fit its caches, but a narrow model needs more to outweigh Python."""
    if model.device.type != "cpu":
        return GPU_TOKENS
    return min(max(CPU_TOKENS, _CPU_VALUES // model.d_model), GPU_TOKENS)


class Runner:
    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder
        checked = checked_engine(encoder.model)
        self.engine = checked.engine
        self.plain_engine = checked.check.plain if self.engine.on_tree else self.engine
        self._check = checked.check
        self._lanes = Lanes(self.engine)
        self._tower = Tower(self.engine, self._lanes, encoder)
        self.max_tokens = tokens_per_pass(encoder.model)
        # glibc keeps freed blocks up to the largest that it has seen freed, at most 32 MB. Without
        # this, every activation of every block is mapped, zeroed and unmapped anew.
        torch.empty(31 * 2**20, dtype=torch.uint8)

    def read(
        self,
        requests: Sequence[Request],
        taps: Sequence[Tap],
        *,
        start: int = 0,
        warm: Memory | None = None,
        kept: KeptState | None = None,
    ) -> list[Activations]:
        """Each request's rows at taps of the decoder, in the order asked. Options as in `run`."""
        by_request: list[Activations] = [{} for _ in requests]
        for finished in self.run(requests, taps, start=start, warm=warm, kept=kept):
            lengths = [len(requests[index].positions) for index in finished.requests]
            for tap, rows in finished.rows.items():
                for index, part in zip(finished.requests, rows.split(lengths), strict=True):
                    by_request[index][tap] = part
        return by_request

    def run(
        self,
        requests: Sequence[Request],
        taps: Sequence[Tap],
        *,
        start: int = 0,
        warm: Memory | None = None,
        kept: KeptState | None = None,
        relay: Relay | None = None,
    ) -> Iterator[Finished]:
        """Yield rows as they are finished. A pass that runs out of memory is split and retried.

        The taps are all in one stack, and in the tower a request's positions are patches. With
        `start`, earlier blocks are skipped and each request resumes from its own stream. On the
        tree, `warm` holds prefixes that the requests begin with and want no rows of, `kept`
        receives the state of every token, and `relay` takes a prefix from one run to the next.
        """
        edits = (placed.edit for request in requests for placed in request.edits)
        self.check_sites({tap.site for tap in taps} | {edit.site for edit in edits})
        waiting = list(range(len(requests)))
        while waiting:
            done: set[int] = set()
            attempt = [requests[index] for index in waiting]
            try:
                for finished in self._passes(attempt, taps, start, warm, kept, relay):
                    indices = [waiting[index] for index in finished.requests]
                    done.update(indices)
                    yield Finished(indices, finished.rows)
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
                self._halve_passes()
                if kept:  # half a state is no use, so the caller starts again
                    raise
            waiting = [index for index in waiting if index not in done]

    def check_sites(self, sites: Iterable[str]) -> None:
        for site in sites:
            self._check.check_site(site)

    def logits(
        self, final: Float[Tensor, "row width"], token_ids: Sequence[int] | None = None
    ) -> Float[Tensor, "row token"]:
        """The model's own logits from normed states, for all tokens or for a few."""
        self.encoder.model.check_vocabulary()
        if self._check.head_is_exact:
            return self.engine.head_logits(final, token_ids)
        if final.requires_grad:
            raise InputError(
                f"{self.encoder.model.name} makes its logits in a way of its own, through which no "
                "gradient is taken."
            )
        if not self._check.own_logits_are_exact:
            raise InputError(
                f"The logits of {self.encoder.model.name} do not follow from its last layer alone, "
                "so they cannot be given. Its activations can be captured."
            )
        logits = self._check.plain.own_logits(final)
        return logits if token_ids is None else logits[:, list(token_ids)]

    def normed(self, stream: Float[Tensor, "row width"]) -> Float[Tensor, "row width"]:
        """Any layer of the stream, as the vocabulary head would get it if it were the last."""
        self.encoder.model.check_vocabulary()
        if not self._check.final_follows_from_the_stream:
            raise InputError(
                f"The last state of {self.encoder.model.name} does not follow from its stream "
                "alone, so no other layer can be read as if it were the last."
            )
        return self._check.plain.normed(stream)

    def blocks_run(self, tap: Tap, *, start: int) -> range:
        """The blocks that a run from `start` to this layer of the stream goes through."""
        first = start if self.engine.can_start_at(start) else 0
        return range(first, depth(tap.layer, self.engine.architecture.decoder.n_blocks))

    def _passes(
        self,
        requests: Sequence[Request],
        taps: Sequence[Tap],
        start: int,
        warm: Memory | None,
        kept: KeptState | None,
        relay: Relay | None,
    ) -> Iterator[Finished]:
        engine = self.engine
        if engine.architecture.site(taps[0].site).stack == "tower":
            patches = self._tower.read(requests, taps)
            return (Finished([index], rows) for index, rows in enumerate(patches))
        if not engine.on_tree:
            return self._plain_passes(requests, taps, start if engine.can_start_at(start) else 0)
        return iter(
            TreeRun(
                engine,
                requests,
                taps,
                max_tokens=self.max_tokens,
                lanes=self._lanes,
                tower=self._tower,
                start=start,
                warm=warm,
                kept=kept,
                relay=relay,
            )
        )

    def _plain_passes(
        self, requests: Sequence[Request], taps: Sequence[Tap], start: int
    ) -> Iterator[Finished]:
        def trace(engine: Engine, batch: Batch) -> Finished:
            return Finished(batch.requests, engine.trace(engine.base, batch.inputs, batch.visit))

        by_batch = batch_numbers(self.engine, requests, self.max_tokens)
        batches = (plain_batch(self.encoder, requests, each, taps, start) for each in by_batch)
        # The longest come first. One that is over the budget runs alone.
        n_long = sum(len(request.prompt.ids) > self.max_tokens for request in requests)
        for batch in islice(batches, n_long):
            yield trace(self.engine, batch)
        yield from self._lanes.map(trace, batches, len(by_batch) - n_long)

    def _halve_passes(self) -> None:
        if self.max_tokens == 1 and self._tower.n_views_at_once == 1:
            raise InputError(OUT_OF_MEMORY) from None
        self._lanes.n_lanes = 1
        self.max_tokens = max(self.max_tokens // 2, 1)
        self._tower.n_views_at_once = max(self._tower.n_views_at_once // 2, 1)
