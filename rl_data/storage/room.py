"""Checks free memory and disk space before anything is allocated."""

from typing import Protocol, runtime_checkable

import psutil
import torch

from rl_data.nest import CPU
from rl_data.settings import SettingError, readable_size

_WINDOW_BYTES = 64  # For each step read: its slot, addresses, flags and targets.
_SMALL_DRAW_BYTES = 1 << 28  # Smaller draws skip the check, which costs a system call.


@runtime_checkable
class _ReportsMemory(Protocol):
    """The module of a device with memory of its own, such as `torch.cuda`."""

    def mem_get_info(self, device: torch.device, /) -> tuple[int, int]: ...

    def memory_reserved(self, device: torch.device, /) -> int: ...

    def memory_allocated(self, device: torch.device, /) -> int: ...


def free_memory(device: torch.device = CPU) -> int:
    """The bytes that can still be allocated on `device`. A GPU with unified memory reports the host's."""
    module = torch.get_device_module(device)
    if not isinstance(module, _ReportsMemory):
        return int(psutil.virtual_memory().available)
    cached = module.memory_reserved(device) - module.memory_allocated(device)
    return module.mem_get_info(device)[0] + cached


def require_memory(what: str, needed: int, advice: str, device: torch.device = CPU) -> None:
    """Raise `SettingError` unless `needed` bytes are free on `device`."""
    require_room(what, needed, free_memory(device), "memory" if device == CPU else f"memory on {device}", advice)


def require_room(what: str, needed: int, available: int, place: str, advice: str) -> None:
    """Raise `SettingError` if `what` needs more bytes of `place` than are available."""
    if needed > available:
        raise SettingError(
            f"{what} needs {readable_size(needed)} of {place}, and {readable_size(available)} is available. {advice}"
        )


def require_draw_room(columns: int, rows: int, width: int, device: torch.device, name: str = "batch_size") -> None:
    """Refuse a draw of `[rows, columns]` steps of `width` bytes that does not fit. `name` is the setting to lower."""
    needed = columns * rows * (width + _WINDOW_BYTES)
    if needed > _SMALL_DRAW_BYTES:
        each = f", of {rows:,} steps each (see n, horizon, length, burn_in or collect_steps)," if rows > 1 else ""
        require_memory(f"{name}={columns:,}{each}", needed, "Lower it", device)
