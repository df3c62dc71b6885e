"""A 16-way tree of sums and maxima over the store's slots, in float64 where the device has it.

A parent is always recomputed from its children, so nothing drifts. A leaf of 0 is not drawable.
"""

from abc import ABC, abstractmethod

import numpy as np

from rl_data.nest import Rows, to_numpy
from rl_data.protocols import State

WAYS = 16
# Masses are clamped, so that a held item never looks empty and a sum never overflows.
SMALLEST = 1e-290
LARGEST = 1e290


class SumTree(ABC):
    """How likely each of `leaves` slots is to be drawn.

    Attributes:
        sums: the levels, one after another, leaves first.
        maxima: likewise, without the leaves.
        offsets: where each level of `sums` begins, and where the last ends.
    """

    sums: Rows
    maxima: Rows

    def __init__(self, leaves: int) -> None:
        self.leaves = leaves
        sizes = [leaves + 1]  # A spare leaf takes the writes that a device cannot skip.
        while sizes[-1] > 1:
            sizes[-1] += -sizes[-1] % WAYS
            sizes.append(sizes[-1] // WAYS)
        self.offsets = np.cumsum([0, *sizes])

    @property
    def total(self) -> Rows:
        """The sum of all masses: a scalar, on the tree's device."""
        return self.sums[-1]

    @property
    @abstractmethod
    def empty(self) -> bool:
        """Whether nothing can be drawn."""

    @abstractmethod
    def renew(self, expired: Rows, complete: Rows) -> None:
        """Empty the `expired` leaves, then give the largest mass held to the `complete` ones that have none."""

    @abstractmethod
    def update(self, slots: Rows, errors: Rows, shift: float, alpha: float) -> None:
        """Set each drawable leaf of `slots` `[B]` to `(|error| + shift)**alpha`. -1 is skipped, and the last wins."""

    @abstractmethod
    def find(self, fractions: Rows) -> tuple[Rows, Rows]:
        """The leaf at each of `fractions` `[B]` of the total mass, and its mass."""

    def state_dict(self) -> State:
        """The drawable `slots` and their `masses`."""
        masses = to_numpy(self.sums[: self.leaves])
        return {"slots": np.flatnonzero(masses).astype(np.int32), "masses": masses[masses > 0].astype(np.float64)}

    @abstractmethod
    def load_state_dict(self, state: State) -> None:
        """Fill a new tree. The slots must have been checked."""
