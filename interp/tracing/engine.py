"""One traced forward pass through nnsight: it reads, edits, starts late and stops early."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int64
from nnsight import Envoy, NNsight
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from interp.layers import FINAL, PATTERN, Layer, StackName, Tap, depth
from interp.models.architecture import architecture_of
from interp.models.calls import Value, Watcher
from interp.models.copies import copy_of, device_hooks, shared_hooks, shared_tensors
from interp.models.encoders import sample_inputs
from interp.models.sites import Side, Site
from interp.tracing.activations import Activations
from interp.tracing.kernels import is_plain_linear
from interp.tracing.patterns import Attention
from interp.tracing.twin import holder_of, make_twin
from interp.tracing.visit import Point, Visit, edited

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""Not cuDNN, which builds a plan for each new shape, and a tree's shapes seldom repeat."""
_N_CHECKED_TOKENS = 4
_Returned = TypeVar("_Returned")


class Engine:
    """A twin of the model under nnsight. `on_tree`, its decoder takes a prefix tree's mixer."""

    def __init__(
        self,
        module: PreTrainedModel,
        watcher: Watcher,
        *,
        on_tree: bool,
        with_hooks: bool = True,
        with_siblings: bool = False,
    ) -> None:
        # Held, so that no other object takes the id of one.
        self._parts = [*shared_tensors(module), *shared_hooks(module)]
        self._has_hooks = with_hooks and bool(shared_hooks(module))
        has_hooks = shared_hooks(module) or device_hooks(module)  # they expect one pass at a time
        self.can_have_siblings = with_siblings and module.device.type == "cpu" and not has_hooks
        # Siblings are made later, by when the user may have switched off an adapter, say.
        self._as_it_was = copy_of(module, with_hooks=False) if self.can_have_siblings else None
        self.on_tree = on_tree
        self.architecture = architecture_of(module.config, watcher)
        self.twin = make_twin(module, self.architecture, on_tree=on_tree, with_hooks=with_hooks)
        blocks = self.architecture.blocks(self.twin)
        self._attention = Attention(blocks, self.architecture.window)
        self._dtype = self.twin.dtype
        with warnings.catch_warnings():  # of modules named output, which we never reach by name
            warnings.filterwarnings("ignore", module="nnsight")
            self.root = NNsight(self.twin)
        self._envoys = {envoy._module: envoy for envoy in self.root.modules()}
        self.base = self._envoys[self.twin.base_model]
        """The model without its vocabulary head."""
        self.decoder = self._envoys[holder_of(blocks, self.twin)]
        """The module that holds the decoder's blocks."""
        self._blocks: dict[StackName, list[Envoy]] = {}
        self._points: dict[tuple[Site, Layer], Point] = {}
        self._can_start: dict[int, bool] = {}

    def sibling(self) -> Engine:
        """On the same weights, for another thread: nnsight lets only one use a twin at a time."""
        assert self._as_it_was is not None
        return Engine(self._as_it_was, self.architecture.watcher, on_tree=self.on_tree)

    @torch.no_grad()
    def trace(
        self,
        target: Envoy,
        inputs: Mapping[str, object],
        visit: Visit,
        method: Callable[..., object] | None = None,
    ) -> Activations:
        """Run a module that holds the visited blocks, or a `method` of it, until the last tap."""
        points = self.points(visit.taps, visit.edits_at, visit.differentiated)
        while points[-1].tap not in visit.taps:
            points.pop()
        skipped = self._skipped_blocks(visit.start)
        last_mlp = self._last_mlp(points, visit)
        n_early = sum(last_mlp is None or self._depth(p) < self._depth(points[-1]) for p in points)
        rows: Activations = {}
        kernels = sdpa_kernel(_ATTENTION_KERNELS) if visit.rows.is_cuda else nullcontext()
        with kernels, target.trace(fn=method, **inputs) as tracer:
            _skip(skipped)
            if visit.resume is not None:
                self._point(Tap("residual", visit.start)).write(visit.resume)
            rows.update(self.walk(points[:n_early], visit))
            if last_mlp is not None:
                _on_wanted_rows(last_mlp, visit.rows)
            rows.update(self.walk(points[n_early:], visit))
            tracer.stop()
        return {tap: rows[tap] for tap in visit.taps}

    @torch.no_grad()
    def edited_call(
        self, method: Callable[..., _Returned], inputs: Mapping[str, object], visit: Visit
    ) -> _Returned:
        """What a method of the base model returns under the visit's edits."""
        points = self.points(visit.edits_at)
        results = []

        def call(**inputs: object) -> None:
            results.append(method(**inputs))

        with self.base.trace(fn=call, **inputs):
            self.walk(points, visit)
        return results[0]

    def walk(self, points: Sequence[Point], visit: Visit) -> Activations:
        """Inside a trace: edit and read at each point in turn."""
        # Allocated now: between the large, short-lived tensors of the blocks, these small and
        # lasting ones would fragment the heap.
        rows = {
            point.tap: visit.rows.new_empty(len(visit.rows), *point.row_shape, dtype=self._dtype)
            for point in points
            if point.tap in visit.taps
        }
        with self._attention.serving(visit):
            for point in points:
                if point.tap.site == PATTERN:  # attention itself has read and edited the rows
                    rows[point.tap] = point.envoy.output
                    continue
                value = point.read(None if point.in_tower else visit.n_tokens)
                if edits := visit.edits_at.get(point.tap):
                    value = edited(value, edits)
                    point.write(value)
                if point.tap in visit.differentiated:
                    torch.set_grad_enabled(True)  # until `trace` returns
                    value = value if value.requires_grad else value.detach().requires_grad_()
                    visit.differentiated[point.tap] = value
                    point.write(value.clone())
                if point.tap in visit.taps:
                    rows[point.tap] = _chosen(value, visit.rows, out=rows[point.tap])
        return rows

    def points(self, *taps: Collection[Tap]) -> list[Point]:
        """The taps, in the order in which a pass reaches them, as nnsight requires."""
        distinct = set().union(*taps)
        inner = {tap for tap in distinct if not self.architecture.site(tap.site).is_stream}
        n_in_block = Counter(tap.layer for tap in inner)

        def order(point: Point) -> tuple[bool, float, int]:
            tap = point.tap
            if tap.layer == "final":
                return not point.in_tower, torch.inf, 0
            if tap not in inner:
                return not point.in_tower, tap.layer, -1
            return True, tap.layer, self._rank_in_block(tap) if n_in_block[tap.layer] > 1 else 0

        return sorted(map(self._point, distinct), key=order)

    def module_at(self, tap: Tap) -> nn.Module:
        """The module whose input or output a tap is."""
        return self._point(tap).envoy._module

    def can_start_at(self, start: int) -> bool:
        """Whether the blocks before `start` can be skipped, given the stream that they make.

        In some models blocks pass on more than the stream, so the plain path tries it first.
        """
        if self.on_tree or not start:
            return True
        if start not in self._can_start:
            self._can_start[start] = self._late_start_matches(start)
        return self._can_start[start]

    @cached_property
    def can_pad(self) -> bool:
        """Some encoders mix their tokens without regard to the mask, so those are tried first."""
        architecture = self.architecture
        if not (architecture.can_pad and architecture.is_encoder and architecture.reads_text):
            return architecture.can_pad
        ids = torch.arange(_N_CHECKED_TOKENS, device=self.twin.device)[None] + 11
        padded = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        padded = {name: F.pad(value, (0, _N_CHECKED_TOKENS)) for name, value in padded.items()}
        rows = torch.arange(_N_CHECKED_TOKENS, device=ids.device)
        alone = self.trace(self.base, {"input_ids": ids}, Visit(len(rows), [FINAL], rows))[FINAL]
        among = self.trace(self.base, padded, Visit(2 * len(rows), [FINAL], rows))[FINAL]
        tolerance = max(1e-5, 4 * torch.finfo(self._dtype).eps)
        return bool((among - alone).float().norm() <= tolerance * alone.float().norm())

    def head_logits(
        self, final: Float[Tensor, "row width"], token_ids: Sequence[int] | None = None
    ) -> Float[Tensor, "row token"]:
        """The vocabulary head on normed states, for all tokens or for a few."""
        with torch.set_grad_enabled(final.requires_grad):
            return self._head_logits(final, token_ids)

    def _head_logits(
        self, final: Float[Tensor, "row width"], token_ids: Sequence[int] | None
    ) -> Float[Tensor, "row token"]:
        head = self.twin.get_output_embeddings()
        final = final.to(self.twin.device, self.twin.dtype)
        if token_ids is None:
            return self.architecture.logits(head(final).float())
        ids = list(token_ids)
        if not is_plain_linear(head):
            return self.head_logits(final)[:, ids]
        scores = final.float() @ head.weight[ids].to(final.device).float().T
        if head.bias is not None:
            scores = scores + head.bias[ids].to(scores)
        return self.architecture.logits(scores)

    @torch.no_grad()
    def own_logits(self, final: Float[Tensor, "row width"]) -> Float[Tensor, "row token"]:
        """The model's own forward pass, with these states put in."""
        n_blocks = self.architecture.decoder.n_blocks
        skipped = self._skipped_blocks(n_blocks if self.can_start_at(n_blocks) else 0)
        normed = self._point(FINAL)
        logits = []
        with self.root.trace(**self._placeholders(len(final))):
            _skip(skipped)
            normed.write(final)
            logits.append(self.root.output.logits)
        return logits[0][:, 0].float()

    @torch.no_grad()
    def normed(self, stream: Float[Tensor, "row width"]) -> Float[Tensor, "row width"]:
        """All that the model does after its last block, which is mostly a norm, on any layer."""
        n_blocks = self.architecture.decoder.n_blocks
        skipped = self._skipped_blocks(n_blocks)
        last = self._point(Tap("residual", n_blocks))
        final = self._point(FINAL)
        rows = []
        with self.base.trace(**self._placeholders(len(stream))):
            _skip(skipped)
            last.write(stream)
            rows.append(final.read(len(stream)))
        return rows[0]

    def _last_mlp(self, points: Sequence[Point], visit: Visit) -> Envoy | None:
        """That of the last block to run, if few of its rows are wanted and nothing looks inside."""
        is_by_row = self.on_tree or not self.architecture.reads_text
        if not is_by_row or points[-1].tap.site != "residual" or self._has_hooks:
            return None
        last = self._depth(points[-1]) - 1
        is_watched = any(p.tap.layer == last and p.tap.site != "residual" for p in points)
        if last < visit.start or is_watched or not 0 < len(visit.rows) <= visit.n_tokens // 2:
            return None
        block = self._stack("decoder")[last]
        return block.mlp if hasattr(block._module, "mlp") else None

    def _depth(self, point: Point) -> int:
        return depth(point.tap.layer, self.architecture.decoder.n_blocks)

    def _placeholders(self, n_lines: int) -> dict[str, object]:
        ids = torch.ones(n_lines, 1, dtype=torch.int64, device=self.twin.device)
        return {"input_ids": ids, "use_cache": False}

    def _stack(self, name: StackName) -> list[Envoy]:
        if name not in self._blocks:
            self._blocks[name] = list(self._envoys[self.architecture.blocks(self.twin, name)])
        return self._blocks[name]

    def _point(self, tap: Tap) -> Point:
        site = self.architecture.site(tap.site)
        if (site, tap.layer) not in self._points:
            shape = self.architecture.row_shape(tap)
            envoy, side = self._locate(site, tap.layer)
            self._points[site, tap.layer] = Point(tap, envoy, side, shape, site.stack == "tower")
        return self._points[site, tap.layer]

    def _locate(self, site: Site, layer: Layer) -> tuple[Envoy, Side]:
        blocks = self._stack(site.stack)
        if layer == "final" and site.stack == "tower":
            vision = self.architecture.vision
            assert vision and vision.tower and vision.tower.norm
            return self._envoys[self.twin.base_model.get_submodule(vision.tower.norm)], "output"
        if layer == "final" and self.architecture.is_encoder:
            # The model inside any classifier and any adapter.
            parts = self.twin.modules()
            headless = next(part for part in parts if getattr(part, "base_model", None) is part)
            return self._envoys[headless], "output"
        if layer == "final":
            return self.decoder, "output"
        if not site.is_stream:
            block = blocks[layer]._module
            return self._envoys[block.get_submodule(site.path_in(block))], site.side
        # A decoder may take the output of one of the tower's blocks, and has to see an edit to it.
        if layer == len(blocks) or (layer and site.stack == "tower"):
            return blocks[layer - 1], "output"
        return blocks[layer], "input"

    def _rank_in_block(self, tap: Tap) -> int:
        site = self.architecture.site(tap.site)
        calls = self.architecture.calls
        index = int(tap.layer)
        return calls.order[Value(index, str(site.path_in(calls.blocks[index])), site.side)]

    def _skipped_blocks(self, start: int) -> list[tuple[Envoy, int]]:
        """The blocks before `start`, each with the length of the tuple that it returns, if any."""
        blocks = self._stack("decoder")[:start]
        lengths = self.architecture.calls.n_block_outputs if blocks and not self.on_tree else {}
        return [(block, lengths.get(index, 0)) for index, block in enumerate(blocks)]

    def _late_start_matches(self, start: int) -> bool:
        inputs, n_tokens = sample_inputs(self.twin, torch.arange(_N_CHECKED_TOKENS)[None] + 1)
        positions = torch.arange(n_tokens, device=self.twin.device)
        stream = Tap("residual", start)
        visit = Visit(len(positions), [stream, FINAL], positions)
        try:
            whole = self.trace(self.base, inputs, visit)
            late = self.trace(self.base, inputs, replace(visit, start=start, resume=whole[stream]))
        except Exception:  # whatever a later block missed, the earlier ones have to run
            return False
        return torch.allclose(late[FINAL], whole[FINAL], rtol=1e-5, atol=1e-5)


def _chosen(value: Tensor, rows: Int64[Tensor, " row"], *, out: Tensor) -> Tensor:
    """In the value's dtype, and on the device of `out`."""
    if (value.dtype, value.device, value.requires_grad) == (out.dtype, out.device, False):
        return torch.index_select(value, 0, rows, out=out)
    return value.index_select(0, rows.to(value.device)).to(out.device)


def _skip(blocks: Sequence[tuple[Envoy, int]]) -> None:
    """Inside a trace: each block returns its input, in a tuple of that length if it is not 0."""
    for block, n_outputs in blocks:
        block.skip((block.input, *[None] * (n_outputs - 1)) if n_outputs else block.input)


def _on_wanted_rows(mlp: Envoy, rows: Int64[Tensor, " row"]) -> None:
    """Inside a trace: the MLP runs on these tokens alone, and gives the others zeros."""
    whole = mlp.input
    rows = rows.to(whole.device)
    chosen = whole.flatten(0, -2).index_select(0, rows)
    mlp.input = chosen[None] if whole.ndim == 3 else chosen
    output = mlp.output
    narrow = output if isinstance(output, Tensor) else output[0]
    wide = narrow.new_zeros(whole.shape[:-1].numel(), narrow.shape[-1])
    wide.index_copy_(0, rows, narrow.flatten(0, -2))
    wide = wide.view(whole.shape) if narrow.ndim == whole.ndim else wide
    mlp.output = wide if isinstance(output, Tensor) else (wide, *output[1:])
