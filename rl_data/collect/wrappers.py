"""Observation wrappers, for `env.wrappers` or your own environment function."""

from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rl_data.nest import Nest
from rl_data.settings import SettingError

Env = gym.Env[Any, Any]
Info = dict[str, Any]
Observation = dict[str, Nest]
Step = tuple[Observation, SupportsFloat, bool, bool, Info]


class _AddsKeys(gym.Wrapper[Observation, Any, Any, Any]):
    """Observations become a Dict; one that was none goes under `observation`."""

    def __init__(self, env: Env, added: dict[str, gym.Space[Any]]) -> None:
        super().__init__(env)
        own = env.observation_space
        self.nested = not isinstance(own, spaces.Dict)
        parts = own.spaces if isinstance(own, spaces.Dict) else {"observation": own}
        self.observation_space = spaces.Dict({**parts, **added})

    def extend(self, obs: Nest, **added: np.ndarray) -> Observation:
        """`obs` as a dict, with the `added` keys."""
        parts = {"observation": obs} if self.nested else obs
        return {**parts, **added}


class PreviousActionReward(_AddsKeys):
    """Adds `previous_action` (flat, one-hot if discrete) and `previous_reward` `[1]`. Both are 0 after a reset."""

    def __init__(self, env: Env) -> None:
        self.width = spaces.flatdim(env.action_space)
        sizes = {"previous_action": self.width, "previous_reward": 1}
        super().__init__(env, {key: spaces.Box(-np.inf, np.inf, (size,)) for key, size in sizes.items()})

    def reset(self, **kwargs: Any) -> tuple[Observation, Info]:
        """As `gymnasium.Env.reset`."""
        obs, info = self.env.reset(**kwargs)
        return self._with(obs, np.zeros(self.width), 0), info

    def step(self, action: object) -> Step:
        """As `gymnasium.Env.step`."""
        obs, reward, terminated, truncated, info = self.env.step(action)
        flat = spaces.flatten(self.action_space, action)
        return self._with(obs, flat, reward), reward, terminated, truncated, info

    def _with(self, obs: Nest, action: object, reward: SupportsFloat) -> Observation:
        previous_action = np.array(action, np.float32)
        previous_reward = np.array(reward, np.float32).ravel()
        return self.extend(obs, previous_action=previous_action, previous_reward=previous_reward)


class ActionMask(_AddsKeys):
    """Moves `info["action_mask"]`, or the result of `env.action_masks()`, into the observation, as int8 `[actions]`.

    As a part of the observation, the mask reaches acting, the loss and the bootstrap.
    """

    def __init__(self, env: Env) -> None:
        space = env.action_space
        if not isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)):
            raise SettingError(f"action masks need Discrete or MultiDiscrete actions; got {space}")
        super().__init__(env, {"action_mask": spaces.MultiBinary(spaces.flatdim(space))})

    def reset(self, **kwargs: Any) -> tuple[Observation, Info]:
        """As `gymnasium.Env.reset`."""
        obs, info = self.env.reset(**kwargs)
        return self._with(obs, info), info

    def step(self, action: object) -> Step:
        """As `gymnasium.Env.step`."""
        obs, reward, terminated, truncated, info = self.env.step(action)
        return self._with(obs, info), reward, terminated, truncated, info

    def _with(self, obs: Nest, info: Info) -> Observation:
        if "action_mask" in info:
            mask = info["action_mask"]
        elif self.env.has_wrapper_attr("action_masks"):
            mask = self.env.get_wrapper_attr("action_masks")()
        else:
            raise SettingError("action masks need info['action_mask'], or an action_masks() method on the environment")
        return self.extend(obs, action_mask=np.array(mask, bool).astype(np.int8).ravel())
