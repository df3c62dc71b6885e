"""What the kernels do on the host, in torch calls for a store on a device. Reads never wait for the device.

The marks are kept on the host by the same write kernel as in RAM, and mirrored after each write.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rl_data.boundary import same_episode
from rl_data.nest import Nest, Rows, to_device, to_numpy
from rl_data.storage import kernels
from rl_data.storage.index import Index, Window
from rl_data.storage.kernels import AGE, COUNT, FLAGS, LINK_SHIFT, OLDEST, REWARD, TERMINATED, TRUNCATED
from rl_data.storage.layout import Field, Schema
from rl_data.storage.payload import Payload

Tables = tuple[Payload, Payload, Payload]  # A store's `payload`, `starts` and `newest`.
_NO_BYTES = np.empty((0, 0), np.uint8)


class DeviceIndex(Index):
    """An index with a mirror on `device`, which serves the reads."""

    def __init__(self, lanes: int, keep: int, frames: int, device: torch.device) -> None:
        super().__init__(lanes, keep, frames)
        self.device = device
        self.publish(None)

    def publish(self, slots: np.ndarray | None) -> None:
        """Mirror the cursor, and the marks at `slots` (None: all)."""
        self.device_cursor = to_device(self.cursor.copy(), self.device)
        if slots is None:
            self.device_marks = torch.from_numpy(self.marks).to(self.device, copy=True)
        else:
            self.device_marks[to_device(slots, self.device)] = to_device(self.marks[slots], self.device)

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


def gather(
    index: DeviceIndex, tables: Tables, schema: Schema, slots: Tensor | None, addresses: Sequence[Tensor | None]
) -> list[Tensor]:
    """As `kernels.gather`: the columns' leaves at `slots`, then the observation's at each of `addresses`."""
    leaves = []
    if slots is not None:
        rows = tables[0].read(slots, slice(schema.obs.stop, None)) * (slots >= 0)[..., None]
        leaves += [_typed(rows, field, field.offset - schema.obs.stop, slots.shape) for field in schema.columns.fields]
    for at in addresses:
        if at is not None:
            stacks = _stacks(index, tables, at)
            leaves += [_typed(stacks, field, field.offset, at.shape) for field in schema.obs.fields]
    return leaves


def write(
    index: DeviceIndex, tables: Tables, schema: Schema, fields: list[Field], values: list[Nest], targets: np.ndarray
) -> int:
    """As `kernels.write`, for the `values` of `fields`: three flags, the observations, the columns, and the reward."""
    payload, starts, newest = tables
    rows = len(targets)
    frames = index.frames
    pairs = list(zip(fields, values, strict=True))
    parts = [_bytes(field, value, rows, index.device) for field, value in pairs[3:-1]]
    split = 2 * len(schema.obs.fields)
    obs = torch.cat([part.view(rows, frames, -1) for part in parts[0:split:2]], 2)
    next_obs = torch.cat([part.view(rows, frames, -1) for part in parts[1:split:2]], 2)

    previous = newest.read(slice(None)).view(index.lanes, frames, -1)
    if rows != index.lanes:  # Consecutive steps of a single lane.
        previous = torch.cat([previous, next_obs[:-1]])
    changes = (obs != previous).flatten(1).any(1), (obs[:, 1:] != next_obs[:, :-1]).flatten(1).any(1)
    differs, unshifted = to_numpy(torch.stack(changes))
    active = np.flatnonzero(targets >= 0)
    if unshifted[active].any():
        return 4 * int(active[unshifted[active].argmax()]) + kernels.BAD_SHIFT

    terminated, truncated, reward = (field.conform(value, rows) for field, value in (*pairs[:2], pairs[-1]))
    signals = b"".join(array.tobytes() for array in (terminated, truncated, differs, reward))
    lanes = targets[active]
    slots = index.next_slots(targets)
    plan = np.array([[kernels.STEP, 0, 0, 3 * rows]])
    fault = kernels.write(
        signals, plan, targets, _NO_BYTES, index.marks, index.cursor, _NO_BYTES, index.free, _NO_BYTES, frames
    )
    if fault:
        return fault

    chosen, at = to_device(np.stack([active, slots]), index.device)
    payload.write(at, torch.cat([next_obs[:, -1], *parts[split:]], 1)[chosen])
    last = slice(None) if rows == index.lanes else slice(-1, None)
    newest.write(_frame_rows(index, lanes[last]), next_obs[chosen[last]].flatten(0, 1))
    links = (index.marks[slots, FLAGS] >> LINK_SHIFT) - 1
    if (fresh := links >= 0).any():
        starts.write(_frame_rows(index, links[fresh]), obs[to_device(active[fresh], index.device)].flatten(0, 1))
    index.publish(np.concatenate([slots, lanes * index.size + (slots - 1) % index.size]))
    return 0


def last_writers(slots: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For a write to `slots` `[N]` that skips -1: where to write, the row that wins there, and whether one does.

    An accelerator cannot drop rows without a wait. So there -1 becomes slot 0, which the caller writes back as it was
    unless a row wins it. All writes to one slot then carry the same bytes, and their order does not matter.
    """
    ordered, order = slots.sort(stable=True)
    at = slots[slots >= 0] if slots.is_cpu else slots.clamp(min=0)
    last = torch.searchsorted(ordered, at, right=True) - 1
    return at, order[last], ordered[last] == at


def _frame_rows(index: DeviceIndex, stacks: np.ndarray) -> Tensor:
    """The rows of these stacks, in a table that has a row for each frame."""
    return to_device((stacks[:, None] * index.frames + np.arange(index.frames)).ravel(), index.device)


def _stacks(index: DeviceIndex, tables: Tables, addresses: Tensor) -> Tensor:
    """Bytes `[..., frames, width]`."""
    payload, starts, _ = tables
    size = index.size
    frames = index.frames
    slots = (addresses.clamp(min=0) >> 1)[..., None]
    is_next = (addresses & 1)[..., None]
    back = torch.arange(frames, device=index.device)
    lane_start = slots - slots % size
    # Newest first: the frame `back` is the observation before the step in `before`, or the slot's own.
    before = lane_start + (slots + is_next - back) % size
    links = (index.device_marks[before, FLAGS] >> LINK_SHIFT) * (back >= is_next)
    linked = (links > 0).cumsum(-1) > 0
    nearest = (~linked).sum(-1, keepdim=True).clamp(max=frames - 1)
    link = links.gather(-1, nearest) - 1
    from_starts = starts.read((link * frames + frames - 1 - back + nearest).flip(-1) * linked.flip(-1))
    from_ring = payload.read((lane_start + (before - 1) % size).flip(-1), slice(starts.shape[1]))
    return torch.where(linked.flip(-1)[..., None], from_starts, from_ring).mul_((addresses >= 0)[..., None, None])


def _bytes(field: Field, value: Nest, rows: int, device: torch.device) -> Tensor:
    if not isinstance(value, Tensor) or value.shape != (rows, *field.shape) or value.dtype != field.torch_dtype:
        value = np.require(field.conform(value, rows), requirements=["C", "W"])
    return to_device(value, device).detach().contiguous().view(-1).view(torch.uint8).view(rows, -1)


def _typed(rows: Tensor, field: Field, offset: int, shape: torch.Size) -> Tensor:
    packed = rows[..., offset : offset + field.nbytes].clone(memory_format=torch.contiguous_format)
    return packed.view(-1).view(field.torch_dtype).view(*shape, *field.shape)
