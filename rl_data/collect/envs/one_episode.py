"""`OneEpisode`, the wrapper that keeps an environment idle until the rest of its round has finished."""

import copy
from typing import Any

import gymnasium as gym

from rl_data.collect.envs import results


class OneEpisode(gym.Wrapper[Any, Any, Any, Any]):
    """Plays one episode for each seed. A reset without a seed makes it idle, and `env` is not called until the next.

    An idle step gives the episode's first observation, which the agent can certainly act on, and repeats the last
    reward and info, so that their shapes stay the same. `GroupAdapter` marks such steps as inactive.
    """

    _is_idle = False

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        """As `gymnasium.Env.reset`."""
        self._is_idle = seed is None
        if self._is_idle:
            return self._first_obs, {}
        obs, info = results.unpack_reset(self.env.reset(seed=seed, options=options))
        self._first_obs: object = copy.deepcopy(obs)
        self._last_step: Any = None
        return obs, info

    def step(self, action: object) -> Any:
        """As `gymnasium.Env.step`."""
        if self._is_idle:
            _, reward, _, _, info = self._last_step
            return self._first_obs, reward, False, False, info
        self._last_step = self.env.step(action)
        return self._last_step
