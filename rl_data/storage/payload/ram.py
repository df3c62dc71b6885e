"""Bytes in the host's memory."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rl_data.nest import CPU
from rl_data.protocols import State
from rl_data.storage.payload import ADVICE, WHOLE_ROW, Payload
from rl_data.storage.room import require_memory
from rl_data.storage.spans import Spans


class RamPayload:
    """A `Payload` in an array, uint8 `[slots, width]`."""

    def __init__(self, memory: np.ndarray) -> None:
        self.memory = memory
        self.shape: tuple[int, int] = memory.shape

    def read(self, slots: Tensor | slice, part: slice = WHOLE_ROW) -> Tensor:
        """That `part` of the rows at `slots`. A slice gives a view."""
        return torch.from_numpy(self.memory[slots if isinstance(slots, slice) else slots.numpy(), part])

    def write(self, slots: Tensor | slice, rows: Tensor, part: slice = WHOLE_ROW) -> None:
        """Replace that `part` of the rows at `slots`."""
        self.memory[slots if isinstance(slots, slice) else slots.numpy(), part] = rows.numpy()

    def state_dict(self, spans: Spans) -> State:
        """Views, so that saving copies nothing."""
        return {"payload": spans.of(self.memory)}


@dataclass(frozen=True)
class Ram:
    """The `Place` of `storage=ram`. A page costs memory only once it is written."""

    compress: bool = False
    device = CPU
    on_host = True

    def require_room(self, what: str, slots: int, width: int) -> None:
        """Refuse a ring larger than the free memory."""
        require_memory(what, slots * width, ADVICE)

    def allocate(self, slots: int, width: int) -> Payload:
        """A table of zeros."""
        return RamPayload(np.zeros((slots, width), np.uint8))

    allocate_ring = allocate
