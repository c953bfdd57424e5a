"""Matrix products and attention, each through the library routine that suits the processor."""

import torch
import torch.nn.functional as F
from torch import Tensor

from interp.models.hardware import multiplies_bfloat16

_NATIVE_BFLOAT16 = multiplies_bfloat16(torch.device("cpu"))
_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()
_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
_FEW_ROWS = 384


def _emulated(x: Tensor) -> bool:
    """Without bfloat16 instructions, it is several times faster to round float32 products."""
    return x.is_cpu and x.dtype == torch.bfloat16 and not _NATIVE_BFLOAT16


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if _emulated(x):
        return linear(x.float(), weight.float(), bias if bias is None else bias.float()).bfloat16()
    # MKL, PyTorch's default, leaves AVX-512 unused on AMD and is slow on few rows.
    n_rows = x.numel() // x.shape[-1]
    if x.is_cpu and x.dtype == torch.float32 and _ONEDNN and (_AVX512 or 1 < n_rows < _FEW_ROWS):
        output: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        return output
    return F.linear(x, weight, bias)


def attention(
    q: Tensor, k: Tensor, v: Tensor, *, mask: Tensor | None, scale: float | None, causal: bool
) -> Tensor:
    """Over [batch, head, token, d], with as many or fewer heads in `k` and `v`."""
    if _emulated(q):
        wide = (q.float(), k.float(), v.float())
        return attention(*wide, mask=mask, scale=scale, causal=causal).bfloat16()
    n_shared = q.shape[1] // k.shape[1]
    if q.is_cuda and n_shared > 1 and (mask is not None or q.dtype == torch.float32):
        # Of CUDA's fused kernels only flash attention shares heads, and it takes neither of these.
        k, v = k.repeat_interleave(n_shared, 1), v.repeat_interleave(n_shared, 1)
    return F.scaled_dot_product_attention(
        q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
    )
