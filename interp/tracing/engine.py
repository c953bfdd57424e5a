"""One traced forward pass: read, edit, start late and stop early, through nnsight."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from nnsight import NNsight
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from interp.edits import Edit
from interp.errors import InputError
from interp.layers import Layer, Tap
from interp.models.families import FINAL_NORMS, site_name
from interp.models.model import Model
from interp.models.weights import switches
from interp.tracing.twin import make_twin, shared_parts

_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""Not cuDNN, which builds a plan for each new shape, and a tree's shapes seldom repeat."""
Changes = Sequence[tuple[Edit, Tensor, Tensor]]
"""Edits in order, each with the tokens that it acts on and their places among those it chose."""


@dataclass
class Visit:
    """What to do in one pass. Tokens are counted over the flattened batch."""

    taps: Sequence[Tap]
    rows: Tensor
    changes: Changes = ()
    start: int = 0
    resume: Tensor | None = None
    """The stream at layer `start`."""
    found: dict[Tap, Tensor] = field(default_factory=dict)
    blocks_run: list[int] = field(default_factory=list)

    def result(self) -> Tensor:
        """[tap, row, d]"""
        return torch.stack([self.found[tap].to(self.rows.device) for tap in self.taps])


class Engine:
    def __init__(self, model: Model) -> None:
        module = model.loaded()
        self.origin = _origin(model)
        self._parts = shared_parts(module)  # held, so that no other object takes one's id
        offloaded = any(tensor.is_meta for tensor in module.parameters())
        self.branches = model.branches and not offloaded
        self.twin = make_twin(module, branches=self.branches, frozen=model.private)
        self.root = NNsight(self.twin)
        inside, paths = self.twin.get_decoder(), {m: p for p, m in self.twin.named_modules()}
        stacks = [m for m in inside.modules() if isinstance(m, torch.nn.ModuleList)]
        stack = next((found for found in stacks if len(found) == model.n_layers), None)
        if stack is None:
            raise InputError(f"Cannot find a list of {model.n_layers} blocks in {model.name}.")
        self.blocks = list(self.root.get(paths[stack]))
        self.decoder = self.root.get(paths[stack].rpartition(".")[0])
        self.base = self.root.get(paths[self.twin.base_model])
        self.blocks_run: list[int] = []
        """The blocks whose output the latest pass produced."""

    @torch.no_grad()
    def trace(self, target: Any, inputs: dict[str, Any], visit: Visit) -> Tensor:
        """Run `target`, the decoder or a module around it, until the last tap."""
        with sdpa_kernel(_ATTENTION), target.trace(**inputs) as tracer:
            self._visit(visit)
            tracer.stop()
        self.blocks_run = visit.blocks_run
        return visit.result()

    def _visit(self, visit: Visit) -> None:
        wanted = set(visit.taps)
        edited = {edit.layer for edit, _, _ in visit.changes}

        def read(tap: Tap, value: Any) -> None:
            visit.found[tap] = _rows(value, visit.rows)

        def stream(layer: Layer, value: Tensor, put: Callable[[Tensor], None]) -> None:
            if layer in edited:
                put(value := _edited(value, layer, visit.changes))
            if ("residual", layer) in wanted:
                read(("residual", layer), value)

        for index, block in enumerate(self.blocks):
            if index < visit.start:
                block.skip(block.input)
                continue
            if index == visit.start and visit.resume is not None:
                block.input = visit.resume[None].to(block.input)
            stream(index, block.input, partial(setattr, block, "input"))
            if index > visit.start:
                visit.blocks_run.append(index - 1)
            for site in ("attention", "mlp"):
                if (site, index) in wanted:
                    read((site, index), block.get(site_name(block._module, site)).output)
            if len(visit.found) == len(wanted):
                return
        if visit.start == len(self.blocks) and visit.resume is not None:
            block.output = visit.resume[None].to(block.output)
        output = block.output
        visit.blocks_run += [index] * (visit.start <= index)
        alone = isinstance(output, Tensor)
        stream(
            len(self.blocks),
            _first(output),
            lambda value: setattr(block, "output", value if alone else (value, *output[1:])),
        )
        if ("residual", "final") in wanted:
            stream("final", self.decoder.output[0], lambda value: None)

    @torch.no_grad()
    def logits(self, final: Tensor, token_ids: Sequence[int] | None = None) -> Tensor:
        """The vocabulary head on normed states, for all tokens or for a few."""
        head, config = self.twin.get_output_embeddings(), self.twin.config.get_text_config()
        final = final.to(self.twin.device, self.twin.dtype)
        if token_ids is None or type(head).__name__ != "Linear" or head.weight.is_meta:
            logits = head(final).float()[..., slice(None) if token_ids is None else list(token_ids)]
        else:
            logits = final.float() @ head.weight[list(token_ids)].to(final.device).float().T
            logits += 0 if head.bias is None else head.bias[list(token_ids)].to(logits)
        logits = logits * getattr(config, "logit_scale", 1) / getattr(config, "logits_scaling", 1)
        cap = getattr(config, "final_logit_softcapping", None)
        return (logits / cap).tanh() * cap if cap else logits

    @torch.no_grad()
    def normed(self, stream: Tensor) -> Tensor:
        """The model's final norm, applied to any layer."""
        decoder = self.decoder._module
        for name in FINAL_NORMS:
            if norm := getattr(decoder, name, None):
                return norm(stream.to(self.twin.device, self.twin.dtype))
        raise InputError(f"Cannot find the final norm of {type(decoder).__name__}.")


_ENGINES: WeakKeyDictionary[Model, Engine] = WeakKeyDictionary()


def engine_of(model: Model) -> Engine:
    """The model's engine, made anew if anything but the values of its tensors has changed."""
    engine = _ENGINES.get(model)
    if not engine or engine.origin != _origin(model):
        engine = _ENGINES[model] = Engine(model)
    return engine


def _origin(model: Model) -> tuple[Any, ...]:
    module = model.loaded()
    return [*map(id, shared_parts(module))], switches(module), model.private


@torch.no_grad()
def trace_tower(base: Any, path: str, inputs: dict[str, Tensor], layers: list[int]) -> Tensor:
    """Layers of the vision tower as [layer, patch, d], stopping after the deepest."""
    blocks, found = list(base.get(path)), []
    with base.trace(fn=base._module.get_image_features, **inputs) as tracer:
        for layer in layers:
            value = blocks[layer].input if layer < len(blocks) else blocks[-1].output
            found.append(_first(value).flatten(0, -2).clone())
        tracer.stop()
    return torch.stack([value.to(found[0].device) for value in found])


def _first(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else value[0]


def _rows(value: Any, rows: Tensor) -> Tensor:
    """A copy of the wanted rows, which keeps none of the batch alive."""
    tensor = _first(value)
    return tensor.flatten(0, -2).index_select(0, rows.to(tensor.device))


def _edited(value: Tensor, layer: Layer, changes: Changes) -> Tensor:
    flat = value.flatten(0, -2).clone()
    for edit, at, rows in changes:
        if edit.layer == layer:
            flat[at] = edit.apply(flat[at], rows)
    return flat.view(value.shape)
