"""Puts each process's simulator on that process's own GPU.

A simulator is built before Lightning has chosen a device, because the agent needs its spaces first. Left alone, the
simulators of all ranks and Ray actors would use GPU 0.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch

from rl_data.settings import SettingError

_device_ids: list[int] = []  # The accelerators of this machine's ranks, in their order. Empty: all of them.


@contextmanager
def using_devices(ids: Sequence[int]) -> Iterator[None]:
    """Within the block, `auto` chooses among the accelerators `ids`, which are those of `Trainer(devices=ids)`."""
    before = _device_ids.copy()
    _device_ids[:] = ids
    try:
        yield
    finally:
        _device_ids[:] = before


def device_for(name: str | torch.device, rank: int) -> torch.device:
    """The device `name`. `auto` is the accelerator of `rank`, or the CPU if the machine has none."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name == "auto":
        if accelerator is None:
            return torch.device("cpu")
        return torch.device(accelerator.type, device_index(rank, torch.accelerator.device_count()))
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:  # Torch asserts that it was built for the device.
        choices = "auto, cpu" + (f", {accelerator.type}" if accelerator else "")
        raise SettingError(f"device={name} cannot be used here ({error}). Choose from: {choices}") from None


def device_index(rank: int, available: int) -> int:
    """Which of the machine's `available` accelerators belongs to `rank`."""
    return (_device_ids[rank % len(_device_ids)] if _device_ids else rank) % available


@contextmanager
def building_for(rank: int) -> Iterator[None]:
    """Around an environment's factory: a plain `cuda` means the GPU of `rank`, and JAX leaves GPU memory for torch."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # By default JAX takes 75% at its first call.
    index = device_for("auto", rank).index
    with torch.accelerator.device_index(index) if index else nullcontext():  # Selecting GPU 0 would only start CUDA.
        yield
