"""Which stored steps make up the rows of a sequence."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rl_data import nest
from rl_data.boundary import ends, same_episode
from rl_data.buffers.assembly import row_numbers
from rl_data.storage.index import Index, Window


class SequenceSpec(NamedTuple):
    """The rows of a sequence, or of the window that one step's target is computed from.

    Attributes:
        burn_in: rows before the learning part.
        length: rows of the learning part.
        across: whether the rows run on through episode ends. There is then no `look_ahead`.
        last_obs: across episodes, whether each episode's last observation gets a row of its own.
        look_ahead: steps after the learning part, which its returns read.
        single: whether this is the window of a single step, and not a sequence that is served.
    """

    burn_in: int
    length: int
    across: bool = False
    last_obs: bool = False
    look_ahead: int = 0
    single: bool = False

    @property
    def rows(self) -> int:
        """`T`. A sequence within an episode has one more row than steps, for its last step's `next_obs`."""
        return self.burn_in + self.length + self.look_ahead + (not (self.across or self.single))

    def window(self, index: Index, starts: Tensor) -> Window:
        """`[T, B]`: the sequences whose learning parts start at the steps `starts`, `[B]`."""
        window = index.window(starts, self.burn_in, self.length + self.look_ahead, self.rows, self.across)
        return _with_last_obs_rows(window) if self.last_obs else window


def rows_to_episode_end(index: Index, starts: Tensor) -> int:
    """An upper bound on the rows from any of the steps `starts`, `[B]`, to the last held step of its episode.

    It probes a few dozen distances for each step. The result is a Python number, so this forces a GPU sync.
    """
    distances = _probe_distances(index.keep)
    distance = nest.to_device(distances, index.device)[:, None]
    later = starts + distance * index.lanes
    slots = index.slots_of(later.flatten()).view_as(later)
    ages = index.ages(slots)
    continues = (slots >= 0) & same_episode(ages, ages[0], distance)
    return max(int(distances[int(continues.any(1).sum())]), 1)


@lru_cache(16)
def _probe_distances(keep: int) -> np.ndarray:
    """0, then distances that each grow by a quarter, up to `keep`, at which no step is held."""
    distances = [0]
    while distances[-1] < keep:
        distances.append(min(distances[-1] + distances[-1] // 4 + 1, keep))
    return np.array(distances)


def _with_last_obs_rows(window: Window) -> Window:
    """`window` with an observation-only row inserted after each episode's last step. `T` stays, so late steps drop."""
    rows = len(window.valid)
    is_end = ends(window.terminated, window.truncated).long()
    new_row = row_numbers(is_end) + is_end.cumsum(0) - is_end
    has_step = window.valid.new_zeros(2 * rows, is_end.shape[1]).scatter_(0, new_row, window.valid)[:rows]
    source = (has_step.cumsum(0) - 1).clamp(min=0)  # The row's own step or, in an inserted row, the one before.
    slots = window.slots.gather(0, source)
    follows_step = has_step.roll(1, 0) & (row_numbers(is_end) > 0)
    return Window(
        slots=torch.where(has_step, slots, -1),
        addresses=torch.where(has_step, 2 * slots, torch.where(follows_step, 2 * slots + 1, -1)),
        reward=torch.where(has_step, window.reward.gather(0, source), 0.0),
        terminated=has_step & window.terminated.gather(0, source),
        truncated=has_step & window.truncated.gather(0, source),
        first=has_step & window.first.gather(0, source),
        valid=has_step,
    )
