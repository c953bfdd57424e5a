"""Hardware that the tests do not have, by what is asked of it or what it reports."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import interp
from interp.capturing import distributed
from interp.tracing import mixers
from interp.tracing.engine import Engine


def ray_with(**resources):
    return SimpleNamespace(
        cluster_resources=lambda: resources, nodes=lambda: [{"Resources": resources}]
    )


def test_apples_gpu_is_not_taken_for_cuda(checkpoint, monkeypatch):
    model = interp.load_model(checkpoint("qwen2"))
    monkeypatch.setattr(sys, "platform", "darwin")
    assert not distributed._crew(ray_with(CPU=8, GPU=1), model, 2).on_gpus


def test_a_cluster_without_cpus_is_named(tiny):
    with pytest.raises(interp.InputError, match="need a GPU or a CPU each"):
        distributed._crew(ray_with(), tiny("qwen2"), 2)


def test_only_copies_to_cuda_are_left_running(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "to", lambda _, device, non_blocking: non_blocking)
    for name in ("mps", "cpu", "cuda"):
        assert mixers.on_device(np.zeros(1), torch.device(name)) == (name == "cuda")


def test_running_out_of_memory_on_a_cpu_gives_advice(tiny, monkeypatch):
    interp.capture(tiny("qwen2"), ["Hi"])
    monkeypatch.setattr(Engine, "trace", lambda *_, **__: torch.empty(2**50))
    with pytest.raises(interp.InputError, match=r"out of memory.*--dtype bfloat16"):
        interp.capture(tiny("qwen2"), ["Hi"])
