"""The index of a store on a device. Adding steps and reading them never waits for it.

The host knows which lanes take each step, so it keeps the cursor. What depends on the steps' values, the marks and the
unused links, is kept by the device, and the host looks only when it must: to save, or to find the episodes' ends.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rl_data import transfer
from rl_data.boundary import same_episode
from rl_data.nest import Rows, to_device
from rl_data.storage import kernels
from rl_data.storage.index import Events, Index, Window
from rl_data.storage.kernels import AGE, COUNT, FLAGS, LINK_SHIFT, OLDEST, REWARD, TERMINATED, TRUNCATED, WRITTEN
from rl_data.transfer import Deferred

_MOST_UNCOUNTED = 256  # Adds. Bounds the room kept for first observations where nobody reads `deferred`.


class Places(NamedTuple):
    """Where the rows of a write go, each int64 `[N]`; and the cursor after it, `[3, lanes]`."""

    rows: Rows  # those that are not skipped
    lanes: Rows
    steps: Rows  # each one's number in its lane
    slots: Rows
    previous: Rows  # the slot before
    cursor: Rows


class DeviceIndex(Index):
    """An index whose reads and writes are torch calls on `device`.

    Attributes:
        device_cursor: a copy of `cursor`.
        device_marks: the marks. `marks` is a copy of them, which waits if steps were added since its last use.
        device_free: the unused links, laid out as `free`, which is not kept up to date.
    """

    device_free: Tensor
    _unseen: int  # The most steps of a lane that the host's copy of the marks lacks.
    _balance: int  # The unused links, if every step had taken one and none had come back.
    _spared: int  # How many more there were at the last count.
    _uncounted: int  # The adds since.

    def __init__(self, lanes: int, keep: int, frames: int, device: torch.device) -> None:
        self.device = device
        super().__init__(lanes, keep, frames)
        self.publish(None)
        self._set_free(self.all_lanes[:0], 0)

    @property
    def marks(self) -> np.ndarray:
        """As `Index.marks`."""
        if self._unseen:
            back = np.arange(1, min(self._unseen + 1, self.size) + 1)[:, None]  # A cut marks the step before.
            slots = (self.all_lanes * self.size + (self.cursor[COUNT] - back) % self.size).ravel()
            self._marks[slots] = transfer.download(self.device_marks.index_select(0, to_device(slots, self.device)))
            self._unseen = 0
        return self._marks

    @marks.setter
    def marks(self, marks: np.ndarray) -> None:
        self._marks = marks
        self._unseen = 0

    @property
    def links(self) -> int:
        """As `Index.links`."""
        return len(self.device_free) - 1

    def publish(self, slots: np.ndarray | None) -> None:
        """Copy the cursor to the device, and the marks at `slots` (None: all)."""
        self.device_cursor = to_device(self.cursor.copy(), self.device)
        if slots is None:
            self.device_marks = torch.from_numpy(self.marks).to(self.device, copy=True)
        elif len(slots):
            self.device_marks[to_device(slots, self.device)] = to_device(self.marks[slots], self.device)

    # Writing

    def places(self, targets: np.ndarray) -> Places:
        """Arrays that say where a write to the lanes `targets` would go. A single lane may take several steps."""
        rows = np.flatnonzero(targets >= 0)
        lanes = targets[rows]
        steps = self.cursor[COUNT, lanes] + (np.arange(len(rows)) if self.lanes == 1 else 0)
        cursor = self.cursor.copy()
        cursor[COUNT, lanes] = steps + 1
        cursor[OLDEST] = np.maximum(cursor[OLDEST], cursor[COUNT] - self.keep)
        cursor[WRITTEN, lanes] = steps * self.lanes + lanes
        first = lanes * self.size
        return Places(rows, lanes, steps, first + steps % self.size, first + (steps - 1) % self.size, cursor)

    def add(self, known: Places, at: Places, reward: Tensor, flags: Tensor, differs: Tensor) -> tuple[Tensor, Tensor]:
        """Mark steps as `kernels.write` does. `known` is from `places`, and `at` the same on the device.

        The others are `[N]`: float32 rewards, the int32 bits of their flags, and whether `obs` is a new observation.
        Gives whether each step links to a first observation, and its link. The others get one that is unused.
        """
        marks = self.device_marks
        fresh = differs | (at.steps == 0)
        links = self._exchange_links(marks[at.slots, FLAGS] >> LINK_SHIFT, fresh)
        flags = flags | ((links.int() + 1) * fresh << LINK_SHIFT)
        marks[at.slots, FLAGS] = flags
        before = marks.index_select(0, at.previous)
        goes_on = (before[:, FLAGS] & (TERMINATED | TRUNCATED) == 0) & (at.steps > 0)
        begins = fresh | ~goes_on
        ages = (before[:, AGE] + 1).masked_fill(begins, 0)
        several = self.lanes == 1 and len(ages) > 1
        if several:
            rows = torch.arange(len(ages), dtype=torch.int32, device=self.device)
            ages = rows - torch.where(begins, rows, -ages[:1]).cummax(0).values
        marks[at.slots] = torch.stack([reward.view(torch.int32), ages, flags], 1)
        marks[at.previous, FLAGS] = before[:, FLAGS] | (fresh & goes_on).int() * TRUNCATED
        self.cursor[:] = known.cursor
        self.device_cursor = at.cursor
        self._unseen += len(ages) if several else 1
        return fresh, links

    def has_links_for(self, rows: int) -> bool:
        """Whether there is surely room for this many first observations, and for one that is never read."""
        patience = 1 if self.device.type == "cpu" else min(self.size, _MOST_UNCOUNTED)
        if self._balance + self._spared <= rows and self._uncounted >= patience:
            transfer.settle(self.deferred())
        return self._balance + self._spared > rows

    def deferred(self) -> list[Deferred]:
        """The count of unused links. Until it is read, the host must assume that every new step has taken one."""
        if not self._uncounted:
            return []
        self._uncounted = 0
        return [Deferred(self.device_free[0].clone(), partial(self._count_links, self._balance))]

    def set_links(self, links: int) -> None:
        """As `Index.set_links`."""
        added = to_device(self._new_links(links), self.device)
        self.device_free = torch.cat([self.device_free[:1] + len(added), added, self.device_free[1:]])
        self._balance += len(added)

    def _count_links(self, balance: int, unused: np.ndarray) -> None:
        self._spared = int(unused) - balance

    def _set_free(self, unused: np.ndarray, links: int) -> None:
        super()._set_free(unused, links)
        self.device_free = to_device(self.free, self.device)
        self._balance = len(unused)
        self._spared = 0
        self._uncounted = 0

    def _exchange_links(self, old: Tensor, wanted: Tensor) -> Tensor:
        """Take back the links `old - 1` `[N]`, where there are any, and give an unused one where `wanted` is set."""
        free = self.device_free
        returned = old > 0
        tops = free[:1] + returned.cumsum(0)
        free[tops * returned] = old.long() - 1  # The rows without one land on the count, which is set below.
        left = tops[-1:] - wanted.cumsum(0)
        free[:1] = left[-1:]
        self._balance -= len(old)
        self._uncounted += 1
        return free[left * wanted + 1]

    # Reading

    def draw(self, fractions: np.ndarray) -> Rows:
        """Uniform indices need only the cursor, so the device gets them ready-made."""
        return to_device(super().draw(fractions), self.device)

    def slots_of(self, index: Rows) -> Rows:
        """The slot of each index, or -1 for a step that is not held."""
        return kernels.slots_of.py_func(index, self.device_cursor[COUNT], self.device_cursor[OLDEST], self.size)

    def index_of(self, slots: Rows) -> Rows:
        """The inverse of `slots_of`."""
        return kernels.index_of.py_func(slots, self.device_cursor[COUNT], self.device_cursor[OLDEST], self.size)

    def ages(self, slots: Tensor) -> Tensor:
        """As `Index.ages`."""
        return self.device_marks[slots, AGE].long() * (slots >= 0)

    def events(self, written: np.ndarray, shape: tuple[int, int, int], across: bool) -> Events:
        """As `Index.events`. Only sequences that keep within episodes depend on the marks, and so wait."""
        if across or shape == (0, 1, 1):
            return kernels.sequence_events(self._marks, self.cursor, written, shape, True, self.keep)
        return super().events(written, shape, across)

    def window(self, index: Tensor, before: int, after: int, rows: int, across: bool = False) -> Window:
        """As `Index.window`."""
        distance = torch.arange(-before, rows - before, device=self.device)[:, None]
        slots = self.slots_of(index + distance * self.lanes)
        marks = self.device_marks[slots]
        valid = (slots >= 0) & (distance < after)
        if not across:
            valid &= same_episode(marks[..., AGE], marks[before, :, AGE], distance)
        slots = torch.where(valid, slots, -1)
        marks = marks * valid[..., None]
        addresses = torch.where(valid, 2 * slots, -1)
        addresses[1:] = torch.where(valid[1:], addresses[1:], 2 * slots[:-1] + 1)
        reward = marks[..., REWARD].contiguous().view(torch.float32)
        terminated = marks[..., FLAGS] & TERMINATED != 0
        truncated = marks[..., FLAGS] & TRUNCATED != 0
        return Window(slots, addresses, reward, terminated, truncated, valid & (marks[..., AGE] == 0), valid)
