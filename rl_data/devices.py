"""Probes what a device supports."""

from functools import cache

import torch

from rl_data.settings import SettingError


def checked_device(setting: str, name: str | torch.device) -> torch.device:
    """The device of that `name`. Torch's own error names no setting, and finds a missing GPU only at its first use."""
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        raise SettingError(f"{setting}={name} is no device of torch's: write cpu, cuda or cuda:<number>") from None
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise SettingError(f"{setting}={name}, but this machine has {torch.cuda.device_count()} GPU(s): write cpu")
    return device


@cache
def widest_float(device: torch.device) -> torch.dtype:
    """float64, or float32 on a device that has none, such as Apple's GPUs."""
    try:
        torch.zeros(1, dtype=torch.float64, device=device)
    except TypeError:
        return torch.float32
    return torch.float64


@cache
def takes_pinned_memory(device: torch.device) -> bool:
    """Whether `device` is the accelerator that `Tensor.pin_memory` pins for. Torch does not pin for Apple's GPUs."""
    accelerator = torch.accelerator.current_accelerator()
    return accelerator is not None and device.type == accelerator.type != "mps"
