"""The index of a store on a device. Its tensors change in place, and adding or reading steps causes no GPU sync.

The host knows which lanes get each step, so it keeps its own copy of the cursor. The steps' metadata depends on values
on the device, so the host downloads it only to save or to find where episodes end.
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from rl_data import graphs, transfer
from rl_data.boundary import same_episode
from rl_data.devices import widest_float
from rl_data.nest import Rows, to_device, to_numpy
from rl_data.storage import kernels
from rl_data.storage.free_list import DeviceFreeList
from rl_data.storage.index import Index, Window
from rl_data.storage.kernels import AGE, COUNT, ENDED, FLAGS, LINK_SHIFT, REWARD, TERMINATED, TRUNCATED, WRITTEN


class DeviceIndex(Index):
    """An `Index` whose reads and writes are torch calls on `device`."""

    on_host = False
    _unseen: int  # How many steps the host's copy of the metadata is behind, at most.

    def __init__(self, lanes: int, keep: int, frames: int, device: torch.device) -> None:
        super().__init__(lanes, keep, frames, device)
        self.free = DeviceFreeList(device)
        self._lanes = torch.arange(lanes, device=device)
        self._cursor = torch.zeros(self.cursor.shape, dtype=torch.int64, device=device)
        self._device_meta = torch.zeros(self.step_meta.shape, dtype=torch.int32, device=device)

    @property
    def device_cursor(self) -> Tensor:
        """See `Index.device_cursor`. A graph that reads it is captured again when `version` changes."""
        graphs.depends_on(lambda: self.version)
        return self._cursor

    @property
    def device_meta(self) -> Tensor:
        """The metadata on the device, int32 `[slots, 3]`."""
        graphs.depends_on(lambda: self.version)
        return self._device_meta

    @property
    def step_meta(self) -> np.ndarray:
        """The host's copy of `device_meta`. Reading it syncs the GPU if steps were added since the last read."""
        graphs.refuse("it reads the ends of episodes on the host")
        if self._unseen:
            back = np.arange(1, min(self._unseen + 1, self.size) + 1)[:, None]  # A cut marks the step before.
            slots = (self.all_lanes * self.size + (self.cursor[COUNT] - back) % self.size).ravel()
            self._host_meta[slots] = transfer.download(self.device_meta.index_select(0, to_device(slots, self.device)))
            self._unseen = 0
        return self._host_meta

    @step_meta.setter
    def step_meta(self, step_meta: np.ndarray) -> None:
        self._host_meta = step_meta
        self._unseen = 0

    def add(
        self, reward: Tensor, flags: Tensor, differs: Tensor, row_lanes: np.ndarray | None, taken: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Record one step's metadata in each lane, and advance the cursor. Returns its slot and link, `[lanes]` each.

        Args:
            reward: float32 `[lanes]`.
            flags: int32 `[lanes]`: the bits for terminated and truncated.
            differs: bool `[lanes]`: whether `obs` differs from the lane's last `next_obs`.
            taken: `self.taken(targets)`. The other lanes are unchanged.
        """
        step_meta = self.device_meta
        count, oldest, written = self._cursor
        first = self._lanes * self.size
        slots = first + count % self.size
        previous = first + (count - 1) % self.size
        old = step_meta.index_select(0, slots)
        before = step_meta.index_select(0, previous)
        fresh = differs | (count == 0)
        returned = old[:, FLAGS] >> LINK_SHIFT
        if taken is not None:
            fresh &= taken
            returned *= taken
        links = self.free.exchange(returned, fresh)
        goes_on = (before[:, FLAGS] & ENDED == 0) & (count > 0)
        ages = (before[:, AGE] + 1) * (goes_on & ~fresh)
        new = torch.stack([reward.view(torch.int32), ages, flags | (links.int() << LINK_SHIFT)], 1)
        step_meta[slots] = new if taken is None else torch.where(taken[:, None], new, old)
        step_meta[previous, FLAGS] = before[:, FLAGS] | (fresh & goes_on).int() * TRUNCATED
        count += 1 if taken is None else taken
        torch.maximum(oldest, count - self.keep, out=oldest)
        torch.clamp((count - 1) * self.lanes + self._lanes, min=0, out=written)
        graphs.on_host(partial(self._advance_host_cursor, row_lanes))
        return slots, links

    def taken(self, row_lanes: np.ndarray) -> Rows:
        return graphs.from_host(lambda: row_lanes >= 0, self.device)

    def slots_of(self, index: Rows) -> Rows:
        return kernels.slots_of.py_func(index, *self.device_cursor[:WRITTEN], self.size)

    def index_of(self, slots: Rows) -> Rows:
        return kernels.index_of.py_func(slots, self.device_cursor[COUNT], self.size)

    def fractions(self, rng: np.random.Generator, count: int) -> Rows:
        """See `Index.fractions`. Without float64 they stay on the host, since float32 cannot address every step."""
        if widest_float(self.device) != torch.float64:
            graphs.refuse("the device has no float64")
            return rng.random(count)
        return graphs.from_host(partial(rng.random, count), self.device)

    def draw(self, fractions: Rows, spans: Rows = None) -> Rows:
        """See `Index.draw`. For an array of `fractions`, the host's kernel chooses."""
        if isinstance(fractions, np.ndarray):
            return to_device(kernels.draw(fractions, self.cursor if spans is None else to_numpy(spans)), self.device)
        count, oldest = self.device_cursor[:WRITTEN] if spans is None else spans
        through = (count - oldest).cumsum(0)
        ranks = torch.minimum((fractions * through[-1]).long(), through[-1] - 1)
        lane = torch.searchsorted(through, ranks, right=True)
        return ((count - through)[lane] + ranks) * self.lanes + lane

    def window(self, index: Tensor, before: int, after: int, rows: int, across: bool = False) -> Window:
        distance = torch.arange(-before, rows - before, device=self.device)[:, None]
        slots = self.slots_of(index + distance * self.lanes)
        step_meta = self.device_meta[slots]
        valid = (slots >= 0) & (distance < after)
        if not across:
            valid &= same_episode(step_meta[..., AGE], step_meta[before, :, AGE], distance)
        slots = torch.where(valid, slots, -1)
        step_meta = step_meta * valid[..., None]
        addresses = torch.where(valid, 2 * slots, -1)
        addresses[1:] = torch.where(valid[1:], addresses[1:], 2 * slots[:-1] + 1)
        reward = step_meta[..., REWARD].contiguous().view(torch.float32)
        terminated = step_meta[..., FLAGS] & TERMINATED != 0
        truncated = step_meta[..., FLAGS] & TRUNCATED != 0
        return Window(slots, addresses, reward, terminated, truncated, valid & (step_meta[..., AGE] == 0), valid)

    def _advance_host_cursor(self, row_lanes: np.ndarray | None) -> None:
        count, oldest, written = self.cursor
        count += 1 if row_lanes is None else row_lanes >= 0
        np.maximum(oldest, count - self.keep, out=oldest)
        np.maximum((count - 1) * self.lanes + self.all_lanes, 0, out=written)  # 0 for a lane without steps.
        self._unseen += 1

    def _upload(self, slots: np.ndarray | None) -> None:
        self._cursor.copy_(to_device(self.cursor, self.device))
        if slots is None:
            self._device_meta = torch.from_numpy(self.step_meta).to(self.device, copy=True)
            self.version += 1
        elif len(slots):
            self._device_meta[to_device(slots, self.device)] = to_device(self.step_meta[slots], self.device)
