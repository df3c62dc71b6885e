"""Builds and closes vector environments."""

import contextlib
import inspect
import multiprocessing
import os
import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple
from unittest.mock import patch

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from rl_data.collect import placement, spaces
from rl_data.collect.envs import libraries
from rl_data.collect.envs.agent_groups import AgentGroups
from rl_data.collect.envs.intake import OLD_API
from rl_data.collect.envs.lane import Env, Lane
from rl_data.collect.envs.patch import is_held
from rl_data.collect.envs.simulator_adapter import CONTRACT, SimulatorAdapter, attribute
from rl_data.collect.envs.simulators import AUTORESET, STOCK, Vector
from rl_data.settings import SettingError, choice, count, require, suggestion

MAX_ENVS = 2**20
MAX_WORKERS = 1_024

_WRAPS_ONE_AGENT = (
    "env has several agents, and a wrapper failed on it. Gymnasium's wrappers, frame_stack and env.action_mask are for "
    "one agent: use PettingZoo's or SuperSuit's wrappers. Action masks need no setting"
)

Wrap = Callable[[Any], Any]
Space = gym.Space[Any]


class _Spare(NamedTuple):
    """A ready vector that was built to show its spaces, and waits for its run."""

    recipe: "EnvRecipe"
    identity: dict[str, int]  # What its factory was told, apart from the size.
    envs: Vector
    device: str  # What `auto` meant when it was built.

    def is_misplaced(self, rank: int) -> bool:
        """Whether it is a simulator on a GPU that, now that the Trainer's devices are known, is not the rank's."""
        inner = self.envs.unwrapped
        device = attribute(inner, "device") or attribute(getattr(inner, "simulator", None), "device")
        return str(device) == self.device != str(placement.device_for("auto", rank))


# At most one for each process id: it may be a simulator that allows no other, and a fork cannot use its parent's.
_SPARES: dict[int, _Spare] = {}


@dataclass
class EnvRecipe:
    """How to build environments.

    Attributes:
        source: a Gymnasium id, or a function that returns a new `Env`, `VectorEnv` or batched simulator. One with
            a parameter `num_envs` gets the run's, and also its `seed` and `rank` if it has such parameters.
        kwargs: the arguments of `source`.
        wrappers: applied in turn to what `source` returns.
        vector: `sync`, `async` for a process each, or `native` for the id's own vector class.
        autoreset: `next_step`, `same_step` or `disabled`. None leaves it to a ready vector environment to declare.
        lineup: for an environment of several agents. `RLDataModule` fills it in.
    """

    source: str | Callable[..., Any]
    kwargs: dict[str, Any] = field(default_factory=dict)
    wrappers: Sequence[Wrap] = ()
    vector: str = "sync"
    autoreset: str | None = None
    lineup: AgentGroups = field(default_factory=AgentGroups)

    def __post_init__(self) -> None:
        if not isinstance(self.source, str) and not callable(self.source):
            raise SettingError(
                f"env must be a Gymnasium id, or a function that returns an environment; got {self.source!r}"
            )
        choice("env.vector", self.vector, ("sync", "async", "native"))
        if self.autoreset is not None:
            choice("env.autoreset", self.autoreset, AUTORESET)

    @property
    def name(self) -> str | None:
        """The Gymnasium id, if `source` is one."""
        return self.source if isinstance(self.source, str) else None

    def probe(self, num_envs: int | None, seed: int = 0, rank: int = 0, copies: int = 1) -> tuple[int, Space, Space]:
        """A ready vector's size, or else `copies`, and one environment's spaces. The next `build` takes a ready one."""
        envs = self._build(copies, num_envs, False, seed, rank)
        if isinstance(envs.unwrapped, STOCK) or self.vector == "native" or is_held(envs):
            close(envs)
        else:
            _SPARES[os.getpid()] = _Spare(
                self, self._told(None, seed, rank), envs, str(placement.device_for("auto", rank))
            )
        return envs.num_envs, envs.single_observation_space, envs.single_action_space

    def build(
        self, num_envs: int, exact: bool = True, in_process: bool = False, seed: int = 0, rank: int = 0
    ) -> Vector:
        """A vector of `num_envs` environments, to be given to `close` afterwards.

        Args:
            exact: False lets a ready vector environment have another size.
            in_process: True starts no workers, even for `vector="async"`.
            seed, rank: for a factory that asks for them.
        """
        workers = self.vector == "async" and not in_process
        num_envs = count("num_envs", num_envs, maximum=MAX_WORKERS if workers else MAX_ENVS)
        spare = _SPARES.get(os.getpid())
        suits = spare and spare.envs.num_envs == num_envs and spare.identity == self._told(None, seed, rank)
        if spare and spare.recipe is self and (suits or not exact) and not spare.is_misplaced(rank):
            return _SPARES.pop(os.getpid()).envs
        envs = self._build(num_envs, num_envs, workers, seed, rank)
        if exact and num_envs != envs.num_envs:
            close(envs)
            raise SettingError(f"num_envs is {num_envs}, but env returned a vector of {envs.num_envs}")
        return envs

    def _build(self, copies: int, size: int | None, workers: bool, seed: int, rank: int) -> Vector:
        """`copies` of a single environment, or one ready vector, whose `size` None leaves to the factory."""
        if spare := _SPARES.pop(os.getpid(), None):
            close(spare.envs)
        source = find_spec(self.source) if isinstance(self.source, str) else self.source
        make = partial(_make, source, self.kwargs | self._told(size, seed, rank), self.wrappers, self.lineup)
        # A vector class that writes to the metadata it inherits would declare its mode for all other classes too.
        with patch.dict(VectorEnv.metadata, clear=True), placement.building_for(rank):
            made = self._native(source, copies) if self.vector == "native" else make()
            if isinstance(made, VectorEnv) and made.unwrapped.metadata is VectorEnv.metadata and VectorEnv.metadata:
                made.unwrapped.metadata = dict(VectorEnv.metadata)
        made = libraries.adapt(made, size, self.autoreset, rank)
        _check_class(made)
        envs = made if isinstance(made, VectorEnv) else self._vectorize(made, make, copies, workers)
        try:
            spaces.check(envs.single_observation_space, envs.single_action_space)
        except SettingError:
            close(envs)
            raise
        return envs

    def _told(self, num_envs: int | None, seed: int, rank: int) -> dict[str, int]:
        """Those of the three that the factory asks for. A single environment's `seed` keeps its default."""
        try:
            parameters = {} if isinstance(self.source, str) else inspect.signature(self.source).parameters
        except ValueError:  # A compiled function may have no signature.
            return {}
        given = {*self.kwargs, *(self.source.keywords if isinstance(self.source, partial) else ())}
        return {
            name: value
            for name, value in {"num_envs": num_envs, "seed": seed, "rank": rank}.items()
            if value is not None and name in parameters.keys() - given
            if "num_envs" in parameters or parameters[name].default is inspect.Parameter.empty
        }

    def _native(self, spec: object, num_envs: int) -> Vector:
        if not isinstance(spec, EnvSpec) or spec.vector_entry_point is None:
            raise SettingError(f"env.vector=native needs an id with a vector class, and {self.source} has none")
        kwargs = libraries.native_defaults(spec) | self.kwargs
        envs = gym.make_vec(spec, num_envs, vectorization_mode="vector_entry_point", **kwargs)
        for wrap in self.wrappers:
            envs = wrap(envs)
        return envs

    def _vectorize(self, first: Env, make: Callable[[], Any], num_envs: int, workers: bool) -> Vector:
        mode = AUTORESET[self.autoreset or "next_step"]
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(first.close)
            spaces.check(first.observation_space, first.action_space)
            if workers:
                makers = [partial(_in_worker, make, lane) for lane in range(num_envs)]
                # Spawned, because a fork of a process that has used CUDA or threads can hang.
                return AsyncVectorEnv(makers, context="spawn", autoreset_mode=mode)
            made = [first]
            for _ in range(num_envs - 1):
                made.append(on_failure.enter_context(contextlib.closing(make())))
            lanes = [partial(Lane, env, lane) for lane, env in enumerate(made)]
            envs = SyncVectorEnv(lanes, autoreset_mode=mode)
            on_failure.pop_all()
            return envs


def find_spec(env_id: str) -> EnvSpec:
    """The registered environment `Name-v0` or `module:Name-v0`. Without a version, the newest."""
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
    if name.startswith("MinAtar/") and "MinAtar/Breakout-v0" not in gym.registry:
        require("minatar.gym", "minatar").register_envs()
    versions = [spec for spec in gym.registry.values() if spec.id.rpartition("-v")[0] == name]
    spec = gym.registry.get(name) or max(versions, key=_version, default=None)
    if spec is None:
        hint = suggestion(name, gym.registry) or " Write module:Name-v0 to import the module that registers it."
        raise SettingError(f"env.id={env_id} is not a registered environment.{hint}")
    if "_raise_mujoco_py_error" in str(spec.entry_point):  # How Gymnasium lists a retired id.
        newest = max((other for other in gym.registry.values() if other.name == spec.name), key=_version)
        raise SettingError(f"env.id={env_id} is no longer part of Gymnasium. Its newest version is {newest.id}")
    if str(spec.entry_point).startswith("gymnasium.envs.mujoco"):
        require("mujoco", "mujoco")
    return spec


def method_of(envs: Vector, name: str) -> Callable[..., Any] | None:
    """A method of the first environment, or of a native vector class. None if there is no such method."""
    inner = envs.unwrapped
    if isinstance(inner, SyncVectorEnv):
        return inner.envs[0].get_wrapper_attr(name) if inner.envs[0].has_wrapper_attr(name) else None
    if isinstance(inner, AsyncVectorEnv):
        return (lambda *given: inner.call(name, *given)[0]) if inner.call("has_wrapper_attr", name)[0] else None
    method: Callable[..., Any] | None = attribute(
        inner.simulator if isinstance(inner, SimulatorAdapter) else inner, name
    )
    return method


def close(envs: Vector) -> None:
    """Close, and leave no worker behind even if one is stuck or dead. What a stepper still steps stays open."""
    inner = envs.unwrapped
    if is_held(envs):
        return
    if not isinstance(inner, AsyncVectorEnv):
        envs.close()
        return
    try:
        # In the middle of a call, Gymnasium's own close would wait for the workers' answers.
        if all(process.is_alive() for process in inner.processes) and inner._state.value == "default":
            envs.close()
    except (EOFError, OSError):
        pass
    finally:
        inner.closed = True
        for process in inner.processes:
            process.kill()
            process.join()


def _version(spec: EnvSpec) -> int:
    return spec.version or 0


def _make(
    source: EnvSpec | Callable[..., Any], kwargs: dict[str, Any], wrappers: Sequence[Wrap], lineup: AgentGroups
) -> Any:
    try:
        env = source(**kwargs) if callable(source) else gym.make(source, **kwargs)
    except gym.error.DependencyNotInstalled as error:
        raise SettingError(str(error)) from error
    except TypeError as error:
        if any(f"unexpected keyword argument {key!r}" in str(error) for key in kwargs):
            raise SettingError(f"env.kwargs: {str(error).partition(' was raised')[0]}") from error
        if "required" in str(error) and str(error).endswith("'num_envs'"):
            raise SettingError("env asks for num_envs: set it") from error
        raise
    for wrap in wrappers:
        try:
            env = wrap(env)
        except (AssertionError, TypeError, AttributeError) as error:
            if libraries.has_agents(env):
                raise SettingError(_WRAPS_ONE_AGENT) from error
            _check_class(env, "for its wrappers, ")
            raise
    return libraries.with_reports(env, lineup)


def _check_class(env: object, purpose: str = "") -> None:
    if not isinstance(env, (gym.Env, VectorEnv)):
        is_old = any(base.__module__.startswith("gym.") for base in type(env).__mro__)
        hint = f". {OLD_API}" if is_old else ""
        if not is_old and not purpose and hasattr(env, "step"):
            hint = f". {CONTRACT}"
        other = "" if purpose else ", a PettingZoo environment, or a batched simulator"
        raise SettingError(
            f"{purpose}env must return a gymnasium Env or VectorEnv{other}; got {type(env).__name__}{hint}"
        )


def _in_worker(make: Callable[[], Any], lane: int) -> Lane:
    # Schedulers and terminals signal the whole group. Workers must outlive the parent's last checkpoint.
    if multiprocessing.current_process().name.startswith("Worker<"):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    return Lane(make(), lane)
