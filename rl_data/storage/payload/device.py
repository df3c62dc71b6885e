"""A payload in a tensor on a torch device."""

import math
import warnings

import torch
from torch import Tensor

from rl_data import nest
from rl_data.protocols import State
from rl_data.settings import readable_size
from rl_data.storage.payload import WHOLE_ROW, Allocator, Payload
from rl_data.storage.room import free_memory, require_memory
from rl_data.storage.spans import Spans

_LEAVE_OUT = "Leave the buffer out of checkpoints: checkpoint.buffer=false, or save_buffer=False in Python"
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def as_words(*tables: Tensor) -> list[Tensor]:
    """View uint8 tables as the widest integer type that all their rows allow, since torch's cost is per element."""
    edges = [edge for table in tables for edge in (table.shape[-1], table.storage_offset(), *table.stride()[:-1])]
    size = math.gcd(8, *edges) if all(table.numel() and table.stride(-1) == 1 for table in tables) else 1
    return [table.view(_WORDS[size]) for table in tables]


class DevicePayload(Payload):
    """A `Payload` in a tensor. Only `state_dict` causes a GPU sync."""

    def __init__(self, slots: int, width: int, device: torch.device) -> None:
        self.table = torch.zeros((slots, width), dtype=torch.uint8, device=device)
        self.shape = slots, width

    def read(self, slots: Tensor | slice, part: slice = WHOLE_ROW) -> Tensor:
        """See `Payload.read`."""
        if isinstance(slots, slice):
            return self.table[slots, part]
        return as_words(self.table[:, part])[0].index_select(0, slots).view(torch.uint8)

    def write(self, slots: Tensor | slice, rows: Tensor, part: slice = WHOLE_ROW) -> None:
        """See `Payload.write`."""
        table, words = as_words(self.table[:, part], rows)
        table[slots] = words

    def state_dict(self, spans: Spans) -> State:
        """Copy the rows in `spans` to the host. Raises `SettingError` if they do not fit there."""
        device = self.table.device
        if self.table.is_cpu:
            return {"payload": spans.of(self.table.numpy())}
        require_memory(f"saving the buffer from {device}", self.shape[1] * spans.total, _LEAVE_OUT)
        chunks = (self.read(nest.to_device(slots, device)) for slots in spans.chunks(self.shape[1]))
        return {"payload": [nest.to_numpy(chunk) for chunk in chunks]}


class DeviceAllocator(Allocator):
    """The `Allocator` of `storage=device`."""

    on_host = False
    compress = False

    def __init__(self, device: torch.device | None) -> None:
        """Without a `device`, it takes the current accelerator, or else the CPU."""
        # A tensor's device has an index, and `cuda` does not compare equal to `cuda:0`.
        self.device = torch.empty(0, device=device or torch.accelerator.current_accelerator(True)).device

    def require_room(self, what: str, slots: int, width: int) -> None:
        """Refuse a ring larger than the device's free memory, and warn now of one that could not be saved later."""
        super().require_room(what, slots, width)
        if slots * width > free_memory():
            message = f"{what} takes {readable_size(slots * width)}, and the host has no room to save it. {_LEAVE_OUT}"
            warnings.warn(message, stacklevel=2)

    def allocate(self, slots: int, width: int) -> Payload:
        """A table of zeros."""
        return DevicePayload(slots, width, self.device)
