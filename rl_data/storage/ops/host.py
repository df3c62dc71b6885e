"""The backend for bytes on the host: a step is checked and stored by one numba kernel. `host_reads` has the reads."""

from operator import attrgetter
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from rl_data import graphs
from rl_data.boundary import same_episode
from rl_data.graphs.recording import current
from rl_data.jit import borrowing_kernel, bytes_differ, copy_bytes, intrinsic, kernel, prefetch
from rl_data.nest import Nest, Rows
from rl_data.storage.error_flags import BAD_REWARD, bad_shift
from rl_data.storage.free_list import FreeList
from rl_data.storage.index import AGE, COUNT, ENDED, FLAGS, LINK_SHIFT, OLDEST, REWARD, TERMINATED, TRUNCATED, WRITTEN
from rl_data.storage.layout import Schema, on_accelerator
from rl_data.storage.ops.host_reads import HostReader
from rl_data.storage.ops.host_tree import HostTree
from rl_data.storage.payload import Payload, Place
from rl_data.storage.states import HostStates, States
from rl_data.storage.store import NEXT_OBS, OBS, REWARD_FIELD, STEP, Step
from rl_data.storage.tree import SumTree
from rl_data.transfer import download

# Columns of a plan, int64 `[fields, 4]`: a field's kind, its place in a slot, and its place among the staged bytes.
KIND, OFFSET, NBYTES, BLOCK = range(4)
_BAD_REWARD, _BAD_SHIFT, _NO_ROOM = range(1, 4)
_PREFETCHED_BYTES = 256
_shape_and_dtype = attrgetter("shape", "dtype")


class HostStore(HostReader):
    """A `Store` in RAM or in a file."""

    def __init__(self, schema: Schema, lanes: int, keep: int, place: Place, payload: Payload | None = None) -> None:
        super().__init__(schema, lanes, keep, place, payload)
        columns = list(schema.columns.template)
        self.takes_bare_steps = columns == ["action"]
        self._extras = columns[1:] if self._flat and columns[0] == "action" else None
        self._plan = self._plan_for(lanes)
        self._forms = [((lanes, *field.shape), field.dtype) for field in self._fields]
        self._reward_forms = [((lanes,), np.dtype(width)) for width in (np.float64, np.float32)]

    def write(self, step: Step, extras: dict[str, Nest], targets: np.ndarray | None = None) -> None:
        """See `Store.write`. Arrays that are just right, as most are, go to the kernel unconverted."""
        if current.recording is not None:
            graphs.refuse("the steps are stored on the host")
        index = self.index
        if targets is None:
            targets = index.all_lanes
        if self.shared is not None:
            step = self.shared.store(step, targets, self._state_numbers)
        for name, value in extras.items():
            if type(value) is Tensor and value.is_cpu and value.dtype is torch.float32 and not value.requires_grad:
                extras = {**extras, name: value.numpy()}
        if [*extras] == self._extras:
            obs, action, reward, next_obs, terminated, truncated = step
            values = [terminated, truncated, obs, next_obs, action, *extras.values(), reward]
        else:
            values = self._leaves(step, extras)
        plan = self._plan
        try:
            forms = [*map(_shape_and_dtype, values)]
            is_right = forms.pop() in self._reward_forms and forms == self._forms and len(targets) == self.lanes
            joined = b"".join(values) if is_right else None
        except (AttributeError, TypeError):
            joined = None
        if joined is None:
            joined = self._conformed(self._leaves(step, extras), len(targets))
            plan = plan if len(targets) == self.lanes else self._plan_for(len(targets))
        store = _write if type(self.payload) is Payload else self._write_announced
        while (
            fault := store(
                joined,
                plan,
                targets,
                self.payload.memory,
                index.marks,
                index.cursor,
                self.starts.memory,
                index.free.stack,
                self.newest.memory,
                index.frames,
            )
        ) == _NO_ROOM:
            self._make_room(len(targets))
        if fault:
            message = BAD_REWARD if fault % 4 == _BAD_REWARD else bad_shift(index.frames)
            raise ValueError(message.format(row=targets[fault // 4]))
        if self.shared is not None:
            self.shared.confirm()

    def follow(self, tree: SumTree | None, written: Rows, shape: tuple[int, int, int], across: bool) -> Rows:
        """See `Store.follow`."""
        index = self.index
        expired, complete, begins = _sequence_events(index.marks, index.cursor, written, shape, across, index.keep)
        if tree is not None and (len(expired) or len(complete)):
            tree.renew(expired, complete)
        return begins

    def new_tree(self) -> SumTree:
        """See `Store.new_tree`."""
        return HostTree(self.index.slots)

    def new_states(self, example: Nest) -> States:
        """See `Store.new_states`."""
        return HostStates(example, self.index.slots, self.device, FreeList())

    def _write_announced(self, joined: bytes, plan: Rows, targets: Rows, rows: Rows, *tables: Rows) -> int:
        """`_write` for a file or a compressed payload. Both must hear first which slots will change."""
        payload = self.payload
        slots = self._next_slots(targets)
        payload.will_write(slots)
        if not self.place.compress:
            return _write(joined, plan, targets, rows, *tables)
        rows = np.empty((len(targets), self.schema.width), np.uint8)
        try:
            if not (fault := _write(joined, plan, targets, rows, *tables)):
                payload.write(torch.from_numpy(slots), torch.from_numpy(rows[targets >= 0]))
        except BaseException:
            # Ctrl-C. If the index has taken the steps, their slots must not keep the bytes of older ones.
            if (self._next_slots(targets) != slots).any():
                payload.write(torch.from_numpy(slots), torch.from_numpy(rows[targets >= 0]))
            raise
        return fault

    def _next_slots(self, targets: np.ndarray) -> np.ndarray:
        index = self.index
        slots: np.ndarray = index.all_lanes * index.size + index.cursor[COUNT] % index.size
        if targets is index.all_lanes:
            return slots
        lanes = targets[targets >= 0]
        taken: np.ndarray = slots[lanes] if self.lanes > 1 else (slots + np.arange(len(lanes))) % index.size
        return taken

    def _conformed(self, values: list[Nest], rows: int) -> bytes:
        """The bytes of `values`, in the dtypes that are held."""
        if away := {number: value for number, value in enumerate(values) if on_accelerator(value)}:
            for number, array in download(away).items():  # With one wait.
                values[number] = array
        pairs = zip([*self._fields, REWARD_FIELD], values, strict=True)
        return b"".join([np.ascontiguousarray(field.conform(value, rows)).data for field, value in pairs])

    def _plan_for(self, rows: int) -> np.ndarray:
        schema = self.schema
        plan = []
        at = 2 * rows  # After the two flags.
        for kind, layout in (OBS, schema.obs), (NEXT_OBS, schema.obs), (STEP, schema.columns):
            for field in layout.fields:
                plan.append((kind, field.offset, field.nbytes, at))
                at += rows * field.nbytes * (1 if kind == STEP else schema.frames)
        return np.array(plan, np.int64)


@intrinsic
def _as_array(_: Any, joined: Any) -> Any:
    """`np.frombuffer`, at no cost: numba lays out bytes and arrays alike."""
    return numba.types.Array(numba.uint8, 1, "C", readonly=True)(joined), lambda context, builder, _, args: args[0]


@borrowing_kernel
def _write(
    joined: bytes,
    plan: np.ndarray,
    targets: np.ndarray,
    payload: np.ndarray,
    marks: np.ndarray,
    cursor: np.ndarray,
    starts: np.ndarray,
    free: np.ndarray,
    newest: np.ndarray,
    frames: int,
) -> int:
    """Add the staged rows to the lanes in `targets` (-1: skip). Gives 0, or `4 * row + fault` and changes nothing.

    `joined` has a byte per row each for terminated and truncated, then the fields, then the rewards.
    `plan` has the OBS fields, then as many NEXT_OBS fields, then the columns. `free` is a `FreeList`'s stack.
    `payload` has a row for each slot, or else one for each of `targets`.
    """
    block = _as_array(joined)
    rows = len(targets)
    lanes = cursor.shape[1]
    size = len(marks) // lanes
    width = payload.shape[1]
    frame_width = newest.shape[1]
    reward_marks = marks.view(np.float32)
    staged = np.int64(block.ctypes.data)
    rest = block[plan[-1, BLOCK] + rows * plan[-1, NBYTES] :]
    wide = len(rest) == 8 * rows
    singles = rest.view(np.float32)
    doubles = rest[: 8 * rows * wide].view(np.float64)
    observed = 0
    while plan[observed, KIND] == OBS:
        observed += 1
    if free[0] < rows:
        return _NO_ROOM
    for row in range(rows):
        if targets[row] < 0:
            continue
        if not np.isfinite(np.float32(doubles[row]) if wide else singles[row]):
            return 4 * row + _BAD_REWARD
        for f in range(observed if frames > 1 else 0):
            nbytes = plan[f, NBYTES]
            at = staged + row * frames * nbytes
            if bytes_differ(at + plan[f, BLOCK] + nbytes, at + plan[f + observed, BLOCK], (frames - 1) * nbytes):
                return 4 * row + _BAD_SHIFT
    for row in range(rows):
        lane = targets[row]
        if lane < 0:
            continue
        t = cursor[COUNT, lane]
        slot = lane * size + np.int64(np.uint64(t) % np.uint64(size))
        previous = slot - 1 if slot > lane * size else slot + size - 1
        last = np.int64(newest.ctypes.data) + lane * frames * frame_width
        fresh = t == 0
        for f in range(observed):
            for frame in range(frames):
                source = staged + plan[f, BLOCK] + (row * frames + frame) * plan[f, NBYTES]
                fresh = fresh or bytes_differ(source, last + frame * frame_width + plan[f, OFFSET], plan[f, NBYTES])
        ended = t == 0 or marks[previous, FLAGS] & ENDED != 0
        if fresh and not ended:
            marks[previous, FLAGS] |= TRUNCATED
        if marks[slot, FLAGS] >> LINK_SHIFT:
            free[0] += 1
            free[free[0]] = marks[slot, FLAGS] >> LINK_SHIFT
        link = 0
        if fresh:
            link = free[free[0]]
            free[0] -= 1
        reward_marks[slot, REWARD] = doubles[row] if wide else singles[row]
        marks[slot, AGE] = 0 if fresh or ended else marks[previous, AGE] + 1
        flags = TERMINATED * (block[row] != 0) + TRUNCATED * (block[rows + row] != 0)
        marks[slot, FLAGS] = (link << LINK_SHIFT) | flags
        here = np.int64(payload.ctypes.data) + (slot if len(payload) == len(marks) else row) * width
        for f in range(len(plan)):
            offset = plan[f, OFFSET]
            nbytes = plan[f, NBYTES]
            stack = nbytes if plan[f, KIND] == STEP else frames * nbytes
            source = staged + plan[f, BLOCK] + row * stack
            if plan[f, KIND] != OBS:
                copy_bytes(here + offset, source + stack - nbytes, nbytes)
            if plan[f, KIND] == NEXT_OBS or (plan[f, KIND] == OBS and fresh):
                first = np.int64(starts.ctypes.data) + (link - 1) * frames * frame_width
                whole = last if plan[f, KIND] == NEXT_OBS else first
                for frame in range(frames):
                    copy_bytes(whole + frame * frame_width + offset, source + frame * nbytes, nbytes)
        for line in range((here + width) & -64, here + width + min(width, _PREFETCHED_BYTES), 64):
            prefetch(line)
        cursor[COUNT, lane] = t + 1
        cursor[OLDEST, lane] = max(cursor[OLDEST, lane], t + 1 - (size - frames))
        cursor[WRITTEN, lane] = t * lanes + lane
    return 0


@kernel
def _sequence_events(
    marks: np.ndarray, cursor: np.ndarray, index: np.ndarray, shape: tuple[int, int, int], across: bool, keep: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For `Store.follow`: the slots of the starts that expired and of those now complete, and what it returns."""
    burn_in, length, stride = shape
    lanes = cursor.shape[1]
    size = len(marks) // lanes
    expired = [0][:0]  # Empty, with a type that numba can tell.
    complete = [0][:0]
    begins = np.zeros(len(index), np.bool_)
    for i in range(len(index)):
        if index[i] < 0:
            continue
        base = (index[i] % lanes) * size
        t = index[i] // lanes
        # Across episodes, the lane is one episode whose first learning start has a whole burn-in before it.
        age = t - burn_in if across else marks[base + t % size, AGE]
        begins[i] = (age + burn_in) % stride == 0 or (age == 0 and not across)
        if t >= keep:
            lost = t - keep
            lost_age = marks[base + lost % size, AGE]
            for distance in range(0 if lost_age == 0 and not across else burn_in, burn_in + 1):
                if across or same_episode(marks[base + (lost + distance) % size, AGE], lost_age, distance):
                    expired.append(base + (lost + distance) % size)
        # A cut shows only now, so a new episode also closes the one before it.
        for last in range(t - 1 if age == 0 and t > 0 and not across else t, t + 1):
            slot = base + last % size
            last_age = age if across else marks[slot, AGE]
            closed = not across and marks[slot, FLAGS] & ENDED != 0
            for back in range(0 if closed else length - 1, min(length, last_age + 1)):
                first_row = last - back - (burn_in if across else min(burn_in, last_age - back))
                if (last_age - back) % stride == 0 and first_row >= cursor[OLDEST, index[i] % lanes]:
                    complete.append(base + (last - back) % size)
    return np.array(expired, np.int64), np.array(complete, np.int64), begins
