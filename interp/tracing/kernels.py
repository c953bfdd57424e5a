"""Matrix products and attention, each through the library routine that suits the processor."""

from dataclasses import dataclass
from math import pi, sqrt
from typing import NamedTuple, TypeGuard

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor, nn

from interp.models.hardware import multiplies_bfloat16

_NATIVE_BFLOAT16 = multiplies_bfloat16(torch.device("cpu"))
_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()
_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
_FEW_ROWS = 128
_SCORES_AT_ONCE = 2**23


def _emulated(x: Tensor) -> bool:
    """Without bfloat16 instructions, it is several times faster to round float32 products."""
    return x.is_cpu and x.dtype == torch.bfloat16 and not _NATIVE_BFLOAT16


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class TanhGELU(nn.Module):
    """(1 + tanh(u)) / 2 is sigmoid(2u), and on a CPU a sigmoid takes a fraction of the time."""

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu or x.dtype != torch.float32 or torch.is_grad_enabled():
            return F.gelu(x, approximate="tanh")
        slope = 2 * sqrt(2 / pi)
        doubled = torch.addcmul(torch.tensor(slope), x, x, value=slope * 0.044715).mul_(x)
        return doubled.sigmoid_().mul_(x)


def is_plain_linear(module: nn.Module) -> TypeGuard[nn.Linear]:
    """Quantisers put in a class, a kind of tensor or a forward of their own."""
    if type(module) not in (nn.Linear, Linear) or hasattr(module, "quantization_scheme"):
        return False
    return type(module.weight) is nn.Parameter and not module.weight.is_meta


def is_patch_embedding(module: nn.Module) -> TypeGuard[nn.Conv2d | nn.Conv3d]:
    if type(module) is not nn.Conv2d and type(module) is not nn.Conv3d:
        return False
    unpadded = module.padding in ("valid", (0, 0), (0, 0, 0)) and module.groups == 1
    return unpadded and module.stride == module.kernel_size and max(module.dilation) == 1


class PatchEmbedding(nn.Module):
    """A convolution whose windows do not overlap is a matrix product, and far faster as one."""

    def __init__(self, stock: nn.Conv2d | nn.Conv3d) -> None:
        super().__init__()
        self.weight = stock.weight
        self.bias = stock.bias

    def forward(
        self, x: Float[Tensor, "image channel *pixel"]
    ) -> Float[Tensor, "image width *patch"]:
        for axis, size in enumerate(self.weight.shape[2:], 2):
            x = x.unfold(axis, size, size)
        patches = x.movedim(1, self.weight.ndim - 1).flatten(self.weight.ndim - 1)
        return linear(patches.contiguous(), self.weight.flatten(1), self.bias).movedim(-1, 1)


def linear(
    x: Float[Tensor, "*row d_in"], weight: Float[Tensor, "d_out d_in"], bias: Tensor | None
) -> Float[Tensor, "*row d_out"]:
    if _emulated(x):
        return linear(x.float(), weight.float(), bias if bias is None else bias.float()).bfloat16()
    # MKL, PyTorch's default, leaves AVX-512 unused on AMD and is slow on few rows.
    n_rows = x.numel() // x.shape[-1]
    can_use_onednn = _ONEDNN and x.is_cpu and not torch.is_grad_enabled()  # it has no backward
    if can_use_onednn and x.dtype == torch.float32 and (_AVX512 or n_rows < _FEW_ROWS):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


@dataclass(frozen=True)
class Scoring:
    """How the products of queries and keys become weights."""

    scale: float | None = None
    window: int | None = None
    """How many of the last tokens are seen. It is for the mask to apply."""
    cap: float | None = None
    """Scores pass through cap * tanh(score / cap), as in Gemma 2."""
    sinks: Float[Tensor, " head"] | None = None
    """One more score in each head's softmax, whose weight goes to no token, as in gpt-oss."""


class Attended(NamedTuple):
    output: Float[Tensor, "batch head query d"]
    log_total: Float[Tensor, "batch head query"]
    """The log of the softmax's denominator. It is empty unless the device `gives_totals`."""


def gives_totals(device: torch.device) -> bool:
    return device.type == "cpu"


def attention(
    q: Float[Tensor, "batch head query d"],
    k: Float[Tensor, "batch kv_head key d"],
    v: Float[Tensor, "batch kv_head key d"],
    *,
    mask: Bool[Tensor, "batch 1 query key"] | None,
    scoring: Scoring,
    causal: bool,
) -> Attended:
    if scoring.cap or scoring.sinks is not None or (q.is_cpu and q.shape[3] != v.shape[3]):
        return _unfused_attention(q, k, v, mask, scoring, causal)
    if _emulated(q):
        wide = attention(q.float(), k.float(), v.float(), mask=mask, scoring=scoring, causal=causal)
        return Attended(wide.output.bfloat16(), wide.log_total)
    n_shared = q.shape[1] // k.shape[1]
    if n_shared > 1 and mask is not None and mask.shape[2] <= _FEW_ROWS:
        # Heads that share keys stand in for more queries of one head, so the keys are read once.
        folded = q.reshape(*k.shape[:2], -1, q.shape[3])
        mask = mask.repeat(1, 1, n_shared, 1)
        output, log_total = attention(folded, k, v, mask=mask, scoring=scoring, causal=False)
        by_head = (*q.shape[:2], q.shape[2] if log_total.numel() else 0)
        return Attended(output.reshape(*q.shape[:3], -1), log_total.reshape(by_head))
    if gives_totals(q.device):
        bias = None if mask is None else torch.where(mask, 0, -torch.inf).to(q.dtype)
        # What scaled_dot_product_attention calls on a CPU. It assumes a stride of 1 within a head.
        fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        q, k, v = (x if x.stride(3) == 1 else x.contiguous() for x in (q, k, v))
        return Attended(*fused(q, k, v, is_causal=causal, attn_mask=bias, scale=scoring.scale))
    if n_shared > 1 and (mask is not None or q.dtype == torch.float32):
        # Of CUDA's fused kernels only flash attention shares heads, and it takes neither of these.
        k = k.repeat_interleave(n_shared, 1)
        v = v.repeat_interleave(n_shared, 1)
    output = F.scaled_dot_product_attention(
        q, k, v, mask, is_causal=causal, scale=scoring.scale, enable_gqa=q.shape[1] != k.shape[1]
    )
    return Attended(output, output.new_empty(*q.shape[:2], 0))


def _unfused_attention(
    q: Float[Tensor, "batch head query d"],
    k: Float[Tensor, "batch kv_head key d"],
    v: Float[Tensor, "batch kv_head key d"],
    mask: Bool[Tensor, "batch 1 query key"] | None,
    scoring: Scoring,
    causal: bool,
) -> Attended:
    """A few queries at a time, since it forms their scores."""
    n_lines, n_heads, n_queries, d = q.shape
    keys = torch.arange(k.shape[2], device=q.device)
    n_at_once = max(_SCORES_AT_ONCE // (n_lines * n_heads * len(keys)), 1)
    k, v = k.float(), v.float()
    outputs = []
    log_totals = []
    for rows in torch.arange(n_queries, device=q.device).split(n_at_once):
        by_key_head = q[:, :, rows].float().reshape(*k.shape[:2], -1, d)
        scores = (by_key_head @ k.mT).view(n_lines, n_heads, len(rows), -1)
        scores *= scoring.scale or d**-0.5
        if scoring.cap:
            scores = scores.div_(scoring.cap).tanh_().mul_(scoring.cap)
        if mask is not None or causal:
            scores.masked_fill_(
                keys > rows[:, None] if mask is None else ~mask[:, :, rows], -torch.inf
            )
        totals = scores.logsumexp(-1, keepdim=True)
        if scoring.sinks is not None:
            totals = totals.logaddexp(scoring.sinks.float()[:, None, None])
        weights = scores.sub_(totals).exp_().view(*k.shape[:2], -1, len(keys))
        outputs.append((weights @ v).view(n_lines, n_heads, len(rows), -1))
        log_totals.append(totals[..., 0])
    return Attended(torch.cat(outputs, dim=2).to(q.dtype), torch.cat(log_totals, dim=2))
