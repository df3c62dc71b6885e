"""The store on a GPU. Reads are torch calls that never wait for the device.

The marks are kept on the host by the same write kernel as in RAM, and mirrored after each write.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_data.boundary import same_episode
from rl_data.nest import Nest, to_device, to_numpy
from rl_data.storage import kernels
from rl_data.storage.kernels import AGE, COUNT, FLAGS, LINK_SHIFT, OLDEST, REWARD, TERMINATED, TRUNCATED
from rl_data.storage.layout import Field
from rl_data.storage.store import MARK_BYTES, Store, Window

_NO_BYTES = np.empty((0, 0), np.uint8)


class DeviceStore(Store):
    on_host = False

    def __init__(self, *args: Any, device: torch.device) -> None:
        self.device = device
        super().__init__(*args)
        self._publish(self.all_lanes[:0])

    def slots_of(self, index: Tensor) -> Tensor:
        return kernels.slots_of.py_func(index, self.device_cursor[COUNT], self.device_cursor[OLDEST], self.size)

    def index_of(self, slots: Tensor) -> Tensor:
        return kernels.index_of.py_func(slots, self.device_cursor[COUNT], self.device_cursor[OLDEST], self.size)

    def window(self, index: Tensor, before: int, after: int, rows: int, across: bool = False) -> Window:
        distance = torch.arange(-before, rows - before, device=self.device)[:, None]
        slots = self.slots_of(index + distance * self.lanes)
        marks = self.device_marks[slots]
        valid = (slots >= 0) & (distance < after)
        if not across:
            valid &= same_episode(marks[..., AGE], marks[before, :, AGE], distance)
        slots, marks = torch.where(valid, slots, -1), marks * valid[..., None]
        addresses = torch.where(valid, 2 * slots, -1)
        addresses[1:] = torch.where(valid[1:], addresses[1:], 2 * slots[:-1] + 1)
        flags = marks[..., FLAGS] & TERMINATED != 0, marks[..., FLAGS] & TRUNCATED != 0
        reward = marks[..., REWARD].contiguous().view(torch.float32)
        return Window(slots, addresses, reward, *flags, valid & (marks[..., AGE] == 0), valid)

    def gather(
        self, slots: Tensor | None = None, obs_at: Tensor | None = None, next_obs_at: Tensor | None = None
    ) -> tuple[dict[str, Any], Nest, Nest]:
        leaves = []
        if slots is not None:
            rows = self.payload[:, self.obs.stop :][slots] * (slots >= 0)[..., None]
            leaves += [_typed(rows, field, field.offset - self.obs.stop, slots.shape) for field in self.columns.fields]
        for addresses in (obs_at, next_obs_at):
            if addresses is not None:
                stacks = self._stacks(addresses)
                leaves += [_typed(stacks, field, field.offset, addresses.shape) for field in self.obs.fields]
        return self._split(leaves, (slots is not None, obs_at is not None, next_obs_at is not None))

    def _stacks(self, addresses: Tensor) -> Tensor:
        """Bytes `[..., frames, width]`."""
        slots, is_next = (addresses.clamp(min=0) >> 1)[..., None], (addresses & 1)[..., None]
        back = torch.arange(self.frames, device=self.device)
        lane_start = slots - slots % self.size
        # Newest first: the frame `back` is the observation before the step in `before`, or the slot's own.
        before = lane_start + (slots + is_next - back) % self.size
        links = (self.device_marks[before, FLAGS] >> LINK_SHIFT) * (back >= is_next)
        linked = (links > 0).cumsum(-1) > 0
        nearest = (~linked).sum(-1, keepdim=True).clamp(max=self.frames - 1)
        link = links.gather(-1, nearest) - 1
        place = (link * self.frames + self.frames - 1 - back + nearest).flip(-1) * linked.flip(-1)
        from_ring = self.payload[:, : self.obs.stop][(lane_start + (before - 1) % self.size).flip(-1)]
        stacks = torch.where(linked.flip(-1)[..., None], self.starts.view(-1, self.obs.stop)[place], from_ring)
        return stacks.mul_((addresses >= 0)[..., None, None])

    def _write(self, values: list[Any], targets: np.ndarray) -> int:
        rows, split = len(targets), 2 * len(self.obs.fields)
        pairs = list(zip(self.fields, values, strict=True))
        parts = [self._bytes(field, value, rows) for field, value in pairs[3:-1]]
        obs, next_obs = (torch.cat([p.view(rows, self.frames, -1) for p in parts[i:split:2]], 2) for i in (0, 1))
        previous = self.newest.view(self.lanes, self.frames, -1)
        if rows != self.lanes:  # Consecutive steps of a single lane.
            previous = torch.cat([previous, next_obs[:-1]])
        differs, unshifted = to_numpy(
            torch.stack([(obs != previous).flatten(1).any(1), (obs[:, 1:] != next_obs[:, :-1]).flatten(1).any(1)])
        )
        active = np.flatnonzero(targets >= 0)
        if unshifted[active].any():
            return 4 * int(active[unshifted[active].argmax()]) + kernels.BAD_SHIFT
        terminated, truncated, reward = (field.conform(value, rows) for field, value in (*pairs[:2], pairs[-1]))
        signals = b"".join(array.tobytes() for array in (terminated, truncated, differs, reward))
        lanes = targets[active]
        t = self.cursor[COUNT, lanes] + (np.arange(len(lanes)) if self.lanes == 1 else 0)
        ring = _NO_BYTES, self.marks, self.cursor, _NO_BYTES, self.free, _NO_BYTES, self.frames
        if fault := kernels.write(signals, np.array([[kernels.STEP, 0, 0, 3 * rows]]), targets, *ring):
            return fault
        slots = lanes * self.size + t % self.size
        links = (self.marks[slots, FLAGS] >> LINK_SHIFT) - 1
        chosen, at, lanes_at = to_device(np.stack([active, slots, lanes]), self.device)
        self.payload[at] = torch.cat([next_obs[:, -1], *parts[split:]], 1)[chosen]
        last = slice(None) if rows == self.lanes else slice(-1, None)
        self.newest[lanes_at[last]] = next_obs[chosen[last]].flatten(1)
        if (links >= 0).any():
            fresh, links_at = to_device(np.stack([active, links])[:, links >= 0], self.device)
            self.starts[links_at] = obs[fresh].flatten(1)
        self._publish(np.concatenate([slots, lanes * self.size + (t - 1) % self.size]))
        return 0

    def _bytes(self, field: Field, value: Any, rows: int) -> Tensor:
        if not isinstance(value, Tensor) or value.shape != (rows, *field.shape) or value.dtype != field.torch_dtype:
            value = np.require(field.conform(value, rows), requirements=["C", "W"])
        return to_device(value, self.device).detach().contiguous().view(-1).view(torch.uint8).view(rows, -1)

    def _room(self, slots: int) -> list[tuple[str, int, int]]:
        if self.device.type != "cuda":
            return super()._room(slots)
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        available = torch.cuda.mem_get_info(self.device)[0] + cached
        return [(f"memory on {self.device}", slots * (self.columns.stop + MARK_BYTES), available)]

    def _allocate_ring(self, keep: int) -> None:
        super()._allocate_ring(keep)
        self.device_marks = torch.zeros(self.marks.shape, dtype=torch.int32, device=self.device)

    def _allocate(self, rows: int, width: int) -> Tensor:
        return torch.zeros((rows, width), dtype=torch.uint8, device=self.device)

    def _native(self, rows: np.ndarray) -> Tensor:
        return torch.from_numpy(rows)

    def _publish(self, slots: np.ndarray) -> None:
        self.device_cursor = to_device(self.cursor.copy(), self.device)
        self.device_marks[to_device(slots, self.device)] = to_device(self.marks[slots], self.device)


def _typed(rows: Tensor, field: Field, offset: int, shape: torch.Size) -> Tensor:
    packed = rows[..., offset : offset + field.nbytes].clone(memory_format=torch.contiguous_format)
    return packed.view(-1).view(field.torch_dtype).view(*shape, *field.shape)
