"""The factories behind `env=isaaclab`, `mjlab`, `maniskill`, `gymnax`, `brax`, `envpool`, `pettingzoo` and `vmas`.

Each takes the library's name for a `task`, and returns the library's own object.
"""

import atexit
import contextlib
import dataclasses
from collections.abc import Collection
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

import gymnasium as gym

from rl_data.settings import SettingError, require, suggestion

if TYPE_CHECKING:
    import torch

SEED_KEYS = ("seed", "env_seed")  # Arguments of EnvPool and VMAS that a seeded reset overrides.


def isaaclab(task: str, num_envs: int, seed: int = 0, rank: int = 0, device: str = "auto") -> object:
    """An Isaac Lab task. This also starts the simulation runtime, which stays open until the process ends."""
    _installed("isaaclab_tasks", "Isaac Lab")
    spec = _registered(task)
    place = str(_device_for(device, rank))
    cfg = import_module("isaaclab_tasks.utils").parse_env_cfg(task, device=place, num_envs=num_envs)
    cfg.seed = seed
    runtime = contextlib.ExitStack()
    runtime.enter_context(import_module("isaaclab.app").launch_simulation(cfg, {"device": place}))
    atexit.register(runtime.close)
    return gym.make(spec, cfg=cfg)


def mjlab(
    task: str, num_envs: int, seed: int = 0, rank: int = 0, device: str = "auto", render_mode: str | None = None
) -> object:
    """A task of mjlab's registry."""
    _installed("mjlab.tasks", "mjlab")
    registry = import_module("mjlab.tasks.registry")
    _check_task(task, registry.list_tasks())
    cfg = registry.load_env_cfg(task)
    cfg.scene.num_envs = num_envs
    cfg.seed = seed
    return import_module("mjlab.envs").ManagerBasedRlEnv(cfg, str(_device_for(device, rank)), render_mode)


def maniskill(task: str, num_envs: int, ignore_terminations: bool = False, rank: int = 0, **kwargs: Any) -> object:
    """A ManiSkill task, with `kwargs` such as `obs_mode`. Success terminates, unless `ignore_terminations` is set."""
    _installed("mani_skill.envs", "mani_skill")
    device = _device_for("auto", rank)
    if device.type == "cuda":  # Without a number, both backends would choose GPU 0.
        kwargs.setdefault("sim_backend", f"physx_cuda:{device.index}" if num_envs > 1 else "auto")
        kwargs.setdefault("render_backend", f"sapien_cuda:{device.index}")
    env = gym.make(_registered(task), num_envs=num_envs, **kwargs)
    vector = import_module("mani_skill.vector.wrappers.gymnasium").ManiSkillVectorEnv
    return vector(env, ignore_terminations=ignore_terminations)


def gymnax(task: str, **kwargs: Any) -> object:
    """A gymnax task. The `kwargs` replace fields of its default parameters, such as `max_steps_in_episode`."""
    library = _installed("gymnax", "gymnax")
    _check_task(task, library.registered_envs)
    env, params = library.make(task)
    fields = [field.name for field in dataclasses.fields(params)]
    for key in kwargs.keys() - fields:
        raise SettingError(f"env.{key} is no parameter of {task}.{suggestion(key, fields)} It has {', '.join(fields)}")
    return env, params.replace(**kwargs)


def brax(task: str, **kwargs: Any) -> object:
    """A Brax task. The `kwargs`, such as `backend` and `episode_length`, go to `brax.envs.create`."""
    library = _installed("brax.envs", "brax")
    _check_task(task, library._envs)  # Brax has no public list of its tasks.
    return library.create(task, **kwargs)


def envpool(task: str, num_envs: int, **kwargs: Any) -> object:
    """An EnvPool task. The `kwargs` go to `envpool.make`."""
    _refuse_seed(kwargs)
    library = require("envpool", "envpool")
    _check_task(task, library.list_all_envs())
    return library.make_gymnasium(task, num_envs=num_envs, **kwargs)


def pettingzoo(task: str, turns: bool | None = None, **kwargs: Any) -> object:
    """A `task` of PettingZoo's registry, such as `mpe/simple_spread-v4`. The `kwargs` go to the task.

    Args:
        turns: the turn-based form (AEC) or the parallel one. By default, the parallel one if there is one.
    """
    library = require("pettingzoo", "pettingzoo")
    if str(task).startswith("mpe/"):
        require("mpe2", "pettingzoo")  # It registers its tasks.
    _check_task(task, {*library.aec_registry, *library.parallel_registry})
    if turns is False and task not in library.parallel_registry:
        raise SettingError(f"env.task={task} has no parallel form: leave out env.turns")
    return library.make("aec" if turns or task not in library.parallel_registry else "parallel", task, **kwargs)


def vmas(
    task: str, num_envs: int, rank: int = 0, device: str = "cpu", render_mode: str | None = None, **kwargs: Any
) -> object:
    """A VMAS scenario. The `kwargs`, such as `max_steps`, go to `vmas.make_env`. It renders with any `render_mode`."""
    _refuse_seed(kwargs)
    library = _installed("vmas", "vmas")
    _check_task(task, [*library.scenarios, *library.mpe_scenarios, *library.debug_scenarios])
    return library.make_env(task, num_envs, _device_for(device, rank), **kwargs)


def _refuse_seed(kwargs: dict[str, Any]) -> None:
    for key in kwargs.keys() & SEED_KEYS:
        raise SettingError(f"env.{key} has no effect: the run's seed replaces it at each reset. Set seed instead")


def _device_for(name: str, rank: int) -> "torch.device":
    from rl_data.collect.placement import device_for  # Here, so that PettingZoo's workers do not import torch.

    return device_for(name, rank)


def _installed(module: str, package: str) -> ModuleType:
    """Import a library that no extra of rl_data installs, because it pins its own CUDA, MuJoCo or Gymnasium."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise SettingError(f"{error.name} is not installed. Install {package} as its own manual says") from error


def _registered(task: str) -> gym.envs.registration.EnvSpec:
    _check_task(task, gym.registry)
    return gym.spec(task)


def _check_task(task: str, known: Collection[str]) -> None:
    if task not in known:
        raise SettingError(f"env.task={task} is not one of the library's tasks.{suggestion(str(task), known)}")
