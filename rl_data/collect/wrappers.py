"""Observation wrappers, for `env.wrappers` or your own environment function."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rl_data.settings import SettingError


class _AddsKeys(gym.Wrapper):
    """Observations become a Dict; one that was none goes under `observation`."""

    def __init__(self, env: gym.Env, added: dict[str, Any]) -> None:
        super().__init__(env)
        own = env.observation_space
        self.nested = not isinstance(own, spaces.Dict)
        self.observation_space = spaces.Dict(
            {**(own if isinstance(own, spaces.Dict) else {"observation": own}), **added}
        )

    def extend(self, obs: Any, **added: Any) -> dict[str, Any]:
        return {**({"observation": obs} if self.nested else obs), **added}


class PreviousActionReward(_AddsKeys):
    """Adds `previous_action` (flat, one-hot if discrete) and `previous_reward`. Both are 0 after a reset."""

    def __init__(self, env: gym.Env) -> None:
        self.width = spaces.flatdim(env.action_space)
        sizes = {"previous_action": self.width, "previous_reward": 1}
        super().__init__(env, {key: spaces.Box(-np.inf, np.inf, (size,)) for key, size in sizes.items()})

    def reset(self, **kwargs: Any) -> Any:
        obs, info = self.env.reset(**kwargs)
        return self._with(obs, np.zeros(self.width), 0), info

    def step(self, action: Any) -> Any:
        obs, reward, *rest = self.env.step(action)
        return self._with(obs, spaces.flatten(self.action_space, action), reward), reward, *rest

    def _with(self, obs: Any, action: Any, reward: Any) -> dict[str, Any]:
        return self.extend(obs, previous_action=np.float32(action), previous_reward=np.array([reward], np.float32))


class ActionMask(_AddsKeys):
    """Moves `info["action_mask"]`, or the result of `env.action_masks()`, into the observation.

    As a part of the observation, the mask reaches acting, the loss and the bootstrap.
    """

    def __init__(self, env: gym.Env) -> None:
        space = env.action_space
        if not isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)):
            raise SettingError(f"action masks need Discrete or MultiDiscrete actions; got {space}")
        super().__init__(env, {"action_mask": spaces.MultiBinary(spaces.flatdim(space))})

    def reset(self, **kwargs: Any) -> Any:
        obs, info = self.env.reset(**kwargs)
        return self._with(obs, info), info

    def step(self, action: Any) -> Any:
        obs, *rest, info = self.env.step(action)
        return self._with(obs, info), *rest, info

    def _with(self, obs: Any, info: dict[str, Any]) -> dict[str, Any]:
        if "action_mask" not in info and not self.env.has_wrapper_attr("action_masks"):
            raise SettingError("action masks need info['action_mask'], or an action_masks() method on the environment")
        mask = info["action_mask"] if "action_mask" in info else self.env.get_wrapper_attr("action_masks")()
        return self.extend(obs, action_mask=np.array(mask, np.int8).ravel())
