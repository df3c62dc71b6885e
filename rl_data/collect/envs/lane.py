"""One environment of a vector, checked before Gymnasium casts its results into arrays."""

import copy
from collections.abc import Collection, Mapping
from decimal import Decimal
from numbers import Real
from typing import Any

import gymnasium as gym
import numpy as np

from rl_data import nest
from rl_data.collect import spaces
from rl_data.collect.envs import intake, journal
from rl_data.collect.envs.vector_rewards import CARRIED, is_vector
from rl_data.nest import Nest
from rl_data.protocols import State

Env = gym.Env[Any, Any]
Info = dict[str, Any]
Step = tuple[Nest, float, bool, bool, Info]

_NUMBERS = frozenset((float, int, np.float64, np.float32, np.int64))
_FLAGS = frozenset((bool, np.bool_))


class Checks:
    """The `step` and `reset` of `env`, with results that Gymnasium can stack without loss.

    Args:
        stacks_vectors: the vector environment takes a reward that is a vector as it is, as MO-Gymnasium's do.
    """

    def __init__(self, env: Env, lane: int, stacks_vectors: bool = False) -> None:
        self.lane = lane
        self._stacks_vectors = stacks_vectors
        self._step = env.step
        self._reset = env.reset
        self._parts = spaces.leaf_spaces(env.observation_space)
        self._shape = env.observation_space.shape
        self._dtype = env.observation_space.dtype
        self._whole_numbers = (int, np.int64) if self._shape == () and self._dtype == np.int64 else ()

    def step(self, action: object) -> Step:
        """As `gymnasium.Env.step`."""
        try:
            result: Any = self._step(action)
        except ValueError as error:
            intake.explain_old_api(error)
            raise
        # Each test lets the usual case through without a call: this runs for every environment at every step.
        if type(result) is not tuple or len(result) != 5:
            result = intake.unpack_step(result)
        obs, reward, terminated, truncated, info = result
        fits = type(obs) is np.ndarray and obs.dtype is self._dtype and obs.shape == self._shape
        if not fits and type(obs) not in self._whole_numbers:
            obs = intake.fit_observation(self._parts, obs, (), self.lane)
        if type(reward) not in _NUMBERS:
            reward, info = self._reward(reward, info)
        if type(terminated) not in _FLAGS or type(truncated) not in _FLAGS:
            terminated = self._flag("terminated", terminated)
            truncated = self._flag("truncated", truncated)
        if type(info) is not dict:
            info = self._info(info)
        if terminated or truncated:
            obs = nest.copy(obs)  # Gymnasium does not copy a last observation, and the reset may reuse its array.
        return obs, reward, terminated, truncated, info

    def reset(self, **arguments: Any) -> tuple[Nest, Info]:
        """As `gymnasium.Env.reset`."""
        try:
            result = self._reset(**arguments)
        except TypeError as error:
            intake.explain_old_api(error)
            raise
        obs, info = intake.unpack_reset(result)
        return intake.fit_observation(self._parts, obs, (), self.lane), self._info(info)

    def _reward(self, reward: object, info: object) -> tuple[float | np.ndarray, object]:
        if isinstance(reward, (Real, Decimal)):
            return float(reward), info
        array = intake.as_numbers("the reward", reward, self.lane)
        if not is_vector(array, 1):
            return float(intake.fit("the reward", array, (), intake.FLOAT, self.lane)), info
        vector = array.astype(intake.FLOAT)
        return (vector, info) if self._stacks_vectors else (float(vector.sum()), {**self._info(info), CARRIED: vector})

    def _flag(self, name: str, flag: object) -> bool:
        # None is what `limit and steps >= limit` gives without a limit.
        return flag is not None and bool(intake.fit(name, flag, (), intake.BOOL, self.lane))

    def _info(self, info: object) -> Info:
        if type(info) is dict:
            return info
        if info is None:
            return {}
        if not isinstance(info, Mapping):
            raise intake.EnvError(f"the info of environment {self.lane} is a {type(info).__name__}; expected a dict")
        return dict(info)


class Lane(gym.Wrapper[Any, Any, Any, Any]):
    """An environment that we vectorise: checked, and able to save and replay its open episode.

    It keeps the generator's state from the episode's start, and the actions since.
    """

    def __init__(self, env: Env, lane: int) -> None:
        super().__init__(env)
        self.episode_to_replay: State | None = None
        self._checks = Checks(env, lane)
        self._log = journal.ActionLog(env.action_space.shape or (), np.dtype(env.action_space.dtype))
        self._first_seed: int | None = None
        self._generator: State | None = None
        self._paid = 0.0
        self._info_keys: Collection[str] | None = None

    def send_only(self, info_keys: Collection[str]) -> None:
        """Blank all other `info` entries, which a worker might be unable to pickle. Their names stay."""
        self._info_keys = info_keys

    def step(self, action: object) -> Step:
        """As `gymnasium.Env.step`."""
        self._log.append(action)
        result = self._checks.step(action)
        self._paid += result[1]
        return result if self._info_keys is None else (*result[:4], self._to_send(result[4]))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Nest, Info]:
        """As `gymnasium.Env.reset`. If `episode_to_replay` is set, it goes to that episode's newest step instead."""
        if self.episode_to_replay is not None:
            return self._replay(self.episode_to_replay)
        self._log.clear()
        self._paid = 0.0
        if seed is None:
            self._generator = journal.generator_state(self.np_random)
        else:
            self._first_seed = seed
            self._generator = None
        obs, info = self._checks.reset(seed=seed, options=options or None)
        return obs, self._to_send(info)

    def saved_episode(self) -> State:
        """What replays the open episode, and the `marks` that a faithful replay leaves again."""
        marks = {"the episode's rewards": float(self._paid), **journal.fingerprints(self.env)}
        return {"seed": self._first_seed, "generator": self._generator, "actions": self._log.actions(), "marks": marks}

    def _replay(self, episode: State) -> tuple[Nest, Info]:
        self.episode_to_replay = None
        obs, info = self.reset(seed=episode["seed"])
        if episode["generator"] is not None:
            journal.set_generator_state(self.np_random, episode["generator"])
            obs, info = self.reset()
        for action in episode["actions"]:
            obs, _, terminated, truncated, info = self.step(action)
            if terminated or truncated:
                break
        return obs, info

    def _to_send(self, info: Info) -> Info:
        if self._info_keys is None:
            return info
        # Copied, because a same-step reset comes before the sending.
        return {key: copy.deepcopy(value) if key in self._info_keys else None for key, value in info.items()}
