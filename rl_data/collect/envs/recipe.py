"""Builds and closes vector environments."""

import contextlib
import inspect
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any, NamedTuple
from unittest.mock import patch

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from rl_data.collect import placement, spaces
from rl_data.collect.envs import libraries
from rl_data.collect.envs.agent_groups import AgentGroups, Reports
from rl_data.collect.envs.lane import Env, Lane
from rl_data.collect.envs.patch import is_held
from rl_data.collect.envs.pool import WorkerPool, portable, usable_cores
from rl_data.collect.envs.registry import EnvSource, create, find_spec
from rl_data.collect.envs.results import OLD_API
from rl_data.collect.envs.simulator_adapter import CONTRACT, SimulatorAdapter, attribute
from rl_data.collect.envs.simulators import AUTORESET, IN_WORKERS, STOCK, Vector, is_instance
from rl_data.settings import SettingError, choice, count, positive, switch

MAX_ENVS = 2**20
MAX_WORKERS = 1_024
WORKER_TIMEOUT = 300.0

_SINGLE_AGENT_WRAPPER = (
    "env has several agents, and a wrapper failed on it. Gymnasium's wrappers, frame_stack and env.action_mask are for "
    "one agent: use PettingZoo's or SuperSuit's wrappers. Action masks need no setting"
)

Wrap = Callable[[Any], Any]
Space = gym.Space[Any]


class _OpenSimulator(NamedTuple):
    """A vector environment that `probe` built, kept so that `build` need not start a simulator a second time."""

    recipe: "EnvRecipe"
    arguments: dict[str, int]  # The `seed` and `rank` that its factory was given.
    envs: Vector
    device: str  # What `auto` meant when it was built.

    def is_misplaced(self, rank: int) -> bool:
        """Whether it was built on another GPU than the one that the Trainer has since given to `rank`."""
        inner = self.envs.unwrapped
        device = attribute(inner, "device") or attribute(getattr(inner, "simulator", None), "device")
        return str(device) == self.device != str(placement.device_for("auto", rank))


# By process id, because a forked child cannot use its parent's. Only one each: some simulators allow one instance.
_OPEN_SIMULATORS: dict[int, _OpenSimulator] = {}


class Probe(NamedTuple):
    """What building a recipe has shown. The spaces are those of one environment."""

    num_envs: int
    observation_space: Space
    action_space: Space
    is_single: bool = False  # The source returns one environment, and not a ready vector or a simulator.


@dataclass
class EnvRecipe:
    """How to build environments.

    Attributes:
        source: a Gymnasium id, or a function that returns a new `Env`, `VectorEnv` or batched simulator. If the
            function has a parameter `num_envs`, it gets the run's, and also `seed` and `rank` if it takes them.
        kwargs: the arguments of `source`.
        wrappers: applied in turn to what `source` returns.
        vector: `sync` runs the environments one after another in this process, `pool` in `workers` processes, `async`
            in a process each, and `native` in the id's own vector class.
        autoreset: `next_step`, `same_step` or `disabled`. With None, a vector environment must declare its mode.
        agent_groups: the groups of a multi-agent environment. `RLDataModule` sets it.
        workers: for `pool`. The default is one for each usable core; ranks on one machine share the cores.
        worker_timeout: for `pool` and `async`: the run ends if building, resetting or stepping one environment takes
            more seconds than this.
        final_obs: False is for a batched simulator that resets within the step and cannot give `info["final_obs"]`.
            The observation acted on then stands in for the last one, so a truncation bootstraps one step early.
        legacy_defaults: take the environment as formats 1 and 2 did. Loading a checkpoint of such a run sets it.
    """

    source: str | Callable[..., Any]
    kwargs: dict[str, Any] = field(default_factory=dict)
    wrappers: Sequence[Wrap] = ()
    vector: str = "sync"
    autoreset: str | None = None
    agent_groups: AgentGroups = field(default_factory=AgentGroups)
    workers: int | None = None
    worker_timeout: float = WORKER_TIMEOUT
    final_obs: bool = True
    legacy_defaults: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.source, str) and not callable(self.source):
            raise SettingError(
                f"env must be a Gymnasium id, or a function that returns an environment; got {self.source!r}"
            )
        choice("env.vector", self.vector, ("sync", "pool", "async", "native"))
        if self.workers is not None:
            self.workers = count("env.workers", self.workers, maximum=MAX_WORKERS)
            if self.vector != "pool":
                raise SettingError(f"env.workers has no effect with env.vector={self.vector}: set env.vector=pool")
        if positive("env.worker_timeout", self.worker_timeout) != WORKER_TIMEOUT and not self.uses_workers:
            raise SettingError(f"env.worker_timeout has no effect with env.vector={self.vector}: set env.vector=pool")
        if self.autoreset is not None:
            choice("env.autoreset", self.autoreset, AUTORESET)
        switch("env.final_obs", self.final_obs)

    @property
    def name(self) -> str | None:
        """The Gymnasium id, if `source` is one."""
        return self.source if isinstance(self.source, str) else None

    @property
    def uses_workers(self) -> bool:
        """Whether the environments run in worker processes."""
        return self.vector in ("pool", "async")

    def in_process(self) -> "EnvRecipe":
        """The same environments, without worker processes."""
        return replace(self, vector="sync", workers=None, worker_timeout=WORKER_TIMEOUT) if self.uses_workers else self

    def on_cores(self, cores: int | None) -> "EnvRecipe":
        """The same recipe, with `cores` as the default of a pool's `workers`."""
        return replace(self, workers=self.workers or cores) if self.vector == "pool" else self

    def probe(self, num_envs: int | None, seed: int = 0, rank: int = 0, copies: int = 1) -> Probe:
        """Build the environments in this process, and return their number and the spaces of one.

        The number is that of the vector which `source` returns, or `copies` if `source` returns one environment.
        A batched simulator stays open for the next `build`.
        """
        envs, is_single = self._build(copies, num_envs, 0, seed, rank)
        if isinstance(envs.unwrapped, STOCK) or self.vector == "native" or is_held(envs):
            close(envs)
        else:
            _OPEN_SIMULATORS[os.getpid()] = _OpenSimulator(
                self, self._factory_arguments(None, seed, rank), envs, str(placement.device_for("auto", rank))
            )
        return Probe(envs.num_envs, envs.single_observation_space, envs.single_action_space, is_single)

    def build(
        self, num_envs: int, for_training: bool = True, in_process: bool = False, seed: int = 0, rank: int = 0
    ) -> Vector:
        """A vector of `num_envs` environments. Release it with this module's `close`.

        Args:
            for_training: False accepts a vector environment of another size from `source`.
            in_process: True starts no workers, whatever `vector` is.
            seed: passed to a factory that has a parameter of this name.
            rank: likewise.
        """
        num_envs = count("num_envs", num_envs, maximum=MAX_WORKERS if self.vector == "async" else MAX_ENVS)
        workers = 0
        if self.uses_workers and not in_process:
            workers = num_envs if self.vector == "async" else self.workers or usable_cores()
        probed = _OPEN_SIMULATORS.get(os.getpid())
        matches = (
            probed
            and probed.envs.num_envs == num_envs
            and probed.arguments == self._factory_arguments(None, seed, rank)
        )
        if probed and probed.recipe is self and (matches or not for_training) and not probed.is_misplaced(rank):
            return _OPEN_SIMULATORS.pop(os.getpid()).envs
        envs, _ = self._build(num_envs, num_envs, workers, seed, rank)
        if for_training and num_envs != envs.num_envs:
            close(envs)
            raise SettingError(f"num_envs is {num_envs}, but env returned a vector of {envs.num_envs}")
        return envs

    def _build(self, copies: int, size: int | None, workers: int, seed: int, rank: int) -> tuple[Vector, bool]:
        """`copies` of a single environment, and True; or a ready vector of `size` (None: its default), and False."""
        if probed := _OPEN_SIMULATORS.pop(os.getpid(), None):
            close(probed.envs)
        source = find_spec(self.source) if isinstance(self.source, str) else self.source
        kwargs = self.kwargs | self._factory_arguments(size, seed, rank)
        make = partial(_make, source, kwargs, self.wrappers, self._agent_groups)
        # Some vector classes, such as ALE's, write their autoreset mode into the metadata that all others inherit.
        with patch.dict(VectorEnv.metadata, clear=True), placement.building_for(rank):
            made = self._native(source, copies) if self.vector == "native" else make()
            if isinstance(made, VectorEnv) and made.unwrapped.metadata is VectorEnv.metadata and VectorEnv.metadata:
                made.unwrapped.metadata = dict(VectorEnv.metadata)
        made = libraries.adapt(made, size, self.autoreset, rank, self.legacy_defaults)
        _check_class(made)
        if isinstance(made, VectorEnv):
            return self._checked_vector(made), False
        if not workers:
            return self._sync(made, make, copies), True
        with contextlib.closing(made):
            spaces.check(made.observation_space, made.action_space)
            pool = WorkerPool(self._worker_factory(source, kwargs, made), made, copies, workers, self.worker_timeout)
        pool.start(seed)  # Only after `made` is closed, since it may hold a port or a licence that a worker needs.
        return pool, True

    @property
    def _agent_groups(self) -> AgentGroups:
        return replace(self.agent_groups, legacy_defaults=self.legacy_defaults)

    def _checked_vector(self, envs: Vector) -> Vector:
        try:
            if self.uses_workers and not self.legacy_defaults:
                raise SettingError(
                    f"env.vector={self.vector} needs an env that returns a single environment, but it returned a "
                    "vector environment or a batched simulator. Set env.vector=sync"
                )
            spaces.check(envs.single_observation_space, envs.single_action_space)
        except SettingError:
            close(envs)
            raise
        return envs

    def _factory_arguments(self, num_envs: int | None, seed: int, rank: int) -> dict[str, int]:
        """Those of these arguments that `source` takes. A factory of one environment gets only required ones."""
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
        kwargs = self.kwargs if self.legacy_defaults else libraries.native_defaults(spec) | self.kwargs
        envs = gym.make_vec(spec, num_envs, vectorization_mode="vector_entry_point", **kwargs)
        for wrap in self.wrappers:
            envs = wrap(envs)
        return envs

    def _sync(self, first: Env, make: Callable[[], Any], num_envs: int) -> Vector:
        with contextlib.ExitStack() as on_failure:
            made = [on_failure.enter_context(contextlib.closing(first))]
            spaces.check(first.observation_space, first.action_space)
            for _ in range(num_envs - 1):
                made.append(on_failure.enter_context(contextlib.closing(make())))
            lanes = [partial(Lane, env, lane) for lane, env in enumerate(made)]
            envs = SyncVectorEnv(lanes, autoreset_mode=AUTORESET[self.autoreset or "next_step"])
            on_failure.pop_all()
            return envs

    def _worker_factory(self, source: EnvSource, kwargs: dict[str, Any], example: Env) -> Callable[[], Env]:
        """A function that builds environments like `example`, and whose pickle imports no module that needs torch."""
        build = partial(gym.make, portable(source)) if isinstance(source, EnvSpec) else source
        wrappers = list(self.wrappers)
        if isinstance(example.observation_space, Reports):
            adapter: Callable[..., Env] = type(example)
            wrappers.append(partial(adapter, agent_groups=self._agent_groups))
        return lambda: reduce(lambda env, wrap: wrap(env), wrappers, build(**kwargs))  # A lambda is pickled by value.


def method_of(envs: Vector, name: str) -> Callable[..., Any] | None:
    """A method of the first environment, or of a native vector class. None if there is no such method."""
    inner = envs.unwrapped
    if isinstance(inner, SyncVectorEnv):
        return inner.envs[0].get_wrapper_attr(name) if inner.envs[0].has_wrapper_attr(name) else None
    if isinstance(inner, IN_WORKERS):
        return (lambda *given: inner.call(name, *given)[0]) if inner.call("has_wrapper_attr", name)[0] else None
    method: Callable[..., Any] | None = attribute(
        inner.simulator if isinstance(inner, SimulatorAdapter) else inner, name
    )
    return method


def close(envs: Vector) -> None:
    """Close `envs`, unless an adapter is using it. Kills the hung workers of a user's `AsyncVectorEnv`."""
    inner = envs.unwrapped
    if is_held(envs):
        return
    if not isinstance(inner, AsyncVectorEnv):
        envs.close()
        return
    try:
        # While a call is pending, Gymnasium's `close` would wait for its replies for ever.
        if all(process.is_alive() for process in inner.processes) and inner._state.value == "default":
            envs.close()
    except (EOFError, OSError):
        pass
    finally:
        inner.closed = True
        for process in inner.processes:
            process.kill()
            process.join()


def _make(source: EnvSource, kwargs: dict[str, Any], wrappers: Sequence[Wrap], agent_groups: AgentGroups) -> Any:
    """One result of `source`, wrapped. A multi-agent environment also gets its adapter."""
    env = create(source, kwargs)
    for wrap in wrappers:
        try:
            env = wrap(env)
        except (AssertionError, TypeError, AttributeError) as error:
            if libraries.has_agents(env):
                raise SettingError(_SINGLE_AGENT_WRAPPER) from error
            _check_class(env, "for its wrappers, ")
            raise
    return libraries.with_reports(env, agent_groups)


def _check_class(env: object, purpose: str = "") -> None:
    if not isinstance(env, (gym.Env, VectorEnv)):
        is_old = is_instance(env, "gym.core.Env")
        hint = f". {OLD_API}" if is_old else ""
        if not is_old and not purpose and hasattr(env, "step"):
            hint = f". {CONTRACT}"
        other = "" if purpose else ", a PettingZoo environment, or a batched simulator"
        raise SettingError(
            f"{purpose}env must return a gymnasium Env or VectorEnv{other}; got {type(env).__name__}{hint}"
        )
