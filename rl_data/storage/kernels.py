"""The ring's numba kernels. They see bytes, so one compilation serves every shape and dtype.

Each environment has a lane of `size` slots; its step `t` has index `t * lanes + lane` and lies in slot
`lane * size + t % size`. A slot holds the action, the extras and the newest frame of `next_obs`. A step's `obs` is
the previous step's `next_obs`, except where the step links to a whole observation in `starts`:

    starts   o0               p0
             |                |
    lane   [ a0 o1 | a1 o2 |  b0 p1 | b1 p2 | ... ]       o2 ended the episode; p0 came from the reset

A lane has `frames` more slots than it holds steps, so that the oldest step still has its observation.
"""

import numpy as np

from rl_data.boundary import bootstraps, ends, same_episode
from rl_data.jit import bytes_differ, copy_bytes, kernel, prefetch

# Columns of `marks`, int32 `[slots, 3]`. REWARD holds a float32's bits; FLAGS holds two bits, then the link plus 1.
REWARD, AGE, FLAGS = 0, 1, 2
TERMINATED, TRUNCATED, LINK_SHIFT = 1, 2, 2
# Rows of `cursor`, int64 `[3, lanes]`: steps ever added, the oldest step held, and the index last written.
COUNT, OLDEST, WRITTEN = 0, 1, 2
# Columns of a plan, int64 `[fields, 4]`: which address a field is read by, its place in a slot and in the block.
KIND, OFFSET, NBYTES, BLOCK = 0, 1, 2, 3
STEP, OBS, NEXT_OBS = 0, 1, 2
BAD_REWARD, BAD_SHIFT = 1, 2
_CACHE_LINE, _LOOK_AHEAD = 64, 24


@kernel
def write(
    block: np.ndarray,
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

    `block` begins with the rewards as float64, then a byte per row each for terminated, truncated and "obs differs".
    In `plan`, a NEXT_OBS field directly follows its OBS field. `free[0]` counts the unused rows of `starts`.
    """
    rows, lanes = len(targets), cursor.shape[1]
    size, width, frame_width = len(marks) // lanes, payload.shape[1], newest.shape[1] // frames
    staged, rewards = np.int64(block.ctypes.data), block[: 8 * rows].view(np.float64)
    reward_marks = marks.view(np.float32)
    for row in range(rows):
        if targets[row] < 0:
            continue
        if not np.isfinite(np.float32(rewards[row])):
            return 4 * row + BAD_REWARD
        for f in range(len(plan) if frames > 1 else 0):
            if plan[f, KIND] == OBS:
                nbytes, at = plan[f, NBYTES], staged + row * frames * plan[f, NBYTES]
                if bytes_differ(at + plan[f, BLOCK] + nbytes, at + plan[f + 1, BLOCK], (frames - 1) * nbytes):
                    return 4 * row + BAD_SHIFT
    for row in range(rows):
        lane = targets[row]
        if lane < 0:
            continue
        t = cursor[COUNT, lane]
        slot = lane * size + t % size
        previous = _before(slot, lane, size)
        last = np.int64(newest.ctypes.data) + lane * newest.shape[1]
        fresh = t == 0 or block[10 * rows + row] != 0
        for f in range(len(plan)):
            for frame in range(frames if plan[f, KIND] == OBS else 0):
                source = staged + plan[f, BLOCK] + (row * frames + frame) * plan[f, NBYTES]
                fresh = fresh or bytes_differ(source, last + frame * frame_width + plan[f, OFFSET], plan[f, NBYTES])
        ended = t == 0 or ends(_terminated(marks, previous), _truncated(marks, previous))
        if fresh and not ended:
            marks[previous, FLAGS] |= TRUNCATED
        if marks[slot, FLAGS] >> LINK_SHIFT:
            free[0] += 1
            free[free[0]] = (marks[slot, FLAGS] >> LINK_SHIFT) - 1
        link = -1
        if fresh:
            link = free[free[0]]
            free[0] -= 1
        reward_marks[slot, REWARD] = rewards[row]
        marks[slot, AGE] = 0 if fresh or ended else marks[previous, AGE] + 1
        flags = TERMINATED * (block[8 * rows + row] != 0) + TRUNCATED * (block[9 * rows + row] != 0)
        marks[slot, FLAGS] = ((link + 1) << LINK_SHIFT) | flags
        here = np.int64(payload.ctypes.data) + slot * width
        for f in range(len(plan)):
            offset, nbytes = plan[f, OFFSET], plan[f, NBYTES]
            stack = nbytes if plan[f, KIND] == STEP else frames * nbytes
            source = staged + plan[f, BLOCK] + row * stack
            if plan[f, KIND] != OBS:
                copy_bytes(here + offset, source + stack - nbytes, nbytes)
            if plan[f, KIND] == NEXT_OBS or (plan[f, KIND] == OBS and fresh):
                whole = last if plan[f, KIND] == NEXT_OBS else np.int64(starts.ctypes.data) + link * starts.shape[1]
                for frame in range(frames):
                    copy_bytes(whole + frame * frame_width + offset, source + frame * nbytes, nbytes)
        cursor[COUNT, lane] = t + 1
        cursor[OLDEST, lane] = max(cursor[OLDEST, lane], t + 1 - (size - frames))
        cursor[WRITTEN, lane] = t * lanes + lane
    return 0


@kernel
def draw(fractions: np.ndarray, cursor: np.ndarray) -> np.ndarray:
    """The index of the step that lies at each fraction, in [0, 1), of all held."""
    lanes = cursor.shape[1]
    held = cursor[COUNT] - cursor[OLDEST]
    through = np.cumsum(held)
    even = held.min() == held.max()
    index = np.empty(len(fractions), np.int64)
    for i in range(len(fractions)):
        rank = min(np.int64(fractions[i] * through[-1]), through[-1] - 1)
        lane = rank // held[0] if even else np.searchsorted(through, rank, side="right")
        index[i] = (cursor[COUNT, lane] - (through[lane] - rank)) * lanes + lane
    return index


@kernel
def slots_of(index: np.ndarray, count: np.ndarray, oldest: np.ndarray, size: int) -> np.ndarray:
    """-1 for a step that is not held. Plain array arithmetic: `py_func` serves torch tensors."""
    lane, t = index % len(count), index // len(count)
    return (lane * size + t % size + 1) * ((t >= oldest[lane]) & (t < count[lane])) - 1


@kernel
def index_of(slots: np.ndarray, count: np.ndarray, oldest: np.ndarray, size: int) -> np.ndarray:
    """The inverse of `slots_of`, likewise for tensors."""
    lane = slots // size
    newest = count[lane] - 1
    return (newest - (newest - slots) % size) * len(count) + lane


@kernel
def window(
    marks: np.ndarray, cursor: np.ndarray, index: np.ndarray, before: int, after: int, rows: int, across: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Time-major columns of up to `before` earlier steps, then up to `after` from each index, padded to `rows`.

    Gives slots (-1: padding); observation addresses, with the last step's `next_obs` in the row after it; rewards;
    and terminated, truncated, first and valid. An address is `2 * slot`, plus 1 for that slot's `next_obs`.
    """
    lanes, columns = cursor.shape[1], len(index)
    size = len(marks) // lanes
    slots, addresses = np.full((rows, columns), -1, np.int64), np.full((rows, columns), -1, np.int64)
    rewards, flags = np.zeros((rows, columns), np.float32), np.zeros((4, rows, columns), np.bool_)
    reward_marks = marks.view(np.float32)
    for b in range(columns):
        at = np.int64(marks.ctypes.data) + 12 * ((index[b] % lanes) * size + (index[b] // lanes) % size)
        for offset in range(-12 * before, 12 * min(after, 128), _CACHE_LINE):
            prefetch(at + offset)
    for b in range(columns):
        lane, t = index[b] % lanes, index[b] // lanes
        anchor = marks[lane * size + t % size, AGE]
        low, high = max(-before, cursor[OLDEST, lane] - t), min(after, cursor[COUNT, lane] - t)
        slot = lane * size + (t + low) % size
        for distance in range(low, high):
            if across or same_episode(marks[slot, AGE], anchor, distance):
                row = before + distance
                slots[row, b], addresses[row, b], rewards[row, b] = slot, 2 * slot, reward_marks[slot, REWARD]
                flags[0, row, b], flags[1, row, b] = _terminated(marks, slot), _truncated(marks, slot)
                flags[2, row, b], flags[3, row, b] = marks[slot, AGE] == 0, True
                if row + 1 < rows:
                    addresses[row + 1, b] = 2 * slot + 1
            slot = _after(slot, lane, size)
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
    """Copy rows `low` to `high` of each planned field into `block`. A negative slot or address gives zeros."""
    ring, width, out = np.int64(payload.ctypes.data), payload.shape[1], np.int64(block.ctypes.data)
    for f in range(len(plan)):
        kind, offset, nbytes, at = plan[f, KIND], plan[f, OFFSET], plan[f, NBYTES], plan[f, BLOCK]
        sources = slots if kind == STEP else obs_at if kind == OBS else next_obs_at
        stack = nbytes if kind == STEP else frames * nbytes
        for i in range(low, high):
            ahead = sources[min(i + _LOOK_AHEAD, high - 1)]
            ahead = ring + (ahead if kind == STEP else (ahead - 1) >> 1) * width + offset
            prefetch(ahead)
            prefetch(ahead + min(nbytes, 2 * _CACHE_LINE) - 1)
            source, target = sources[i], at + i * stack
            if source < 0:
                for byte in range(target, target + stack):
                    block[np.uint64(byte)] = 0
            elif kind == STEP:
                copy_bytes(out + target, ring + source * width + offset, nbytes)
            else:
                slot, missing = source >> 1, frames
                if source & 1:
                    missing -= 1
                    copy_bytes(out + target + missing * nbytes, ring + slot * width + offset, nbytes)
                while missing:
                    link = (marks[slot, FLAGS] >> LINK_SHIFT) - 1
                    if link >= 0:
                        for frame in range(missing):
                            place = ((link + 1) * frames - missing + frame) * (starts.shape[1] // frames) + offset
                            copy_bytes(out + target + frame * nbytes, np.int64(starts.ctypes.data) + place, nbytes)
                        break
                    slot += size - 1 if np.uint32(slot) % np.uint32(size) == 0 else -1
                    missing -= 1
                    copy_bytes(out + target + missing * nbytes, ring + slot * width + offset, nbytes)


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
    block: np.ndarray,
    low: int,
    high: int,
    sums: np.ndarray,
) -> None:
    """The gather and the n-step return in one call. `sums` is float32 `[2, B]`: returns and discounts."""
    lanes = cursor.shape[1]
    size, width = len(marks) // lanes, payload.shape[1]
    reward_marks = marks.view(np.float32)
    places = np.empty((3, len(index)), np.int64)
    for i in range(low, high):
        slot = places[0, i] = (index[i] % lanes) * size + (index[i] // lanes) % size
        prefetch(np.int64(marks.ctypes.data) + 12 * slot)
        prefetch(np.int64(marks.ctypes.data) + 12 * (slot + n) - 1)
        if width <= 4 * _CACHE_LINE:
            here = np.int64(payload.ctypes.data) + slot * width
            prefetch(here - width)
            prefetch(here + width - 1)
            prefetch(here + (n - 1) * width)
    for i in range(low, high):
        lane, slot = index[i] % lanes, places[0, i]
        remaining = min(n, cursor[COUNT, lane] - index[i] // lanes)
        total, weight = np.float64(reward_marks[slot, REWARD]), gamma
        while remaining > 1 and not ends(_terminated(marks, slot), _truncated(marks, slot)):
            slot = _after(slot, lane, size)
            total += weight * reward_marks[slot, REWARD]
            weight *= gamma
            remaining -= 1
        sums[0, i], sums[1, i] = total, weight if bootstraps(_terminated(marks, slot)) else 0.0
        places[1, i], places[2, i] = 2 * places[0, i], 2 * slot + 1
    gather(payload, marks, starts, size, frames, plan, places[0], places[1], places[2], block, low, high)


@kernel
def episode_bounds(marks: np.ndarray, cursor: np.ndarray, index: np.ndarray) -> np.ndarray:
    """`[2, B]`: how many held steps of its episode lie before each step, and how many after."""
    lanes = cursor.shape[1]
    size = len(marks) // lanes
    bounds = np.empty((2, len(index)), np.int64)
    for i in range(len(index)):
        lane, t = index[i] % lanes, index[i] // lanes
        age = marks[lane * size + t % size, AGE]
        inside, outside = 0, cursor[COUNT, lane] - t
        while outside - inside > 1:
            middle = (inside + outside) // 2
            if same_episode(marks[lane * size + (t + middle) % size, AGE], age, middle):
                inside = middle
            else:
                outside = middle
        bounds[0, i], bounds[1, i] = min(age, t - cursor[OLDEST, lane]), inside
    return bounds


@kernel
def sequence_events(
    marks: np.ndarray, cursor: np.ndarray, index: np.ndarray, shape: tuple[int, int, int], across: bool, keep: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """What the steps just added at `index` mean for sequences of `shape = (burn_in, length, stride)`.

    Gives the learning starts that expired and those now complete, as slots, and for each step whether a sequence's
    first row can lie there. A single step is a sequence of shape `(0, 1, 1)`.
    """
    burn_in, length, stride = shape
    lanes = cursor.shape[1]
    size = len(marks) // lanes
    expired, complete, begins = [0][:0], [0][:0], np.empty(len(index), np.bool_)
    for i in range(len(index)):
        base, t = (index[i] % lanes) * size, index[i] // lanes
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
            closed = not across and ends(_terminated(marks, slot), _truncated(marks, slot))
            for back in range(0 if closed else length - 1, min(length, last_age + 1)):
                first_row = last - back - (burn_in if across else min(burn_in, last_age - back))
                if (last_age - back) % stride == 0 and first_row >= cursor[OLDEST, index[i] % lanes]:
                    complete.append(base + (last - back) % size)
    return np.array(expired, np.int64), np.array(complete, np.int64), begins


@kernel
def _terminated(marks: np.ndarray, slot: int) -> bool:
    return marks[slot, FLAGS] & TERMINATED != 0


@kernel
def _truncated(marks: np.ndarray, slot: int) -> bool:
    return marks[slot, FLAGS] & TRUNCATED != 0


@kernel
def _before(slot: int, lane: int, size: int) -> int:
    return slot - 1 if slot > lane * size else slot + size - 1


@kernel
def _after(slot: int, lane: int, size: int) -> int:
    return slot + 1 if slot + 1 < (lane + 1) * size else lane * size
