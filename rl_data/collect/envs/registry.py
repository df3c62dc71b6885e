"""Looks up Gymnasium ids, and explains why an environment could not be built from one or from a function."""

import inspect
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, find_highest_version, get_env_id, load_env_creator, parse_env_id

from rl_data.settings import SettingError, require, suggestion

EnvSource = EnvSpec | Callable[..., Any]


def find_spec(env_id: str) -> EnvSpec:
    """The registered environment `Name-v0` or `module:Name-v0`. Without a version, the newest."""
    module, _, registered_id = env_id.rpartition(":")
    if module:
        try:
            import_module(module)
        except ModuleNotFoundError as error:
            if error.name != module:
                raise
            raise SettingError(f"env.id={env_id} names the module {module}, which cannot be found") from None
    try:
        namespace, name, version = parse_env_id(registered_id)
    except gym.error.Error:
        raise SettingError(f"env.id={env_id} is not a Gymnasium id, such as CartPole-v1 or module:Name-v0") from None
    if namespace == "ALE" or name.endswith("NoFrameskip"):
        require("ale_py", "atari")
    if namespace == "MinAtar" and "MinAtar/Breakout-v0" not in gym.registry:
        require("minatar.gym", "minatar").register_envs()
    if version is None:
        version = find_highest_version(namespace, name)
    spec = gym.registry.get(registered_id) or gym.registry.get(get_env_id(namespace, name, version))
    if spec is None:
        hint = suggestion(registered_id, gym.registry)
        hint = hint or " Write module:Name-v0 to import the module that registers it."
        raise SettingError(f"env.id={env_id} is not a registered environment.{hint}")
    if str(spec.entry_point).startswith("gymnasium.envs.mujoco"):
        require("mujoco", "mujoco")
    return spec


def create(source: EnvSource, kwargs: Mapping[str, Any]) -> Any:
    """Build what `source` describes. A failure that a setting has caused becomes a `SettingError`."""
    try:
        return gym.make(source, **kwargs) if isinstance(source, EnvSpec) else source(**kwargs)
    except gym.error.DependencyNotInstalled as error:
        raise SettingError(str(error)) from error
    except ImportError as error:  # Gymnasium keeps retired ids registered, with an entry point that raises this.
        if isinstance(source, EnvSpec) and callable(source.entry_point):
            newest = get_env_id(source.namespace, source.name, find_highest_version(source.namespace, source.name))
            if newest != source.id:
                raise SettingError(f"env.id={source.id} cannot be built: {error} Try {newest}") from error
        raise
    except TypeError as error:
        if reason := _wrong_argument(source, kwargs):
            raise SettingError(reason) from error
        raise


def _wrong_argument(source: EnvSource, kwargs: Mapping[str, Any]) -> str | None:
    """Why `source` cannot be called with `kwargs`, if its signature shows that."""
    function: Any = source
    accepted: list[str] = []
    if isinstance(source, EnvSpec):
        function = load_env_creator(source.entry_point) if isinstance(source.entry_point, str) else source.entry_point
        accepted += ["max_episode_steps", "disable_env_checker"]  # `gym.make` takes these itself.
    # A constructor with `**kwargs` passes them on to the constructor of a base class.
    bases = function.__mro__[1:-1] if isinstance(function, type) else ()
    for each in (function, *(base for base in bases if "__init__" in vars(base))):
        try:
            parameters = inspect.signature(each).parameters
        except (TypeError, ValueError):  # Compiled code need not have a signature.
            return None
        size = parameters.get("num_envs")
        if each is source and size and size.default is size.empty and "num_envs" not in kwargs:
            return "env asks for num_envs: set it"
        accepted += [name for name, parameter in parameters.items() if parameter.kind is not parameter.VAR_KEYWORD]
        if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters.values()):
            unknown = [key for key in kwargs if key not in accepted]
            if unknown:
                return f"env.kwargs: env takes no argument {unknown[0]!r}.{suggestion(unknown[0], accepted)}"
            return None
    return None
