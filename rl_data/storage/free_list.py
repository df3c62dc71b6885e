"""Hands out the rows of a table that grows: the store's first observations, or recurrent states."""

from functools import partial

import numpy as np
import torch

from rl_data import graphs, transfer
from rl_data.nest import Rows, to_device
from rl_data.transfer import PendingRead

_MAX_UNCOUNTED = 256  # Exchanges. Bounds the room that is kept where nobody reads `deferred`.


class FreeList:
    """The unused numbers among 1 to `size`. 0 stands for none.

    Attributes:
        stack: int64 `[size + 1]`: how many there are, and then those numbers. The last is used first. Low numbers come
            last, so that the table's untouched pages cost no memory.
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
        """By how much to `grow` before an exchange of `wanted` numbers. Each of `slots` holds at most one."""
        return 0 if self.stack[0] >= wanted else max(2 * wanted, self.size // 4)

    def grow(self, more: int) -> None:
        """Add `more` numbers."""
        self.stack = np.concatenate([self.stack[:1] + more, np.arange(self.size + more, self.size, -1), self.stack[1:]])

    def exchange(self, old: Rows, wanted: Rows) -> Rows:
        """Take back the numbers `old`, `[N]`. Gives int64 `[N]`: an unused one where `wanted`, bool `[N]`, is set."""
        stack = self.stack
        returned = old > 0
        tops = stack[:1] + returned.cumsum(0)
        stack[tops * returned] = old  # The rows without one land on the count, which is set below.
        left = tops[-1:] - wanted.cumsum(0)
        stack[:1] = left[-1:]
        return stack[(left + 1) * wanted] * wanted

    def deferred(self) -> list[PendingRead]:
        """What the host must learn from a device now and then."""
        return []


class DeviceFreeList(FreeList):
    """A `FreeList` in a tensor. Until the host reads the count, it assumes that every row has taken a number."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._patience = 0 if device.type == "cpu" else _MAX_UNCOUNTED
        self.reset(0, np.zeros(0, np.int64))

    def reset(self, size: int, used: np.ndarray) -> None:
        super().reset(size, used)
        self.stack = to_device(self.stack, self.device)
        self._balance = size - len(used)  # The unused numbers, if every row had taken one and none had come back.
        self._spared = 0  # How many more there were at the last count.
        self._uncounted = 0  # The exchanges since.

    def shortfall(self, wanted: int, slots: int) -> int:
        """See `FreeList.shortfall`. Growth ends graphs, so the room for the exchanges of one round doubles."""
        if self.size < slots and self._balance + self._spared < wanted and self._uncounted >= self._patience:
            transfer.sync_pending(self.deferred())
        if self.size >= slots or self._balance + self._spared >= wanted:
            return 0
        exchanges = max(2, min(self._uncounted, self._patience - self._uncounted))
        return min(max(exchanges * wanted, self.size // 4, slots // 1024), slots - self.size)

    def grow(self, more: int) -> None:
        added = torch.arange(self.size + more, self.size, -1, device=self.device)
        self.stack = torch.cat([self.stack[:1] + more, added, self.stack[1:]])
        self._balance += more

    def exchange(self, old: Rows, wanted: Rows) -> Rows:
        graphs.on_host(partial(self._assume_taken, len(old)))
        return super().exchange(old.long(), wanted)

    def deferred(self) -> list[PendingRead]:
        """The count. One that is read after further exchanges errs on the safe side."""
        if not self._uncounted:
            return []
        self._uncounted = 0
        return [PendingRead(self.stack[0], partial(self._count, self._balance))]

    def _assume_taken(self, rows: int) -> None:
        self._balance -= rows
        self._uncounted += 1

    def _count(self, balance: int, unused: np.ndarray) -> None:
        self._spared = int(unused) - balance
