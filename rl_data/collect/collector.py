"""Turns an agent and its environments into steps for a buffer."""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box

from rl_data import nest
from rl_data.boundary import ends
from rl_data.collect import acting
from rl_data.collect.envs import Stepper
from rl_data.jit import kernel
from rl_data.nest import Nest
from rl_data.settings import SettingError

RECENT_EPISODES = 20


class Record(NamedTuple):
    """One vector step. The first eight fields are the arguments of `Buffer.add_to`."""

    targets: np.ndarray | None
    obs: Nest
    action: np.ndarray
    reward: np.ndarray
    next_obs: Nest
    terminated: np.ndarray
    truncated: np.ndarray
    extras: dict[str, Any]
    game_over: np.ndarray  # The episode that is logged has ended; a lost life sets only `terminated`.


class Collector:
    def __init__(self, stepper: Stepper, info_keys: Sequence[str], life_key: str | None, on_policy: bool) -> None:
        self.stepper, self.info_keys, self.life_key, self.on_policy = stepper, info_keys, life_key, on_policy
        self.state: Nest = None
        self.lives = np.zeros(stepper.num_envs)

    def start(self, agent: Any, seeds: list[int]) -> None:
        self.stepper.reset(seeds)
        self.state = acting.initial_state(agent, self.stepper.num_envs)

    def step(self, agent: Any) -> Record:
        obs, state = self.stepper.obs, self.state
        extras, next_state = acting.act(agent, self.stepper, state, explore=True)
        action = extras.pop("action")
        outcome = self.stepper.step(action)
        if action.dtype.kind == "f" and not isinstance(self.stepper.space, Box):
            action = action.astype(self.stepper.space.dtype)
        terminated, game_over = outcome.terminated, ends(outcome.terminated, outcome.truncated)
        if self.life_key:
            lives = outcome.info[self.life_key]
            terminated, self.lives = terminated | (lives < self.lives), np.where(game_over, 0, lives)
        for key in self.info_keys:
            if key in extras:
                raise SettingError(f"both act() and info_keys give {key!r}")
            extras[key] = outcome.info[key]
        if state is not None:
            extras |= {"state": state, "next_state": next_state} if self.on_policy else {"state": state}
            self.state = acting.restart(agent, next_state, ends(terminated, outcome.truncated), outcome.active)
        targets = None if outcome.active is None else np.where(outcome.active, np.arange(len(action)), -1)
        step = obs, action, outcome.reward, outcome.next_obs, terminated, outcome.truncated
        return Record(targets, *step, extras, game_over)

    def state_dict(self) -> dict[str, Any]:
        return {"envs": self.stepper.state_dict(), "state": self.state, "lives": self.lives}

    def restore(self, agent: Any, saved: dict[str, Any]) -> bool:
        if not self.stepper.restore(saved["envs"]):
            return False
        template = acting.initial_state(agent, self.stepper.num_envs)
        self.state = nest.apply(lambda like, leaf: leaf.to(like, copy=True), template, saved["state"])
        self.lives = saved["lives"].copy()
        return True


class EpisodeStatistics:
    """Raw returns and lengths of the most recent episodes."""

    def __init__(self, num_envs: int, gamma: float) -> None:
        self.gamma = gamma
        self.open = np.zeros((3, num_envs))  # return, length, discounted return
        self.recent: deque[list[float]] = deque(maxlen=RECENT_EPISODES)

    def update(self, record: Record) -> None:
        reward = record.reward.astype(np.float64, copy=False)
        if _accumulate(self.open, reward, record.targets, self.gamma, record.game_over):
            self.recent.extend(self.open[:, record.game_over].T.tolist())
            self.open[:, record.game_over] = 0


@kernel
def _accumulate(
    totals: np.ndarray, reward: np.ndarray, targets: np.ndarray | None, gamma: float, game_over: np.ndarray
) -> bool:
    for env in range(len(reward)):
        if targets is None or targets[env] >= 0:
            totals[0, env] += reward[env]
            totals[2, env] += gamma ** totals[1, env] * reward[env]
            totals[1, env] += 1
    return bool(game_over.any())
