"""`Lane` wraps each single environment of a vector: it checks the results, and logs the actions for a resume."""

import math
import tempfile
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from decimal import Decimal
from functools import partial
from numbers import Real
from typing import IO, Any

import gymnasium as gym
import numpy as np

from rl_data import nest_core as nest
from rl_data.collect import spaces
from rl_data.collect.envs import results
from rl_data.collect.envs.calls import EnvCall
from rl_data.collect.envs.fingerprints import fingerprints
from rl_data.collect.envs.info import CARRIED, InfoMerger, State
from rl_data.conversion import BOOL, FLOAT, DataError, as_numbers, convert
from rl_data.nest_core import Nest

Env = gym.Env[Any, Any]
Info = dict[str, Any]
Step = tuple[Nest, float, bool, bool, Info]

# Limits of an action log. They bound its memory, and the time that a resume spends replaying it.
MAX_ACTIONS = 2_000_000
MAX_BYTES = 64 << 20
BYTES_IN_MEMORY = 1 << 16  # An `ActionLog` moves older actions to a file.
SAME_OBJECT = (
    "env gave the same object for several of the {} environments, which would step each other's episodes. Make the "
    "function build a new environment at each call"
)
_NUMBERS = frozenset((float, int, np.float64, np.float32, np.int64))
_FLAGS = frozenset((bool, np.bool_))


class Lane(gym.Wrapper[Any, Any, Any, Any]):
    """Checks the results of `env` before a vector environment casts and stacks them, which could hide a fault.

    Args:
        lane: the environment's number in its vector.
        replays: log what replays the open episode: the state of `np_random` at its start, and its actions.
        stacks_vectors: the vector environment can stack vector rewards, as MO-Gymnasium's can.
    """

    def __init__(self, env: Env, lane: int, replays: bool = True, stacks_vectors: bool = False) -> None:
        # `gym.Wrapper` insists on an `Env`, but a user's `SyncVectorEnv` may hold any object with the same methods.
        super().__init__(env if isinstance(env, gym.Env) else gym.Env())
        self.env = env
        self.lane = lane
        self.episode_to_replay: State | None = None
        self._replays = replays
        self._stacks_vectors = stacks_vectors
        self._env_step = env.step  # Bound here, because `VectorEnvPatch` may replace `env.step` with `self.step`.
        self._step: Callable[[Any], Any] = self._first_step
        self._reset = env.reset
        self._leaf_spaces = spaces.leaf_spaces(env.observation_space)
        self._shape = env.observation_space.shape
        self._dtype = env.observation_space.dtype
        self._integer_types = (int, np.int64) if self._shape == () and self._dtype == np.int64 else ()
        self._action_dtype = np.dtype(env.action_space.dtype)
        self._limit = _log_limit(env.action_space.shape or (), self._action_dtype)
        self._actions: bytearray | None = None  # None if nothing is logged, or the log has passed its limit.
        self._first_seed: int | None = None
        self._generator: State | None = None
        self._episode_return = 0.0

    def step(self, action: object) -> Step:
        """As `gymnasium.Env.step`."""
        return Lane.step_all([self], [action])[0]

    @staticmethod
    def step_all(
        lanes: "Iterable[Lane]", actions: Any, on_info: Callable[[Info, int], object] | None = None
    ) -> list[Step]:
        """Step each lane with its action. The checks are inlined, so that the usual case makes no function call.

        Args:
            on_info: called at once with each non-empty `info` and its index, since environments may reuse the dict.
        """
        steps = []
        for number, lane in enumerate(lanes):
            action = actions[number]
            log = lane._actions
            if log is not None:
                dtype: Any = lane._action_dtype
                # A discrete action comes as a NumPy scalar, whose bytes `extend` reads directly.
                log.extend(action if type(action) is dtype.type else np.asarray(action, dtype).tobytes())
                if len(log) > lane._limit:
                    lane._actions = None
            result: Any = lane._step(action)
            if type(result) is not tuple or len(result) != 5:
                result = results.unpack_step(result)
            obs, reward, terminated, truncated, info = result
            fits = type(obs) is np.ndarray and obs.dtype is lane._dtype and obs.shape == lane._shape
            if not fits and type(obs) not in lane._integer_types:
                obs = results.convert_observation(lane._leaf_spaces, obs, (), lane.lane)
            if type(reward) not in _NUMBERS:
                reward, info = lane._reward(reward, info)
            if type(terminated) not in _FLAGS or type(truncated) not in _FLAGS:
                terminated = lane._flag("terminated", terminated)
                truncated = lane._flag("truncated", truncated)
            if type(info) is not dict:
                info = lane._info(info)
            if terminated or truncated:
                obs = obs.copy() if fits else nest.copy(obs)  # The reset may reuse its array.
            if lane._replays:
                lane._episode_return += reward
            if info and on_info:
                on_info(info, number)
            steps.append((obs, reward, terminated, truncated, info))
        return steps

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Nest, Info]:
        """As `gymnasium.Env.reset`. If `episode_to_replay` is set, replay that episode to its latest step."""
        if self.episode_to_replay is not None:
            return self._replay(self.episode_to_replay)
        self._episode_return = 0.0
        if self._replays:
            self._actions = bytearray()
            self._generator = _generator_state(self.np_random) if seed is None else None
            self._first_seed = self._first_seed if seed is None else seed
        try:
            result: Any = self._reset(seed=seed, options=options or None)
        except TypeError:
            results.check_reset_signature(self.env)
            raise
        if type(result) is not tuple or len(result) != 2 or type(result[1]) is not dict:
            result = results.unpack_reset(result)[0], self._info(result[1])
        obs, info = result
        if type(obs) is not np.ndarray or obs.dtype is not self._dtype or obs.shape != self._shape:
            obs = results.convert_observation(self._leaf_spaces, obs, (), self.lane)
        return obs, info

    def make_call(self, call: EnvCall) -> Any:
        """Make `call` on this environment."""
        return call.make_on(self.env)

    def run_on_env(self, function: Callable[[Env], Any]) -> Any:
        """`function(env)`, for a pool to run in the environment's process."""
        return function(self.env)

    def saved_episode(self) -> State:
        """The seed, generator state and actions of the open episode, and checksums (`marks`) to verify a replay."""
        actions = None
        if self._actions is not None:
            shape = self.action_space.shape or ()
            actions = np.frombuffer(self._actions.copy(), self._action_dtype).reshape(-1, *shape)
        marks = {"the episode's rewards": float(self._episode_return), **fingerprints(self.env)}
        return {"seed": self._first_seed, "generator": self._generator, "actions": actions, "marks": marks}

    def _first_step(self, action: object) -> Any:
        self._step = self._env_step
        return results.first_step(self.env, self._step, action)

    def _replay(self, episode: State) -> tuple[Nest, Info]:
        """Repeat an episode's reset and actions, and its `calls`, whose steps count from the episode's start."""
        self.episode_to_replay = None
        calls = deque(episode.get("calls", ()))

        def make_calls(until: float) -> None:
            while calls and calls[0].step <= until:
                self.make_call(calls.popleft())

        if episode["generator"] is None:
            make_calls(until=-1)
        obs, info = self.reset(seed=episode["seed"])
        if episode["generator"] is not None:
            make_calls(until=-1)
            _set_generator_state(self.np_random, episode["generator"])
            obs, info = self.reset()
        for step, action in enumerate(episode["actions"]):
            make_calls(until=step)
            obs, _, terminated, truncated, info = self.step(action.copy())
            if terminated or truncated:
                break
        obs = nest.copy(obs)  # A call may change the environment's own array.
        make_calls(until=math.inf)
        return obs, info

    def _reward(self, reward: object, info: object) -> tuple[float | np.ndarray, object]:
        if isinstance(reward, (Real, Decimal)):
            return float(reward), info
        array = as_numbers("the reward", reward, self.lane)
        if array.ndim != 1 or len(array) < 2:
            return float(convert("the reward", array, (), FLOAT, self.lane)), info
        vector = array.astype(FLOAT)
        return (vector, info) if self._stacks_vectors else (float(vector.sum()), {**self._info(info), CARRIED: vector})

    def _flag(self, name: str, flag: object) -> bool:
        # None counts as False: `limit and steps >= limit` gives None when there is no limit.
        return flag is not None and bool(convert(name, flag, (), BOOL, self.lane))

    def _info(self, info: object) -> Info:
        if type(info) is dict:
            return info
        if info is None:
            return {}
        if not isinstance(info, Mapping):
            raise DataError(f"the info of environment {self.lane} is a {type(info).__name__}; expected a dict")
        return dict(info)


class SerialLanes:
    """A faster `SyncVectorEnv.step`, for `lanes` whose observations are single arrays of `dtype`."""

    def __init__(self, lanes: list[Lane], dtype: np.dtype, merger: InfoMerger) -> None:
        self._lanes = lanes
        self._shape = (len(lanes), *(lanes[0].observation_space.shape or ()))
        self._dtype = dtype
        self._merger = merger

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, Info]:
        """As `VectorEnv.step`, but nothing resets. The arrays are new, each `[num_envs, ...]`."""
        info: Info = {}
        steps = Lane.step_all(self._lanes, actions, partial(self._merger.add, info))
        obs, rewards, terminated, truncated, _ = zip(*steps, strict=True)
        try:
            stacked = np.ndarray(self._shape, self._dtype, bytearray().join(obs))  # A third of `np.array`'s time.
        except TypeError:  # One is not contiguous, or is a Python number.
            stacked = np.array(obs, self._dtype)
        return stacked, np.array(rewards, np.float64), np.array(terminated, bool), np.array(truncated, bool), info

    def restarted(self, obs: np.ndarray, ended: np.ndarray) -> np.ndarray:
        """Reset the lanes that `ended`, bool `[num_envs]`. Returns a copy of `obs` with their first observations."""
        obs = obs.copy()
        for number in ended.nonzero()[0].tolist():
            obs[number], info = self._lanes[number].reset()
            self._merger.names.update(info)
        return obs


class ActionLog:
    """All actions of a run, each of one `shape` and `dtype`. A log that passes its limit is discarded.

    Older actions move to a temporary file, so that memory use does not grow.
    """

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.shape = shape
        self.dtype = dtype
        self.limit = _log_limit(shape, dtype)
        self._file: IO[bytes] | None = None
        self.load(np.zeros(0))

    def append(self, action: np.ndarray) -> None:
        """Add one action, which has the log's dtype."""
        if self.data is not None:
            self.data += action.tobytes()
            if len(self.data) > self._spill_above:
                self._spill(self.data)

    def actions(self) -> np.ndarray | None:
        """`[steps, *shape]`, or None if the log was discarded. The file is memory-mapped, not copied."""
        if self._file and self.data:
            self._spill(self.data)
        if self.data is None:
            return None
        if self._file is None:
            return np.frombuffer(self.data.copy(), self.dtype).reshape(-1, *self.shape)
        mapped = np.memmap(self._file, self.dtype, "c", shape=self._written // self.dtype.itemsize)
        return np.asarray(mapped).reshape(-1, *self.shape)

    def load(self, actions: np.ndarray | None) -> None:
        """Replace the log with `actions`. Arrays that `actions()` returned earlier stay valid."""
        if self._file:
            self._file.close()
        self._file = None
        self._written = 0
        self._spill_above = min(self.limit, BYTES_IN_MEMORY)
        self.data: bytearray | None = None if actions is None else bytearray(actions.tobytes())

    def _spill(self, data: bytearray) -> None:
        with suppress(OSError):  # On a full disk the log is discarded, and the run goes on.
            if self._file is None:
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            if self._written + len(data) <= self.limit and self._file.write(data) == len(data):
                self._written += len(data)
                self._spill_above = min(self.limit - self._written, BYTES_IN_MEMORY)
                data.clear()
                return
        self.load(None)


def _log_limit(shape: tuple[int, ...], dtype: np.dtype) -> int:
    return min(MAX_BYTES, MAX_ACTIONS * math.prod(shape) * dtype.itemsize)


def _generator_state(generator: object) -> State:
    """The state of an environment's `np_random`. Empty unless that is a NumPy `Generator` or `RandomState`."""
    if isinstance(generator, np.random.Generator):
        return dict(generator.bit_generator.state)
    if isinstance(generator, np.random.RandomState):
        return dict(generator.get_state(legacy=False))
    return {}


def _set_generator_state(generator: object, state: Any) -> None:
    """The inverse of `_generator_state`. A generator of another kind is skipped; the replay's check reports it."""
    if _generator_state(generator).get("bit_generator") != state.get("bit_generator"):
        return
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
