"""Bytes on a torch device."""

import warnings

import numpy as np
import torch
from torch import Tensor

from rl_data import nest
from rl_data.protocols import State
from rl_data.settings import readable_size
from rl_data.storage.payload import ADVICE, WHOLE_ROW, Payload
from rl_data.storage.room import free_memory, require_memory

_LEAVE_OUT = "Leave the buffer out of checkpoints: checkpoint.buffer=false, or save_buffer=False in Python"


class DevicePayload:
    """A `Payload` in a tensor. Nothing but `state_dict` waits for the device."""

    def __init__(self, slots: int, width: int, device: torch.device) -> None:
        self.table = torch.zeros((slots, width), dtype=torch.uint8, device=device)
        self.shape = slots, width
        self.memory: np.ndarray = np.empty((0, 0), np.uint8)

    def read(self, slots: Tensor | slice, part: slice = WHOLE_ROW) -> Tensor:
        """That `part` of the rows at `slots`. A slice gives a view."""
        return self.table[:, part][slots]

    def write(self, slots: Tensor | slice, rows: Tensor) -> None:
        """Replace the rows at `slots`."""
        self.table[slots] = rows

    def amend(self, slots: Tensor | slice, rows: Tensor, part: slice) -> None:
        """Replace that `part` of the rows at `slots`."""
        self.table[:, part][slots] = rows

    def state_dict(self, spans: list[slice]) -> State:
        """Copies in the host's memory, if it has room for them."""
        if not self.table.is_cpu:
            nbytes = self.shape[1] * sum(span.stop - span.start for span in spans)
            require_memory(f"saving the buffer from {self.table.device}", nbytes, _LEAVE_OUT)
        return {"payload": [nest.to_numpy(self.table[span]) for span in spans]}


class OnDevice:
    """The `Place` of `storage=device`."""

    on_host = False

    def __init__(self, device: torch.device | None) -> None:
        """Without a `device`, it takes the current accelerator, or else the CPU."""
        self.device = device or torch.empty(0, device=torch.accelerator.current_accelerator(True)).device

    def require_room(self, what: str, slots: int, width: int) -> None:
        """Refuse a ring larger than the device's free memory, and warn now of one that could not be saved later."""
        require_memory(what, slots * width, ADVICE, self.device)
        if slots * width > free_memory():
            message = f"{what} takes {readable_size(slots * width)}, and the host has no room to save it. {_LEAVE_OUT}"
            warnings.warn(message, stacklevel=2)

    def allocate(self, slots: int, width: int) -> Payload:
        """A table of zeros."""
        return DevicePayload(slots, width, self.device)

    allocate_ring = allocate
