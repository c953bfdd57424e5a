"""Choosing a dtype, and knowing when memory has run out."""

from typing import TYPE_CHECKING

import torch

from interp.errors import InputError, listed

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def choose_dtype(
    dtype: str | torch.dtype, config: "PreTrainedConfig", device: torch.device
) -> torch.dtype:
    """For "auto": the checkpoint's bfloat16 where the hardware multiplies it, else float32."""
    if dtype == "auto":
        saved = getattr(config, "dtype", None) or getattr(config.get_text_config(), "dtype", None)
        native = saved == torch.bfloat16 and multiplies_bfloat16(device)
        return torch.bfloat16 if native else torch.float32
    if dtype_name(dtype) not in DTYPES:
        raise InputError(f"There is no dtype {dtype!r}. Use 'auto', {listed(DTYPES)}.")
    return DTYPES[dtype_name(dtype)]


def dtype_name(dtype: str | torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def multiplies_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA has a class of its own for this. The CPU and Apple's GPU say it in words."""
    words = ("DefaultCPUAllocator", "not enough memory", "out of memory")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
        phrase in str(error) for phrase in words
    )
