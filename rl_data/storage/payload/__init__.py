"""Where a store's bytes live: in `ram` or in a `memmap` file, either of them `compressed`, or on a `device`.

The classes here are those of `ram`. The other modules override what differs.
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
    """A table of bytes, uint8 `[slots, width]`. It knows no lane, field or episode.

    Attributes:
        memory: the table itself, for the host's kernels to address. Empty if they cannot.
    """

    memory: np.ndarray = np.empty((0, 0), np.uint8)

    def __init__(self, memory: np.ndarray) -> None:
        self.memory = memory
        self.shape: tuple[int, int] = memory.shape

    def read(self, slots: Tensor | slice, part: slice = WHOLE_ROW) -> Tensor:
        """That `part` of the rows at `slots` `[N]`: uint8 `[N, bytes]`, on the table's device. A slice gives a view."""
        return torch.from_numpy(self.memory[slots if isinstance(slots, slice) else slots.numpy(), part])

    def write(self, slots: Tensor | slice, rows: Tensor, part: slice = WHOLE_ROW) -> None:
        """Replace that `part` of the rows at `slots` `[N]` by `rows`, uint8 `[N, bytes]`, on the table's device."""
        at = slots if isinstance(slots, slice) else slots.numpy()
        self.will_write(at, part)
        self.memory[at, part] = rows.numpy()

    def will_write(self, slots: np.ndarray | slice, part: slice = WHOLE_ROW) -> None:
        """To be called before that `part` of the rows at `slots` changes in `memory`."""

    def state_dict(self, spans: Spans) -> State:
        """What a checkpoint needs to get the rows in `spans` back. Here they are views, so saving copies nothing."""
        return {"payload": spans.of(self.memory)}


class Allocator:
    """Makes the payloads of one `buffer.storage`. In RAM, a page costs memory only once it is written.

    Attributes:
        device: where reads arrive.
        on_host: whether its payloads have `memory`.
        compress: whether a store compresses the observations in its ring.
    """

    device = CPU
    on_host = True

    def __init__(self, compress: bool = False) -> None:
        self.compress = compress

    def require_room(self, what: str, slots: int, width: int) -> None:
        """Raise a `SettingError` about `what` unless such a ring fits."""
        require_memory(what, slots * width, ADVICE, self.device)

    def allocate(self, slots: int, width: int) -> Payload:
        """A table of zeros that a checkpoint copies."""
        return Payload(np.zeros((slots, width), np.uint8))

    def allocate_ring(self, slots: int, width: int) -> Payload:
        """A table of zeros for the steps themselves."""
        return self.allocate(slots, width)
