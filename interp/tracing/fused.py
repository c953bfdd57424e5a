"""The element-wise steps of Llama-like blocks, with fewer kernels and fewer new tensors.

A step is replaced only where its code is that of Llama, which transformers copies into many other
models. Every module is still called, so every site is still there.
"""

import inspect
from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.models.llama import modeling_llama as llama

from interp.models.inner_values import HeadsFirst

_ROTARY = "apply_rotary_pos_emb"
_Angles = Float[Tensor, "batch token d"]


def fuse_steps(blocks: nn.ModuleList) -> None:
    """For blocks that take no gradients and have no hooks: some values are changed in place."""
    for part in list(blocks.modules()):
        kind: Any = type(part)
        part.__class__ = _fused_class(kind)
        if _same_code(kind.forward, llama.LlamaMLP.forward) and type(part.act_fn) is SiLUActivation:
            part.act_fn = nn.SiLU(inplace=True)


@cache
def _fused_class(stock: Any) -> type[nn.Module]:
    forward = stock.forward
    if _same_code(forward, llama.LlamaRMSNorm.forward):
        return _with_forward(stock, _rms_norm)
    if _same_code(forward, llama.LlamaMLP.forward):
        return _with_forward(stock, _gated_mlp)
    if isinstance(forward, FunctionType) and _ROTARY in forward.__code__.co_names:
        steps = (_ROTARY, "rotate_half")
        if all(_same_code(forward.__globals__.get(step), getattr(llama, step)) for step in steps):
            return _with_forward(stock, _calling_our_rotary(forward))
    return stock


def _calling_our_rotary(forward: FunctionType) -> FunctionType:
    names = forward.__globals__ | {_ROTARY: _rotary}
    copied = FunctionType(forward.__code__, names, None, forward.__defaults__, forward.__closure__)
    copied.__kwdefaults__ = forward.__kwdefaults__
    return copied


def _with_forward(stock: type[nn.Module], forward: Callable[..., object]) -> type[nn.Module]:
    return type(stock.__name__, (stock,), {"forward": forward})


def _same_code(function: Any, model: Callable[..., object]) -> bool:
    def steps(of: Any) -> object:
        inner = inspect.unwrap(of)
        if not isinstance(inner, FunctionType):
            return None
        code = inner.__code__
        _docstring, *constants = code.co_consts
        return code.co_code, code.co_names, constants, inner.__defaults__

    return steps(function) == steps(model)


def _rms_norm(self: Any, hidden_states: Tensor) -> Tensor:
    x = hidden_states.float()
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    scale = length.square_().div_(x.shape[-1]).add_(self.variance_epsilon).rsqrt_()
    normed = (x * scale).to(hidden_states.dtype)
    return normed.mul_(self.weight) if normed.dtype == self.weight.dtype else normed * self.weight


def _gated_mlp(self: Any, x: Tensor) -> Tensor:
    return self.down_proj(self.act_fn(self.gate_proj(x)).mul_(self.up_proj(x)))


def _rotary(
    q: HeadsFirst, k: HeadsFirst, cos: _Angles, sin: _Angles, unsqueeze_dim: int = 1
) -> tuple[HeadsFirst, HeadsFirst]:
    cos = cos.unsqueeze(unsqueeze_dim)
    first_sin, second_sin = sin.unsqueeze(unsqueeze_dim).chunk(2, dim=-1)

    def rotated(x: HeadsFirst) -> HeadsFirst:
        result = x * cos
        first, second = x.chunk(2, dim=-1)
        new_first, new_second = result.chunk(2, dim=-1)
        new_first.addcmul_(second, first_sin, value=-1)
        new_second.addcmul_(first, second_sin)
        return result

    return rotated(q), rotated(k)
