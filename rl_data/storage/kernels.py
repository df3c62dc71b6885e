"""The numba kernels that write and read a store on the host. They copy raw bytes, so one compilation serves all dtypes.

The tables' column constants are defined here, because numba's cache notices changes only in a kernel's own file.
"""

from typing import Any

import numba
import numpy as np

from rl_data import jit
from rl_data.boundary import bootstraps, same_episode
from rl_data.jit import borrowing_kernel, bytes_differ, copy_bytes, inlined_kernel, kernel, prefetch, prefetch_far

# Columns of `step_meta`. REWARD holds a float32's bits. FLAGS holds two bits, then the link: from 1 up, or 0 for none.
REWARD, AGE, FLAGS = range(3)
TERMINATED = 1
TRUNCATED = 2
ENDED = TERMINATED | TRUNCATED
LINK_SHIFT = 2
# Rows of `cursor`.
COUNT, OLDEST, WRITTEN = range(3)
META_BYTES = 12
NO_STEP = -(2**62)  # The `step_index` of a row that holds none. Small negative numbers are demonstrations.
# Columns of a copy plan, int64 `[fields, 4]`: a field's kind, offset in a slot, size, and offset in the in/out block.
KIND, OFFSET, NBYTES, BLOCK = range(4)
FLOAT_BYTES = 4  # A fifth column, for `write`: the item size of a float field to scan, or 0.
STEP, OBS, NEXT_OBS = range(3)  # The kinds.
NOT_FINITE, NOT_SHIFTED, NO_ROOM = range(1, 4)  # Why `write` refuses a step.
_Tables = tuple[np.ndarray, np.ndarray, np.ndarray, int, int]  # The payload, metadata, starts, lane size, frames.
CACHE_LINE = 64
_PREFETCHED_BYTES = 256
_ROWS_AT_ONCE = 32
_EPISODE_HOPS = 8
_AHEAD = 64  # Rows between a prefetch and its copy.
_WINDOWS_AHEAD = 16


@kernel
def slots_of(index: np.ndarray, count: np.ndarray, oldest: np.ndarray, size: int) -> np.ndarray:
    """The slot of each step `index`, or -1 if it is not held. Only array arithmetic, so `py_func` takes tensors."""
    lane = index % len(count)
    t = index // len(count)
    slots: np.ndarray = (lane * size + t % size + 1) * ((t >= oldest[lane]) & (t < count[lane])) - 1
    return slots


@kernel
def index_of(slots: np.ndarray, count: np.ndarray, size: int) -> np.ndarray:
    """The inverse of `slots_of`. Its `py_func` takes tensors too."""
    lane = slots // size
    newest = count[lane] - 1
    index: np.ndarray = (newest - (newest - slots) % size) * len(count) + lane
    return index


@jit.intrinsic
def _as_array(_: Any, joined: Any) -> Any:
    """A free `np.frombuffer`: numba represents bytes and arrays in the same way."""
    return numba.types.Array(numba.uint8, 1, "C", readonly=True)(joined), lambda context, builder, _, args: args[0]


@inlined_kernel
def _none_has_all(words: np.ndarray, bits: Any) -> bool:
    """Whether no word has all of `bits` set. The loop has no early exit, so that it is vectorised."""
    found = False
    for i in range(len(words)):
        found |= words[i] & bits == bits
    return not found


@inlined_kernel
def _all_finite(data: np.ndarray, itemsize: int) -> bool:
    """Whether the floats in `data`, uint8, are finite. NaN and infinity have all their exponent bits set."""
    if itemsize == 4:
        return _none_has_all(data.view(np.uint32), np.uint32(0xFF << 23))
    if itemsize == 8:
        return _none_has_all(data.view(np.uint64), np.uint64(0x7FF << 52))
    return _none_has_all(data.view(np.uint16), np.uint16(0x1F << 10))


@borrowing_kernel
def write(
    joined: bytes,
    plan: np.ndarray,
    row_lanes: np.ndarray,
    payload: np.ndarray,
    step_meta: np.ndarray,
    cursor: np.ndarray,
    starts: np.ndarray,
    free: np.ndarray,
    newest: np.ndarray,
    frames: int,
) -> int:
    """Add one step to each lane in `row_lanes` (-1: skip). Returns 0, or a fault without changing anything.

    The faults are NO_ROOM, NOT_FINITE and `4 * row + NOT_SHIFTED`.

    `joined` has a byte per row each for terminated and truncated, then the fields, then the rewards.
    `plan` has the OBS fields, then as many NEXT_OBS fields, then the columns. `free` is a `FreeList`'s stack.
    `payload` has a row for each slot, or else one for each of `row_lanes`.
    """
    block = _as_array(joined)
    rows = len(row_lanes)
    lanes = cursor.shape[1]
    size = len(step_meta) // lanes
    width = payload.shape[1]
    frame_width = newest.shape[1]
    reward_view = step_meta.view(np.float32)
    staged = np.int64(block.ctypes.data)
    rest = block[plan[-1, BLOCK] + rows * plan[-1, NBYTES] :]
    wide = len(rest) == 8 * rows
    singles = rest.view(np.float32)
    doubles = rest[: 8 * rows * wide].view(np.float64)
    observed = 0
    while plan[observed, KIND] == OBS:
        observed += 1
    if free[0] < rows:
        return NO_ROOM
    for f in range(len(plan)):
        if plan[f, FLOAT_BYTES]:
            nbytes = rows * plan[f, NBYTES] * (1 if plan[f, KIND] == STEP else frames)
            if not _all_finite(block[plan[f, BLOCK] : plan[f, BLOCK] + nbytes], plan[f, FLOAT_BYTES]):
                return NOT_FINITE
    for row in range(rows):
        if row_lanes[row] < 0:
            continue
        if not np.isfinite(np.float32(doubles[row]) if wide else singles[row]):
            return NOT_FINITE
        for f in range(observed if frames > 1 else 0):
            nbytes = plan[f, NBYTES]
            at = staged + row * frames * nbytes
            if bytes_differ(at + plan[f, BLOCK] + nbytes, at + plan[f + observed, BLOCK], (frames - 1) * nbytes):
                return 4 * row + NOT_SHIFTED
    for row in range(rows):
        lane = row_lanes[row]
        if lane < 0:
            continue
        t = cursor[COUNT, lane]
        slot = lane * size + np.int64(np.uint64(t) % np.uint64(size))
        previous = slot - 1 if slot > lane * size else slot + size - 1
        last = np.int64(newest.ctypes.data) + lane * frames * frame_width
        obs_is_new = t == 0
        for f in range(observed):
            for frame in range(frames):
                source = staged + plan[f, BLOCK] + (row * frames + frame) * plan[f, NBYTES]
                obs_is_new = obs_is_new or bytes_differ(
                    source, last + frame * frame_width + plan[f, OFFSET], plan[f, NBYTES]
                )
        ended = t == 0 or step_meta[previous, FLAGS] & ENDED != 0
        if obs_is_new and not ended:  # The caller restarted the episode without a flag, so cut it there.
            step_meta[previous, FLAGS] |= TRUNCATED
        if step_meta[slot, FLAGS] >> LINK_SHIFT:
            free[0] += 1
            free[free[0]] = step_meta[slot, FLAGS] >> LINK_SHIFT
        link = 0
        if obs_is_new:
            link = free[free[0]]
            free[0] -= 1
        reward_view[slot, REWARD] = doubles[row] if wide else singles[row]
        step_meta[slot, AGE] = 0 if obs_is_new or ended else step_meta[previous, AGE] + 1
        flags = TERMINATED * (block[row] != 0) + TRUNCATED * (block[rows + row] != 0)
        step_meta[slot, FLAGS] = (link << LINK_SHIFT) | flags
        here = np.int64(payload.ctypes.data) + (slot if len(payload) == len(step_meta) else row) * width
        for f in range(len(plan)):
            offset = plan[f, OFFSET]
            nbytes = plan[f, NBYTES]
            stack = nbytes if plan[f, KIND] == STEP else frames * nbytes
            source = staged + plan[f, BLOCK] + row * stack
            if plan[f, KIND] != OBS:
                copy_bytes(here + offset, source + stack - nbytes, nbytes)
            if plan[f, KIND] == NEXT_OBS or (plan[f, KIND] == OBS and obs_is_new):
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
def sequence_events(
    step_meta: np.ndarray, cursor: np.ndarray, index: np.ndarray, shape: tuple[int, int, int], across: bool, keep: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For `Store.update_sequence_starts`: the starts that expired, those now complete, and that method's result."""
    burn_in, length, stride = shape
    lanes = cursor.shape[1]
    size = len(step_meta) // lanes
    expired = [0][:0]  # An empty list whose type numba can infer.
    complete = [0][:0]
    begins = np.zeros(len(index), np.bool_)
    for i in range(len(index)):
        if index[i] < 0:
            continue
        base = (index[i] % lanes) * size
        t = index[i] // lanes
        # Across episodes, the lane is one episode whose first learning start has a whole burn-in before it.
        age = t - burn_in if across else step_meta[base + t % size, AGE]
        begins[i] = (age + burn_in) % stride == 0 or (age == 0 and not across)
        if t >= keep:
            lost = t - keep
            lost_age = step_meta[base + lost % size, AGE]
            for distance in range(0 if lost_age == 0 and not across else burn_in, burn_in + 1):
                if across or same_episode(step_meta[base + (lost + distance) % size, AGE], lost_age, distance):
                    expired.append(base + (lost + distance) % size)
        # A cut is detected only at the next step, so a new episode may complete the previous one's sequences.
        for last in range(t - 1 if age == 0 and t > 0 and not across else t, t + 1):
            slot = base + last % size
            last_age = age if across else step_meta[slot, AGE]
            closed = not across and step_meta[slot, FLAGS] & ENDED != 0
            for back in range(0 if closed else length - 1, min(length, last_age + 1)):
                first_row = last - back - (burn_in if across else min(burn_in, last_age - back))
                if (last_age - back) % stride == 0 and first_row >= cursor[OLDEST, index[i] % lanes]:
                    complete.append(base + (last - back) % size)
    return np.array(expired, np.int64), np.array(complete, np.int64), begins


@kernel
def draw(fractions: np.ndarray, cursor: np.ndarray) -> np.ndarray:
    """Map `fractions` in [0, 1) uniformly to the indices of held steps."""
    through, is_even = _cumulative_held(cursor)
    index = np.empty(len(fractions), np.int64)
    for i in range(len(fractions)):
        lane, t = _step_at(fractions[i], cursor, through, is_even)
        index[i] = t * len(through) + lane
    return index


@kernel
def window(
    step_meta: np.ndarray, cursor: np.ndarray, index: np.ndarray, before: int, after: int, rows: int, across: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """For `Index.window`: the first three fields of a `Window`, and the four flags in one array."""
    lanes = cursor.shape[1]
    columns = len(index)
    size = len(step_meta) // lanes
    slots = np.empty((rows, columns), np.int64)
    addresses = np.empty((rows, columns), np.int64)
    rewards = np.zeros((rows, columns), np.float32)
    flags = np.zeros((4, rows, columns), np.bool_)
    reward_view = step_meta.view(np.float32)
    at, lane_ends, anchor, low, high = np.empty((5, columns), np.int64)
    for b in range(columns):
        lane, t, anchor[b] = _locate(index[b], lanes, size)
        _prefetch_span(np.int64(step_meta.ctypes.data) + 12 * (anchor[b] - before), 12 * min(before + after, 128))
        low[b] = before + max(-before, cursor[OLDEST, lane] - t)
        high[b] = min(before + min(after, cursor[COUNT, lane] - t), rows)
        at[b] = lane * size + (t - before) % size
        lane_ends[b] = (lane + 1) * size
    for b in range(columns):  # Along the ring. A column's valid rows are one run, from `low` to `high`.
        anchor_age = step_meta[anchor[b], AGE]
        if not across:
            low[b] = max(low[b], before - anchor_age)
        column = np.uint64(b)
        lane_end = lane_ends[b]
        slot = lane_end - size + (at[b] + low[b]) % size
        for row in range(low[b], high[b]):
            age = step_meta[np.uint64(slot), AGE]
            bits = step_meta[np.uint64(slot), FLAGS]
            if not (across or same_episode(age, anchor_age, row - before)):
                high[b] = row
                break
            rewards[np.uint64(row), column] = reward_view[np.uint64(slot), REWARD]
            if age == 0 or bits & ENDED:
                flags[0, row, b] = bits & TERMINATED != 0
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
    step_meta: np.ndarray,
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
    """Fill rows `low` to `high` of `block` from `slots` and the addresses, each `[N]`. Negative ones give zeros.

    It first finds the memory address of each row or frame, and then copies a few rows at a time, field by field.
    """
    tables = payload, step_meta, starts, size, frames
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
    for f in range(len(plan)):  # Prefetch the first rows. Each copy below prefetches a later one.
        for address in found[plan[f, KIND], : min(_AHEAD, high - low)]:
            _prefetch_field(address + plan[f, OFFSET], plan[f, NBYTES])
    for first in range(low, high, _ROWS_AT_ONCE):
        _copy_rows(plan, frames, found, first - low, min(_ROWS_AT_ONCE, high - first), block, first, _AHEAD)


@kernel
def nstep(
    payload: np.ndarray,
    step_meta: np.ndarray,
    starts: np.ndarray,
    cursor: np.ndarray,
    frames: int,
    plan: np.ndarray,
    fractions: np.ndarray | None,
    chosen: np.ndarray | None,
    n: int,
    gamma: float,
    last_slots: np.ndarray | None,
    block: np.ndarray,
    low: int,
    high: int,
) -> None:
    """Choose, sum and gather rows `low` to `high` of an n-step batch. It is memory-bound, so it prefetches ahead.

    Either `fractions` or `chosen`, `[B]`, selects the steps. `block` starts with their indices, returns, discounts and
    weights. `last_slots` receives the slot of each window's last step.
    """
    lanes = cursor.shape[1]
    size = len(step_meta) // lanes
    tables = payload, step_meta, starts, size, frames
    payload_address = np.int64(payload.ctypes.data)
    width = payload.shape[1]
    frame_width = starts.shape[1]
    rewards = step_meta.view(np.float32)
    if fractions is not None:
        count = len(fractions)
        through, is_even = _cumulative_held(cursor)
    if chosen is not None:
        count = len(chosen)
    index = block[: 8 * count].view(np.int64)
    sums = block[8 * count : 20 * count].view(np.float32).reshape(3, count)  # returns, discounts, importance weights
    places = np.empty((count, 3), np.int64)  # Each window's first slot, its most steps, and its lane's first slot.
    for i in range(low, high):  # Touch each page first: a TLB miss would stall the prefetches after it.
        b = np.uint64(i)
        if fractions is not None:
            lane, t = _step_at(fractions[b], cursor, through, is_even)
            slot = lane * size + np.int64(np.uint64(t) % np.uint64(size))
        if chosen is not None:
            lane, t, slot = _locate(chosen[b], lanes, size)
        index[b] = t * lanes + lane
        places[b, 0] = slot
        places[b, 1] = min(n, cursor[COUNT, np.uint64(lane)] - t)
        places[b, 2] = lane * size
        prefetch_far(np.int64(step_meta.ctypes.data) + META_BYTES * slot)
        prefetch_far(payload_address + (slot - 1) * width)
    found = np.empty((3, frames), np.int64)
    for i in range(low - _WINDOWS_AHEAD, high):
        if i + _WINDOWS_AHEAD < high:
            slot = places[np.uint64(i + _WINDOWS_AHEAD), 0]
            stop = slot + places[np.uint64(i + _WINDOWS_AHEAD), 1]  # Unless the episode ends before.
            prefetch_far(np.int64(step_meta.ctypes.data) + META_BYTES * stop - 1)
            _prefetch_field(payload_address + (slot - 1) * width, frame_width)
            _prefetch_field(payload_address + slot * width + frame_width, width - frame_width)
            _prefetch_field(payload_address + (stop - 1) * width, frame_width)
        if i < low:
            continue
        b = np.uint64(i)
        first = last = places[b, 0]
        left = places[b, 1]
        lane_start = places[b, 2]
        total = np.float64(rewards[np.uint64(first), REWARD])
        discount = gamma
        # Either flag stops the sum, and so does the newest step. Only a termination zeroes the discount.
        while left > 1 and not step_meta[np.uint64(last), FLAGS] & ENDED:
            last = last + 1 if last + 1 < lane_start + size else lane_start
            total += discount * rewards[np.uint64(last), REWARD]
            discount *= gamma
            left -= 1
        sums[0, b] = total
        sums[1, b] = discount if bootstraps(step_meta[np.uint64(last), FLAGS] & TERMINATED != 0) else 0.0
        sums[2, b] = 1
        if last_slots is not None:
            last_slots[b] = last
        found[STEP, 0] = payload_address + first * width
        _find_frames(tables, first, lane_start, False, found, OBS, 0)
        _find_frames(tables, last, lane_start, True, found, NEXT_OBS, 0)
        _copy_rows(plan, frames, found, 0, 1, block, i, 0)


@kernel
def sequences(
    payload: np.ndarray,
    step_meta: np.ndarray,
    starts: np.ndarray,
    cursor: np.ndarray,
    frames: int,
    plan: np.ndarray,
    index: np.ndarray,
    burn_in: int,
    length: int,
    after: int,
    n: int,
    gamma: float,
    first_slots: np.ndarray,
    block: np.ndarray,
    low: int,
    high: int,
) -> None:
    """Gather rows `low` to `high` of a batch of sequences. The call with row 0 also computes returns and flags."""
    lanes = cursor.shape[1]
    size = len(step_meta) // lanes
    rows = np.int64(payload.ctypes.data)
    width = payload.shape[1]
    lane_starts, slots, begins, stops = np.empty((4, len(index)), np.int64)  # A column's steps lie in rows begin:stop.
    for b in range(len(index)):
        oldest = np.int64(step_meta.ctypes.data) + META_BYTES * (_locate(index[b], lanes, size)[2] - burn_in)
        _prefetch_span(oldest, META_BYTES * min(burn_in + after, 128))
    for b in range(len(index)):
        lane, t, _ = _locate(index[b], lanes, size)
        before, later = _episode_bounds(step_meta, cursor, index[b], after)
        begins[b] = max(burn_in - before, 0)
        stops[b] = burn_in + later + 1
        lane_starts[b] = lane * size
        slots[b] = lane * size + (t - burn_in + low) % size
        first_slots[b] = lane * size + (t - min(before, burn_in)) % size
    if low == 0:
        shape = burn_in + after + 1, len(index)
        _compute_sequences(step_meta, lanes, index, first_slots, begins, stops, shape, burn_in, length, n, gamma, block)
    tables = payload, step_meta, starts, size, frames
    found = np.zeros((2, len(index) * frames), np.int64)
    for row in range(low, high):
        for b in range(len(index)):
            slot = slots[b]
            lane_start = lane_starts[b]
            slots[b] = slot + 1 if slot + 1 < lane_start + size else lane_start
            _prefetch_field(rows + (slot + 2) * width, width)
            has_step = begins[b] <= row < stops[b]
            if frames == 1 and max(begins[b], low) < row <= stops[b]:  # Its `obs` lies in the slot of the row before.
                found[OBS, b] = found[STEP, b]
            elif has_step:
                _find_frames(tables, slot, lane_start, False, found, OBS, b)
            else:
                previous = slot - 1 if slot > lane_start else slot + size - 1
                _find_frames(tables, previous if row == stops[b] else -1, lane_start, True, found, OBS, b)
            found[STEP, b] = rows + slot * width if has_step else 0
        _copy_rows(plan, frames, found, 0, len(index), block, row * len(index), 0)


@kernel
def _compute_sequences(
    step_meta: np.ndarray,
    lanes: int,
    index: np.ndarray,
    first_slots: np.ndarray,
    begins: np.ndarray,
    stops: np.ndarray,
    shape: tuple[int, int],
    burn_in: int,
    length: int,
    n: int,
    gamma: float,
    block: np.ndarray,
) -> None:
    """Fill the `[T, B]` arrays at the start of `block`: as if no episode ended, and then each column's two ends."""
    rows, columns = shape
    cells = rows * columns
    size = len(step_meta) // lanes
    numbers = block[: 16 * cells].view(np.int64).reshape(2, rows, columns)
    floats = block[16 * cells : 28 * cells].view(np.float32).reshape(3, rows, columns)
    flags = block[28 * cells : 33 * cells].view(np.bool_).reshape(5, rows, columns)
    next_index, step_index = numbers[0], numbers[1]
    reward, returns, discount = floats[0], floats[1], floats[2]
    terminated, truncated, first, valid, mask = flags[0], flags[1], flags[2], flags[3], flags[4]
    powers = np.ones(n + 1)
    for k in range(n):
        powers[k + 1] = powers[k] * gamma
    reward.fill(0)
    flags.fill(False)
    rewards = step_meta.view(np.float32)
    for b, slot in enumerate(first_slots):
        lane_stop = (slot // size + 1) * size
        first[begins[b], b] = step_meta[slot, AGE] == 0
        last = slot
        for row in range(begins[b], stops[b]):
            reward[np.uint64(row), b] = rewards[np.uint64(slot), REWARD]
            last = slot
            slot = slot + 1 if slot + 1 < lane_stop else lane_stop - size
        terminated[stops[b] - 1, b] = step_meta[last, FLAGS] & TERMINATED != 0
        truncated[stops[b] - 1, b] = step_meta[last, FLAGS] & TRUNCATED != 0
    totals = np.zeros(cells)
    for k in range(min(n, rows)):  # Flat loops, which become vector instructions. Padding adds zeros.
        later = reward[k:].ravel()
        weight = powers[k]
        for i in range(len(later)):
            totals[i] += weight * later[i]
    flat = returns.ravel()
    for i in range(cells):
        flat[i] = totals[i]
    discount.fill(powers[n])
    valid.fill(True)
    mask[burn_in : burn_in + length].fill(True)
    for row in range(rows):
        for b in range(columns):
            next_index[row, b] = row + n
        for b in range(columns):
            step_index[row, b] = index[b] + (row - burn_in) * lanes
    for b in range(columns):
        stop = stops[b]
        for row in range(max(stop - n, begins[b]), stop):
            next_index[row, b] = stop
            discount[row, b] = powers[stop - row] if bootstraps(terminated[stop - 1, b]) else 0.0
        for low, high in (0, begins[b]), (stop, rows):
            for row in range(low, high):
                returns[row, b] = discount[row, b] = 0.0
                next_index[row, b] = row
                step_index[row, b] = NO_STEP
                valid[row, b] = row == stop
                mask[row, b] = False


@kernel
def future(
    payload: np.ndarray,
    step_meta: np.ndarray,
    starts: np.ndarray,
    cursor: np.ndarray,
    frames: int,
    plan: np.ndarray,
    index: np.ndarray,
    exponentials: np.ndarray,
    scale: float,
    block: np.ndarray,
    low: int,
    high: int,
) -> None:
    """`Store.future` for rows `low` to `high`. `block` begins with the distances, and the observations follow.

    All rows search for their episode's end in lockstep, and prefetch their next probe, so the cache misses overlap.
    """
    lanes = cursor.shape[1]
    size = len(step_meta) // lanes
    base = np.int64(step_meta.ctypes.data)
    # Up to the distance `inside`, steps are in the episode. From `outside` on, they are not, or are not needed.
    slots, lane_ends, offsets, inside, outside, searching = np.zeros((6, len(index)), np.int64)
    left = 0
    for i in range(low, high):
        lane, t, slots[i] = _locate(max(index[i], 0), lanes, size)
        if index[i] >= 0 and cursor[OLDEST, lane] <= t < cursor[COUNT, lane]:
            lane_ends[i] = (lane + 1) * size
            offsets[i] = np.int64(exponentials[i] * scale)
            outside[i] = min(cursor[COUNT, lane] - t, offsets[i] + 1)
            prefetch_far(base + META_BYTES * (slots[i] + outside[i] - 1))
            searching[left] = i
            left += 1
    probes = 0
    while left:
        # A probe's age tells where its episode began, so step back one episode. Bisect if there are many.
        bisects = probes > _EPISODE_HOPS and probes % 2 == 1
        probes += 1
        rows = left
        left = 0
        for i in searching[:rows]:
            distance = (inside[i] + outside[i]) // 2 if bisects else outside[i] - 1
            slot = slots[i] + distance
            age = step_meta[slot - size * (slot >= lane_ends[i]), AGE]
            is_inside = same_episode(age, step_meta[slots[i], AGE], distance)
            inside[i] = distance if is_inside else inside[i]
            outside[i] = outside[i] if is_inside else distance - age
            prefetch_far(base + META_BYTES * (slots[i] + outside[i] - 1))
            searching[left] = i
            left += outside[i] - inside[i] > 1
    distances = block[: 8 * len(index)].view(np.int64)
    tables = payload, step_meta, starts, size, frames
    found = np.empty((3, (high - low) * frames + _WINDOWS_AHEAD), np.int64)
    for i in range(low, high):
        ahead = offsets[i] if offsets[i] == inside[i] else offsets[i] % (inside[i] + 1)
        distances[i] = ahead + 1 if outside[i] else 0
        slot = slots[i] + ahead - size * (slots[i] + ahead >= lane_ends[i])
        _find_frames(tables, slot if outside[i] else -1, lane_ends[i] - size, True, found, NEXT_OBS, i - low)
    _copy_rows(plan, frames, found, 0, high - low, block, low, _WINDOWS_AHEAD)


@kernel
def episode_bounds(step_meta: np.ndarray, cursor: np.ndarray, index: np.ndarray) -> np.ndarray:
    """`[2, B]`: how many held steps of its episode lie before each step, and how many after."""
    bounds = np.empty((2, len(index)), np.int64)
    for i in range(len(index)):
        bounds[0, i], bounds[1, i] = _episode_bounds(step_meta, cursor, index[i], len(step_meta))
    return bounds


@inlined_kernel
def _episode_bounds(step_meta: np.ndarray, cursor: np.ndarray, index: int, limit: int) -> tuple[int, int]:
    """`episode_bounds` of one step. It looks at no more than `limit` steps from that one on."""
    size = len(step_meta) // cursor.shape[1]
    lane, t, slot = _locate(index, cursor.shape[1], size)
    age = step_meta[slot, AGE]
    inside = 0
    outside = min(cursor[COUNT, lane] - t, limit)
    middle = outside - 1  # Most sequences lie within their episode.
    while outside - inside > 1:
        if same_episode(step_meta[lane * size + (t + middle) % size, AGE], age, middle):
            inside = middle
        else:
            outside = middle
        middle = (inside + outside) // 2
    return min(age, t - cursor[OLDEST, lane]), inside


@kernel
def _cumulative_held(cursor: np.ndarray) -> tuple[np.ndarray, bool]:
    """The cumulative count of held steps over lanes, `[lanes]`; and whether all lanes hold equally many."""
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
    """The lane and step number at `fraction` of all held steps. The last two arguments are `_cumulative_held`'s."""
    rank = min(int(fraction * through[-1]), through[-1] - 1)
    lane = np.int64(np.uint32(rank) // np.uint32(through[0]) if is_even else np.searchsorted(through, rank, "right"))
    return int(lane), cursor[COUNT, np.uint64(lane)] - (through[np.uint64(lane)] - rank)


@inlined_kernel
def _find_frames(
    tables: _Tables, slot: int, lane_start: int, is_next: bool, found: np.ndarray, kind: int, row: int
) -> None:
    """Write to `row` of `found[kind]` the memory address of each frame of a slot's `obs` or `next_obs`, or 0."""
    payload, step_meta, starts, size, frames = tables
    rows = np.int64(payload.ctypes.data)
    if frames == 1 and slot >= 0:  # A shortcut, three times as fast as the general case.
        link = 0 if is_next else step_meta[np.uint64(slot), FLAGS] >> LINK_SHIFT
        holder = slot if is_next else slot - 1 if slot > lane_start else slot + size - 1
        linked = np.int64(starts.ctypes.data) + (link - 1) * starts.shape[1]
        found[kind, np.uint64(row)] = linked if link else rows + holder * payload.shape[1]
        return
    first = row * frames
    missing = frames
    if slot < 0:
        for frame in range(frames):
            found[kind, first + frame] = 0
        return
    if is_next:
        missing -= 1
        found[kind, np.uint64(first + missing)] = rows + slot * payload.shape[1]
    while missing and not step_meta[np.uint64(slot), FLAGS] >> LINK_SHIFT:
        slot += -1 if slot > lane_start else size - 1
        missing -= 1
        found[kind, np.uint64(first + missing)] = rows + slot * payload.shape[1]
    for frame in range(missing):
        start = (step_meta[slot, FLAGS] >> LINK_SHIFT) * frames - missing + frame
        found[kind, first + frame] = np.int64(starts.ctypes.data) + start * starts.shape[1]


@inlined_kernel
def _copy_rows(
    plan: np.ndarray, frames: int, found: np.ndarray, first: int, count: int, block: np.ndarray, to: int, ahead: int
) -> None:
    """Copy `count` rows of `found`, from `first` on, to those of `block` from `to` on, field by field.

    Each copy prefetches the row that is `ahead` rows later, unless `ahead` is 0.
    """
    for f in range(len(plan)):
        kind = np.uint64(plan[f, KIND])
        offset = plan[f, OFFSET]
        nbytes = plan[f, NBYTES]
        stack = 1 if plan[f, KIND] == STEP else frames
        at = plan[f, BLOCK] + to * stack * nbytes
        for i in range(first * stack, (first + count) * stack):
            if ahead:  # Past the end this prefetches a junk address, which is harmless.
                _prefetch_field(found[kind, np.uint64(i + ahead)] + offset, nbytes)
            source = found[kind, np.uint64(i)]
            if source:
                copy_bytes(np.int64(block.ctypes.data) + at, source + offset, nbytes)
            else:
                for byte in range(at, at + nbytes):
                    block[np.uint64(byte)] = 0
            at += nbytes


@kernel
def _locate(index: int, lanes: int, size: int) -> tuple[int, int, int]:
    """A step's lane, its number there, and its slot. Unsigned division needs no correction of the sign."""
    t = np.int64(np.uint64(index) // np.uint64(lanes))
    lane = index - t * lanes
    return lane, t, lane * size + np.int64(np.uint64(t) % np.uint64(size))  # type: ignore[return-value]


@kernel
def _prefetch_span(address: int | np.int64, nbytes: int) -> None:
    for line in range(address & -CACHE_LINE, address + nbytes, CACHE_LINE):
        prefetch(line)


@inlined_kernel
def _prefetch_field(address: int | np.int64, nbytes: int) -> None:
    """Prefetch a field's first bytes. The call count ignores alignment, to avoid branch mispredictions."""
    nbytes = min(nbytes, _PREFETCHED_BYTES)
    prefetch_far(address)
    prefetch_far(address + nbytes - 1)
    if nbytes > CACHE_LINE + 8:
        prefetch_far(address + CACHE_LINE)
        if nbytes > 2 * CACHE_LINE:
            prefetch_far(address + 2 * CACHE_LINE)
            prefetch_far(address + nbytes - CACHE_LINE)
