"""Builds and closes vector environments."""

import contextlib
import multiprocessing
import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from typing import Any

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from rl_data.collect import spaces
from rl_data.collect.envs.journal import Journaled
from rl_data.settings import SettingError, choice, require, suggestion

_AUTORESET = {mode.name.lower(): mode for mode in AutoresetMode}


@dataclass
class EnvRecipe:
    """`source` is a Gymnasium id, or a function that returns an `Env` or a `VectorEnv`."""

    source: str | Callable[..., Any]
    kwargs: dict[str, Any] = field(default_factory=dict)
    wrappers: Sequence[Callable[[Any], Any]] = ()
    vector: str = "sync"
    autoreset: str = "next_step"

    def __post_init__(self) -> None:
        if not isinstance(self.source, str) and not callable(self.source):
            raise SettingError(
                f"env must be a Gymnasium id, or a function that returns an environment; got {self.source!r}"
            )
        choice("env.vector", self.vector, ("sync", "async", "native"))
        choice("env.autoreset", self.autoreset, _AUTORESET)

    @property
    def name(self) -> str | None:
        return self.source if isinstance(self.source, str) else None

    def build(self, num_envs: int, exact: bool = True, in_process: bool = False) -> VectorEnv:
        """Unless `exact`, a ready vector environment may have another size."""
        source = find_spec(self.source) if isinstance(self.source, str) else self.source
        make = partial(_make, source, self.kwargs, self.wrappers)
        envs = self._native(source, num_envs) if self.vector == "native" else make()
        if not isinstance(envs, VectorEnv):
            envs = self._vectorize(envs, make, num_envs, in_process)
        try:
            spaces.check(envs.single_observation_space, envs.single_action_space)
            if exact and num_envs != envs.num_envs:
                raise SettingError(f"num_envs is {num_envs}, but env returned a vector of {envs.num_envs}")
        except SettingError:
            close(envs)
            raise
        return envs

    def _native(self, spec: Any, num_envs: int) -> VectorEnv:
        if getattr(spec, "vector_entry_point", None) is None:
            raise SettingError(f"env.vector=native needs an id with a vector class, and {self.source} has none")
        envs = gym.make_vec(spec, num_envs, vectorization_mode="vector_entry_point", **self.kwargs)
        for wrap in self.wrappers:
            envs = wrap(envs)
        return envs

    def _vectorize(self, first: Any, make: Callable[[], Any], num_envs: int, in_process: bool) -> VectorEnv:
        mode = _AUTORESET[self.autoreset]
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(first.close)
            spaces.check(first.observation_space, first.action_space)
            if self.vector == "async" and not in_process:
                # Spawned, because a fork of a process that has used CUDA or threads can hang.
                return AsyncVectorEnv([partial(_in_worker, make)] * num_envs, context="spawn", autoreset_mode=mode)
            made = [first]
            for _ in range(num_envs - 1):
                made.append(on_failure.enter_context(contextlib.closing(make())))
            envs = SyncVectorEnv([partial(Journaled, env) for env in made], autoreset_mode=mode)
            on_failure.pop_all()
            return envs


def find_spec(env_id: str) -> Any:
    module, _, name = env_id.rpartition(":")
    if module:
        try:
            import_module(module)
        except ModuleNotFoundError as error:
            if error.name != module:
                raise
            raise SettingError(f"env.id={env_id} names the module {module}, which cannot be found") from None
    if name.startswith("ALE/") or "NoFrameskip" in name:
        require("ale_py", "atari")
    versions = [spec for spec in gym.registry.values() if spec.id.rpartition("-v")[0] == name]
    spec = gym.registry.get(name) or max(versions, key=lambda spec: spec.version or 0, default=None)
    if spec is None:
        hint = suggestion(name, gym.registry) or " Write module:Name-v0 to import the module that registers it."
        raise SettingError(f"env.id={env_id} is not a registered environment.{hint}")
    if getattr(spec.entry_point, "__name__", "") == "_raise_mujoco_py_error":  # How Gymnasium lists a retired id.
        newest = max((other.id for other in gym.registry.values() if other.name == spec.name), key=str)
        raise SettingError(f"env.id={env_id} is no longer part of Gymnasium. Its newest version is {newest}")
    if str(spec.entry_point).startswith("gymnasium.envs.mujoco"):
        require("mujoco", "mujoco")
    return spec


def method_of(envs: Any, name: str) -> Callable[..., Any] | None:
    """A method of the first environment, or of a native vector class."""
    inner = envs.unwrapped
    if isinstance(inner, SyncVectorEnv):
        return inner.envs[0].get_wrapper_attr(name) if inner.envs[0].has_wrapper_attr(name) else None
    if isinstance(inner, AsyncVectorEnv):
        return (lambda *args: inner.call(name, *args)[0]) if inner.call("has_wrapper_attr", name)[0] else None
    return getattr(inner, name, None)


def close(envs: VectorEnv) -> None:
    """Close, and leave no worker behind even if one is stuck or dead."""
    inner = envs.unwrapped
    if not isinstance(inner, AsyncVectorEnv):
        return envs.close()
    try:
        if all(process.is_alive() for process in inner.processes) and inner._state.value == "default":
            envs.close()
    except (EOFError, OSError):
        pass
    finally:
        inner.closed = True
        for process in inner.processes:
            process.kill()
            process.join()


def _make(source: Any, kwargs: dict[str, Any], wrappers: Sequence[Callable[[Any], Any]]) -> Any:
    try:
        env = source(**kwargs) if callable(source) else gym.make(source, **kwargs)
    except gym.error.DependencyNotInstalled as error:
        raise SettingError(str(error)) from error
    except TypeError as error:
        if any(f"unexpected keyword argument {key!r}" in str(error) for key in kwargs):
            raise SettingError(f"env.kwargs: {str(error).partition(' was raised')[0]}") from error
        raise
    if not isinstance(env, (gym.Env, VectorEnv)):
        raise SettingError(f"env must return a gymnasium Env or VectorEnv; got {type(env).__name__}")
    for wrap in wrappers:
        env = wrap(env)
    return env


def _in_worker(make: Callable[[], Any]) -> Any:
    # Schedulers and terminals signal the whole group. Workers must outlive the parent's last checkpoint.
    if multiprocessing.current_process().name.startswith("Worker<"):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    return Journaled(make())
