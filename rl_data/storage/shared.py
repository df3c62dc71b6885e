"""Stores a multi-agent environment's global state once. Each agent's observation holds only its row number."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from rl_data import graphs, nest
from rl_data.nest import Nest
from rl_data.protocols import State
from rl_data.storage.damage import expect, expect_array
from rl_data.storage.layout import Field, as_array

KEY = "state"
NUMBER = np.dtype(np.int32)


def numbered(obs: Nest, numbers: np.ndarray | None = None) -> Nest:
    """Replace the global state in `obs` by its row `numbers`, `[lanes]`, or by zeros."""
    return {**obs, KEY: np.zeros(len(obs[KEY]), NUMBER) if numbers is None else numbers}


class SharedStates:
    """A table of global states. Adjacent lanes with equal states share a row, as do `next_obs` and the next `obs`.

    Args:
        example: states, `[lanes, ...]`.

    Attributes:
        table: `[rows, ...]`. Row 0 stays zero, for padding. A row is reused once no step has its number.
    """

    def __init__(self, example: np.ndarray, device: torch.device) -> None:
        self.field = Field(f"obs.{KEY}", example.shape[1:], example.dtype)
        self.table = nest.to_device(np.zeros((1, *self.field.shape), self.field.dtype), device)
        self.free = np.zeros(0, NUMBER)
        self.newest = np.zeros(len(example), NUMBER)  # Of each lane's last `next_obs`.
        self.newest_states = np.zeros_like(example)

    def read(self, obs: Nest) -> Nest:
        """Replace the row numbers in stored observations by their global states."""
        return obs and {**obs, KEY: graphs.depends_on(lambda: self.table)[obs[KEY]]}

    def store(self, step: Nest, row_lanes: np.ndarray, in_use: Callable[[], Iterator[Tensor]]) -> Nest:
        """Store a `Step`'s global states, and return the step with row numbers instead. -1 in `row_lanes` skips a lane.

        Args:
            in_use: yields every row number in the store. It is called to collect garbage when rows run out.
        """
        obs, action, reward, next_obs, *flags = step
        now, later = (self.field.conform(as_array(KEY, each[KEY]), len(row_lanes)) for each in (obs, next_obs))
        if len(self.free) < 2 * len(row_lanes):
            self._collect_garbage(in_use, 2 * len(row_lanes))
        taken = row_lanes >= 0
        goes_on = taken & _equal(now, self.newest_states[row_lanes])
        numbers = np.where(goes_on, self.newest[row_lanes], self._add(now, taken & ~goes_on))
        next_numbers = self._add(later, taken)
        self._stored = row_lanes[taken], next_numbers[taken], later[taken]
        return numbered(obs, numbers), action, reward, numbered(next_obs, next_numbers), *flags

    def confirm(self) -> None:
        """Commit the last call of `store`, once the store has accepted that step."""
        lanes, numbers, states = self._stored
        self.newest[lanes] = numbers
        self.newest_states[lanes] = states

    def state_dict(self) -> State:
        """The table and each lane's newest state. Garbage collection rebuilds the free list after loading."""
        return {"table": nest.to_numpy(self.table), "newest": self.newest, "newest_states": self.newest_states}

    @classmethod
    def from_state(cls, state: State, lanes: int, device: torch.device) -> "SharedStates":
        """The inverse of `state_dict`, on any device."""
        shared = cls(state["newest_states"], device)
        table = state["table"].astype(shared.field.dtype)
        expect(table.shape[1:] == shared.field.shape and len(shared.newest) == lanes, "global states")
        shared.table = nest.to_device(table, device)
        shared.newest = expect_array(state["newest"], (lanes,), NUMBER, "global states").copy()
        expect(((shared.newest >= 0) & (shared.newest < len(table))).all(), "global states")
        shared.newest_states = state["newest_states"].copy()
        return shared

    def _add(self, states: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        """The numbers `[rows]` of the `wanted` rows of `states`, and 0 for the others."""
        numbers = np.zeros(len(states), NUMBER)
        if wanted.any():
            states = states[wanted]
            differs = np.concatenate([[True], ~_equal(states[1:], states[:-1])])
            rows, self.free = np.split(self.free, [differs.sum()])
            device = self.table.device
            self.table[nest.to_device(rows, device)] = nest.to_device(states[differs], device)
            numbers[wanted] = rows[differs.cumsum() - 1]
        return numbers

    def _collect_garbage(self, in_use: Callable[[], Iterator[Tensor]], needed: int) -> None:
        """Free the unreferenced rows. Grow the table if few are free, so that the amortised cost is constant."""
        size = len(self.table)
        used = np.zeros(size, bool)
        used[0] = True
        used[self.newest] = True
        for numbers in map(nest.to_numpy, in_use()):
            used[numbers[(numbers >= 0) & (numbers < size)]] = True  # A dropped step may hold any bytes.
        held = int(used.sum())
        if size - held < needed + held // 8:
            added = held + needed + held // 4 - size
            self.table = torch.cat([self.table, self.table.new_zeros(added, *self.field.shape)])
            used = np.pad(used, (0, added))
        self.free = np.flatnonzero(~used).astype(NUMBER)


def _equal(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.asarray((first == second).all(tuple(range(1, first.ndim))))
