"""Timing, and the machine's own limit."""

import gc
import platform
import statistics
import time
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import torch

REPEATS = 3
PATIENCE = 30
"""No run is repeated after this many seconds in all."""


@dataclass
class Result:
    ours: float
    libraries: dict[str, float]
    """Plain batched code counts among them."""
    notes: list[str] = field(default_factory=list)
    by_hand: float | None = None
    """Code that is tuned to the job, as with a hand-made prefix cache."""


def timed(run, clock=time.perf_counter):
    """The median time of a few runs, and the last result."""
    times = []
    while len(times) < REPEATS and sum(times) < PATIENCE:
        result = None
        gc.collect()
        start = clock()
        result = run()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(clock() - start)
    return statistics.median(times), result


@cache
def product_rate(dtype, device):
    """FLOP/s of large matrix products, by the faster of the stock routine and ours."""
    from interp.tracing.kernels import linear

    n = 2048 if device == "cpu" else 8192
    x = torch.randn(n, n, device=device).to(dtype)
    return max(
        2 * n**3 / timed(lambda f=f: f(x, x, None))[0] for f in (torch.nn.functional.linear, linear)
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
