"""Choosing a device."""

import torch

from interp.errors import InputError

CPU = torch.device("cpu")


def choose_device(device: str | torch.device) -> torch.device:
    if device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        chosen = torch.device(device)
    except RuntimeError:
        raise InputError(f"There is no device {device!r}. Use auto, cpu, cuda or cuda:N.") from None
    if chosen.type == "cuda" and (chosen.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"Asked for {device}, but PyTorch sees {torch.cuda.device_count()} GPUs. Use cpu."
        )
    return chosen


def analysis_device(device: str | torch.device) -> torch.device:
    chosen = choose_device(device)
    if chosen.type == "mps":
        raise InputError("Analyses add up in float64, which mps lacks. Use the device cpu.")
    return chosen
