"""Probes what a device supports."""

from functools import cache

import torch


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
