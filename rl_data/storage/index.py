"""The store's index: which step is in which slot, and where episodes begin and end.

Each environment has a lane of `size` slots; its step `t` has index `t * lanes + lane` and lies in slot
`lane * size + t % size`. A slot holds the action, the extras and the newest frame of `next_obs`. A step's `obs` is
the previous step's `next_obs`, except where the step links to a whole observation in `starts`:

    starts   o0               p0
             |                |
    lane   [ a0 o1 | a1 o2 |  b0 p1 | b1 p2 | ... ]       o2 ended the episode; p0 came from the reset

A lane has `frames` more slots than it holds steps, so that the oldest step still has its observation.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rl_data import nest
from rl_data.nest import Rows
from rl_data.protocols import State
from rl_data.storage import kernels
from rl_data.storage.damage import expect, expect_array, expect_places
from rl_data.storage.free_list import FreeList
from rl_data.storage.kernels import AGE, COUNT, ENDED, FLAGS, LINK_SHIFT, META_BYTES, OLDEST, REWARD, WRITTEN
from rl_data.storage.spans import Spans


class Window(NamedTuple):
    """`B` columns of consecutive steps, each field `[T, B]`. In padding, `slots` is -1.

    An observation's address is `2 * slot` for the step's `obs`, and `2 * slot + 1` for its `next_obs`. `addresses` has
    each step's `obs`, and in the row after a column's last step that step's `next_obs`.
    """

    slots: Tensor
    addresses: Tensor
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    first: Tensor
    valid: Tensor


class Index:
    """The index of a ring of `keep` steps in each of `lanes` lanes. `Rows` are arrays, or tensors in a `DeviceIndex`.

    Attributes:
        size: the number of slots in a lane, `keep + frames`.
        cursor: int64 `[3, lanes]`: the count of steps ever added, the oldest step held, and the last index written.
        step_meta: int32 `[slots, 3]`: each step's reward, its age (position in its episode), and its flags and link.
        free: the unused links, which are rows of `Store.starts`.
        version: incremented when the store or one of its tables is replaced, which invalidates captured graphs.
    """

    on_host = True
    version = 0

    def __init__(self, lanes: int, keep: int, frames: int, device: torch.device = nest.CPU) -> None:
        self.device = device
        self.lanes = lanes
        self.keep = keep
        self.frames = frames
        self.size = keep + frames
        self.all_lanes = np.arange(lanes)
        self.cursor = np.zeros((3, lanes), np.int64)
        self.step_meta = np.zeros((lanes * self.size, 3), np.int32)
        self.free = FreeList()

    def __len__(self) -> int:
        return int(self.held.sum())

    @property
    def slots(self) -> int:
        """The number of slots in all lanes."""
        return self.lanes * self.size

    @property
    def held(self) -> np.ndarray:
        """`[lanes]`: the steps held in each lane."""
        held: np.ndarray = self.cursor[COUNT] - self.cursor[OLDEST]
        return held

    @property
    def oldest(self) -> np.ndarray:
        """`[lanes]`: the index of each lane's oldest step."""
        oldest: np.ndarray = self.cursor[OLDEST] * self.lanes + self.all_lanes
        return oldest

    @property
    def device_cursor(self) -> Rows:
        """`cursor` on `device`. Code that may be captured in a graph must use this one."""
        return self.cursor

    @property
    def device_meta(self) -> Tensor:
        """`step_meta` on `device`."""
        return nest.as_tensor(self.step_meta)

    def written(self, row_lanes: np.ndarray | None) -> Rows:
        """int64 `[lanes]`: the index of the step just added to each lane, or -1 where `row_lanes` skipped the lane."""
        newest = self.device_cursor[WRITTEN]
        return newest if row_lanes is None else (newest + 1) * self.taken(row_lanes) - 1

    def taken(self, row_lanes: np.ndarray) -> Rows:
        """bool `[lanes]`: the lanes that a write to `row_lanes` does not skip."""
        return row_lanes >= 0

    def any_held(self) -> bool:
        """A faster `len(self) > 0`."""
        return self.cursor.item(COUNT, 0) > self.cursor.item(OLDEST, 0) or len(self) > 0

    def filled(self) -> Spans:
        """For each lane, the slots that have been written."""
        return Spans(self.all_lanes * self.size, np.minimum(self.cursor[COUNT], self.size))

    def open_steps(self) -> np.ndarray:
        """`[lanes]`: how many steps of its unfinished episode each lane holds."""
        step_meta = self.step_meta[self.host_slots(self.cursor[WRITTEN])]
        steps: np.ndarray = np.where(step_meta[:, FLAGS] & ENDED, 0, np.minimum(step_meta[:, AGE] + 1, self.held))
        return steps

    def cut(self, lanes: np.ndarray | None = None) -> np.ndarray:
        """Truncate the unfinished episode of all lanes, or of `lanes` (bool). Returns their newest steps' indices."""
        newest: np.ndarray = self.cursor[WRITTEN][(self.held > 0) & (True if lanes is None else lanes)]
        slots = self.host_slots(newest)
        self.step_meta[slots[self.step_meta[slots, FLAGS] & kernels.TERMINATED == 0], FLAGS] |= kernels.TRUNCATED
        self._upload(slots)
        return newest

    def release(self, steps: np.ndarray) -> None:
        """Stop holding the oldest `steps`, `[lanes]`, of each lane."""
        self.cursor[OLDEST] += steps
        self._upload(self.all_lanes[:0])

    def grow(self, keep: int) -> tuple[np.ndarray, np.ndarray]:
        """Hold `keep` steps in each lane from now on. Returns the old and the new slot of every step."""
        lanes, steps = np.divmod(np.arange(len(self.step_meta)), self.size)
        steps += self.cursor[COUNT, lanes] - self.size
        lanes = lanes[steps >= 0]
        steps = steps[steps >= 0]
        old = lanes * self.size + steps % self.size
        moved = self.step_meta[old]
        self.keep = keep
        self.size = keep + self.frames
        new = lanes * self.size + steps % self.size
        self.step_meta = np.zeros((self.lanes * self.size, 3), np.int32)
        self.step_meta[new] = moved
        self._upload(None)
        return old, new

    def host_slots(self, index: np.ndarray) -> np.ndarray:
        """The slot of each index, or -1 for a step that is not held."""
        return kernels.slots_of(index, self.cursor[COUNT], self.cursor[OLDEST], self.size)

    def host_index(self, slots: np.ndarray) -> np.ndarray:
        """The inverse of `host_slots`."""
        return kernels.index_of(slots, self.cursor[COUNT], self.size)

    def slots_of(self, index: Rows) -> Rows:
        """`host_slots` on `device`: a tensor for a tensor, and an array for an array."""
        if type(index) is np.ndarray:
            return kernels.slots_of(index, self.cursor[COUNT], self.cursor[OLDEST], self.size)
        return torch.from_numpy(self.host_slots(index.numpy()))

    def index_of(self, slots: Rows) -> Rows:
        """`host_index` on `device`."""
        return kernels.index_of(slots, self.cursor[COUNT], self.size)

    def fractions(self, rng: np.random.Generator, count: int) -> Rows:
        """`count` uniform numbers in [0, 1), for `draw` or `SumTree.find`. A graph gets new ones at each replay."""
        return rng.random(count)

    def draw(self, fractions: Rows, spans: Rows = None) -> Rows:
        """Map `fractions`, `[B]` in [0, 1), uniformly to the indices of held steps, `[B]`.

        `spans`, `[2, lanes]`, restricts each lane to the steps from `spans[1]` up to but not including `spans[0]`.
        """
        return kernels.draw(fractions, self.cursor if spans is None else spans)

    def ages(self, slots: Tensor) -> Tensor:
        """int64, like `slots`: how many steps of its episode came before each. 0 for slot -1."""
        return self.device_meta[slots, AGE].long() * (slots >= 0)

    def window(self, index: Tensor, before: int, after: int, rows: int, across: bool = False) -> Window:
        """`[rows, B]`: the steps around each of `index` `[B]`, followed by padding.

        A column has up to `before` earlier steps, and then up to `after` steps of which the first is the index itself.
        It stays within the episode of its index, unless `across` is set.
        """
        *arrays, flags = kernels.window(self.step_meta, self.cursor, index.numpy(), before, after, rows, across)
        return Window(*map(torch.from_numpy, (*arrays, flags[0], flags[1], flags[2], flags[3])))

    def state_dict(self) -> State:
        """The cursor, and the metadata of the filled slots."""
        return {"keep": self.keep, "cursor": self.cursor.copy(), "marks": self.filled().of(self.step_meta)}

    def load_state_dict(self, state: State, saved_links: int) -> None:
        """Load into an empty index, refusing an inconsistent state. The saved `starts` has `saved_links` rows."""
        self.cursor[:] = expect_array(state["cursor"], self.cursor.shape, np.int64, "cursor")
        count, oldest, written = self.cursor
        expect(((oldest >= 0) & (oldest <= count) & (count - oldest <= self.keep)).all(), "cursor")
        expect((count < 2**62 // self.lanes).all(), "cursor")
        expect((written == np.where(count > 0, (count - 1) * self.lanes + self.all_lanes, 0)).all(), "cursor")
        self.filled().put(self.step_meta, state["marks"], "marks")
        for slots in self.filled().chunks(16 * META_BYTES):
            self._check_episodes(slots)
        links = self.step_meta[:, FLAGS] >> LINK_SHIFT
        self.free.reset(saved_links, expect_places(links[links != 0], 1, saved_links + 1, "links"))
        self._upload(None)

    def _upload(self, slots: np.ndarray | None) -> None:
        """Copy the cursor, and the metadata at `slots` (None: all), to the device. The host has nothing to do."""

    def _check_episodes(self, slots: np.ndarray) -> None:
        index = self.host_index(slots)
        index = index[self.host_slots(index) >= 0]
        steps = index // self.lanes
        step_meta = self.step_meta[self.host_slots(index)]
        ages = step_meta[:, AGE]
        linked = step_meta[:, FLAGS] >> LINK_SHIFT != 0
        previous = self.host_slots(index - self.lanes)
        before = self.step_meta[previous]
        follows = ages == np.where(before[:, FLAGS] & ENDED, 0, before[:, AGE] + 1)
        expect(np.isfinite(step_meta.view(np.float32)[:, REWARD]).all(), "rewards")
        expect(((ages >= 0) & (ages <= steps) & (follows | (previous < 0))).all(), "episode boundaries")
        expect(linked[steps == 0].all() and not ages[linked].any(), "links")
