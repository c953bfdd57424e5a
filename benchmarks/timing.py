"""Timing, and the machine's own limit."""

import gc
import platform
import time
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import torch


@dataclass
class Result:
    ours: float
    peers: dict[str, float]
    notes: list[str] = field(default_factory=list)


def timed(run, repeats=1):
    """The least time of `repeats`, and the last result."""
    best = float("inf")
    for _ in range(repeats):
        result = None
        gc.collect()
        start = time.perf_counter()
        result = run()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        best = min(best, time.perf_counter() - start)
    return best, result


@cache
def product_rate(dtype, device):
    """FLOP/s of large matrix products, by the faster of the stock routine and ours."""
    from interp.tracing.kernels import linear

    n = 2048 if device == "cpu" else 8192
    x = torch.randn(n, n, device=device).to(dtype)
    return max(
        2 * n**3 / timed(lambda f=f: f(x, x, None), 4)[0]
        for f in (torch.nn.functional.linear, linear)
    )


def hardware(device):
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next(
        (line.split(": ")[1] for line in lines if "model name" in line), platform.processor()
    )
    native = "with" if torch.cpu._is_avx512_bf16_supported() else "without"
    gpu = "" if device == "cpu" else f"{torch.cuda.get_device_name(device)} on "
    cpu = f"{name} ({torch.backends.cpu.get_cpu_capability()}, {native} bfloat16)"
    return f"{gpu}{cpu}, {torch.get_num_threads()} threads, torch {torch.__version__}"
