"""One way to step a vector environment, whatever its autoreset mode."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from torch import Tensor

from rl_data import nest
from rl_data.boundary import ends
from rl_data.collect.envs.journal import ActionLog
from rl_data.collect.envs.recipe import EnvRecipe, close
from rl_data.nest import Nest
from rl_data.protocols import Outcome
from rl_data.settings import SettingError


class Stepper:
    """`obs` is what to act on next. It is this object's own, and never changed in place."""

    def __init__(self, recipe: EnvRecipe, num_envs: int, exact: bool = True, info_keys: Sequence[str] = ()) -> None:
        self.recipe, self.exact, self.info_keys = recipe, exact, info_keys
        self._open(num_envs)

    def _open(self, num_envs: int) -> None:
        envs: Any = self.recipe.build(num_envs, self.exact)
        self.envs, self.num_envs, self.space = envs, envs.num_envs, envs.single_action_space
        # The metadata can be shared between instances, so the attribute comes first.
        mode = getattr(envs.unwrapped, "autoreset_mode", None) or envs.metadata.get("autoreset_mode", "NextStep")
        self.mode = AutoresetMode(mode)
        bare = type(envs) in (SyncVectorEnv, AsyncVectorEnv)
        # Resetting finished environments here makes every step a transition, but wrappers and native classes break.
        self.resets = self.mode == AutoresetMode.DISABLED or (bare and self.mode == AutoresetMode.NEXT_STEP)
        self.owned = bare and envs.copy
        self.journaled = bare and all(envs.call("has_wrapper_attr", "saved_episode"))
        self.obs: Nest = None
        self.resetting: np.ndarray | None = None

    @property
    def action_space(self) -> Any:
        return self.space

    def close(self) -> None:
        close(self.envs)

    def reset(self, seeds: Sequence[int]) -> Nest:
        seeds = list(seeds)
        inner = self.envs.unwrapped
        stock = isinstance(inner, (SyncVectorEnv, AsyncVectorEnv))
        obs, _ = self.envs.reset(seed=seeds if stock else np.array(seeds) if hasattr(inner, "ale") else seeds[0])
        self.obs, self.resetting, self.seeds = nest.copy(obs), None, seeds
        self.log = ActionLog((self.num_envs, *self.space.shape), self.space.dtype)
        leaf = nest.leaves(obs)[0]
        self.device = leaf.device if isinstance(leaf, Tensor) else None
        self._check_mask()
        return self.obs

    def step(self, action: np.ndarray) -> Outcome:
        if action.shape != self.log.shape:
            raise ValueError(f"act() gave actions of shape {list(action.shape)}; expected {list(self.log.shape)}")
        if isinstance(self.space, Box):
            action = np.minimum(np.maximum(action, self.space.low), self.space.high)
        elif action.dtype.kind == "f" and (action != action.round()).any():
            raise ValueError(f"act() gave fractions, but the action space is {self.space}")
        action = action.astype(self.space.dtype)
        self.log.append(action)
        obs, reward, terminated, truncated, info = self.envs.step(
            action if self.device is None else nest.to_device(action, self.device)
        )
        if not self.owned:
            obs, info = nest.copy(obs), nest.apply(_copy_array, info)
            reward, terminated, truncated = (nest.to_numpy(signal).copy() for signal in (reward, terminated, truncated))
            terminated, truncated = terminated.astype(bool), truncated.astype(bool)
        ended, next_obs = ends(terminated, truncated), obs
        active = None if self.resetting is None else ~self.resetting
        self.resetting = None
        if np.count_nonzero(ended):
            if self.resets:
                obs = nest.where(ended, self.envs.reset(options={"reset_mask": ended.copy()})[0], obs)
            elif self.mode == AutoresetMode.SAME_STEP:
                next_obs, info = _final_obs(obs, info, ended), _final_info(info, ended)
            else:
                self.resetting = ended
        self.obs = obs
        self._check_mask()
        asked = {key: self._info(info, active, key) for key in self.info_keys}
        return Outcome(next_obs, reward, terminated, truncated, active, asked)

    def _check_mask(self) -> None:
        if isinstance(self.obs, Mapping) and "action_mask" in self.obs:
            stuck = ~nest.to_numpy(self.obs["action_mask"]).reshape(self.num_envs, -1).any(1)
            if (stuck := stuck if self.resetting is None else stuck > self.resetting).any():
                raise ValueError(f"action_mask of environment {stuck.argmax()} allows no action")

    def _info(self, info: dict[str, Any], active: np.ndarray | None, key: str) -> np.ndarray:
        given = info.get(f"_{key}", np.full(self.num_envs, key in info))
        missing = ~nest.to_numpy(given) if active is None else active > nest.to_numpy(given)
        if missing.any():
            keys = [name for name in info if not name.startswith("_")]
            raise SettingError(f"the info of environment {missing.argmax()} has no {key!r} at this step; it has {keys}")
        return info.get(key, np.zeros(len(missing), bool))  # Absent only if all rows are reset steps.

    def state_dict(self) -> dict[str, Any]:
        episodes = list(self.envs.call("saved_episode")) if self.journaled else None
        obs = nest.apply(nest.to_numpy, self.obs)
        return {"obs": obs, "episodes": episodes, "seeds": self.seeds, "actions": self.log.actions()}

    def restore(self, state: dict[str, Any]) -> bool:
        """Replay the open episodes or, failing that, the whole run. False if neither leads to the saved `obs`."""
        episodes, actions = state["episodes"], state["actions"]
        if self.journaled and episodes and all(episode["actions"] is not None for episode in episodes):
            self.envs.set_attr("episode_to_replay", episodes)
            self.reset(state["seeds"])
            if self._shows(state["obs"]):
                self.log.data = None if actions is None else bytearray(actions.tobytes())
                return True
            self.close()
            self._open(self.num_envs)
        if actions is None:
            return False
        self.reset(state["seeds"])
        for action in actions:
            self.step(action)
        return self._shows(state["obs"])

    def _shows(self, obs: Nest) -> bool:
        pairs = zip(nest.leaves(self.obs), nest.leaves(obs), strict=True)
        return all(nest.to_numpy(now).tobytes() == saved.tobytes() for now, saved in pairs)


def _copy_array(leaf: Any) -> Any:
    return nest.copy(leaf) if isinstance(leaf, (np.ndarray, Tensor)) else leaf


def _final_obs(obs: Nest, info: dict[str, Any], ended: np.ndarray) -> Nest:
    if "final_obs" not in info:
        raise SettingError("env declares the autoreset mode SAME_STEP, but its info has no 'final_obs'")
    final = info["final_obs"]
    if not isinstance(final, np.ndarray) or final.dtype != object:
        return nest.where(ended, final, obs)
    merged = nest.copy(obs)
    for row in np.flatnonzero(ended).tolist():

        def put(leaf: Any, value: Any, row: int = row) -> None:
            leaf[row] = torch.as_tensor(value) if isinstance(leaf, Tensor) else value

        nest.apply(put, merged, final[row])
    return merged


def _final_info(info: dict[str, Any], ended: np.ndarray) -> dict[str, Any]:
    """For the environments that ended, what their last step said, not what the reset said."""
    merged = dict(info)
    for key, final in info.get("final_info", {}).items():
        if isinstance(final, (np.ndarray, Tensor)):
            merged[key] = nest.where(ended, final, info[key]) if key in info else final
    return merged
