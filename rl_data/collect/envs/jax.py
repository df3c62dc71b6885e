"""gymnax and Brax as batched simulators. This module imports JAX, so it is loaded only when one of them is used."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv

from rl_data.collect import placement
from rl_data.collect.envs.simulator_adapter import SimulatorAdapter, Space, StatefulSimulator, Step
from rl_data.nest import Nest, Rows
from rl_data.protocols import State
from rl_data.settings import SettingError

_BRAX_EPISODE_LENGTH = 1_000  # Brax's own default.


class _JaxSimulator(SimulatorAdapter):
    """Runs the simulator that `build` returns on the GPU of `rank`. Its whole state is its `key` and `env_state`."""

    def __init__(self, build: Callable[[], Any], rank: int) -> None:
        devices = jax.local_devices()
        self.device = placement.device_for("auto", rank)
        self._jax_device = devices[placement.device_index(rank, len(devices))]
        with jax.default_device(self._jax_device):
            super().__init__(build(), "same_step")

    @property
    def saver(self) -> StatefulSimulator:
        """This adapter, which saves the simulator's arrays."""
        return self

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Nest, Any]:
        """Start a new episode in every environment."""
        with jax.default_device(self._jax_device):
            return super().reset(seed=seed)

    def step(self, actions: Rows) -> Step:
        """Take `actions`, `[num_envs, ...]`."""
        with jax.default_device(self._jax_device):
            return super().step(actions)

    def state_dict(self) -> State:
        """The random keys and the environments' state, as NumPy arrays."""
        leaves = jax.tree.leaves((self.simulator.key, self.simulator.env_state))
        return {"leaves": [np.array(jax.random.key_data(leaf) if _is_key(leaf) else leaf) for leaf in leaves]}

    def load_state_dict(self, state: State) -> None:
        """The inverse of `state_dict`. Call `reset` first, which gives the arrays their tree structure."""
        leaves, structure = jax.tree.flatten((self.simulator.key, self.simulator.env_state))
        pairs = zip(state["leaves"], leaves, strict=True)
        with jax.default_device(self._jax_device):
            loaded = [jax.random.wrap_key_data(saved) if _is_key(like) else jnp.asarray(saved) for saved, like in pairs]
        self.simulator.key, self.simulator.env_state = jax.tree.unflatten(structure, loaded)


class Gymnax(_JaxSimulator):
    """A gymnax environment with its `params`, or a ready `GymnaxToVectorGymWrapper`."""

    def __init__(self, env: Any, num_envs: int | None, rank: int, params: object = None) -> None:
        from gymnax.wrappers import GymnaxToVectorGymWrapper

        def build() -> object:
            return env if isinstance(env, VectorEnv) else GymnaxToVectorGymWrapper(env, num_envs or 1, params)

        super().__init__(build, rank)


class Brax(_JaxSimulator):
    """A Brax environment, with or without Brax's training wrappers."""

    def __init__(self, env: Any, num_envs: int | None, rank: int) -> None:
        super().__init__(lambda: _BraxBatch(env, num_envs), rank)


class _BraxBatch:
    """Batches a Brax environment, with Gymnasium's `reset` and `step` and a same-step autoreset.

    Brax's own autoreset discards the last observation, and returns to the same first state every time.
    """

    def __init__(self, env: Any, num_envs: int | None) -> None:
        from brax.envs.base import Wrapper
        from brax.envs.wrappers.training import (
            AutoResetWrapper,
            DomainRandomizationVmapWrapper,
            EpisodeWrapper,
            VmapWrapper,
        )

        replaced = AutoResetWrapper, EpisodeWrapper, VmapWrapper
        length, repeat = _BRAX_EPISODE_LENGTH, 1
        while isinstance(env, replaced):
            if isinstance(env, EpisodeWrapper):
                length, repeat = env.episode_length, env.action_repeat
            if isinstance(env, VmapWrapper):
                num_envs = env.batch_size or num_envs
            env = env.env
        inner = env
        while isinstance(inner, Wrapper):
            if isinstance(inner, (*replaced, DomainRandomizationVmapWrapper)):
                raise SettingError(
                    f"env has Brax's {type(inner).__name__} where it cannot be removed. Wrap one environment, "
                    "from brax.envs.get_environment, and leave batching and resets to rl_data"
                )
            inner = inner.env
        self.env = EpisodeWrapper(env, length, repeat)
        self.num_envs = num_envs or 1
        self.key = jax.random.PRNGKey(0)
        self.single_observation_space = _space_of(jax.eval_shape(self.env.reset, self.key).obs)
        self.single_action_space = spaces.Box(-1, 1, (env.action_size,))
        self._start = jax.jit(self._started)
        self._step = jax.jit(self._stepped)

    def reset(self, *, seed: int | None = None) -> tuple[Nest, dict[str, Any]]:
        """Start a new episode in every environment."""
        self.key, self.env_state = self._start(self.key if seed is None else jax.random.PRNGKey(seed))
        return self.env_state.obs, {}

    def step(self, action: Any) -> Step:
        """Take `action`, `[num_envs, action_size]`. Brax's `metrics` are entries of `info`, and of `info["log"]`."""
        self.key, self.env_state, step = self._step(self.key, self.env_state, action)
        return step  # type: ignore[no-any-return]

    def _started(self, key: Any) -> tuple[Any, Any]:
        keys = jax.random.split(key, self.num_envs + 1)
        return keys[0], jax.vmap(self.env.reset)(keys[1:])

    def _stepped(self, key: Any, state: Any, action: Any) -> tuple[Any, Any, Step]:
        last = jax.vmap(self.env.step)(state, action)
        ended = last.done > 0
        truncated = last.info["truncation"] > 0
        key, fresh = self._started(key)
        state = jax.tree.map(lambda new, old: jax.vmap(jnp.where)(ended, new, old), fresh, last)
        info = {**last.metrics, "log": dict(last.metrics), "final_obs": last.obs}
        return key, state, (state.obs, last.reward, ended & ~truncated, truncated, info)


def _space_of(obs: Any) -> Space:
    if isinstance(obs, jax.ShapeDtypeStruct):
        integers = jnp.issubdtype(obs.dtype, jnp.integer)
        low, high = (np.iinfo(obs.dtype).min, np.iinfo(obs.dtype).max) if integers else (-np.inf, np.inf)
        return spaces.Box(low, high, obs.shape, obs.dtype.type)
    return spaces.Dict({key: _space_of(part) for key, part in obs.items()})


def _is_key(leaf: Any) -> bool:
    return bool(jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key))
