"""gymnax and Brax as batched simulators. Imported only once a factory has returned one of them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv

from rl_data.collect.envs.simulator_adapter import SimulatorAdapter, Space, StatefulSimulator, Step
from rl_data.nest import Nest
from rl_data.protocols import State
from rl_data.settings import SettingError

_BRAX_EPISODE_LENGTH = 1_000  # Brax's own default.


class Gymnax(SimulatorAdapter):
    """gymnax's vector wrapper, whose whole state is its keys and a tree of arrays."""

    def __init__(self, env: Any, num_envs: int | None, params: object = None) -> None:
        """`env` is such a wrapper, or an environment to put into one."""
        from gymnax.wrappers import GymnaxToVectorGymWrapper

        vector = env if isinstance(env, VectorEnv) else GymnaxToVectorGymWrapper(env, num_envs or 1, params)
        super().__init__(vector, "same_step")

    @property
    def saver(self) -> StatefulSimulator:
        """This object."""
        return self

    def state_dict(self) -> State:
        """Arrays on the host."""
        return _saved((self.simulator.key, self.simulator.env_state))

    def load_state_dict(self, state: State) -> None:
        """The inverse of `state_dict`."""
        vector = self.simulator
        vector.key, vector.env_state = _loaded(state, (vector.key, vector.env_state))


class Brax:
    """A Brax environment with Gymnasium's `reset` and `step`, and with resets of our own.

    Brax's discard the last observation, and go back to the same first state every time.
    """

    def __init__(self, env: Any, num_envs: int | None) -> None:
        from brax.envs.base import Wrapper
        from brax.envs.wrappers.training import AutoResetWrapper, EpisodeWrapper, VmapWrapper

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
            if isinstance(inner, replaced) or "Vmap" in type(inner).__name__:
                raise SettingError(
                    f"env has Brax's {type(inner).__name__} where it cannot be taken off. Wrap one environment, "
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
        """Start all episodes anew."""
        self.key, self.state = self._start(self.key if seed is None else jax.random.PRNGKey(seed))
        return self.state.obs, {}

    def step(self, action: Any) -> Step:
        """Take `action`, `[num_envs, action_size]`. Brax's `metrics` come in `info`, and again as its `log`."""
        self.key, self.state, step = self._step(self.key, self.state, action)
        return step  # type: ignore[no-any-return]

    def state_dict(self) -> State:
        """Arrays on the host."""
        return _saved((self.key, self.state))

    def load_state_dict(self, state: State) -> None:
        """The inverse of `state_dict`."""
        self.key, self.state = _loaded(state, (self.key, self.state))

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


def _saved(tree: object) -> State:
    leaves = jax.tree.leaves(tree)
    return {"leaves": [np.array(jax.random.key_data(leaf) if _is_key(leaf) else leaf) for leaf in leaves]}


def _loaded(state: State, like: object) -> Any:
    leaves, structure = jax.tree.flatten(like)
    pairs = zip(state["leaves"], leaves, strict=True)
    return jax.tree.unflatten(
        structure, [jax.random.wrap_key_data(saved) if _is_key(now) else jnp.asarray(saved) for saved, now in pairs]
    )
