"""Qwen3.5's Gated DeltaNet on a tree: its convolution and recurrence run line by line."""

from math import ceil
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from interp.tracing.tree import State

_CHUNK = 64


class DeltaNet(nn.Module):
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
        stock, (n_rows, n_tokens, _) = self.stock, x.shape
        qkv, b, a = x.split([stock.conv_dim, stock.num_v_heads, stock.num_v_heads], dim=-1)
        n_behind, shape = stock.conv_kernel_size - 1, (stock.head_k_dim, stock.head_v_dim)
        tail, state = before or (
            qkv.new_zeros(n_rows, n_behind, stock.conv_dim),
            qkv.new_zeros(n_rows, stock.num_v_heads, *shape, dtype=torch.float32),
        )
        history, taps = (
            torch.cat([tail, qkv], dim=1),
            stock.conv1d.weight[:, 0].T.float().contiguous(),
        )
        # With no write and no decay, padding leaves the state as the last real token left it.
        real = (torch.arange(n_tokens, device=x.device) < lengths[:, None])[..., None]
        decay = -stock.A_log.float().exp() * F.softplus(a.float() + stock.dt_bias) * real
        write, outputs = b.sigmoid() * real, []
        # A CPU takes a chunk at a time through every step, so that it stays in the cache.
        size = ceil(n_tokens / ceil(n_tokens / _CHUNK)) if x.is_cpu else n_tokens
        for start in range(0, n_tokens, size):
            own = slice(start, start + size)
            mixed = _convolved(history[:, start : start + size + n_behind], taps)
            q, k, v = mixed.split([stock.key_dim, stock.key_dim, stock.value_dim], dim=-1)
            heads = (
                q.unflatten(-1, (-1, shape[0])),
                k.unflatten(-1, (-1, shape[0])),
                v.unflatten(-1, (-1, shape[1])),
            )
            if x.is_cpu:
                output, state = _delta_rule(*heads, decay[:, own], write[:, own], state)
            else:
                output, state = _stock_rule([h.to(x.dtype) for h in heads], decay, write, state)
            outputs.append(output.to(x.dtype, memory_format=torch.contiguous_format))
        last = lengths[:, None] + torch.arange(n_behind, device=x.device)
        return torch.cat(outputs, dim=1), (history.take_along_dim(last[..., None], dim=1), state)


def _convolved(history: Tensor, taps: Tensor) -> Tensor:
    """Channels stay last, where a convolution this short is a few shifted products."""
    history, n_tokens = history.float(), history.shape[1] - len(taps) + 1
    total = history[:, :n_tokens] * taps[0]
    for shift in range(1, len(taps)):
        total.addcmul_(history[:, shift : shift + n_tokens], taps[shift])
    return F.silu(total, inplace=True)


def _delta_rule(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, write: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """One chunk of the gated delta rule (Yang et al., 2025), over [row, token, head, ...].

    Several value heads share each key head, and so share its products.
    """
    n_heads, n_tokens = k.shape[2], k.shape[1]
    both = rearrange([k, q], "two b t h d -> b h 1 (two t) d")
    both = both * (torch.linalg.vector_norm(both, dim=-1, keepdim=True).square() + 1e-6).rsqrt()
    both[..., n_tokens:, :] *= q.shape[-1] ** -0.5
    keys = both[..., :n_tokens, :]
    v = rearrange(v, "b t (h r) d -> b h r t d", h=n_heads)
    total, write = (
        rearrange(x, "b t (h r) -> b h r t 1", h=n_heads) for x in (decay.cumsum(1), write)
    )
    # The floor keeps denormal numbers, which are very slow, out of the products.
    between, since = (x.clamp(-40, 0).exp() for x in (total - total.mT, total))
    state, between = state.unflatten(1, (n_heads, -1)), between.tril()
    among_keys, among_queries = (both @ keys.mT).split(n_tokens, dim=-2)
    known, read = (both @ state).split(n_tokens, dim=-2)
    system, identity = among_keys * between * write, torch.eye(n_tokens)
    inverse = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True)
    new = (inverse * write.mT) @ v.addcmul(known, since, value=-1)
    output = ((among_queries * between) @ new).addcmul_(read, since)
    state = (keys.mT @ (new * between[..., -1:, :].mT)).addcmul_(state, since[..., -1:, :])
    return rearrange(output, "b h r t d -> b t (h r) d"), state.flatten(1, 2)


def _stock_rule(heads: list[Tensor], decay: Tensor, write: Tensor, state: Tensor) -> Any:
    """transformers' own, which uses the flash-linear-attention kernels where they are installed."""
    from transformers.models.qwen3_5 import modeling_qwen3_5 as stock

    several = decay.shape[1] > 1
    rule = stock.torch_chunk_gated_delta_rule if several else stock.torch_recurrent_gated_delta_rule
    options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    return rule(*heads, g=decay, beta=write, initial_state=state, **options)
