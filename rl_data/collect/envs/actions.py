"""Checks the agent's actions, and converts them to what the environments take."""

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from rl_data import nest
from rl_data.collect import spaces
from rl_data.conversion import MAX_FLOAT32, DataError, convert
from rl_data.protocols import Array
from rl_data.validator import POLICY_ACTION, Validator

_NAME = "act()'s action"


class Actions:
    """The actions of `num_envs` environments, `[num_envs, ...]`.

    A Box's actions are clipped to it, and rounded if it holds integers. Any other action must lie in its space.
    """

    def __init__(self, space: spaces.ArraySpace, num_envs: int) -> None:
        self.space = space
        self.shape = (num_envs, *(space.shape or ()))
        self.dtype = np.dtype(space.dtype)
        self.clips = isinstance(space, gym.spaces.Box)
        self.validator = Validator()
        self._choices: set[int] = set()  # For a few discrete actions, a set is faster than NumPy.
        if isinstance(space, gym.spaces.Discrete) and max(num_envs, int(space.n)) <= 64:
            self._choices.update(range(space.start, space.start + space.n))
        self.low, self.high = (np.broadcast_to(bound, self.shape).copy() for bound in spaces.bounds(space))
        self._device_bounds: tuple[Tensor, ...] = ()

    def take(self, action: np.ndarray) -> np.ndarray:
        """What the environments get for `action`: a checked copy in the space's dtype."""
        if action.shape != self.shape:
            raise self._wrong_shape(action.shape)
        if self._choices and action.dtype is self.dtype and self._choices.issuperset(action.tolist()):
            return action.copy()
        taken = action
        if action.dtype.kind == "f":
            if not float(np.vdot(action, action)) < MAX_FLOAT32:
                self.validator.check(_NAME, action, POLICY_ACTION)
            taken = action if self.dtype.kind == "f" else action.round()
        taken = np.minimum(np.maximum(taken, self.low), self.high)
        if not self.clips and taken.tobytes() != action.tobytes():  # Comparing bytes is the fastest test.
            self.validator.in_space(_NAME, action, taken != action, self.space)
        return taken if taken.dtype == self.dtype else convert(_NAME, taken, self.shape, self.dtype)

    def move_to(self, device: torch.device) -> None:
        """Prepare `take_tensor` for actions on `device`."""
        bounds = self.low, self.high
        self._device_bounds = tuple(nest.to_device(bound[:1].astype(self.dtype), device) for bound in bounds)

    def take_tensor(self, action: Tensor) -> Tensor:
        """`take` for a tensor. An accelerator raises errors later, so the result is in the space even if one is due."""
        if action.is_cpu:
            return torch.from_numpy(self.take(nest.to_numpy(action)))
        if action.shape != self.shape:
            raise self._wrong_shape(action.shape)
        low, high = self._device_bounds
        taken = action
        if action.is_floating_point():
            self.validator.check(_NAME, action, POLICY_ACTION)
            taken = action.nan_to_num(0, 0, 0)
            taken = taken if low.is_floating_point() else taken.round()
        taken = taken.clamp(low, high)
        if not self.clips:
            self.validator.in_space(_NAME, action, taken != action, self.space)
        return taken.to(low.dtype)

    def stored(self, action: Array) -> Array:
        """What the buffer gets for `action`: the same, but integers for a discrete action that came as floats."""
        if isinstance(action, np.ndarray):
            return action.astype(self.dtype) if action.dtype.kind == "f" and not self.clips else action
        return action.long() if action.is_floating_point() and not self.clips else action

    def _wrong_shape(self, shape: tuple[int, ...]) -> DataError:
        return DataError(f"act() gave actions of shape {list(shape)}; expected {list(self.shape)}")
