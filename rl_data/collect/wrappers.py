"""Observation wrappers, for `env.wrappers` or your own environment function."""

import copy
from abc import ABC, abstractmethod
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rl_data.nest_core import Nest
from rl_data.settings import SettingError

Env = gym.Env[Any, Any]
Info = dict[str, Any]
Observation = dict[str, Nest]
Step = tuple[Observation, SupportsFloat, bool, bool, Info]


class _AddsKeys(gym.Wrapper[Observation, Any, Any, Any], ABC):
    """Adds keys to a Dict observation. Any other observation becomes a Dict, with its value under `observation`."""

    def __init__(self, env: Env, added: dict[str, gym.Space[Any]]) -> None:
        super().__init__(env)
        own = env.observation_space
        self.nested = not isinstance(own, spaces.Dict)
        parts = own.spaces if isinstance(own, spaces.Dict) else {"observation": own}
        self.observation_space = spaces.Dict({**parts, **added})

    def reset(self, **kwargs: Any) -> tuple[Observation, Info]:
        """The first observation, with the added keys."""
        obs, info = self.env.reset(**kwargs)
        return self._extended(obs, None, 0, info), info

    def step(self, action: object) -> Step:
        """The environment's step, with the added keys in its observation."""
        # The environment gets a copy, because it may change its action in place.
        obs, reward, terminated, truncated, info = self.env.step(copy.copy(action))
        return self._extended(obs, action, reward, info), reward, terminated, truncated, info

    def _extended(self, obs: Nest, action: object, reward: SupportsFloat, info: Info) -> Observation:
        parts = {"observation": obs} if self.nested else obs
        return {**parts, **self._added(action, reward, info)}

    @abstractmethod
    def _added(self, action: object, reward: SupportsFloat, info: Info) -> Observation:
        """The added keys. After a reset, `action` is None."""


class PreviousActionReward(_AddsKeys):
    """Adds `previous_action` (flat, one-hot if discrete) and `previous_reward` `[1]`. Both are 0 after a reset."""

    def __init__(self, env: Env) -> None:
        self.width = spaces.flatdim(env.action_space)
        sizes = {"previous_action": self.width, "previous_reward": 1}
        super().__init__(env, {key: spaces.Box(-np.inf, np.inf, (size,)) for key, size in sizes.items()})

    def _added(self, action: object, reward: SupportsFloat, info: Info) -> Observation:
        flat = np.zeros(self.width) if action is None else spaces.flatten(self.action_space, action)
        return {"previous_action": np.array(flat, np.float32), "previous_reward": np.array(reward, np.float32).ravel()}


class ActionMask(_AddsKeys):
    """Moves `info["action_mask"]`, or the result of `env.action_masks()`, into the observation, as int8 `[actions]`.

    As a part of the observation, the mask reaches acting, the loss and the bootstrap.
    """

    def __init__(self, env: Env) -> None:
        space = env.action_space
        if not isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)):
            raise SettingError(f"action masks need Discrete or MultiDiscrete actions; got {space}")
        super().__init__(env, {"action_mask": spaces.MultiBinary(spaces.flatdim(space))})

    def _added(self, action: object, reward: SupportsFloat, info: Info) -> Observation:
        if "action_mask" in info:
            mask = info["action_mask"]
        elif self.env.has_wrapper_attr("action_masks"):
            mask = self.env.get_wrapper_attr("action_masks")()
        else:
            raise SettingError("action masks need info['action_mask'], or an action_masks() method on the environment")
        return {"action_mask": flat_mask(mask).astype(np.int8)}


def flat_mask(mask: Any) -> np.ndarray:
    """An action mask as bool `[actions]`. Gymnasium's mask for MultiDiscrete actions is a tuple of arrays."""
    if isinstance(mask, (tuple, list)) and not all(map(np.isscalar, mask)):
        return np.concatenate([flat_mask(part) for part in mask])
    return np.array(mask, bool).ravel()
