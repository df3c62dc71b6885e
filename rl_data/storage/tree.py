"""A 16-way tree of sums and maxima over the store's slots, in float64 where the device has it.

A parent is always recomputed from its children, so nothing drifts. A leaf of 0 is not drawable.
"""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from rl_data.devices import widest_float
from rl_data.jit import kernel, prefetch
from rl_data.nest import Rows, to_device, to_numpy
from rl_data.protocols import State

WAYS = 16
# Masses are clamped, so that a held item never looks empty and a sum never overflows.
SMALLEST = 1e-290
LARGEST = 1e290
FLOAT32_LIMITS = 1e-30, 1e28
_LEAVES_PER_COPY = 1 << 20


class Masses(Protocol):
    """How likely each slot is to be drawn."""

    sums: Rows  # It begins with the leaves.

    @property
    def total(self) -> Rows:
        """The sum of all masses: a scalar, on the tree's device."""
        ...

    @property
    def empty(self) -> bool:
        """Whether nothing can be drawn."""
        ...

    def renew(self, expired: np.ndarray, complete: np.ndarray) -> None:
        """Empty the `expired` leaves, then give the largest mass held to the `complete` ones that have none."""
        ...

    def update(self, slots: Rows, errors: Rows, shift: float, alpha: float) -> None:
        """Set each drawable leaf of `slots` `[B]` to `(|error| + shift)**alpha`. Slot -1 is skipped."""
        ...

    def find(self, fractions: np.ndarray) -> tuple[Rows, Rows]:
        """The leaf at each of `fractions` `[B]` of the total mass, and its mass."""
        ...

    def state_dict(self) -> State:
        """The drawable `slots` and their `masses`."""
        ...

    def load_state_dict(self, state: State) -> None:
        """Fill a new tree. The slots must have been checked."""
        ...


class Tree:
    """`Masses` on the host. Levels lie one after another, leaves first; `maxima` has no leaves of its own."""

    def __init__(self, leaves: int) -> None:
        self.leaves = leaves
        self.offsets = _level_offsets(leaves)
        self.sums = _aligned_zeros(self.offsets[-1])
        self.maxima = _aligned_zeros(self.offsets[-1] - self.offsets[1])

    @property
    def total(self) -> float:
        """The sum of all masses."""
        return float(self.sums[-1])

    @property
    def empty(self) -> bool:
        """Whether nothing can be drawn."""
        return self.total == 0

    def renew(self, expired: np.ndarray, complete: np.ndarray) -> None:
        """See `Masses.renew`."""
        if len(expired) or len(complete):
            _renew(self.sums, self.maxima, self.offsets, expired, complete)

    def update(self, slots: np.ndarray, errors: np.ndarray, shift: float, alpha: float) -> None:
        """See `Masses.update`."""
        _update(self.sums, self.maxima, self.offsets, slots, errors, shift, alpha)

    def find(self, fractions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """See `Masses.find`."""
        return _find(self.sums, self.offsets, fractions)

    def state_dict(self) -> State:
        """See `Masses.state_dict`."""
        return _saved(self.sums[: self.leaves])

    def load_state_dict(self, state: State) -> None:
        """See `Masses.load_state_dict`."""
        self.sums[state["slots"]] = state["masses"]
        _repair(self.sums, self.maxima, self.offsets, np.unique(state["slots"] // WAYS).astype(np.int64) * WAYS)


class DeviceTree:
    """The same tree in torch calls, none of which waits for the device."""

    def __init__(self, leaves: int, device: torch.device) -> None:
        self.leaves = leaves
        self.device = device
        self.offsets: list[int] = _level_offsets(leaves).tolist()
        dtype = widest_float(device)
        self.wide = dtype == torch.float64
        self.limits = (SMALLEST, LARGEST) if self.wide else FLOAT32_LIMITS
        self.sums = torch.zeros(self.offsets[-1], dtype=dtype, device=device)
        self.maxima = self.sums.new_zeros(self.offsets[-1] - self.offsets[1])
        self.drawable = np.zeros(leaves, bool)
        self.drawable_count = 0

    @property
    def total(self) -> Tensor:
        """The sum of all masses."""
        return self.sums[-1]

    @property
    def empty(self) -> bool:
        """Whether nothing can be drawn."""
        return self.drawable_count == 0

    def renew(self, expired: np.ndarray, complete: np.ndarray) -> None:
        """See `Masses.renew`."""
        for given, drawable in ((expired, False), (complete, True)):
            slots = np.unique(given[self.drawable[given] != drawable])
            if len(slots):
                self.drawable[slots] = drawable
                self.drawable_count += len(slots) if drawable else -len(slots)
                largest = torch.where(self.maxima[-1] > 0, self.maxima[-1], 1.0)
                self._set(to_device(slots, self.device), largest * drawable)

    def update(self, slots: Tensor, errors: Tensor, shift: float, alpha: float) -> None:
        """See `Masses.update`. Errors that are not finite are skipped too."""
        usable = (slots >= 0) & (self.sums[slots] > 0) & errors.isfinite()
        masses = ((errors.to(self.sums.dtype).abs() + shift) ** alpha).clamp(*self.limits)
        self._set(torch.where(usable, slots, self.leaves), torch.where(usable, masses, 0.0))

    def find(self, fractions: np.ndarray) -> tuple[Tensor, Tensor]:
        """See `Masses.find`."""
        levels = len(self.offsets) - 2
        remaining = self._upload(fractions)[:, None] * self.total
        node = torch.zeros(len(fractions), dtype=torch.int64, device=self.device)
        positions = torch.arange(WAYS, device=self.device)
        for level in reversed(range(levels)):
            children = self._level(self.sums, level)[node]
            if not self.wide and levels > 4 and level == 2:
                # A float32's 24 bits cannot choose fairly among so many leaves, so the next 24 choose from here on.
                remaining = self._upload(fractions * 2**24 % 1)[:, None] * children.sum(1, keepdim=True)
            before = torch.nn.functional.pad(children.cumsum(1)[:, :-1], (1, 0))
            child = (((children > 0) & (before <= remaining)) * positions).amax(1, keepdim=True)
            remaining = remaining - before.gather(1, child)
            node = node * WAYS + child[:, 0]
        return node, self.sums[node]

    def state_dict(self) -> State:
        """See `Masses.state_dict`."""
        return _saved(to_numpy(self.sums[: self.leaves]))

    def load_state_dict(self, state: State) -> None:
        """See `Masses.load_state_dict`."""
        self.drawable[state["slots"]] = True
        self.drawable_count = len(state["slots"])
        for start in range(0, self.drawable_count, _LEAVES_PER_COPY):
            part = slice(start, start + _LEAVES_PER_COPY)
            masses = self._upload(state["masses"][part].clip(*self.limits))
            self._set(to_device(state["slots"][part], self.device), masses)

    def _upload(self, values: np.ndarray) -> Tensor:
        return to_device(values if self.wide else values.astype(np.float32), self.device)

    def _level(self, array: Tensor, level: int, skipped: int = 0) -> Tensor:
        return array[self.offsets[level] - skipped : self.offsets[level + 1] - skipped].view(-1, WAYS)

    def _set(self, slots: Tensor, masses: Tensor) -> None:
        self.sums[slots] = masses
        skipped = self.offsets[1]
        for level in range(len(self.offsets) - 2):
            slots = slots // WAYS
            children = self._level(self.sums, level)[slots]
            self.sums[self.offsets[level + 1] :][slots] = children.sum(1)
            largest = self._level(self.maxima, level, skipped)[slots] if level else children
            self.maxima[self.offsets[level + 1] - skipped :][slots] = largest.amax(1)


def _level_offsets(leaves: int) -> np.ndarray:
    sizes = [leaves + 1]  # A spare leaf takes the writes that the device cannot skip.
    while sizes[-1] > 1:
        sizes[-1] += -sizes[-1] % WAYS
        sizes.append(sizes[-1] // WAYS)
    return np.cumsum([0, *sizes])


def _saved(masses: np.ndarray) -> State:
    return {"slots": np.flatnonzero(masses).astype(np.int32), "masses": masses[masses > 0].astype(np.float64)}


def _aligned_zeros(length: int) -> np.ndarray:
    """Sixteen siblings then lie in exactly two cache lines."""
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
    """Which of four holds `mass`, and how much of it is left there. Never an empty one, whatever the rounding."""
    a, b, c, d = four
    right = (mass >= a + b) & (c + d > 0)
    mass = mass - (a + b) * right
    near = a * (not right) + c * right
    far = b * (not right) + d * right
    beyond = (mass >= near) & (far > 0)
    return 2 * right + beyond, mass - near * beyond


@kernel
def _repair(sums: np.ndarray, maxima: np.ndarray, offsets: np.ndarray, slots: np.ndarray) -> None:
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
    _repair(sums, maxima, offsets, expired)
    for slot in complete:
        if sums[slot] == 0:
            sums[slot] = maxima[-1] if maxima[-1] > 0 else 1.0
    _repair(sums, maxima, offsets, complete)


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
    _repair(sums, maxima, offsets, np.maximum(slots, 0))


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
