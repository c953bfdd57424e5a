"""Qwen3.5's Gated DeltaNet with a mixer: its convolution and recurrence run line by line."""

from __future__ import annotations

from dataclasses import dataclass
from math import ceil
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Float, Int64
from torch import Tensor, nn

from interp.tracing.mixers import Mixer, State

if TYPE_CHECKING:
    from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet

CHUNKED_DEVICES = ("cpu",)
"""These take a chunk at a time through every step, so that it stays in the processor's cache.
Others use transformers' rule, with the flash-linear-attention kernels where those are installed."""
_CHUNK_TOKENS = 64
_MIN_LOG_DECAY = -40
"""The floor keeps denormal numbers, which are very slow, out of the products."""
_Memory = Float[Tensor, "line value_head d_key d_value"]
_Outputs = Float[Tensor, "line token value_head d_value"]


@dataclass(frozen=True)
class _RuleInputs:
    q: Float[Tensor, "line token key_head d_key"]
    k: Float[Tensor, "line token key_head d_key"]
    v: Float[Tensor, "line token value_head d_value"]
    log_decay: Float[Tensor, "line token value_head"]
    write: Float[Tensor, "line token value_head"]


class DeltaNet(nn.Module):
    def __init__(self, stock: Qwen3_5GatedDeltaNet) -> None:
        super().__init__()
        # The children keep their paths, by which sites name them.
        for name, child in stock.named_children():
            self.add_module(name, child)
        self._stock: Qwen3_5GatedDeltaNet
        vars(self)["_stock"] = stock

    def forward(
        self, hidden_states: Float[Tensor, "1 token width"], *, mixer: Mixer, **_: object
    ) -> Float[Tensor, "1 token width"]:
        stock = self._stock
        # In the stock module's order, which is the one that sites are read in.
        qkv = stock.in_proj_qkv(hidden_states)
        gate = stock.in_proj_z(hidden_states).view(-1, stock.head_v_dim)
        write = stock.in_proj_b(hidden_states)
        decay = stock.in_proj_a(hidden_states)
        mixed = mixer.recur(stock.layer_idx, torch.cat([qkv, write, decay], -1)[0], self._step)
        gated = stock.norm(mixed.reshape(gate.shape), gate)
        return stock.out_proj(gated.view(*hidden_states.shape[:2], -1))

    def _step(
        self,
        x: Float[Tensor, "line token d"],
        lengths: Int64[Tensor, " line"],
        before: State | None,
    ) -> tuple[_Outputs, State]:
        """The state is the convolution's last few inputs, and the memory of the delta rule."""
        stock = self._stock
        n_lines, n_tokens, _ = x.shape
        n_behind = stock.conv_kernel_size - 1
        qkv, write, decay = x.split([stock.conv_dim, stock.num_v_heads, stock.num_v_heads], dim=-1)
        behind, memory = before or self._empty_state(n_lines, qkv)
        history = torch.cat([behind, qkv], dim=1)
        kernel = stock.conv1d.weight[:, 0].T.float().contiguous()

        # With no write and no decay, padding leaves the memory as the last real token left it.
        is_real = (torch.arange(n_tokens, device=x.device) < lengths[:, None])[..., None]
        log_decay = -stock.A_log.float().exp() * F.softplus(decay.float() + stock.dt_bias) * is_real
        write = write.sigmoid() * is_real

        is_chunked = x.device.type in CHUNKED_DEVICES
        size = ceil(n_tokens / ceil(n_tokens / _CHUNK_TOKENS)) if is_chunked else n_tokens
        outputs = []
        for start in range(0, n_tokens, size):
            chunk = slice(start, start + size)
            convolved = _convolved(history[:, start : chunk.stop + n_behind], kernel)
            q, k, v = convolved.split([stock.key_dim, stock.key_dim, stock.value_dim], dim=-1)
            inputs = _RuleInputs(
                q=q.unflatten(-1, (-1, stock.head_k_dim)),
                k=k.unflatten(-1, (-1, stock.head_k_dim)),
                v=v.unflatten(-1, (-1, stock.head_v_dim)),
                log_decay=log_decay[:, chunk],
                write=write[:, chunk],
            )
            if is_chunked:
                output, memory = _delta_rule(inputs, memory)
            else:
                output, memory = _stock_rule(inputs, memory, x.dtype)
            outputs.append(output.to(x.dtype, memory_format=torch.contiguous_format))
        last_inputs = lengths[:, None] + torch.arange(n_behind, device=x.device)
        behind = history.take_along_dim(last_inputs[..., None], dim=1)
        return torch.cat(outputs, dim=1), (behind, memory)

    def _empty_state(self, n_lines: int, like: Tensor) -> State:
        stock = self._stock
        behind = like.new_zeros(n_lines, stock.conv_kernel_size - 1, stock.conv_dim)
        shape = (n_lines, stock.num_v_heads, stock.head_k_dim, stock.head_v_dim)
        return behind, like.new_zeros(shape, dtype=torch.float32)


def _convolved(
    history: Float[Tensor, "line token channel"], kernel: Float[Tensor, "shift channel"]
) -> Float[Tensor, "line new_token channel"]:
    """Channels stay last, where a convolution this short is a few shifted products."""
    history = history.float()
    n_tokens = history.shape[1] - len(kernel) + 1
    total = history[:, :n_tokens] * kernel[0]
    for shift in range(1, len(kernel)):
        total.addcmul_(history[:, shift : shift + n_tokens], kernel[shift])
    return F.silu(total, inplace=True)


def _delta_rule(inputs: _RuleInputs, memory: _Memory) -> tuple[_Outputs, _Memory]:
    """One chunk of the gated delta rule (Yang et al., 2025).

    For each token S = decay * S, then S += write * k (v - k S), and the output is q S. The
    corrections v - k S of a chunk depend on each other through a triangular system.
    Axes are b line, t token, h key head, and r the value heads that share that key head.
    """
    _, n_tokens, n_key_heads, d_key = inputs.k.shape
    # Keys and queries are stacked, so that one product serves both.
    both = rearrange([inputs.k, inputs.q], "two b t h d -> b h 1 (two t) d")
    both = both * (torch.linalg.vector_norm(both, dim=-1, keepdim=True).square() + 1e-6).rsqrt()
    both[..., n_tokens:, :] *= d_key**-0.5
    keys = both[..., :n_tokens, :]
    values = rearrange(inputs.v, "b t (h r) d -> b h r t d", h=n_key_heads)
    write = rearrange(inputs.write, "b t (h r) -> b h r t 1", h=n_key_heads)
    log_decay = rearrange(inputs.log_decay.cumsum(1), "b t (h r) -> b h r t 1", h=n_key_heads)
    memory = memory.unflatten(1, (n_key_heads, -1))

    decay_between = (log_decay - log_decay.mT).clamp(_MIN_LOG_DECAY, 0).exp().tril()
    decay_since_start = log_decay.clamp(_MIN_LOG_DECAY, 0).exp()
    key_products, query_products = (both @ keys.mT).split(n_tokens, dim=-2)
    recalled_by_keys, recalled_by_queries = (both @ memory).split(n_tokens, dim=-2)

    system = key_products * decay_between * write
    identity = torch.eye(n_tokens, device=system.device)
    inverse = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True)
    surprises = values.addcmul(recalled_by_keys, decay_since_start, value=-1)
    corrections = (inverse * write.mT) @ surprises

    output = (query_products * decay_between) @ corrections
    output.addcmul_(recalled_by_queries, decay_since_start)
    written = keys.mT @ (corrections * decay_between[..., -1:, :].mT)
    memory = written.addcmul_(memory, decay_since_start[..., -1:, :])
    return rearrange(output, "b h r t d -> b t (h r) d"), memory.flatten(1, 2)


def _stock_rule(
    inputs: _RuleInputs, memory: _Memory, dtype: torch.dtype
) -> tuple[_Outputs, _Memory]:
    from transformers.models.qwen3_5 import modeling_qwen3_5 as stock  # loaded with the model

    is_one_token = inputs.q.shape[1] == 1
    chunked = stock.torch_chunk_gated_delta_rule
    rule = stock.torch_recurrent_gated_delta_rule if is_one_token else chunked
    output, memory = rule(
        inputs.q.to(dtype),
        inputs.k.to(dtype),
        inputs.v.to(dtype),
        g=inputs.log_decay,
        beta=inputs.write,
        initial_state=memory,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    return output, memory
