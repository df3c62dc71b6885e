"""Recognises the library of what an environment factory returned, and adapts each library's differences."""

from collections.abc import Callable
from typing import Any

import torch
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from rl_data.collect.envs.agent_groups import AgentGroups
from rl_data.collect.envs.pettingzoo import AECAdapter, ParallelAdapter
from rl_data.collect.envs.simulator_adapter import SimulatorAdapter, Space, Step, attribute, is_batched
from rl_data.collect.envs.simulators import GYMNAX_VECTOR, is_instance, layers, refuse_other_mode
from rl_data.collect.envs.vmas import Vmas
from rl_data.collect.spaces import converted
from rl_data.nest import Nest, Rows
from rl_data.settings import SettingError

_GYMNAX = "gymnax.environments.environment.Environment"
_BRAX = "brax.envs.base.Env"
_BRAX_VECTOR = "brax.envs.wrappers.gym.VectorGymWrapper"
_ENVPOOL = "envpool.python.gymnasium_envpool.GymnasiumEnvPoolMixin"
_MANISKILL = "mani_skill.envs.sapien_env.BaseEnv"
_MULTI_AGENT_ADAPTERS: dict[str, Callable[[Any, AgentGroups], object]] = {
    "pettingzoo.utils.env.ParallelEnv": ParallelAdapter,
    "pettingzoo.utils.env.AECEnv": AECAdapter,
    "vmas.simulator.environment.environment.Environment": Vmas,
}


class LibrarySimulator(SimulatorAdapter):
    """A GPU physics library whose autoreset mode is known, and whose steps a replay of the actions does not repeat."""

    replayable = False
    mask_checks_left = 0  # Their partial resets are right, but may draw new noise for every row's observation.


class _ConfiguredSimulator(LibrarySimulator):
    """Isaac Lab and mjlab. Both leave it to their RL wrappers to apply `cfg.is_finite_horizon`."""

    def step(self, actions: Rows) -> Step:
        """Take `actions`, `[num_envs, ...]`. In a task with a finite horizon, a time-out terminates."""
        obs, reward, terminated, truncated, info = super().step(actions)
        if attribute(self.simulator, "cfg").is_finite_horizon:
            terminated = terminated | truncated
        return obs, reward, terminated, truncated, info


class IsaacLab(_ConfiguredSimulator):
    """Resets within the step, and reports last observations once `cfg.compute_final_obs` is set."""

    def __init__(self, simulator: Any) -> None:
        super().__init__(simulator, "same_step")
        *_, task = layers(simulator)
        # A direct task that overrides this method resets by mask, and raises if it is asked for last observations.
        resets_by_mask = sum("_reset_envs_from_buffer" in vars(base) for base in type(task).__mro__) > 1
        if not resets_by_mask:
            attribute(simulator, "cfg").compute_final_obs = True

    def step(self, actions: Rows) -> Step:
        """Take `actions`, `[num_envs, ...]`. A direct task wants Discrete actions as `[num_envs, 1]`."""
        return super().step(actions[:, None] if isinstance(self.single_action_space, spaces.Discrete) else actions)


class MjLab(_ConfiguredSimulator):
    """Its own autoreset loses the last observation, so that is switched off, and ended rows are reset by their ids."""

    def __init__(self, simulator: Any) -> None:
        attribute(simulator, "cfg").auto_reset = False
        super().__init__(simulator, "disabled")

    def _reset_where(self, ended: Rows) -> object:
        return self.simulator.reset(env_ids=ended.nonzero().flatten())

    def _single_space(self, name: str) -> Space:
        return converted(attribute(self.simulator, f"single_{name}"))


class ManiSkill(LibrarySimulator):
    """Always declares the same-step mode, but resets itself only inside a `ManiSkillVectorEnv` with `auto_reset`."""

    def __init__(self, simulator: Any) -> None:
        super().__init__(simulator, "same_step" if attribute(simulator, "auto_reset") else "disabled")

    def step(self, actions: Rows) -> Step:
        """Take `actions`, `[num_envs, ...]`. Drops `_elapsed_steps`, which marks ended rows, not valid ones."""
        obs, reward, terminated, truncated, info = super().step(actions)
        return obs, reward, terminated, truncated, {key: info[key] for key in info if key != "_elapsed_steps"}

    def _reset_where(self, ended: Rows) -> object:
        return self.simulator.reset(options={"env_idx": torch.nonzero(ended).flatten()})


class EnvPool(VectorWrapper):
    """A pool's seed is fixed when it is made, so a seeded reset replaces it with a pool of the same configuration."""

    def __init__(self, pool: Any) -> None:
        super().__init__(pool)
        if pool.config["batch_size"] not in (0, pool.num_envs):
            raise SettingError("EnvPool must step all its environments together: leave out batch_size")

    @property
    def unwrapped(self) -> "EnvPool":
        """This object, because the pool inside it is replaced."""
        return self

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Nest, dict[str, Any]]:
        """Start a new episode in every environment."""
        if seed is not None:
            old: Any = self.env
            # Environment i gets the seed plus i, which must stay within 31 bits.
            config = old.spec.config._replace(seed=seed % 2**30, env_seed=[])
            self.env = type(old)(type(old.spec)(config))
            vars(self.env).update({name: value for name, value in vars(old).items() if name.startswith("_render")})
            old.close()
        return self.env.reset(options=options)


def adapt(made: Any, num_envs: int | None, autoreset: str | None, rank: int, legacy_defaults: bool) -> Any:
    """What a factory has `made`, as a Gymnasium vector environment if it is a batched simulator. Otherwise unchanged.

    Args:
        num_envs: for a JAX environment, which has no size until it is vectorised.
        autoreset: `env.autoreset`. It is refused if it contradicts the library.
        rank: chooses a JAX environment's GPU.
        legacy_defaults: a library's mode overrules `autoreset`, and any declared mode overrules `next_step`.
    """
    required = None if legacy_defaults else autoreset
    *wrappers, inner = layers(made)
    if is_instance(inner, _ENVPOOL):
        refuse_other_mode(required, AutoresetMode.NEXT_STEP, "EnvPool")
        if not wrappers:
            return EnvPool(inner)
        if isinstance(wrappers[-1], VectorWrapper) and not isinstance(wrappers[-1], EnvPool):
            wrappers[-1].env = EnvPool(inner)
        return made
    if adapter := _jax_simulator(made, num_envs, rank) or _torch_simulator(made):
        refuse_other_mode(required, adapter.own_mode, f"{type(adapter).__name__} simulator")
        return adapter
    if not isinstance(made, VectorEnv):
        return SimulatorAdapter(made, autoreset, legacy_defaults) if is_batched(made) else made
    if not (hasattr(made, "single_observation_space") and hasattr(made, "single_action_space")):
        made.close()
        raise SettingError(
            f"{type(inner).__name__} has no single_observation_space and single_action_space, which a Gymnasium "
            "VectorEnv needs. In place of SuperSuit's vector environment, return the PettingZoo environment itself"
        )
    return made


def native_defaults(spec: EnvSpec) -> dict[str, Any]:
    """Arguments that make the vector class of `spec` pay the same rewards as its single environment."""
    return {"reward_clipping": False} if spec.vector_entry_point == "ale_py.vector_env:AtariVectorEnv" else {}


def has_agents(made: object) -> bool:
    """Whether `made` is a multi-agent environment."""
    return is_instance(made, *_MULTI_AGENT_ADAPTERS)


def with_reports(made: object, agent_groups: AgentGroups) -> object:
    """A multi-agent environment as a single one whose observations are `Reports`. Any other is unchanged."""
    for name, adapter in _MULTI_AGENT_ADAPTERS.items():
        if is_instance(made, name):
            return adapter(made, agent_groups)
    return made


def _jax_simulator(made: Any, num_envs: int | None, rank: int) -> SimulatorAdapter | None:
    env, *params = made if type(made) is tuple and made else [made]  # `gymnax.make` returns a pair.
    if not is_instance(env, _GYMNAX, GYMNAX_VECTOR, _BRAX, _BRAX_VECTOR):
        return None
    from rl_data.collect.envs import jax

    if is_instance(env, _GYMNAX, GYMNAX_VECTOR):
        return jax.Gymnax(env, num_envs, rank, *params)
    return jax.Brax(env._env if is_instance(env, _BRAX_VECTOR) else env, num_envs, rank)


def _torch_simulator(made: Any) -> SimulatorAdapter | None:
    is_vector = isinstance(made, VectorEnv)
    if is_instance(attribute(made, "unwrapped"), _MANISKILL) and (is_vector or is_batched(made)):
        return ManiSkill(made)
    # Isaac Lab has had several package names, and both libraries have forks, so they are known by their config.
    cfg = attribute(made, "cfg")
    if is_vector or not hasattr(cfg, "is_finite_horizon") or not is_batched(made):
        return None
    is_mjlab = hasattr(cfg, "auto_reset") and not isinstance(attribute(made, "single_action_space"), spaces.Space)
    return MjLab(made) if is_mjlab else IsaacLab(made)
