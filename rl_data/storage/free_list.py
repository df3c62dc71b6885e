"""A free list of the rows of a growing table: the store's first observations, or recurrent states."""

from functools import partial

import numpy as np
import torch

from rl_data import graphs, transfer
from rl_data.nest import Rows, to_device
from rl_data.transfer import PendingRead

_MAX_UNSYNCED = 256  # After this many exchanges, sync with the GPU rather than grow the table again.


class FreeList:
    """The unused row numbers among 1 to `size`. 0 means no row.

    Attributes:
        stack: int64 `[size + 1]`: the count of unused numbers, followed by the numbers. Low ones are on top, so that
            the end of the table stays untouched and takes no memory.
    """

    def __init__(self) -> None:
        self.stack: Rows = np.zeros(1, np.int64)

    @property
    def size(self) -> int:
        """How many numbers there are, used or not."""
        return len(self.stack) - 1

    def reset(self, size: int, used: np.ndarray) -> None:
        """Start again with `size` numbers, of which those `used` are taken."""
        unused = np.setdiff1d(np.arange(1, size + 1), used)[::-1]
        self.stack = np.concatenate([[len(unused)], unused, used])

    def shortfall(self, wanted: int, slots: int) -> int:
        """How much to `grow` so that `wanted` numbers are free. At most `slots` numbers are ever in use."""
        return 0 if self.stack[0] >= wanted else max(2 * wanted, self.size // 4)

    def grow(self, more: int) -> None:
        """Add `more` numbers."""
        self.stack = np.concatenate([self.stack[:1] + more, np.arange(self.size + more, self.size, -1), self.stack[1:]])

    def exchange(self, old: Rows, wanted: Rows) -> Rows:
        """Free the numbers `old`, `[N]`. Returns int64 `[N]`: a new number where `wanted` is set, and 0 elsewhere."""
        stack = self.stack
        returned = old > 0
        tops = stack[:1] + returned.cumsum(0)
        stack[tops * returned] = old  # Zeros in `old` overwrite the count, which is set again below.
        left = tops[-1:] - wanted.cumsum(0)
        stack[:1] = left[-1:]
        return stack[(left + 1) * wanted] * wanted

    def pending_reads(self) -> list[PendingRead]:
        """The reads from the device to include in the round's one GPU sync."""
        return []


class DeviceFreeList(FreeList):
    """A `FreeList` in a tensor. Between GPU syncs, the host assumes the worst: that every row took a number."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._max_unsynced = 0 if device.type == "cpu" else _MAX_UNSYNCED
        self.reset(0, np.zeros(0, np.int64))

    def reset(self, size: int, used: np.ndarray) -> None:
        super().reset(size, used)
        self.stack = to_device(self.stack, self.device)
        self._worst_case = size - len(used)  # The free count in that worst case.
        self._surplus = 0  # By how much the true count exceeded it at the last sync.
        self._unsynced = 0  # Exchanges since the last sync.

    def shortfall(self, wanted: int, slots: int) -> int:
        """See `FreeList.shortfall`. Growing invalidates graphs, so it grows geometrically."""
        if self.size < slots and self._worst_case + self._surplus < wanted and self._unsynced >= self._max_unsynced:
            transfer.sync_pending(self.pending_reads())
        if self.size >= slots or self._worst_case + self._surplus >= wanted:
            return 0
        exchanges = max(2, min(self._unsynced, self._max_unsynced - self._unsynced))
        return min(max(exchanges * wanted, self.size // 4, slots // 1024), slots - self.size)

    def grow(self, more: int) -> None:
        added = torch.arange(self.size + more, self.size, -1, device=self.device)
        self.stack = torch.cat([self.stack[:1] + more, added, self.stack[1:]])
        self._worst_case += more

    def exchange(self, old: Rows, wanted: Rows) -> Rows:
        graphs.on_host(partial(self._assume_taken, len(old)))
        return super().exchange(old.long(), wanted)

    def pending_reads(self) -> list[PendingRead]:
        """A read of the free count. If more exchanges come before it completes, the host underestimates, safely."""
        if not self._unsynced:
            return []
        self._unsynced = 0
        return [PendingRead(self.stack[0], partial(self._count, self._worst_case))]

    def _assume_taken(self, rows: int) -> None:
        self._worst_case -= rows
        self._unsynced += 1

    def _count(self, worst_case: int, unused: np.ndarray) -> None:
        self._surplus = int(unused) - worst_case
