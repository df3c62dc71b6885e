"""Reads a store on the host, with numba kernels. They see bytes, so one compilation serves every shape and dtype."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import repeat

import numpy as np
import torch
from torch import Tensor, from_numpy

from rl_data.batch import Sequences, Transitions
from rl_data.boundary import bootstraps, ends, same_episode
from rl_data.jit import copy_bytes, inlined_kernel, kernel, prefetch, prefetch_far
from rl_data.nest import Rows
from rl_data.storage.index import (
    AGE,
    COUNT,
    ENDED,
    FLAGS,
    LINK_SHIFT,
    MARK_BYTES,
    NO_STEP,
    OLDEST,
    REWARD,
    TERMINATED,
    TRUNCATED,
    Index,
    Window,
    index_of,
    slots_of,
)
from rl_data.storage.layout import Field
from rl_data.storage.ops import device_reads
from rl_data.storage.store import NEXT_OBS, OBS, STEP, Gathered, Store, Wanted

# Columns of a plan, int64 `[fields, 4]`: which address a field is read by, its place in a slot and in the block.
KIND, OFFSET, NBYTES, BLOCK = range(4)
BYTES_PER_THREAD = 1 << 20
MAX_SUMMED = 8  # Up to this n, summing each row of a sequence by itself is quicker than `returns.scan`.
_ALL = True, True, True
_NO_NEXT_OBS = True, True, False
_NONE = False, False, False
_SEQUENCE_FIELDS = (
    *("reward", "returns", "discount"),
    *("terminated", "truncated", "first", "valid", "mask"),
    *("next_index", "step_index"),
)
_Tables = tuple[np.ndarray, np.ndarray, np.ndarray, int, int]  # The payload, marks, starts, a lane's size, frames.
_CACHE_LINE = 64
_TILE = 8  # Rows of n-step windows that are copied together. A power of 2.
_PREFETCHED_BYTES = 256
_ROWS_AT_ONCE = 32
_AHEAD = 64  # Rows between a prefetch and its copy.


class HostIndex(Index):
    """An `Index` that kernels read."""

    def slots_of(self, index: Rows) -> Rows:
        """See `Index.slots_of`."""
        if type(index) is np.ndarray:
            return slots_of(index, self.cursor[COUNT], self.cursor[OLDEST], self.size)
        return torch.from_numpy(self.host_slots(index.numpy()))

    def index_of(self, slots: Rows) -> Rows:
        """See `Index.index_of`."""
        return index_of(slots, self.cursor[COUNT], self.size)

    def fractions(self, rng: np.random.Generator, count: int) -> Rows:
        """See `Index.fractions`."""
        return rng.random(count)

    def draw(self, fractions: Rows, spans: Rows = None) -> Rows:
        """See `Index.draw`."""
        return draw(fractions, self.cursor if spans is None else spans)

    def window(self, index: Tensor, before: int, after: int, rows: int, across: bool = False) -> Window:
        """See `Index.window`."""
        *arrays, flags = window(self.marks, self.cursor, index.numpy(), before, after, rows, across)
        return Window(*map(torch.from_numpy, (*arrays, flags[0], flags[1], flags[2], flags[3])))


class HostReader(Store):
    """The reading half of `HostStore`. No kernel can address compressed rows, so torch calls gather those."""

    def gather(
        self, slots: Tensor | None = None, obs_at: Tensor | None = None, next_obs_at: Tensor | None = None
    ) -> Gathered:
        """See `Store.gather`."""
        index = self.index
        wanted = slots is not None, obs_at is not None, next_obs_at is not None
        if self.place.compress:
            return self._split(device_reads.gather(self, slots, obs_at, next_obs_at), wanted)
        given = [place for place in (slots, obs_at, next_obs_at) if place is not None]
        block = self._block(tuple(given[0].shape), wanted)
        arrays = [place.numpy().ravel() for place in given]
        places = arrays[0], arrays[int(wanted[STEP] and wanted[OBS])], arrays[-1]  # One not wanted is never read.
        ring = self.payload.memory, index.marks, self.starts.memory, index.size, index.frames, block.plan
        return self._split(block.fill(gather, (*ring, *places), len(arrays[0])), wanted)

    def nstep(self, index: Rows, n: int, gamma: float, fractions: np.ndarray | None = None) -> Transitions:
        """See `Store.nstep`. It takes one kernel, which with `fractions` first fills `index` as `draw` would."""
        ring = self.index
        compressed = self.place.compress
        chosen = index if type(index) is np.ndarray else index.numpy()
        key = chosen.shape, _NONE if compressed else _ALL
        block = self._blocks.get(key) or self._block(*key)
        sums = np.empty((3, len(chosen)), np.float32)
        places = np.empty((len(chosen), 3), np.int64)
        tables = self.payload.memory, ring.marks, self.starts.memory, ring.cursor, ring.frames, block.plan
        leaves = block.fill(nstep, (*tables, fractions, chosen, n, gamma, sums, places), len(chosen))
        if compressed:
            first, last, _ = from_numpy(places).T
            extras, obs, next_obs = self.gather(first, 2 * first, 2 * last + 1)
        else:
            extras, obs, next_obs = self._split(leaves, _ALL)
        returns, discount, ones, indices = map(from_numpy, (sums[0], sums[1], sums[2], chosen))
        return Transitions(obs, extras.pop("action"), returns, discount, next_obs, ones, indices, extras)

    def sequences(
        self, index: np.ndarray, burn_in: int, length: int, after: int, n: int, gamma: float
    ) -> tuple[Sequences, np.ndarray]:
        """Sequences within episodes, with their n-step sums, by one kernel. The store must not be compressed.

        Each has up to `burn_in` steps before its `index`, `[B]`, and up to `after` from there on, of which `length`
        are learned from. The weights are 1, and there is no state. Also gives the slot of each one's first step.
        """
        ring = self.index
        shape = burn_in + after + 1, len(index)
        block = self._block(shape, _NO_NEXT_OBS)
        floats = np.empty((3, *shape), np.float32)
        flags = np.empty((5, *shape), bool)
        numbers = np.empty((2, *shape), np.int64)
        first_slots = np.empty_like(index)
        tables = self.payload.memory, ring.marks, self.starts.memory, ring.cursor, ring.frames, block.plan
        arguments = *tables, index, burn_in, length, n, gamma, floats, flags, numbers, first_slots
        extras, obs, _ = self._split(block.fill(sequences, arguments, shape[0]), _NO_NEXT_OBS)
        batch = Sequences(
            obs=obs,
            action=extras.pop("action"),
            log_prob=extras.pop("log_prob", None),
            value=extras.pop("value", None),
            extras=extras,
            state=None,
            weight=torch.ones(len(index), dtype=torch.float32, device=self.device),
            index=from_numpy(index),
            **dict(zip(_SEQUENCE_FIELDS, map(from_numpy, (*floats, *flags, *numbers)), strict=True)),
        )
        return batch, first_slots

    def _new_index(self, keep: int) -> Index:
        return HostIndex(self.lanes, keep, self.schema.frames)

    @cached_property
    def _blocks(self) -> dict[tuple[tuple[int, ...], Wanted], "Block"]:
        return {}

    def _block(self, shape: tuple[int, ...], wanted: Wanted) -> "Block":
        if (block := self._blocks.get((shape, wanted))) is None:
            if len(self._blocks) > 64:
                self._blocks.clear()
            layouts = (STEP, self.schema.columns), (OBS, self.schema.obs), (NEXT_OBS, self.schema.obs)
            fields = [(kind, field) for kind, layout in layouts if wanted[kind] for field in layout.fields]
            block = self._blocks[shape, wanted] = Block(fields, shape, self.schema.frames)
        return block


class Block:
    """Room for `fields`, `[*shape, ...]`, with their kinds: STEP, OBS or NEXT_OBS. Each starts a cache line."""

    def __init__(self, fields: list[tuple[int, Field]], shape: tuple[int, ...], frames: int) -> None:
        self.nbytes = 0
        self.shapes = [(*shape, *field.shape) for _, field in fields]
        self.dtypes = [field.dtype for _, field in fields]
        self.offsets = []
        plan = []
        for kind, field in fields:
            at = math.ceil(self.nbytes / _CACHE_LINE) * _CACHE_LINE
            plan.append((kind, field.offset, field.nbytes, at))
            self.offsets.append(at)
            self.nbytes = at + math.prod(shape) * field.nbytes * (1 if kind == STEP else frames)
        self.plan = np.array(plan, np.int64).reshape(-1, 4)

    def fill(self, kernel: Callable[..., None], arguments: tuple[object, ...], rows: int) -> list[Tensor]:
        """Run `kernel(*arguments, memory, low, high)` over all `rows`. Large gathers use torch's thread count."""
        memory = np.empty(self.nbytes, np.uint8)
        if self.nbytes < 2 * BYTES_PER_THREAD or torch.get_num_threads() == 1:
            kernel(*arguments, memory, 0, rows)
        else:
            threads = min(torch.get_num_threads(), self.nbytes // BYTES_PER_THREAD)
            edges = [rows * i // threads for i in range(threads + 1)]
            with ThreadPoolExecutor(threads - 1) as pool:
                jobs = [pool.submit(kernel, *arguments, memory, *edges[i : i + 2]) for i in range(1, threads)]
                kernel(*arguments, memory, 0, edges[1])
            for job in jobs:
                job.result()
        return [*map(from_numpy, map(np.ndarray, self.shapes, self.dtypes, repeat(memory), self.offsets))]


@kernel
def draw(fractions: np.ndarray, cursor: np.ndarray) -> np.ndarray:
    """The index of the step that lies at each fraction, in [0, 1), of all held."""
    through, is_even = _count_through(cursor)
    index = np.empty(len(fractions), np.int64)
    for i in range(len(fractions)):
        lane, t = _step_at(fractions[i], cursor, through, is_even)
        index[i] = t * len(through) + lane
    return index


@kernel
def window(
    marks: np.ndarray, cursor: np.ndarray, index: np.ndarray, before: int, after: int, rows: int, across: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Time-major columns of up to `before` earlier steps, then up to `after` from each index, padded to `rows`.

    Gives slots (-1: padding); observation addresses, with the last step's `next_obs` in the row after it; rewards;
    and terminated, truncated, first and valid. An address is `2 * slot`, plus 1 for that slot's `next_obs`.
    """
    lanes = cursor.shape[1]
    columns = len(index)
    size = len(marks) // lanes
    slots = np.empty((rows, columns), np.int64)
    addresses = np.empty((rows, columns), np.int64)
    rewards = np.zeros((rows, columns), np.float32)
    flags = np.zeros((4, rows, columns), np.bool_)
    reward_marks = marks.view(np.float32)
    at, lane_ends, anchor, low, high = np.empty((5, columns), np.int64)
    for b in range(columns):
        lane, t, anchor[b] = _locate(index[b], lanes, size)
        _prefetch_span(np.int64(marks.ctypes.data) + 12 * (anchor[b] - before), 12 * min(before + after, 128))
        low[b] = before + max(-before, cursor[OLDEST, lane] - t)
        high[b] = min(before + min(after, cursor[COUNT, lane] - t), rows)
        at[b] = lane * size + (t - before) % size
        lane_ends[b] = (lane + 1) * size
    for b in range(columns):  # Along the ring. A column's valid rows are one run, from `low` to `high`.
        anchor_age = marks[anchor[b], AGE]
        if not across:
            low[b] = max(low[b], before - anchor_age)
        column = np.uint64(b)
        lane_end = lane_ends[b]
        slot = lane_end - size + (at[b] + low[b]) % size
        for row in range(low[b], high[b]):
            age = marks[np.uint64(slot), AGE]
            bits = marks[np.uint64(slot), FLAGS]
            if not (across or same_episode(age, anchor_age, row - before)):
                high[b] = row
                break
            rewards[np.uint64(row), column] = reward_marks[np.uint64(slot), REWARD]
            if age == 0 or _ended(bits):
                flags[0, row, b] = _terminated(bits)
                flags[1, row, b] = bits & TRUNCATED != 0
                flags[2, row, b] = age == 0
            slot = slot + 1 if slot + 1 < lane_end else slot + 1 - size
    for row in range(rows):  # Across the columns, in short loops that become vector instructions.
        for b in range(columns):
            flags[3, row, b] = (low[b] <= row) & (row < high[b])
        for b in range(columns):
            slot = at[b]
            slots[row, b] = slot if flags[3, row, b] else -1
            at[b] = slot + 1 if slot + 1 < lane_ends[b] else slot + 1 - size
        for b in range(columns):
            after_last = 2 * slots[max(row - 1, 0), b] + 1
            addresses[row, b] = 2 * slots[row, b] if slots[row, b] >= 0 else after_last
    return slots, addresses, rewards, flags


@kernel
def gather(
    payload: np.ndarray,
    marks: np.ndarray,
    starts: np.ndarray,
    size: int,
    frames: int,
    plan: np.ndarray,
    slots: np.ndarray,
    obs_at: np.ndarray,
    next_obs_at: np.ndarray,
    block: np.ndarray,
    low: int,
    high: int,
) -> None:
    """Copy rows `low` to `high` of the places, each `[N]`, into `block`. A negative slot or address gives zeros.

    It finds where each row or frame lies in memory, and then copies some rows at a time, field by field.
    """
    tables = payload, marks, starts, size, frames
    found = np.empty((3, (high - low) * frames + _AHEAD), np.int64)
    wanted = 0
    for f in range(len(plan)):
        wanted |= 1 << plan[f, KIND]
    if wanted >> STEP & 1:
        for i, slot in enumerate(slots[low:high]):
            found[STEP, i] = np.int64(payload.ctypes.data) + slot * payload.shape[1] if slot >= 0 else 0
    for kind, addresses in (OBS, obs_at), (NEXT_OBS, next_obs_at):
        for i in range(high - low if wanted >> kind & 1 else 0):
            address = addresses[np.uint64(low + i)]
            slot = address >> 1
            lane_start = slot - np.int64(np.uint32(slot) % np.uint32(size))
            _find_frames(tables, slot, lane_start, address & 1 != 0, found, kind, i)
    for f in range(len(plan)):  # From here on, each copy starts the load of a later one.
        for address in found[plan[f, KIND], : min(_AHEAD, high - low)]:
            _prefetch_field(address + plan[f, OFFSET], plan[f, NBYTES])
    for first in range(low, high, _ROWS_AT_ONCE):
        _copy_rows(plan, frames, found, first - low, min(_ROWS_AT_ONCE, high - first), block, first, _AHEAD)


@kernel
def nstep(
    payload: np.ndarray,
    marks: np.ndarray,
    starts: np.ndarray,
    cursor: np.ndarray,
    frames: int,
    plan: np.ndarray,
    fractions: np.ndarray | None,
    index: np.ndarray,
    n: int,
    gamma: float,
    sums: np.ndarray,
    places: np.ndarray,
    block: np.ndarray,
    low: int,
    high: int,
) -> None:
    """Choose, sum and gather rows `low` to `high`. Memory is what limits it, so all loads start some rows ahead.

    It fills `sums`, float32 `[3, B]`, with returns, discounts and ones; and the first two columns of `places`, int64
    `[B, 3]`, with each window's first and last slot.
    """
    lanes = cursor.shape[1]
    size = len(marks) // lanes
    tables = payload, marks, starts, size, frames
    rows = np.int64(payload.ctypes.data)
    width = payload.shape[1]
    frame_width = starts.shape[1]
    if fractions is not None:
        through, is_even = _count_through(cursor)
    found = np.empty((3, _TILE * frames), np.int64)
    for i in range(low, high + 2 * _TILE):
        if i < high:
            ahead = np.uint64(i)
            if fractions is not None:
                lane, t = _step_at(fractions[ahead], cursor, through, is_even)
                index[ahead] = t * lanes + lane
                slot = lane * size + np.int64(np.uint64(t) % np.uint64(size))
            else:
                lane, t, slot = _locate(index[ahead], lanes, size)
            steps = min(n, cursor[COUNT, np.uint64(lane)] - t)
            places[ahead, 0] = slot
            places[ahead, 1] = steps
            places[ahead, 2] = lane * size
            _prefetch_field(np.int64(marks.ctypes.data) + MARK_BYTES * slot, MARK_BYTES * steps)
            _prefetch_field(rows + (slot - 1) * width, frame_width)
            _prefetch_field(rows + slot * width + frame_width, width - frame_width)
            _prefetch_field(rows + (slot + steps - 1) * width, frame_width)  # Unless the episode ends before.
        done = i - 2 * _TILE - low
        if done >= 0:
            b = np.uint64(low + done)
            slot = places[b, 0]
            lane_start = places[b, 2]
            sums[0, b], sums[1, b], places[b, 1], _ = _sum_window(marks, slot, lane_start, size, places[b, 1], gamma)
            sums[2, b] = 1
            row = done & (_TILE - 1)
            found[STEP, row] = rows + slot * width
            _find_frames(tables, slot, lane_start, False, found, OBS, row)
            _find_frames(tables, places[b, 1], lane_start, True, found, NEXT_OBS, row)
            if row == _TILE - 1 or low + done == high - 1:
                _copy_rows(plan, frames, found, 0, row + 1, block, low + done - row, 0)


@kernel
def sequences(
    payload: np.ndarray,
    marks: np.ndarray,
    starts: np.ndarray,
    cursor: np.ndarray,
    frames: int,
    plan: np.ndarray,
    index: np.ndarray,
    burn_in: int,
    length: int,
    n: int,
    gamma: float,
    floats: np.ndarray,
    flags: np.ndarray,
    numbers: np.ndarray,
    first_slots: np.ndarray,
    block: np.ndarray,
    low: int,
    high: int,
) -> None:
    """Fill rows `low` to `high` of `block`, and of `floats`, `flags` and `numbers`, which hold `_SEQUENCE_FIELDS`."""
    lanes = cursor.shape[1]
    size = len(marks) // lanes
    tables = payload, marks, starts, size, frames
    rows = np.int64(payload.ctypes.data)
    width = payload.shape[1]
    after = floats.shape[1] - burn_in - 1
    rewards = marks.view(np.float32)
    columns = np.empty((len(index), 4), np.int64)  # The lane's first slot, the next row's, and the rows with steps.
    for b in range(len(index)):
        slot = _locate(index[b], lanes, size)[2]
        prefetch(np.int64(marks.ctypes.data) + MARK_BYTES * slot)
        prefetch(np.int64(marks.ctypes.data) + MARK_BYTES * (slot + after - 1))
    for b in range(len(index)):
        lane, t, _ = _locate(index[b], lanes, size)
        before, later = _episode_bounds(marks, cursor, index[b], after)
        before = min(before, burn_in)
        first_slots[b] = lane * size + (t - before) % size
        columns[b] = lane * size, lane * size + (t - burn_in + low) % size, burn_in - before, burn_in + later + 1
    found = np.empty((2, len(index) * frames), np.int64)
    for row in range(low, high):
        r = np.uint64(row)
        for column in range(len(index)):
            b = np.uint64(column)
            lane_start = columns[b, 0]
            slot = columns[b, 1]
            columns[b, 1] = slot + 1 if slot + 1 < lane_start + size else lane_start
            _prefetch_field(rows + (slot + 2) * width, width)
            prefetch(np.int64(marks.ctypes.data) + MARK_BYTES * (slot + n + 4))
            has_step = columns[b, 2] <= row < columns[b, 3]
            is_last_obs = row == columns[b, 3]
            if has_step:
                steps = min(n, columns[b, 3] - row)
                total, discount, _, span = _sum_window(marks, slot, lane_start, size, steps, gamma)
                reward = rewards[np.uint64(slot), REWARD]
                bits = marks[np.uint64(slot), FLAGS]
                found[STEP, b] = rows + slot * width
                _find_frames(tables, slot, lane_start, False, found, OBS, column)
            else:
                total, discount, span, reward, bits = 0.0, 0.0, 0, 0.0, 0
                found[STEP, b] = 0
                previous = slot - 1 if slot > lane_start else slot + size - 1
                _find_frames(tables, previous if is_last_obs else -1, lane_start, True, found, OBS, column)
            floats[0, r, b] = reward
            floats[1, r, b] = total
            floats[2, r, b] = discount
            flags[0, r, b] = bits & TERMINATED != 0
            flags[1, r, b] = bits & TRUNCATED != 0
            flags[2, r, b] = has_step and marks[np.uint64(slot), AGE] == 0
            flags[3, r, b] = has_step or is_last_obs
            flags[4, r, b] = has_step and burn_in <= row < burn_in + length
            numbers[0, r, b] = row + span
            numbers[1, r, b] = index[b] + (row - burn_in) * lanes if has_step else NO_STEP
        _copy_rows(plan, frames, found, 0, len(index), block, row * len(index), 0)


@kernel
def episode_bounds(marks: np.ndarray, cursor: np.ndarray, index: np.ndarray) -> np.ndarray:
    """`[2, B]`: how many held steps of its episode lie before each step, and how many after."""
    bounds = np.empty((2, len(index)), np.int64)
    for i in range(len(index)):
        bounds[0, i], bounds[1, i] = _episode_bounds(marks, cursor, index[i], len(marks))
    return bounds


@inlined_kernel
def _episode_bounds(marks: np.ndarray, cursor: np.ndarray, index: int, limit: int) -> tuple[int, int]:
    """`episode_bounds` of one step. It looks at no more than `limit` steps from that one on."""
    size = len(marks) // cursor.shape[1]
    lane, t, slot = _locate(index, cursor.shape[1], size)
    age = marks[slot, AGE]
    inside = 0
    outside = min(cursor[COUNT, lane] - t, limit)
    middle = outside - 1  # Most sequences lie within their episode.
    while outside - inside > 1:
        if same_episode(marks[lane * size + (t + middle) % size, AGE], age, middle):
            inside = middle
        else:
            outside = middle
        middle = (inside + outside) // 2
    return min(age, t - cursor[OLDEST, lane]), inside


@kernel
def _count_through(cursor: np.ndarray) -> tuple[np.ndarray, bool]:
    """`[lanes]`: the steps held in each lane and those before it. Also whether all lanes hold equally many."""
    through = np.empty(cursor.shape[1], np.int64)
    total = 0
    is_even = True
    for lane in range(len(through)):
        total += cursor[COUNT, lane] - cursor[OLDEST, lane]
        through[lane] = total
        is_even &= total == (lane + 1) * through[0]
    return through, is_even


@inlined_kernel
def _step_at(fraction: float, cursor: np.ndarray, through: np.ndarray, is_even: bool) -> tuple[int, int]:
    """The lane of the step at `fraction` of all held, and its number there. The rest comes from `_count_through`."""
    rank = min(int(fraction * through[-1]), through[-1] - 1)
    lane = np.int64(np.uint32(rank) // np.uint32(through[0]) if is_even else np.searchsorted(through, rank, "right"))
    return int(lane), cursor[COUNT, np.uint64(lane)] - (through[np.uint64(lane)] - rank)


@inlined_kernel
def _sum_window(
    marks: np.ndarray, slot: int, lane_start: int, size: int, steps: int, gamma: float
) -> tuple[float, float, int, int]:
    """Of up to `steps` steps from `slot` on, in one episode: the return, the discount, the last slot, their number."""
    rewards = marks.view(np.float32)
    total = float(np.float64(rewards[np.uint64(slot), REWARD]))
    weight = gamma
    span = 1
    while span < steps and not marks[np.uint64(slot), FLAGS] & ENDED:
        slot = slot + 1 if slot + 1 < lane_start + size else lane_start
        total += weight * rewards[np.uint64(slot), REWARD]
        weight *= gamma
        span += 1
    return total, weight if bootstraps(marks[np.uint64(slot), FLAGS] & TERMINATED != 0) else 0.0, slot, span


@inlined_kernel
def _find_frames(
    tables: _Tables, slot: int, lane_start: int, is_next: bool, found: np.ndarray, kind: int, row: int
) -> None:
    """Put in `found[kind]`, as its `row`, where in memory the frames of a slot's `obs` or `next_obs` lie. 0 is none."""
    payload, marks, starts, size, frames = tables
    rows = np.int64(payload.ctypes.data)
    first = row * frames
    missing = frames
    if slot < 0:
        for frame in range(frames):
            found[kind, first + frame] = 0
        return
    if is_next:
        missing -= 1
        found[kind, np.uint64(first + missing)] = rows + slot * payload.shape[1]
    while missing and not marks[np.uint64(slot), FLAGS] >> LINK_SHIFT:
        slot += -1 if slot > lane_start else size - 1
        missing -= 1
        found[kind, np.uint64(first + missing)] = rows + slot * payload.shape[1]
    for frame in range(missing):
        start = (marks[slot, FLAGS] >> LINK_SHIFT) * frames - missing + frame
        found[kind, first + frame] = np.int64(starts.ctypes.data) + start * starts.shape[1]


@inlined_kernel
def _copy_rows(
    plan: np.ndarray, frames: int, found: np.ndarray, first: int, count: int, block: np.ndarray, to: int, ahead: int
) -> None:
    """Copy `count` rows of `found`, from `first` on, to those of `block` from `to` on, field by field.

    With `ahead`, each copy starts the load of the address that many later.
    """
    for f in range(len(plan)):
        kind = np.uint64(plan[f, KIND])
        offset = plan[f, OFFSET]
        nbytes = plan[f, NBYTES]
        stack = 1 if plan[f, KIND] == STEP else frames
        at = plan[f, BLOCK] + to * stack * nbytes
        for i in range(first * stack, (first + count) * stack):
            if ahead:  # At the end any number, which does no harm.
                _prefetch_field(found[kind, np.uint64(i + ahead)] + offset, nbytes)
            source = found[kind, np.uint64(i)]
            if source:
                copy_bytes(np.int64(block.ctypes.data) + at, source + offset, nbytes)
            else:
                for byte in range(at, at + nbytes):
                    block[np.uint64(byte)] = 0
            at += nbytes


@kernel
def _terminated(flags: int) -> bool:
    return flags & TERMINATED != 0


@kernel
def _ended(flags: int) -> bool:
    return bool(ends(_terminated(flags), flags & TRUNCATED != 0))


@kernel
def _locate(index: int, lanes: int, size: int) -> tuple[int, int, int]:
    """A step's lane, its number there, and its slot. Unsigned division needs no correction of the sign."""
    t = np.int64(np.uint64(index) // np.uint64(lanes))
    lane = index - t * lanes
    return lane, t, lane * size + np.int64(np.uint64(t) % np.uint64(size))  # type: ignore[return-value]


@kernel
def _prefetch_span(address: int | np.int64, nbytes: int) -> None:
    for line in range(address & -_CACHE_LINE, address + nbytes, _CACHE_LINE):
        prefetch(line)


@inlined_kernel
def _prefetch_field(address: int | np.int64, nbytes: int) -> None:
    """Start loading its first bytes. The calls are as many wherever it lies, so that no branch is mispredicted."""
    nbytes = min(nbytes, _PREFETCHED_BYTES)
    prefetch_far(address)
    prefetch_far(address + nbytes - 1)
    if nbytes > _CACHE_LINE + 8:
        prefetch_far(address + _CACHE_LINE)
        if nbytes > 2 * _CACHE_LINE:
            prefetch_far(address + 2 * _CACHE_LINE)
            prefetch_far(address + nbytes - _CACHE_LINE)
