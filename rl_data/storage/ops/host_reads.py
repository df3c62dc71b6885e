"""Reads a store on the host, with numba kernels. They see bytes, so one compilation serves every shape and dtype."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from rl_data.boundary import bootstraps, ends, same_episode
from rl_data.jit import borrowing_kernel, copy_bytes, kernel, prefetch
from rl_data.nest import Rows
from rl_data.storage.index import (
    AGE,
    COUNT,
    FLAGS,
    LINK_SHIFT,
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
_ALL = True, True, True
_CACHE_LINE = 64
_TILE = 16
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

    def ages(self, slots: Tensor) -> Tensor:
        """See `Index.ages`."""
        return torch.from_numpy(self.marks)[slots, AGE].long() * (slots >= 0)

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
            marks = torch.from_numpy(index.marks)
            return self._split(device_reads.gather(self, marks, slots, obs_at, next_obs_at), wanted)
        given = [place for place in (slots, obs_at, next_obs_at) if place is not None]
        block = self._block(tuple(given[0].shape), wanted)
        arrays = [place.numpy().ravel() for place in given]
        places = arrays[0], arrays[int(wanted[STEP] and wanted[OBS])], arrays[-1]  # One not wanted is never read.
        ring = self.payload.memory, index.marks, self.starts.memory, index.size, index.frames, block.plan
        return self._split(block.fill(gather, (*ring, *places)), wanted)

    def nstep(self, index: Rows, n: int, gamma: float) -> tuple[Gathered, Sequence[Rows]]:
        """See `Store.nstep`. It takes one kernel."""
        marks = self.index.marks
        cursor = self.index.cursor
        n = min(n, self.index.size)
        sums: Rows = np.empty((3, len(index)), np.float32)
        if self.place.compress:
            places = nstep_sums(marks, cursor, index, n, gamma, sums, 0, len(index))
            return self.gather(*torch.from_numpy(places)), sums
        block = self._blocks.get((index.shape, _ALL)) or self._block(index.shape, _ALL)
        ring = self.payload.memory, marks, self.starts.memory, cursor, self.schema.frames, block.plan
        return self._split(block.fill(nstep, (*ring, index, n, gamma, sums)), _ALL), sums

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
        self.rows = math.prod(shape)
        self.nbytes = 0
        self.parts: list[tuple[tuple[int, ...], np.dtype, int]] = []
        plan = []
        for kind, field in fields:
            at = math.ceil(self.nbytes / _CACHE_LINE) * _CACHE_LINE
            plan.append((kind, field.offset, field.nbytes, at))
            self.parts.append(((*shape, *field.shape), field.dtype, at))
            self.nbytes = at + math.prod(shape) * field.nbytes * (1 if kind == STEP else frames)
        self.plan = np.array(plan, np.int64).reshape(-1, 4)

    def fill(self, kernel: Callable[..., None], arguments: tuple[object, ...]) -> list[Tensor]:
        """Run `kernel(*arguments, memory, low, high)` over all rows. Large gathers use torch's thread count."""
        memory = np.empty(self.nbytes, np.uint8)
        if self.nbytes < 2 * BYTES_PER_THREAD or torch.get_num_threads() == 1:
            kernel(*arguments, memory, 0, self.rows)
        else:
            threads = min(torch.get_num_threads(), self.nbytes // BYTES_PER_THREAD)
            edges = [self.rows * i // threads for i in range(threads + 1)]
            with ThreadPoolExecutor(threads - 1) as pool:
                jobs = [pool.submit(kernel, *arguments, memory, *edges[i : i + 2]) for i in range(1, threads)]
                kernel(*arguments, memory, 0, edges[1])
            for job in jobs:
                job.result()
        return [torch.from_numpy(np.ndarray(shape, dtype, memory, at)) for shape, dtype, at in self.parts]


@kernel
def draw(fractions: np.ndarray, cursor: np.ndarray) -> np.ndarray:
    """The index of the step that lies at each fraction, in [0, 1), of all held."""
    lanes = cursor.shape[1]
    through = np.empty(lanes, np.int64)
    total = 0
    even = True
    for lane in range(lanes):
        total += cursor[COUNT, lane] - cursor[OLDEST, lane]
        through[lane] = total
        even &= total == (lane + 1) * through[0]
    index = np.empty(len(fractions), np.int64)
    for i in range(len(fractions)):
        rank = min(int(fractions[i] * total), total - 1)
        own = np.int64(np.uint32(rank) // np.uint32(through[0]) if even else np.searchsorted(through, rank, "right"))
        index[i] = (cursor[COUNT, own] - (through[own] - rank)) * lanes + own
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
    found = np.empty((3, (high - low) * frames + _AHEAD), np.int64)
    wanted = 0
    for f in range(len(plan)):
        wanted |= 1 << plan[f, KIND]
    if wanted >> STEP & 1:
        for i, slot in enumerate(slots[low:high]):
            found[STEP, i] = np.int64(payload.ctypes.data) + slot * payload.shape[1] if slot >= 0 else 0
    if wanted >> OBS & 1:
        _find_frames(payload, marks, starts, size, frames, obs_at[low:high], found[OBS])
    if wanted >> NEXT_OBS & 1:
        _find_frames(payload, marks, starts, size, frames, next_obs_at[low:high], found[NEXT_OBS])
    for f in range(len(plan)):  # From here on, each copy starts the load of a later one.
        for address in found[plan[f, KIND], : min(_AHEAD, high - low)]:
            _prefetch_ends(address + plan[f, OFFSET], plan[f, NBYTES])
    for first in range(low, high, _ROWS_AT_ONCE):
        rows = min(_ROWS_AT_ONCE, high - first)
        for f in range(len(plan)):
            stack = 1 if plan[f, KIND] == STEP else frames
            sources = found[plan[f, KIND], (first - low) * stack :]
            target = block[plan[f, BLOCK] + first * stack * plan[f, NBYTES] :]
            _copy_field(sources, rows * stack, plan[f, OFFSET], plan[f, NBYTES], target)


@kernel
def _find_frames(
    payload: np.ndarray,
    marks: np.ndarray,
    starts: np.ndarray,
    size: int,
    frames: int,
    addresses: np.ndarray,
    found: np.ndarray,
) -> None:
    """Put in `found`, `[N * frames]`, where in memory each frame of the observations at `addresses` lies. 0 is none."""
    ring = np.int64(payload.ctypes.data)
    for i, address in enumerate(addresses):
        slot = address >> 1
        missing = frames
        if address < 0:
            found[i * frames : (i + 1) * frames] = 0
            continue
        if address & 1:
            missing -= 1
            found[np.uint64(i * frames + missing)] = ring + slot * payload.shape[1]
        while missing and not marks[np.uint64(slot), FLAGS] >> LINK_SHIFT:
            slot += -1 if np.uint32(slot) % np.uint32(size) else size - 1
            missing -= 1
            found[np.uint64(i * frames + missing)] = ring + slot * payload.shape[1]
        for frame in range(missing):
            row = (marks[slot, FLAGS] >> LINK_SHIFT) * frames - missing + frame
            found[i * frames + frame] = np.int64(starts.ctypes.data) + row * starts.shape[1]


@borrowing_kernel
def _copy_field(found: np.ndarray, count: int, offset: int, nbytes: int, block: np.ndarray) -> None:
    """Fill `block` with the `nbytes` at `offset` after each of the first `count` addresses in `found`."""
    out = np.int64(block.ctypes.data)
    for i in range(count):
        _prefetch_ends(found[np.uint64(i + _AHEAD)] + offset, nbytes)  # At the end any number, which does no harm.
        if found[i]:
            copy_bytes(out + i * nbytes, found[i] + offset, nbytes)
        else:
            for byte in range(i * nbytes, (i + 1) * nbytes):
                block[np.uint64(byte)] = 0


@kernel
def nstep(
    payload: np.ndarray,
    marks: np.ndarray,
    starts: np.ndarray,
    cursor: np.ndarray,
    frames: int,
    plan: np.ndarray,
    index: np.ndarray,
    n: int,
    gamma: float,
    sums: np.ndarray,
    block: np.ndarray,
    low: int,
    high: int,
) -> None:
    """`nstep_sums` and the gather in one call."""
    places = nstep_sums(marks, cursor, index, n, gamma, sums, low, high)
    size = len(marks) // cursor.shape[1]
    gather(payload, marks, starts, size, frames, plan, places[0], places[1], places[2], block, low, high)


@kernel
def nstep_sums(
    marks: np.ndarray,
    cursor: np.ndarray,
    index: np.ndarray,
    n: int,
    gamma: float,
    sums: np.ndarray,
    low: int,
    high: int,
) -> np.ndarray:
    """Fill columns `low` to `high` of `sums`, float32 `[3, B]`: returns, discounts, and ones.

    Gives int64 `[3, B]`: each window's first slot, and the addresses of its `obs` and its last `next_obs`.
    """
    lanes = cursor.shape[1]
    size = len(marks) // lanes
    reward_marks = marks.view(np.float32)
    places = np.empty((3, len(index)), np.int64)
    for i in range(low, high + 2 * _TILE):
        if i < high:  # Some way ahead of the sums, to start the loads. The other two places wait here meanwhile.
            lane, t, slot = _locate(index[i], lanes, size)
            places[0, i] = slot
            places[1, i] = lane
            places[2, i] = min(n, cursor[COUNT, lane] - t)
            _prefetch_span(np.int64(marks.ctypes.data) + 12 * slot, 12 * min(n, _TILE))
        b = i - 2 * _TILE
        if b >= low:
            slot = places[0, b]
            lane = places[1, b]
            remaining = places[2, b]
            total = np.float64(reward_marks[slot, REWARD])
            weight = gamma
            while remaining > 1 and not _ended(marks[slot, FLAGS]):
                slot = _after(slot, lane, size)
                total += weight * reward_marks[slot, REWARD]
                weight *= gamma
                remaining -= 1
            sums[0, b] = total
            sums[1, b] = weight if bootstraps(_terminated(marks[slot, FLAGS])) else 0.0
            places[1, b] = 2 * places[0, b]
            places[2, b] = 2 * slot + 1
            sums[2, b] = 1
    return places


@kernel
def episode_bounds(marks: np.ndarray, cursor: np.ndarray, index: np.ndarray) -> np.ndarray:
    """`[2, B]`: how many held steps of its episode lie before each step, and how many after."""
    lanes = cursor.shape[1]
    size = len(marks) // lanes
    bounds = np.empty((2, len(index)), np.int64)
    for i in range(len(index)):
        lane = index[i] % lanes
        t = index[i] // lanes
        age = marks[lane * size + t % size, AGE]
        inside = 0
        outside = cursor[COUNT, lane] - t
        while outside - inside > 1:
            middle = (inside + outside) // 2
            if same_episode(marks[lane * size + (t + middle) % size, AGE], age, middle):
                inside = middle
            else:
                outside = middle
        bounds[0, i] = min(age, t - cursor[OLDEST, lane])
        bounds[1, i] = inside
    return bounds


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


@kernel
def _prefetch_ends(address: int, nbytes: int) -> None:
    prefetch(address)
    prefetch(address + min(nbytes, _PREFETCHED_BYTES) - 1)


@kernel
def _after(slot: int, lane: int, size: int) -> int:
    return slot + 1 if slot + 1 < (lane + 1) * size else lane * size
