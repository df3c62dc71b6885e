"""The sum tree of prioritized replay: 16-way, with sums and maxima, in float64 where the device has it.

A leaf holds its slot's mass, `priority ** alpha`, or 0 if the slot cannot be drawn. A parent is always recomputed from
its children, so rounding errors do not accumulate.
"""

import numpy as np

from rl_data.jit import kernel, prefetch
from rl_data.nest import Rows, to_numpy
from rl_data.protocols import State

WAYS = 16
# Masses are clamped, so that a held item never looks empty and a sum never overflows.
SMALLEST = 1e-290
LARGEST = 1e290


class SumTree:
    """Draws one of `leaves` slots in proportion to its mass. `Rows` are arrays, or tensors in a `DeviceTree`.

    Attributes:
        sums: the levels, one after another, leaves first.
        maxima: likewise, without the leaves.
        offsets: where each level of `sums` begins, and where the last ends.
    """

    def __init__(self, leaves: int) -> None:
        self.leaves = leaves
        sizes = [leaves + 1]  # On a device, masked-out writes go to a spare leaf.
        while sizes[-1] > 1:
            sizes[-1] += -sizes[-1] % WAYS
            sizes.append(sizes[-1] // WAYS)
        self.offsets = np.cumsum([0, *sizes])
        self.sums = self._zeros(self.offsets[-1])
        self.maxima = self._zeros(self.offsets[-1] - self.offsets[1])

    @property
    def total(self) -> Rows:
        """The sum of all masses: a scalar, on the tree's device."""
        return self.sums[-1]

    @property
    def empty(self) -> bool:
        """Whether nothing can be drawn."""
        return not self.sums[-1]

    def renew(self, expired: Rows, complete: Rows) -> None:
        """Set the `expired` leaves to 0, then give each empty leaf of `complete` the largest mass in the tree."""
        _renew(self.sums, self.maxima, self.offsets, expired, complete)

    def update(self, slots: Rows, errors: Rows, shift: float, alpha: float) -> None:
        """Set each drawable leaf of `slots` `[B]` to `(|error| + shift)**alpha`. -1 is skipped, and the last wins."""
        _update(self.sums, self.maxima, self.offsets, slots, errors, shift, alpha)

    def find(self, fractions: Rows) -> tuple[Rows, Rows]:
        """The leaf at each of `fractions`, `[B]` in [0, 1), of the cumulative mass; and that leaf's mass."""
        return _find(self.sums, self.offsets, fractions)

    def state_dict(self) -> State:
        """The drawable `slots` and their `masses`."""
        masses = to_numpy(self.sums[: self.leaves])
        return {"slots": np.flatnonzero(masses).astype(np.int32), "masses": masses[masses > 0].astype(np.float64)}

    def load_state_dict(self, state: State) -> None:
        """Fill a new tree. The slots must have been checked."""
        self.sums[state["slots"]] = state["masses"]
        _update_ancestors(
            self.sums, self.maxima, self.offsets, np.unique(state["slots"] // WAYS).astype(np.int64) * WAYS
        )

    def _zeros(self, length: int) -> Rows:
        """Zeros, aligned so that 16 siblings take exactly two cache lines."""
        padded = np.zeros(length + 8)
        return padded[-padded.ctypes.data % 64 // 8 :][:length]


@kernel
def _four(values: np.ndarray, first: int) -> tuple[float, float, float, float]:
    return (
        values[np.uint64(first)],
        values[np.uint64(first + 1)],
        values[np.uint64(first + 2)],
        values[np.uint64(first + 3)],
    )


@kernel
def _larger(a: float, b: float) -> float:
    return a if a > b else b


@kernel
def _pick(four: tuple[float, float, float, float], mass: float) -> tuple[int, float]:
    """Find the child of `four` at cumulative `mass`, and the remainder. Rounding never selects an empty child."""
    a, b, c, d = four
    right = (mass >= a + b) & (c + d > 0)
    mass = mass - (a + b) * right
    near = a * (not right) + c * right
    far = b * (not right) + d * right
    beyond = (mass >= near) & (far > 0)
    return 2 * right + beyond, mass - near * beyond


@kernel
def _update_ancestors(sums: np.ndarray, maxima: np.ndarray, offsets: np.ndarray, slots: np.ndarray) -> None:
    """Recompute the ancestors of `slots`, a level at a time."""
    nodes = slots // WAYS
    for level in range(len(offsets) - 2):
        parents = (offsets[level + 1] - offsets[level]) // WAYS
        if parents < len(nodes):
            nodes = np.arange(parents)
        below = maxima[offsets[level] - offsets[1] :] if level else sums
        level_sums = sums[offsets[level] :]
        for i in range(len(nodes)):
            total = largest = 0.0
            for quarter in range(nodes[i] * WAYS, (nodes[i] + 1) * WAYS, 4):
                a, b, c, d = _four(level_sums, quarter)
                total += (a + b) + (c + d)
                a, b, c, d = _four(below, quarter)
                largest = _larger(largest, _larger(_larger(a, b), _larger(c, d)))
            parent = offsets[level + 1] + nodes[i]
            sums[parent] = total
            maxima[parent - offsets[1]] = largest
            nodes[i] //= WAYS


@kernel
def _renew(
    sums: np.ndarray, maxima: np.ndarray, offsets: np.ndarray, expired: np.ndarray, complete: np.ndarray
) -> None:
    for slot in expired:
        sums[slot] = 0.0
    _update_ancestors(sums, maxima, offsets, expired)
    for slot in complete:
        if sums[slot] == 0:
            sums[slot] = maxima[-1] if maxima[-1] > 0 else 1.0
    _update_ancestors(sums, maxima, offsets, complete)


@kernel
def _update(
    sums: np.ndarray,
    maxima: np.ndarray,
    offsets: np.ndarray,
    slots: np.ndarray,
    errors: np.ndarray,
    shift: float,
    alpha: float,
) -> None:
    for i in range(len(slots)):
        if slots[i] >= 0 and sums[slots[i]] > 0:
            prefetch(np.int64(maxima.ctypes.data) + 8 * (slots[i] // (WAYS * WAYS) * WAYS))
            prefetch(np.int64(maxima.ctypes.data) + 8 * (slots[i] // (WAYS * WAYS) * WAYS) + 64)
            sums[slots[i]] = min(max((abs(np.float64(errors[i])) + shift) ** alpha, SMALLEST), LARGEST)
    _update_ancestors(sums, maxima, offsets, np.maximum(slots, 0))


@kernel
def _find(sums: np.ndarray, offsets: np.ndarray, fractions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Descends with the whole batch a level at a time, so that the cache misses overlap."""
    nodes = np.zeros(len(fractions), np.int64)
    remaining = fractions * sums[-1]
    quarters = np.empty(4)
    for level in range(len(offsets) - 3, -1, -1):
        for i in range(len(nodes)):
            first = offsets[level] + nodes[i] * WAYS
            for quarter in range(4):
                a, b, c, d = _four(sums, first + 4 * quarter)
                quarters[quarter] = (a + b) + (c + d)
            quarter, mass = _pick(_four(quarters, 0), remaining[i])
            child, remaining[i] = _pick(_four(sums, first + 4 * quarter), mass)
            nodes[i] = nodes[i] * WAYS + 4 * quarter + child
            if level:
                ahead = np.int64(sums.ctypes.data) + 8 * (offsets[level - 1] + nodes[i] * WAYS)
                prefetch(ahead)
                prefetch(ahead + 64)
    return nodes, sums[nodes]
