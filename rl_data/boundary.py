"""What an episode boundary means. Kernels call these on scalars, and torch code on bool tensors.

| The step             | Rewards are summed | Bootstraps from                     |
|----------------------|--------------------|-------------------------------------|
| terminated (wins)    | up to it           | nothing                             |
| truncated            | up to it           | the episode's true last observation |
| is the last one read | up to it           | its next observation                |
"""

from collections.abc import Callable
from typing import Any, TypeVar

from numba.extending import register_jitable
from torch import Tensor

Rows = Any  # A number or a flag in a kernel, and an array or a tensor of them elsewhere.
Function = TypeVar("Function", bound=Callable[..., object])


def _also_in_kernels(function: Function) -> Function:
    register_jitable(function)
    return function


@_also_in_kernels
def ends(terminated: Rows, truncated: Rows) -> Rows:
    """Whether a sum of rewards stops after this step."""
    return terminated | truncated


@_also_in_kernels
def bootstraps(terminated: Rows) -> Rows:
    """Whether the value of this step's next observation counts."""
    return ~terminated


@_also_in_kernels
def same_episode(age: Rows, anchor_age: Rows, distance: Rows) -> Rows:
    """Whether a step `distance` after an anchor (negative: before) is of its episode. Age 0 starts one."""
    return age - anchor_age == distance


def cuts(terminated: Tensor, truncated: Tensor) -> Tensor:
    """`[T, B]`: the rows whose successor is not the next row."""
    cut: Tensor = ends(terminated, truncated)
    cut[-1:].fill_(True)
    return cut


def close(terminated: Tensor, truncated: Tensor, valid: Tensor) -> Tensor:
    """`truncated`, `[T, B]`, also set where padding follows an open episode, so that no sum runs into the padding."""
    closed = truncated.clone()
    closed[:-1] |= (valid[:-1] > valid[1:]) > terminated[:-1]
    return closed
