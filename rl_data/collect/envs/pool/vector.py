"""`WorkerPool`: a Gymnasium vector environment whose environments run in a few worker processes."""

import contextlib
import os
import pickle
import subprocess
import sys
import time
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, pairwise, repeat
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from rl_data import nest_core as nest
from rl_data.collect.envs.lane import Env, Info
from rl_data.collect.envs.layers import layers
from rl_data.collect.envs.pool.copies import CopiedState
from rl_data.collect.envs.pool.cores import usable_cores
from rl_data.collect.envs.pool.process import WorkerProcess
from rl_data.collect.envs.pool.shared import Layout, SharedArrays, anonymous_file
from rl_data.collect.envs.pool.worker import Failure, Infos, WorkerSetup
from rl_data.nest_core import Nest
from rl_data.settings import RunError, SettingError

_STEP = pickle.dumps(("step", ()))
_ABORT_SECONDS = 1.0  # After a failure, the workers get this long to close their environments.


class WorkerPool(VectorEnv[Nest, np.ndarray, np.ndarray]):
    """`num_envs` environments from `make`, each in a `Lane`, divided evenly among `num_workers` processes.

    Call `start` first.

    A step costs one small message to each worker and one back; actions and results lie in shared memory.

    The caller restarts ended episodes with `reset(options={"reset_mask": ended})`. That costs no message, because a
    worker resets an environment as soon as its episode ends.

    The `CopiedState` of all processes is checked at the start, after 1, 2, 4, 8... steps, and at each seeded reset and
    `call`. So every evaluation and every checkpoint is preceded by a check.

    Args:
        example: an environment from `make`, for its spaces and metadata.
        timeout: the seconds that one environment may take to be built, reset or stepped.

    Attributes:
        copy: False makes `reset` and `step` return views of the shared observations, which the next call overwrites.
    """

    autoreset_mode = AutoresetMode.DISABLED

    def __init__(self, make: Callable[[], Env], example: Env, num_envs: int, num_workers: int, timeout: float) -> None:
        self.num_envs = num_envs
        self.single_observation_space = example.observation_space
        self.single_action_space = example.action_space
        self.observation_space = batch_space(example.observation_space, num_envs)
        self.action_space = batch_space(example.action_space, num_envs)
        self.metadata = {**example.metadata, "autoreset_mode": self.autoreset_mode}
        self.render_mode = example.render_mode
        self.copy = True
        self.workers: list[WorkerProcess] = []
        self._timeout = timeout
        self._awaits_replies = False  # Stays True after a death, a hang or an interrupt.
        self._already_reset = np.zeros(num_envs, bool)  # The latest step ended their episodes.
        self._reset_infos: Infos = []
        self._owner = os.getpid()
        self._kill = weakref.finalize(self, _kill, self.workers, self._owner)
        self._layout = Layout(example.observation_space, example.action_space, num_envs, min(num_workers, num_envs))
        self._pickled_make = _pickled_factory(make)
        self._originals = make, [type(layer) for layer in layers(example)]  # `make` may find a class by its id.
        self._steps = 0

    def start(self, seed: int) -> None:
        """Start the workers, and wait until they have built the environments. `seed` is for their global generators."""
        try:
            self._start(WorkerSetup(self._layout, self._pickled_make, list(_pickled_registry()), sys.argv, seed))
            self._copied = CopiedState(self._originals)
            self._refuse_changes()
        except BaseException:
            self.close()
            raise

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Nest, Info]:
        """As `SyncVectorEnv.reset`. Returns the observations `[num_envs, ...]`, and the merged info."""
        options = dict(options or {})
        mask = options.pop("reset_mask", None)
        mask = np.ones(self.num_envs, bool) if mask is None else mask
        infos: Infos = []
        if seed is None and not options:
            done = mask & self._already_reset
            rows = done.nonzero()[0]
            nest.apply(lambda obs, first: obs.__setitem__(rows, first[rows]), self._shared.obs, self._shared.first_obs)
            infos += [(lane, info) for lane, info in self._reset_infos if done[lane]]
            pending = mask & ~done
        else:
            pending = mask
        self._already_reset &= ~mask
        if np.count_nonzero(pending):
            given: Sequence[int | None] = [None] * self.num_envs
            if seed is not None:
                self._refuse_changes()
                given = range(seed, seed + self.num_envs) if isinstance(seed, int) else seed
            seeds = [{lane: given[lane] for lane in worker.lanes if pending[lane]} for worker in self.workers]
            infos += chain(*self._ask_each("reset", [(own, options) for own in seeds]))
        return self._observations(), self._merged(infos)

    def step(self, actions: np.ndarray) -> tuple[Nest, np.ndarray, np.ndarray, np.ndarray, Info]:
        """As `VectorEnv.step`; all arrays are `[num_envs, ...]`. Where an episode ends, `obs` is its last."""
        if self._steps.bit_count() == 1:
            self._refuse_changes()
        self._steps += 1
        shared = self._shared
        shared.actions[...] = actions
        infos: Infos = []
        self._reset_infos = []
        for reply in self._exchange(repeat(_STEP)):
            if reply is not None:
                infos += reply[0]
                self._reset_infos += reply[1]
        terminated, truncated = shared.terminated.copy(), shared.truncated.copy()
        self._already_reset = terminated | truncated
        return self._observations(), shared.reward.copy(), terminated, truncated, self._merged(infos)

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call the method `name` of each environment, or read the attribute. Returns a result for each."""
        self._refuse_changes()
        return tuple(chain(*self._ask_all("call", name, args, kwargs)))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """The attribute `name` of each environment."""
        return self.call(name)

    def set_attr(self, name: str, values: object) -> None:
        """Set the attribute `name` of each environment. A list or a tuple has a value for each."""
        if not isinstance(values, (list, tuple)):
            values = [values] * self.num_envs
        if len(values) != self.num_envs:
            raise ValueError(f"set_attr got {len(values)} values for {self.num_envs} environments")
        self._ask_each("set_attr", [(name, [values[lane] for lane in worker.lanes]) for worker in self.workers])

    def render(self) -> tuple[Any, ...]:
        """A frame from each environment."""
        return self.call("render")

    def send_only(self, info_keys: Collection[str] | None) -> None:
        """Have the workers send only these entries of `info`, or all for None. Another name comes once, with None."""
        self._ask_all("send_only", info_keys)

    def close_extras(self, **kwargs: Any) -> None:
        """Let the workers close their environments, then kill any that remain."""
        if os.getpid() != self._owner:
            return
        deadline = time.monotonic() + (_ABORT_SECONDS if self._awaits_replies else self._timeout)
        try:
            for worker in self.workers:
                worker.request_exit()
            for worker in self.workers:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    worker.process.wait(max(0, deadline - time.monotonic()))
        finally:
            self._kill()
            self.workers.clear()
            vars(self).pop("_shared", None)  # Unmaps the memory, unless the caller still has a view of it.

    def _start(self, setup: WorkerSetup) -> None:
        if os.name != "posix":
            raise SettingError("env.vector=pool and async need Linux or macOS. Have env return an AsyncVectorEnv")
        count = setup.layout.num_workers
        shares = [range(*ends) for ends in pairwise(self.num_envs * number // count for number in range(count + 1))]
        threads = max(1, usable_cores() // count)
        with contextlib.ExitStack() as closing:
            try:
                memory = anonymous_file()
                closing.callback(os.close, memory)
                self._shared = SharedArrays(memory, setup.layout)
                for lanes, progress in zip(shares, self._shared.progress, strict=True):
                    self.workers.append(WorkerProcess(lanes, memory, progress, threads, self._timeout))
            except OSError as error:
                raise RunError(
                    f"{count} environment workers cannot be started ({error}). Use env.vector=pool with fewer "
                    "env.workers, or raise the system's limit"
                ) from None
        self._ask_each("open", [(setup, number, lanes) for number, lanes in enumerate(shares)])

    def _refuse_changes(self) -> None:
        for modules in self._ask_all("refuse_changes"):
            self._copied.modules |= modules
        self._copied.refuse_changes(self._copied.modules)

    def _ask_all(self, method: str, *arguments: object) -> list[Any]:
        return self._exchange(repeat(cloudpickle.dumps((method, arguments))))

    def _ask_each(self, method: str, arguments: Sequence[tuple[object, ...]]) -> list[Any]:
        return self._exchange([cloudpickle.dumps((method, own)) for own in arguments])

    def _exchange(self, requests: Iterable[bytes]) -> list[Any]:
        """Send each worker a request, and return the replies. If workers raised, raise the first one's error."""
        if self._awaits_replies or self.closed:
            raise RunError("the environment workers cannot be used: they are closed, or an earlier call did not finish")
        self._awaits_replies = True
        for worker, request in zip(self.workers, requests, strict=False):
            worker.send(request)
        replies = [worker.receive() for worker in self.workers]
        self._awaits_replies = False
        for reply in replies:
            if type(reply) is Failure:
                raise reply.error
        return replies

    def _observations(self) -> Nest:
        return nest.copy(self._shared.obs) if self.copy else self._shared.obs

    def _merged(self, infos: Infos) -> Info:
        merged: Info = {}
        for lane, info in infos:
            merged = self._add_info(merged, info, lane)
        return merged


def _kill(workers: list[WorkerProcess], owner: int) -> None:
    if os.getpid() == owner:  # A forked child, such as a DataLoader's worker, must leave them alone.
        for worker in workers:
            worker.kill()


def _pickled_factory(make: Callable[[], Env]) -> bytes:
    try:
        return bytes(cloudpickle.dumps(make))
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
        raise SettingError(
            f"env cannot be sent to worker processes ({error}). Create that object inside the function that builds "
            "the environment, or set env.vector=sync"
        ) from None


def _pickled_registry() -> Iterator[bytes]:
    for spec in gym.registry.values():
        with contextlib.suppress(Exception):  # An id that cannot be sent must not stop a run that does not use it.
            yield cloudpickle.dumps(portable(spec))


def portable(spec: EnvSpec) -> EnvSpec:
    """`spec` for another process, where an entry point such as "__main__:Maze" would not be found by name."""
    if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
        creator: Callable[..., Any] = load_env_creator(spec.entry_point)
        return replace(spec, entry_point=creator)
    return spec
