"""The tables that hold a store's bytes: in RAM, in a mapped file or on a device, and on the host also compressed.

The classes here implement `storage=ram`. The other modules of this package subclass them.
"""

import numpy as np
import torch
from torch import Tensor

from rl_data.nest import CPU
from rl_data.protocols import State
from rl_data.storage.room import require_memory
from rl_data.storage.spans import Spans

WHOLE_ROW = slice(None)
ADVICE = "Lower it, or see buffer.storage"


class Payload:
    """A table of bytes, uint8 `[slots, width]`. It knows nothing of lanes, fields or episodes.

    Attributes:
        memory: the table as an array, for the numba kernels. Empty on a device, or if the rows are compressed.
    """

    memory: np.ndarray = np.empty((0, 0), np.uint8)

    def __init__(self, memory: np.ndarray) -> None:
        self.memory = memory
        self.shape: tuple[int, int] = memory.shape

    def read(self, slots: Tensor | slice, part: slice = WHOLE_ROW) -> Tensor:
        """Read the byte range `part` of the rows at `slots` `[N]`: uint8 `[N, bytes]`. A slice gives a view."""
        return torch.from_numpy(self.memory[slots if isinstance(slots, slice) else slots.numpy(), part])

    def write(self, slots: Tensor | slice, rows: Tensor, part: slice = WHOLE_ROW) -> None:
        """Write `rows`, uint8 `[N, bytes]` on the table's device, to the byte range `part` of the rows at `slots`."""
        at = slots if isinstance(slots, slice) else slots.numpy()
        self.will_write(at, part)
        self.memory[at, part] = rows.numpy()

    def will_write(self, slots: np.ndarray | slice, part: slice = WHOLE_ROW) -> None:
        """A hook to call before changing the byte range `part` of the rows at `slots` in `memory`."""

    def state_dict(self, spans: Spans) -> State:
        """The rows in `spans`, for a checkpoint. They are views, so that saving copies nothing."""
        return {"payload": spans.of(self.memory)}


class Allocator:
    """Allocates the payloads of one `buffer.storage`. In RAM, a page takes memory only once it is written.

    Attributes:
        device: the device of the tensors that its payloads read and write.
        on_host: whether its payloads have a `memory` array.
        compress: whether the store compresses the observations in its ring.
    """

    device = CPU
    on_host = True

    def __init__(self, compress: bool = False) -> None:
        self.compress = compress

    def require_room(self, what: str, slots: int, width: int) -> None:
        """Raise a `SettingError` that names `what`, unless `slots` rows of `width` bytes fit."""
        require_memory(what, slots * width, ADVICE, self.device)

    def allocate(self, slots: int, width: int) -> Payload:
        """A table of zeros, `[slots, width]`, whose rows a checkpoint copies."""
        return Payload(np.zeros((slots, width), np.uint8))

    def allocate_ring(self, slots: int, width: int, obs_bytes: int) -> Payload:
        """A table of zeros for the steps themselves. Each row starts with `obs_bytes` of its observation."""
        return self.allocate(slots, width)
