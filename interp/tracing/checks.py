"""What we believe of a loaded model, checked once on a few tokens against its own forward pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from interp.changes import Cut
from interp.edits import Edit
from interp.encoding.prompts import Prompt
from interp.errors import InputError, first_line
from interp.examples import Example
from interp.layers import FINAL, PATTERN, Tap
from interp.models.calls import Watcher
from interp.models.copies import copy_of
from interp.models.encoders import sample_inputs
from interp.models.hardware import is_out_of_memory
from interp.tracing.activations import Activations, concatenated
from interp.tracing.engine import Engine
from interp.tracing.lanes import Lanes
from interp.tracing.requests import Request
from interp.tracing.tree_path import TreeRun
from interp.tracing.visit import PassEdit, Visit

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_TOKENS = np.array([[11, 12, 13, 14], [11, 12, 15, 16]])
"""Two sequences that branch. Every vocabulary has these ids."""
_N_SHARED = 2
_PARTS_OF_A_BLOCK = ("attention", "mlp")
_LARGE = 16
_TOLERANCE = {torch.float32: 1e-3, torch.float64: 1e-3}
_HALF_TOLERANCE = 0.1
"""Relative errors. In half precision two ways of batching differ by a few percent."""


@dataclass(frozen=True)
class _OwnPass:
    stream: Float[Tensor, "token width"]
    """After the last block."""
    logits: Float[Tensor, "token vocabulary"]
    """Empty if the model gives none."""


class SelfCheck:
    """Each check runs when it is first needed, on twins that leave the user's hooks out."""

    def __init__(self, module: PreTrainedModel, watcher: Watcher) -> None:
        self._module = module
        self._watcher = watcher
        self._tolerance = _TOLERANCE.get(module.dtype, _HALF_TOLERANCE)
        self.plain = Engine(module, watcher, on_tree=False, with_hooks=False)
        self._inputs, length = sample_inputs(module, torch.from_numpy(_TOKENS))
        self._n_tokens = len(_TOKENS) * length
        self._last_layer = Tap("residual", self.plain.architecture.decoder.n_blocks)

    @cached_property
    def tree_fault(self) -> str | None:
        """Why the prefix tree does not give this model's activations, if it does not."""
        prompts = [Prompt(Example("check", token_ids=ids.tolist()), "", ids) for ids in _TOKENS]
        requests = [Request(prompt, np.arange(len(prompt.ids))) for prompt in prompts]
        try:
            engine = Engine(self._module, self._watcher, on_tree=True, with_hooks=False)
            taps = [self._last_layer]
            run = TreeRun(engine, requests, taps, max_tokens=_TOKENS.size, lanes=Lanes(engine))
            rows = concatenated([finished.rows for finished in run])
        except Exception as error:  # whatever the tree cannot do, the plain path does
            if is_out_of_memory(error):
                raise
            return f"the prefix tree fails on it: {first_line(error)}"
        is_exact = self._agree(rows[self._last_layer], self._own.stream)
        return None if is_exact else "the prefix tree gives other activations than its own pass"

    def check_plain_path(self) -> None:
        model_type = self.plain.architecture.model_type
        stream = self._own.stream
        if stream.shape != (self._n_tokens, self.plain.architecture.decoder.width):
            raise InputError(
                f"The blocks of {model_type} do not pass on one residual stream with a row for "
                "each token, so it is not traced. A prompt-tuning adapter has that effect too."
            )
        first, second = stream.unflatten(0, (len(_TOKENS), -1))[:, :_N_SHARED]
        architecture = self.plain.architecture
        if not (architecture.is_encoder or architecture.is_prefix_model) and not self._agree(
            first, second
        ):
            raise InputError(f"{model_type} is not causal: its tokens see later ones.")
        if not self._agree(self._plain_rows[self._last_layer], self._own.stream):
            raise InputError(
                f"{type(self._module).__name__} gives other activations than the model inside it "
                "does, as with a prompt-tuning or prefix-tuning adapter. Those are not traced: "
                "use a LoRA adapter, or merge this one."
            )

    def check_site(self, site: str) -> None:
        if site == PATTERN and not self._patterns_give_the_output:
            raise InputError(
                f"The attention of {self.plain.architecture.model_type} does not follow from its "
                "queries, keys and mask alone, so its patterns cannot be read or blocked."
            )
        if site in _PARTS_OF_A_BLOCK and not self._parts_add_up:
            raise InputError(
                f"In {self.plain.architecture.model_type} the outputs of attention and the MLP do "
                f"not add up to a block's change, so the site {site!r} would not be what the block "
                "adds. The sites 'residual' and 'heads' can be read and patched."
            )

    @cached_property
    def head_is_exact(self) -> bool:
        """Whether the vocabulary head, scaled as the configuration says, gives the logits."""
        if not self._agrees(
            lambda: self.plain.head_logits(self._plain_rows[FINAL]), self._own.logits
        ):
            return False
        if not self.own_logits_are_exact:
            return True
        # A cap on the logits that the configuration does not name shows only on large ones.
        large = _LARGE * self._plain_rows[FINAL]
        return self._agree(self.plain.head_logits(large), self.plain.own_logits(large))

    @cached_property
    def final_follows_from_the_stream(self) -> bool:
        rows = self._plain_rows
        return self._agrees(lambda: self.plain.normed(rows[self._last_layer]), rows[FINAL])

    @cached_property
    def own_logits_are_exact(self) -> bool:
        return self._agrees(
            lambda: self.plain.own_logits(self._plain_rows[FINAL]), self._own.logits
        )

    @cached_property
    def _own(self) -> _OwnPass:
        twin = copy_of(self._module, with_hooks=False)
        outputs = []
        last_block = self.plain.architecture.blocks(twin)[-1]
        try:
            with torch.no_grad(), last_block.register_forward_hook(lambda *a: outputs.append(a[2])):
                logits = getattr(twin(**self._inputs), "logits", torch.empty(0, 0))
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise InputError(
                f"The model's own forward pass fails on a few tokens: {first_line(error)}."
            ) from error
        stream = outputs[0] if isinstance(outputs[0], Tensor) else outputs[0][0]
        return _OwnPass(stream.flatten(0, -2), logits.flatten(0, -2))

    @cached_property
    def _plain_rows(self) -> Activations:
        try:
            return self._read([self._last_layer, FINAL])
        except Exception as error:
            if is_out_of_memory(error) or isinstance(error, InputError):
                raise
            name = type(self._module).__name__
            raise InputError(f"{name} cannot be traced: {first_line(error)}.") from error

    @cached_property
    def _patterns_give_the_output(self) -> bool:
        """An edit that blocks no key has every row's attention computed from its pattern."""
        every_token = torch.arange(self._n_tokens)
        edits = [
            PassEdit(Edit(Cut([]), layer=layer, site=PATTERN), every_token, every_token)
            for layer in self.plain.architecture.layers(PATTERN)
        ]
        last = self._last_layer
        return self._agrees(lambda: self._read([last], edits)[last], self._own.stream)

    @cached_property
    def _parts_add_up(self) -> bool:
        """Whether the stream, attention and the MLP add up to the next layer."""
        blocks = range(self.plain.architecture.decoder.n_blocks)
        if set(blocks) - {value.block for value in self.plain.architecture.calls.order}:
            return False  # some run only with an image
        taps = [Tap(site, k) for site in ("residual", *_PARTS_OF_A_BLOCK) for k in blocks]
        rows = {tap: x.float() for tap, x in self._read([*taps, self._last_layer]).items()}
        for k in blocks:
            parts = [rows[Tap(site, k)] for site in _PARTS_OF_A_BLOCK]
            change = rows[Tap("residual", k + 1)] - rows[Tap("residual", k)]
            # The stream may be far larger than the change, and is rounded at its own size.
            rounding = 2 * torch.finfo(self._module.dtype).eps * rows[Tap("residual", k + 1)].norm()
            if (parts[0] + parts[1] - change).norm() > self._tolerance * change.norm() + rounding:
                return False
        return True

    def _read(self, taps: list[Tap], edits: Sequence[PassEdit] = ()) -> Activations:
        every_token = torch.arange(self._n_tokens, device=self.plain.twin.device)
        visit = Visit(self._n_tokens, taps, every_token, edits)
        return self.plain.trace(self.plain.base, self._inputs, visit)

    def _agrees(self, ours: Callable[[], Tensor], own: Tensor) -> bool:
        """A way that fails on this model does not agree with it."""
        try:
            return self._agree(ours(), own)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return False

    def _agree(self, ours: Tensor, own: Tensor) -> bool:
        """Values that overflow prove nothing here, and are refused where they are read."""
        if ours.shape != own.shape:
            return False
        own = own.to(ours.device, torch.float32)
        return not own.isfinite().all() or bool((ours - own).norm() <= self._tolerance * own.norm())
