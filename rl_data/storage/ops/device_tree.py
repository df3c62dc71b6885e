"""The sum tree in fixed-shape torch calls."""

import numpy as np
import torch
from torch import Tensor

from rl_data import graphs
from rl_data.devices import widest_float
from rl_data.nest import Rows, to_device
from rl_data.protocols import State
from rl_data.storage.layout import last_writers
from rl_data.storage.tree import LARGEST, SMALLEST, WAYS, SumTree

_FLOAT32_LIMITS = 1e-30, 1e28
_LEAVES_PER_COPY = 1 << 20


class DeviceTree(SumTree):
    """A `SumTree` in tensors that change in place. In `renew` too, slot -1 is skipped.

    Attributes:
        known_empty: the value of `empty`, if the host knows it. If it is None, `empty` syncs the GPU.
    """

    def __init__(self, leaves: int, device: torch.device) -> None:
        self.device = device
        super().__init__(leaves)
        self.wide = self.sums.dtype == torch.float64
        self.limits = (SMALLEST, LARGEST) if self.wide else _FLOAT32_LIMITS
        self.known_empty: bool | None = True
        self._fewest = 0  # A lower bound on the drawable leaves, for `may_have_lost`.

    @property
    def empty(self) -> bool:
        return graphs.depends_on(self._is_empty)

    def renew(self, expired: Tensor, complete: Tensor) -> None:
        self._set(torch.where(expired >= 0, expired, self.leaves), self.sums.new_zeros(()))
        slots = torch.where(complete >= 0, complete, self.leaves)
        held = self.sums[slots]
        largest = torch.where(self.maxima[-1] > 0, self.maxima[-1], 1.0)
        self._set(slots, torch.where((complete >= 0) & (held == 0), largest, held))

    def may_have_lost(self, leaves: int) -> None:
        """Note that at most this many `leaves` have expired. `empty` syncs the GPU only once all might have."""
        self._fewest -= leaves
        self.known_empty = False if self._fewest > 0 else None

    def update(self, slots: Tensor, errors: Tensor, shift: float, alpha: float) -> None:
        """See `SumTree.update`. Errors that are not finite are skipped too."""
        usable = (slots >= 0) & (self.sums[slots] > 0) & errors.isfinite()
        masses = ((errors.to(self.sums.dtype).abs() + shift) ** alpha).clamp(*self.limits)
        at, winners, _ = last_writers(torch.where(usable, slots, self.leaves))
        self._set(at, torch.where(usable, masses, 0.0)[winners])

    def find(self, fractions: Rows) -> tuple[Tensor, Tensor]:
        """See `SumTree.find`. On a device without float64, `fractions` should be an array, which has more digits."""
        levels = self._levels(self.sums, 0)[:-1]
        remaining = self._upload(fractions)[:, None] * self.total
        node = torch.zeros(len(fractions), dtype=torch.int64, device=self.device)
        positions = torch.arange(WAYS, device=self.device)
        for level in reversed(range(len(levels))):
            children = levels[level].view(-1, WAYS)[node]
            if not self.wide and len(levels) > 4 and level == 2 and isinstance(fractions, np.ndarray):
                # A float32's 24 bits cannot choose fairly among so many leaves, so the next 24 choose from here on.
                remaining = self._upload(fractions * 2**24 % 1)[:, None] * children.sum(1, keepdim=True)
            before = torch.nn.functional.pad(children.cumsum(1)[:, :-1], (1, 0))
            child = (((children > 0) & (before <= remaining)) * positions).amax(1, keepdim=True)
            remaining = remaining - before.gather(1, child)
            node = node * WAYS + child[:, 0]
        return node, self.sums[node]

    def load_state_dict(self, state: State) -> None:
        self.known_empty = not len(state["slots"])
        self._fewest = len(state["slots"])
        for start in range(0, len(state["slots"]), _LEAVES_PER_COPY):
            part = slice(start, start + _LEAVES_PER_COPY)
            masses = self._upload(state["masses"][part].clip(*self.limits))
            self._set(to_device(state["slots"][part], self.device), masses)

    def _zeros(self, length: int) -> Rows:
        return torch.zeros(length, dtype=widest_float(self.device), device=self.device)

    def _is_empty(self) -> bool:
        if self.known_empty is None:
            self._fewest = int((self.sums[: self.leaves] > 0).sum())
            self.known_empty = not self._fewest
        return self.known_empty

    def _upload(self, values: Rows) -> Tensor:
        narrows = not self.wide and isinstance(values, np.ndarray)
        return to_device(values.astype(np.float32) if narrows else values, self.device)

    def _levels(self, nodes: Tensor, first: int) -> tuple[Tensor, ...]:
        return nodes.split_with_sizes(np.diff(self.offsets[first:]).tolist())

    def _set(self, slots: Tensor, masses: Tensor) -> None:
        sums = self._levels(self.sums, 0)
        maxima = sums[0], *self._levels(self.maxima, 1)
        sums[0][slots] = masses
        nodes: Tensor | slice = slots
        for level in range(len(sums) - 1):
            parents = len(sums[level]) // WAYS
            # Once there are about as many changes as parents, recomputing all takes fewer kernels.
            nodes = nodes // WAYS if isinstance(nodes, Tensor) and parents > WAYS * len(nodes) else slice(parents)
            sums[level + 1][nodes] = sums[level].view(-1, WAYS)[nodes].sum(1)
            maxima[level + 1][nodes] = maxima[level].view(-1, WAYS)[nodes].amax(1)
