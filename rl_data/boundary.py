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


@register_jitable
def ends(terminated: Any, truncated: Any) -> Any:
    """Whether a sum of rewards stops after this step."""
    return terminated | truncated


@register_jitable
def bootstraps(terminated: Any) -> Any:
    """Whether the value of this step's next observation counts."""
    return ~terminated


@register_jitable
def same_episode(age: Any, anchor_age: Any, distance: Any) -> Any:
    """Whether a step `distance` after an anchor (negative: before) is of its episode. Age 0 starts one."""
    return age - anchor_age == distance


def cuts(terminated: Tensor, truncated: Tensor) -> Tensor:
    """`[T, B]`: the rows whose successor is not the next row."""
    cut = ends(terminated, truncated)
    cut[-1:] = True
    return cut


def close(terminated: Tensor, truncated: Tensor, valid: Tensor) -> Tensor:
    """`truncated`, also set where padding follows an open episode, so that no sum runs into the padding."""
    closed = truncated.clone()
    closed[:-1] |= (valid[:-1] > valid[1:]) > terminated[:-1]
    return closed
