"""Restores environments without pickling them: by replaying their actions."""

import copy
from typing import Any

import gymnasium as gym
import numpy as np

# Bounds a log's memory, and the time that a resume spends replaying it.
MAX_ACTIONS = 2_000_000
MAX_BYTES = 64 << 20


class ActionLog:
    """Compact, and empty for good once it outgrows its limit."""

    def __init__(self, shape: tuple[int, ...], dtype: Any, envs: int = 1) -> None:
        self.shape, self.dtype = shape, np.dtype(dtype)
        self.limit = min(MAX_BYTES, MAX_ACTIONS * int(np.prod(shape)) * self.dtype.itemsize // envs)
        self.data: bytearray | None = bytearray()

    def append(self, action: Any) -> None:
        if self.data is not None:
            self.data += np.asarray(action, self.dtype).tobytes()
            if len(self.data) > self.limit:
                self.data = None

    def actions(self) -> np.ndarray | None:
        return None if self.data is None else np.frombuffer(bytearray(self.data), self.dtype).reshape(-1, *self.shape)


class Journaled(gym.Wrapper):
    """Keeps the generator's state from the episode's start, and the actions since."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.log = ActionLog(env.action_space.shape or (), env.action_space.dtype)
        self.first_seed: int | None = None
        self.generator: Any = None
        self.episode_to_replay: dict[str, Any] | None = None

    def step(self, action: Any) -> Any:
        self.log.append(action)
        result = self.env.step(action)
        # Gymnasium does not copy a last observation, and the reset may reuse its array.
        return (copy.deepcopy(result[0]), *result[1:]) if result[2] or result[3] else result

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if self.episode_to_replay is not None:
            return self._replay()
        self.log.data = bytearray()
        if seed is None:
            self.generator = self.np_random.bit_generator.state
        else:
            self.first_seed, self.generator = seed, None
        return self.env.reset(seed=seed, options=options or None)

    def saved_episode(self) -> dict[str, Any]:
        return {"seed": self.first_seed, "generator": self.generator, "actions": self.log.actions()}

    def _replay(self) -> Any:
        episode: Any = self.episode_to_replay
        self.episode_to_replay = None
        obs, info = self.reset(seed=episode["seed"])
        if episode["generator"] is not None:
            self.np_random.bit_generator.state = episode["generator"]
            obs, info = self.reset()
        for action in episode["actions"]:
            obs, _, terminated, truncated, info = self.step(action)
            if terminated or truncated:
                break
        return obs, info
