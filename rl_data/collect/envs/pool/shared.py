"""The shared memory through which actions and results pass."""

import math
import mmap
import os
import tempfile
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from rl_data import nest_core as nest
from rl_data.collect.spaces import leaf_spaces
from rl_data.nest_core import Nest

_CACHE_LINE = 64  # Bytes. Each array starts on a line of its own, and so does each row of `progress`.
LANE, REPLAYED_STEPS = range(2)  # The columns of `progress`.
NO_LANE = -1


class Layout(NamedTuple):
    """What determines the shapes of `SharedArrays`. The spaces are those of one environment."""

    observation_space: gym.Space[Any]
    action_space: gym.Space[Any]
    num_envs: int
    num_workers: int


class SharedArrays:
    """Views of the file `descriptor`, which every process maps. All but `progress` are `[num_envs, ...]`.

    Attributes:
        actions, obs, reward, terminated, truncated: of the latest step.
        first_obs: the first observation of the next episode, in the rows where the latest step ended one.
        progress: `[num_workers, ...]`: the environment that each worker is running, and the steps that it has replayed.
    """

    def __init__(self, descriptor: int, layout: Layout) -> None:
        # A first pass only measures, so that one mapping can hold all arrays.
        self._memory: mmap.mmap | None = None
        self._lay_out(layout)
        os.ftruncate(descriptor, self._nbytes)
        self._memory = mmap.mmap(descriptor, self._nbytes)
        self._lay_out(layout)

    def _lay_out(self, layout: Layout) -> None:
        self._nbytes = 0
        rows = (layout.num_envs,)
        self.actions: np.ndarray = self._batch(rows, layout.action_space)
        self.obs: Nest = nest.apply(partial(self._batch, rows), leaf_spaces(layout.observation_space))
        self.first_obs: Nest = nest.apply(partial(self._batch, rows), leaf_spaces(layout.observation_space))
        self.reward = self._array(rows, np.float64)
        self.terminated = self._array(rows, bool)
        self.truncated = self._array(rows, bool)
        self.progress = self._array((layout.num_workers, _CACHE_LINE // 8), np.int64)

    def _batch(self, rows: tuple[int], space: gym.Space[Any]) -> np.ndarray:
        return self._array(rows + (space.shape or ()), np.dtype(space.dtype))

    def _array(self, shape: tuple[int, ...], dtype: np.dtype | type) -> np.ndarray:
        start = self._nbytes
        self._nbytes += math.ceil(math.prod(shape) * np.dtype(dtype).itemsize / _CACHE_LINE) * _CACHE_LINE
        return np.empty(0) if self._memory is None else np.ndarray(shape, dtype, self._memory, start)


def anonymous_file() -> int:
    """The descriptor of a file that has no name, so the system frees it with its last process, even after a kill.

    On Linux it lies in memory but outside /dev/shm, whose size is small in containers.
    """
    if hasattr(os, "memfd_create"):
        return os.memfd_create("rl_data-pool")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
