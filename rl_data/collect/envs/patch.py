"""Temporary changes to a vector environment while a `VectorEnvAdapter` steps it."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any
from unittest.mock import patch
from weakref import WeakValueDictionary

import numpy as np
from gymnasium.vector import SyncVectorEnv, VectorObservationWrapper

from rl_data import nest
from rl_data.collect.envs.calls import EnvCall
from rl_data.collect.envs.info import InfoMerger
from rl_data.collect.envs.lane import SAME_OBJECT, Lane
from rl_data.collect.envs.pool import WorkerPool
from rl_data.collect.envs.simulator_adapter import SimulatorAdapter, attribute
from rl_data.collect.envs.simulators import STOCK, Vector, layers
from rl_data.collect.spaces import leaf_spaces
from rl_data.conversion import DataError, as_numbers
from rl_data.nest import Nest
from rl_data.protocols import State
from rl_data.settings import SettingError

# The patch of each environment in use, by the environment's id. The patch keeps it alive, so the id is not reused.
_HOLDERS: WeakValueDictionary[int, "VectorEnvPatch"] = WeakValueDictionary()


def is_held(envs: Vector) -> bool:
    """Whether an open `VectorEnvAdapter` steps `envs`, or one of its environments."""
    return any(id(member) in _HOLDERS for member in _members(envs))


class VectorEnvPatch(ExitStack):
    """Marks `envs` as in use, and validates each environment's results before Gymnasium casts and stacks them.

    An environment that is already in use is refused. On exit, every change to `envs` is undone.

    Attributes:
        replays_episodes: whether every environment is a `Lane`, which can replay its open episode.
    """

    def __init__(self, envs: Vector, merger: InfoMerger) -> None:
        super().__init__()
        self._envs = envs
        inner = envs.unwrapped
        self._stock = inner if isinstance(inner, STOCK) else None
        self._unwrapped_reward: object = None
        _refuse_sharing(envs)
        self.replays_episodes = isinstance(envs, WorkerPool) or (
            isinstance(envs, SyncVectorEnv) and all(isinstance(env, Lane) for env in envs.envs)
        )
        if self._stock is not None:
            # Gymnasium has no public way to change how the environments' infos are joined.
            self.enter_context(patch.object(inner, "_add_info", merger.add))
        if type(envs) in STOCK:
            self.enter_context(patch.object(envs, "copy", False))  # The adapter makes its own copy, faster.
        if isinstance(inner, SyncVectorEnv):
            self._check_lanes(inner)
        elif isinstance(inner, WorkerPool):
            inner.send_only(merger.keys)
        if inner is not envs:
            self._unwrapped_step = inner.step
            self.enter_context(patch.object(inner, "step", self._watched_step))
        self._untransformed: Nest = None
        for layer in reversed(list(layers(envs))):
            if isinstance(layer, VectorObservationWrapper):
                with suppress(SettingError):  # It converts observations that cannot be compared.
                    leaf_spaces(layer.env.single_observation_space)
                    self.enter_context(patch.object(layer, "observations", partial(self._watched, layer.observations)))
                    break
        for member in _members(envs):
            _HOLDERS[id(member)] = self
            self.callback(_HOLDERS.pop, id(member), None)

    def pays(self, reward: np.ndarray) -> np.ndarray:
        """The rows whose latest `reward`, `[num_envs]`, is not 0, leaving out what vector wrappers added to it."""
        paid = np.asarray(reward.reshape(len(reward), -1).any(1))
        if self._unwrapped_reward is not None and paid.any():
            paid &= as_numbers("the reward", self._unwrapped_reward).reshape(len(reward), -1).any(1)
        return paid

    def untransformed(self, obs: Nest) -> Nest:
        """The latest `obs` as it was before the vector's observation wrappers, which may add noise."""
        return obs if self._untransformed is None else nest.copy(self._untransformed)

    def saved_episodes(self) -> list[State] | None:
        """Each environment's `Lane.saved_episode`, or None without `replays_episodes`."""
        return list(self._stock.call("saved_episode")) if self._stock and self.replays_episodes else None

    def replay_at_reset(self, episodes: list[State]) -> None:
        """Make the next reset replay `episodes`."""
        assert self._stock is not None
        self._stock.set_attr("episode_to_replay", episodes)

    def call(self, call: EnvCall) -> list[Any]:
        """Make `call`, and return the result of each environment. A simulator or a vector class gives one result."""
        if self._stock is not None and self.replays_episodes:
            return list(self._stock.call("make_call", call))
        if self._stock is not None and all(self._stock.call("has_wrapper_attr", call.name)):
            if isinstance(self._stock, SyncVectorEnv):  # Its own `call` would give all of them the same arguments.
                return [call.make_on(env) for env in self._stock.envs]
            return list(call.make(partial(self._stock.call, call.name)))
        # ManiSkill's vector class and VMAS hold the user's own class, as `unwrapped` and as `scenario`.
        simulator = getattr(self._envs.unwrapped, "simulator", None)
        owners = simulator, attribute(simulator, "unwrapped"), attribute(simulator, "scenario"), self._envs
        return [call.make(next(filter(callable, (attribute(owner, call.name) for owner in owners)), None))]

    def _check_lanes(self, envs: "SyncVectorEnv[Any, Any]") -> None:
        # Patched in place and not wrapped, because the user may still read `envs.envs[0].attribute`.
        for lane, env in enumerate(envs.envs):
            if isinstance(env, Lane):
                continue
            with suppress(SettingError):  # Its space is unsupported until a vector wrapper converts it.
                checks = Lane(env, lane, replays=False, stacks_vectors="reward_space" in vars(envs))
                self.enter_context(patch.object(env, "step", checks.step))
                self.enter_context(patch.object(env, "reset", checks.reset))

    def _watched(self, transform: Callable[[Nest], Nest], obs: Nest) -> Nest:
        self._untransformed = obs
        return transform(obs)

    def _watched_step(self, actions: object) -> object:
        result = self._unwrapped_step(actions)
        self._unwrapped_reward = nest.copy(result[1])  # A wrapper may add to it in place.
        return result


def _refuse_sharing(envs: Vector) -> None:
    ids = {id(member) for member in _members(envs)}
    if len(ids) < len(_members(envs)):
        raise DataError(SAME_OBJECT.format(envs.num_envs))
    if is_held(envs):
        raise DataError(
            "env gave the same object twice, as for training and for evaluation, which would reset each other's "
            "episodes. Make the function build a new environment at each call, or give an eval_env"
        )


def _members(envs: Vector) -> list[object]:
    """The objects that hold the state of `envs`. No two adapters may share one."""
    inner = envs.unwrapped
    if isinstance(inner, SimulatorAdapter):
        return list(layers(inner.simulator))[-1:]
    return [getattr(env, "unwrapped", env) for env in inner.envs] if isinstance(inner, SyncVectorEnv) else [inner]
