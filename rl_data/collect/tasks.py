"""Small environments and wrappers that the experiments use."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rl_data.settings import SettingError

Goals = dict[str, np.ndarray]


class KeepIndices(gym.ObservationWrapper[np.ndarray, Any, np.ndarray]):
    """Keeps some entries of a vector observation. For example, `[0, 2]` hides CartPole's velocities."""

    def __init__(self, env: gym.Env[Any, Any], indices: list[int]) -> None:
        super().__init__(env)
        space = env.observation_space
        if not isinstance(space, spaces.Box):
            raise SettingError(f"KeepIndices needs Box observations; got {space}")
        self.indices = np.array(indices)
        self.observation_space = spaces.Box(
            space.low[self.indices], space.high[self.indices], dtype=space.low.dtype.type
        )

    def observation(self, observation: np.ndarray) -> np.ndarray:
        """The kept entries."""
        return observation.take(self.indices, axis=0)


class BitFlip(gym.Env[Any, Any]):
    """Flip one bit a step until all match the goal (Andrychowicz et al. 2017). Pays -1, and 0 on the match."""

    def __init__(self, bits: int = 15) -> None:
        self.bits = bits
        self.observation_space = spaces.Dict(
            {key: spaces.MultiBinary(bits) for key in ("achieved_goal", "desired_goal")}
        )
        self.action_space = spaces.Discrete(bits)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Goals, dict[str, Any]]:
        """Draw new bits and a new goal, each `[bits]`."""
        super().reset(seed=seed)
        self.state, self.goal = self.np_random.integers(0, 2, (2, self.bits), dtype=np.int8)
        self.steps = 0
        return self._obs(), {}

    def step(self, action: int) -> tuple[Goals, float, bool, bool, dict[str, Any]]:
        """Flip the bit `action`. An episode is truncated after `bits` steps."""
        self.state[action] ^= 1
        self.steps += 1
        matched = bool(self.compute_terminated(self.state, self.goal, {}))
        return self._obs(), matched - 1.0, matched, self.steps >= self.bits, {"is_success": matched}

    def compute_terminated(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: object) -> np.ndarray:
        """Whether goals `[..., bits]` match, `[...]`."""
        return np.asarray((achieved_goal == desired_goal).all(-1))

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: object) -> np.ndarray:
        """0 where goals `[..., bits]` match and -1 elsewhere, `[...]`."""
        return np.where(self.compute_terminated(achieved_goal, desired_goal, info), 0.0, -1.0)

    def _obs(self) -> Goals:
        return {"achieved_goal": self.state.copy(), "desired_goal": self.goal.copy()}
