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
from rl_data.collect.envs.intake import OLD_API
from rl_data.collect.envs.lane import Env, Lane
from rl_data.collect.envs.patch import is_held
from rl_data.collect.envs.pool import WorkerPool, portable, usable_cores
from rl_data.collect.envs.registry import EnvSource, create, find_spec
from rl_data.collect.envs.simulator_adapter import CONTRACT, SimulatorAdapter, attribute
from rl_data.collect.envs.simulators import AUTORESET, IN_WORKERS, STOCK, Vector, is_instance
from rl_data.settings import SettingError, choice, count, positive

MAX_ENVS = 2**20
MAX_WORKERS = 1_024
WORKER_TIMEOUT = 300.0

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
        vector: `sync` runs the environments one after another in this process, `pool` in `workers` processes, `async`
            in a process each, and `native` in the id's own vector class.
        autoreset: `next_step`, `same_step` or `disabled`. None leaves it to a ready vector environment to declare.
        lineup: for an environment of several agents. `RLDataModule` fills it in.
        workers: for `pool`. The default is one for each usable core; ranks on one machine share the cores.
        worker_timeout: for `pool` and `async`: the run ends if building, resetting or stepping one environment takes
            more seconds than this.
        can_use_pool: whether `source` has been seen to return a single environment, and not a ready vector.
    """

    source: str | Callable[..., Any]
    kwargs: dict[str, Any] = field(default_factory=dict)
    wrappers: Sequence[Wrap] = ()
    vector: str = "sync"
    autoreset: str | None = None
    lineup: AgentGroups = field(default_factory=AgentGroups)
    workers: int | None = None
    worker_timeout: float = WORKER_TIMEOUT
    can_use_pool: bool = field(default=False, init=False, compare=False, repr=False)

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

    def probe(self, num_envs: int | None, seed: int = 0, rank: int = 0, copies: int = 1) -> tuple[int, Space, Space]:
        """A ready vector's size, or else `copies`, and one environment's spaces. The next `build` takes a ready one."""
        envs = self._build(copies, num_envs, 0, seed, rank)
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
            in_process: True starts no workers, whatever `vector` is.
            seed, rank: for a factory that asks for them.
        """
        num_envs = count("num_envs", num_envs, maximum=MAX_WORKERS if self.vector == "async" else MAX_ENVS)
        workers = 0
        if self.uses_workers and not in_process:
            workers = num_envs if self.vector == "async" else self.workers or usable_cores()
        spare = _SPARES.get(os.getpid())
        suits = spare and spare.envs.num_envs == num_envs and spare.identity == self._told(None, seed, rank)
        if spare and spare.recipe is self and (suits or not exact) and not spare.is_misplaced(rank):
            return _SPARES.pop(os.getpid()).envs
        envs = self._build(num_envs, num_envs, workers, seed, rank)
        if exact and num_envs != envs.num_envs:
            close(envs)
            raise SettingError(f"num_envs is {num_envs}, but env returned a vector of {envs.num_envs}")
        return envs

    def _build(self, copies: int, size: int | None, workers: int, seed: int, rank: int) -> Vector:
        """`copies` of a single environment, or one ready vector, whose `size` None leaves to the factory."""
        if spare := _SPARES.pop(os.getpid(), None):
            close(spare.envs)
        source = find_spec(self.source) if isinstance(self.source, str) else self.source
        kwargs = self.kwargs | self._told(size, seed, rank)
        make = partial(_make, source, kwargs, self.wrappers, self.lineup)
        # A vector class that writes to the metadata it inherits would declare its mode for all other classes too.
        with patch.dict(VectorEnv.metadata, clear=True), placement.building_for(rank):
            made = self._native(source, copies) if self.vector == "native" else make()
            if isinstance(made, VectorEnv) and made.unwrapped.metadata is VectorEnv.metadata and VectorEnv.metadata:
                made.unwrapped.metadata = dict(VectorEnv.metadata)
        made = libraries.adapt(made, size, self.autoreset, rank)
        _check_class(made)
        self.can_use_pool = not isinstance(made, VectorEnv)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(close if isinstance(made, VectorEnv) else type(made).close, made)
            if not isinstance(made, VectorEnv):
                spaces.check(made.observation_space, made.action_space)
            elif self.uses_workers:
                raise SettingError(
                    f"env.vector={self.vector} needs an env that returns a single environment, but it returned a "
                    "vector environment or a batched simulator, which steps its own. Set env.vector=sync"
                )
            else:
                spaces.check(made.single_observation_space, made.single_action_space)
            on_failure.pop_all()
        if isinstance(made, VectorEnv):
            return made
        if not workers:
            return self._sync(made, make, copies)
        with contextlib.closing(made):
            pool = WorkerPool(self._worker_factory(source, kwargs, made), made, copies, workers, self.worker_timeout)
        pool.start(seed)  # Only after `made` is closed, since it may hold a port or a licence that a worker needs.
        return pool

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

    def _sync(self, first: Env, make: Callable[[], Any], num_envs: int) -> Vector:
        with contextlib.ExitStack() as on_failure:
            made = [on_failure.enter_context(contextlib.closing(first))]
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
            wrappers.append(partial(adapter, lineup=self.lineup))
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


def _make(source: EnvSource, kwargs: dict[str, Any], wrappers: Sequence[Wrap], lineup: AgentGroups) -> Any:
    env = create(source, kwargs)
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
        is_old = is_instance(env, "gym.core.Env")
        hint = f". {OLD_API}" if is_old else ""
        if not is_old and not purpose and hasattr(env, "step"):
            hint = f". {CONTRACT}"
        other = "" if purpose else ", a PettingZoo environment, or a batched simulator"
        raise SettingError(
            f"{purpose}env must return a gymnasium Env or VectorEnv{other}; got {type(env).__name__}{hint}"
        )
