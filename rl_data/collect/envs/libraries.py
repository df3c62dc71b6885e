"""How each library's simulator departs from `SimulatorAdapter`, and which of them a factory has returned."""

from collections.abc import Callable
from typing import Any

import torch
from gymnasium.vector import VectorEnv, VectorWrapper

from rl_data.collect.envs.agent_groups import AgentGroups
from rl_data.collect.envs.pettingzoo import AECAdapter, ParallelAdapter
from rl_data.collect.envs.simulator_adapter import SimulatorAdapter, Space, Step, attribute, is_batched
from rl_data.collect.envs.simulators import GYMNAX_VECTOR, class_names, layers
from rl_data.collect.envs.vmas import Vmas
from rl_data.collect.spaces import converted
from rl_data.nest import Nest, Rows
from rl_data.settings import SettingError

_GYMNAX = "gymnax.environments.environment.Environment"
_BRAX = "brax.envs.base.Env"
_BRAX_VECTOR = "brax.envs.wrappers.gym.VectorGymWrapper"
_ENVPOOL = "envpool.python.gymnasium_envpool.GymnasiumEnvPoolMixin"
_WITH_AGENTS: dict[str, Callable[[Any, AgentGroups], object]] = {
    "pettingzoo.utils.env.ParallelEnv": ParallelAdapter,
    "pettingzoo.utils.env.AECEnv": AECAdapter,
    "vmas.simulator.environment.environment.Environment": Vmas,
}


class IsaacLab(SimulatorAdapter):
    """Leaves it to the learner to end a task with a finite horizon at its time-out."""

    replayable = False

    def __init__(self, simulator: Any, autoreset: str = "same_step") -> None:
        super().__init__(simulator, autoreset)
        self._finite_horizon = attribute(simulator, "cfg").is_finite_horizon

    def step(self, actions: Rows) -> Step:
        """Take `actions`, `[num_envs, ...]`."""
        obs, reward, terminated, truncated, info = super().step(actions)
        return obs, reward, terminated | truncated if self._finite_horizon else terminated, truncated, info


class MjLab(IsaacLab):
    """Has spaces of its own. With `auto_reset=False` it shows the last observation, and takes ids to reset."""

    keeps_to_masks = True  # Though a reset may draw new noise for all observations.

    def __init__(self, simulator: Any) -> None:
        super().__init__(simulator, "same_step" if attribute(simulator, "cfg").auto_reset else "disabled")

    def _reset_where(self, ended: Rows) -> object:
        return self.simulator.reset(env_ids=ended.nonzero().flatten())

    def _single_space(self, name: str) -> Space:
        return converted(attribute(self.simulator, f"single_{name}"))


class ManiSkill(SimulatorAdapter):
    """Resets by itself only inside a `ManiSkillVectorEnv` with `auto_reset`, whatever it declares."""

    replayable = False
    keeps_to_masks = True

    def __init__(self, simulator: Any) -> None:
        super().__init__(simulator, "same_step" if attribute(simulator, "auto_reset") else "disabled")

    def _reset_where(self, ended: Rows) -> object:
        return self.simulator.reset(options={"env_idx": torch.nonzero(ended).flatten()})


class EnvPool(VectorWrapper):
    """A pool's seed is fixed when it is made, so a seeded reset makes a new pool of the same configuration."""

    def __init__(self, pool: Any) -> None:
        super().__init__(pool)
        if pool.config["batch_size"] not in (0, pool.num_envs):
            raise SettingError("EnvPool must step all its environments together: leave out batch_size")

    @property
    def unwrapped(self) -> "EnvPool":
        """This object, which outlives its pools."""
        return self

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Nest, dict[str, Any]]:
        """Start all episodes anew."""
        if seed is not None:
            old: Any = self.env
            # Environment i gets the seed plus i, which must stay within 31 bits.
            config = old.spec.config._replace(seed=seed % 2**30, env_seed=[])
            self.env = type(old)(type(old.spec)(config))
            vars(self.env).update({name: value for name, value in vars(old).items() if name.startswith("_render")})
            old.close()
        return self.env.reset(options=options)


ADAPTED = IsaacLab, ManiSkill


def adapt(made: Any, num_envs: int | None, autoreset: str | None) -> Any:
    """What a factory has `made`, as a vector environment if it is a batched simulator, and otherwise unchanged.

    Args:
        num_envs: for an environment in JAX, which has no size until it is vectorised.
    """
    env, *params = made if type(made) is tuple and made else [made]  # `gymnax.make` gives a pair.
    names = class_names(env)
    if {_GYMNAX, GYMNAX_VECTOR, _BRAX, _BRAX_VECTOR} & set(names):
        from rl_data.collect.envs import jax

        if _GYMNAX in names or GYMNAX_VECTOR in names:
            return jax.Gymnax(env, num_envs, *params)
        return SimulatorAdapter(jax.Brax(env._env if _BRAX_VECTOR in names else env, num_envs))
    *wrappers, inner = layers(made)
    if _ENVPOOL in class_names(inner):
        if not wrappers:
            return EnvPool(inner)
        if isinstance(wrappers[-1], VectorWrapper) and not isinstance(wrappers[-1], EnvPool):
            wrappers[-1].env = EnvPool(inner)
        return made
    packages = {name.partition(".")[0] for name in class_names(inner)}
    if "mani_skill" in packages and (isinstance(made, VectorEnv) or is_batched(made)):
        return ManiSkill(made)
    if isinstance(made, VectorEnv) or not is_batched(made):
        return made
    if "mjlab" in packages:
        return MjLab(made)
    return IsaacLab(made) if "isaaclab" in packages else SimulatorAdapter(made, autoreset)


def has_agents(made: object) -> bool:
    """Whether it is an environment of several agents."""
    return not _WITH_AGENTS.keys().isdisjoint(class_names(made))


def with_reports(made: object, lineup: AgentGroups) -> object:
    """An environment of several agents as one that gives `Reports`. Any other is unchanged."""
    for name in class_names(made):
        if name in _WITH_AGENTS:
            return _WITH_AGENTS[name](made, lineup)
    return made
