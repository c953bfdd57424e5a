"""A twin of the model that shares its weights and can run on a tree, leaving the model as it is."""

import copy
from functools import partial
from math import ceil
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import AttentionInterface

from interp.errors import InputError
from interp.tracing.kernels import attention, linear
from interp.tracing.tree import State


def shared_parts(module: Any) -> list[Any]:
    """The tensors and hooks that a twin has in common with its model."""
    parts = []
    for part in module.modules():
        for found in (part._parameters, part._buffers, part._forward_hooks, part._forward_pre_hooks):
            parts += found.values()
    return parts


def make_twin(module: Any, *, branches: bool) -> Any:
    """With `branches`, the decoder takes `mixer=`, an object with `attend` and `recur`."""
    placers = [part._hf_hook for part in module.modules() if hasattr(part, "_hf_hook")]
    twin = copy.deepcopy(module, {id(item): item for item in [*shared_parts(module), *placers]})
    for part in twin.eval().modules():
        for hooks in (part._forward_hooks, part._forward_pre_hooks):
            hooks.update({key: partial(_only_watching, hook) for key, hook in hooks.items()})
    if branches:
        AttentionInterface.register("interp_tree", _tree_attention)
        twin.get_decoder().config._attn_implementation = "interp_tree"
    for parent in list(twin.modules()):
        for name, child in parent.named_children():
            if branches and type(child).__name__ == "Qwen3_5GatedDeltaNet":
                setattr(parent, name, _DeltaNet(child))
            elif type(child) is nn.Linear and child.weight.is_cpu and not placers:
                child.__dict__.pop("forward", None)
                child.__dict__.pop("__nnsight__", None)
                child.__class__ = _Linear
    if hasattr(twin.config, "vision_config") and branches and twin.device.type == "cpu":
        AttentionInterface.register("interp_vision", _vision_attention)
        for part in twin.modules():
            if type(getattr(part, "config", None)) is type(twin.config.vision_config):
                part.config._attn_implementation = "interp_vision"
    return twin


def _only_watching(hook: Any, module: Any, *values: Any) -> None:
    """Refuse a hook that edits: it would see packed tokens, and no cache would record it."""
    tensors = [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]
    versions = [tensor._version for tensor in tensors]
    result = hook(module, *values)
    if all(result is not same for same in (None, *values)) or versions != [
        tensor._version for tensor in tensors
    ]:
        raise InputError(
            f"A forward hook on {type(module).__name__} changes activations. Remove it, and pass "
            "the change as edits= instead."
        )


class _Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def _tree_attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, mixer: Any, **options: Any
) -> tuple[Tensor, None]:
    packed = (x[0].transpose(0, 1) for x in (q, k, v))
    scale, window = options.get("scaling"), options.get("sliding_window")
    return mixer.attend(module.layer_idx, *packed, scale, window)[None], None


def _vision_attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **options: Any
) -> tuple[Tensor, None]:
    output = attention(q, k, v, mask=None, scale=options.get("scaling"), causal=False)
    return output.transpose(1, 2), None


class _DeltaNet(nn.Module):
    """Qwen3.5's recurrent layer, with its convolution and recurrence run line by line."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.stock = stock

    def forward(self, hidden_states: Tensor, *, mixer: Any, **_: Any) -> Tensor:
        stock, x = self.stock, hidden_states[0]
        inputs = torch.cat([stock.in_proj_qkv(x), stock.in_proj_b(x), stock.in_proj_a(x)], dim=1)
        mixed = mixer.recur(stock.layer_idx, inputs, self._step)
        gate = stock.in_proj_z(x).view(-1, stock.head_v_dim)
        gated = stock.norm(mixed.reshape(gate.shape), gate)
        output: Tensor = stock.out_proj(gated.view(1, len(x), -1))
        return output

    def _step(self, x: Tensor, lengths: Tensor, before: State | None) -> tuple[Tensor, State]:
        from transformers.models.qwen3_5 import modeling_qwen3_5 as reference

        stock, (n_rows, n_tokens, _) = self.stock, x.shape
        qkv, b, a = x.split([stock.conv_dim, stock.num_v_heads, stock.num_v_heads], dim=-1)
        n_taps, steps = stock.conv_kernel_size, torch.arange(n_tokens, device=x.device)
        tail, state = before or (qkv.new_zeros(n_rows, n_taps - 1, stock.conv_dim), None)
        history = torch.cat([tail, qkv], dim=1)
        # Channels stay last, where a convolution this short is a few shifted products.
        taps = stock.conv1d.weight[:, 0].T.float().contiguous()
        convolved = history[:, :n_tokens] * taps[0]
        for shift in range(1, n_taps):
            convolved.addcmul_(history[:, shift : shift + n_tokens], taps[shift])
        parts = F.silu(convolved, inplace=True).to(x.dtype)
        q, k, v = parts.split([stock.key_dim, stock.key_dim, stock.value_dim], dim=-1)
        # With no write and no decay, padding leaves the state as the last real token left it.
        real = (steps < lengths[:, None])[..., None]
        decay = -stock.A_log.float().exp() * F.softplus(a.float() + stock.dt_bias)
        rule = reference.torch_chunk_gated_delta_rule
        output, state = (rule if n_tokens > 1 else reference.torch_recurrent_gated_delta_rule)(
            q.unflatten(-1, (-1, stock.head_k_dim)),
            k.unflatten(-1, (-1, stock.head_k_dim)),
            v.unflatten(-1, (-1, stock.head_v_dim)),
            g=decay * real,
            beta=b.sigmoid() * real,
            initial_state=state,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
            **({"chunk_size": ceil(n_tokens / ceil(n_tokens / 64))} if x.is_cpu else {}),
        )
        last = lengths[:, None] + torch.arange(n_taps - 1, device=x.device)
        return output, (history.take_along_dim(last[..., None], dim=1), state)
