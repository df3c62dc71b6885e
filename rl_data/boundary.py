"""What an episode boundary means. Kernels call these on scalars, and torch code on bool tensors.

| The step             | Rewards are summed | Bootstraps from                     |
|----------------------|--------------------|-------------------------------------|
| terminated (wins)    | up to it           | nothing                             |
| truncated            | up to it           | the episode's true last observation |
| is the last one read | up to it           | its next observation                |
"""

from typing import Any

from numba.extending import register_jitable
from torch import Tensor

Rows = Any  # A number or a flag in a kernel, and an array or a tensor of them elsewhere.


def ends(terminated: Rows, truncated: Rows) -> Rows:
    """Whether a sum of rewards stops after this step."""
    return terminated | truncated


def bootstraps(terminated: Rows) -> Rows:
    """Whether the value of this step's next observation counts."""
    return ~terminated


def same_episode(age: Rows, anchor_age: Rows, distance: Rows) -> Rows:
    """Whether a step `distance` after an anchor (negative: before) is of its episode. Age 0 starts one."""
    return age - anchor_age == distance


for _rule in ends, bootstraps, same_episode:
    register_jitable(_rule)


def cuts(terminated: Tensor, truncated: Tensor) -> Tensor:
    """`[T, B]`: the rows whose successor is not the next row."""
    cut: Tensor = ends(terminated, truncated)
    cut[-1:].fill_(True)
    return cut
