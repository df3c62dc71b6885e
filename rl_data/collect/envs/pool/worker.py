"""What runs in a worker process: it builds its share of the environments, and answers the pool's requests."""

import contextlib
import copy
import os
import pickle
import random
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import cloudpickle
import gymnasium as gym
import numpy as np

from rl_data import nest_core as nest
from rl_data.collect.envs.calls import is_plain
from rl_data.collect.envs.lane import SAME_OBJECT, Env, Info, Lane, Step
from rl_data.collect.envs.pool.copies import Checksums, CopiedState, user_modules
from rl_data.collect.envs.pool.shared import LANE, NO_LANE, REPLAYED_STEPS, Layout, SharedArrays
from rl_data.collect.spaces import require_same
from rl_data.conversion import DataError
from rl_data.nest_core import Nest
from rl_data.settings import RunError

# Schedulers send these to every process of a job. A worker must survive until the parent has saved its checkpoint.
IGNORED_SIGNALS = ("SIGTERM", "SIGINT", "SIGUSR1")
Infos = list[tuple[int, Info]]  # Each with its environment's number.


class WorkerSetup(NamedTuple):
    """What all workers of a pool start from."""

    layout: Layout
    make: bytes  # The pickled function that builds an environment.
    specs: list[bytes]  # Gymnasium's registry, pickled: the parent's program may have added to it.
    argv: list[str]
    seed: int


class Failure(NamedTuple):
    """The reply to a request that raised."""

    error: Exception


class Worker:
    """Its public methods are the requests. `open` comes first.

    Args:
        descriptor: the file that holds the `SharedArrays`.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._lanes: list[Lane] = []
        self._progress = np.array([NO_LANE, 0]).data  # A memoryview is quicker to write than an array.
        self._info_keys: Collection[str] | None = None
        self._sent_names: set[str] = set()

    def open(self, setup: WorkerSetup, number: int, lanes: range) -> None:
        """Be worker `number`, and build the environments `lanes`."""
        shared = self._shared = SharedArrays(self._descriptor, setup.layout)
        self._progress = shared.progress[number].data
        self._rows = rows = slice(lanes.start, lanes.stop)
        self._obs = nest.apply(lambda leaf: leaf[rows], shared.obs)
        sys.argv = setup.argv
        with warnings.catch_warnings(action="ignore"):  # The parent has built one environment, and shown them.
            for spec in setup.specs:
                with contextlib.suppress(Exception):  # If the factory needs this id, Gymnasium names it as missing.
                    loaded = pickle.loads(spec)
                    gym.registry[loaded.id] = loaded
            make: Callable[[], Env] = pickle.loads(setup.make)
            self._copied = CopiedState(make)
            _seed_globals(setup.seed + number)
            for lane in lanes:
                self._progress[LANE] = lane
                env = _ReportingLane(make(), lane, self._progress)
                self._lanes.append(env)
                names = "the first environment", f"environment {lane}"
                require_same(setup.layout[:2], (env.observation_space, env.action_space), names, "They must be equal")
                if lane == lanes.start:  # The first build may fill caches, as it did in the parent.
                    self.refuse_changes()
        if len({id(lane.unwrapped) for lane in self._lanes}) < len(lanes):
            raise DataError(SAME_OBJECT.format(setup.layout.num_envs))

    def refuse_changes(self) -> Checksums:
        """See `CopiedState`. Returns the checksums of the user's modules that this worker has imported."""
        self._copied.refuse_changes(user_modules())
        return self._copied.modules

    def step(self) -> tuple[Infos, Infos] | None:
        """Step with the shared actions, and reset ended episodes. Returns the steps' and resets' infos, if any."""
        shared, rows = self._shared, self._rows
        step_infos: Infos = []
        reset_infos: Infos = []
        steps = Lane.step_all(
            self._reporting(self._lanes),
            shared.actions[rows].copy(),  # An environment may keep its action.
            lambda info, index: self._add_info(step_infos, info, rows.start + index),
        )
        obs, shared.reward[rows], terminated, truncated, _ = zip(*steps, strict=True)
        shared.terminated[rows] = terminated
        shared.truncated[rows] = truncated
        nest.apply(_stack_into, self._obs, *obs)
        if any(terminated) or any(truncated):
            ended = (lane for lane, step in zip(self._lanes, steps, strict=True) if step[2] or step[3])
            for lane in self._reporting(ended):
                self._reset(lane, None, None, shared.first_obs, reset_infos)
        return (step_infos, reset_infos) if step_infos or reset_infos else None

    def reset(self, seeds: dict[int, int | None], options: dict[str, Any]) -> Infos:
        """Reset the environments whose numbers are the keys of `seeds`."""
        infos: Infos = []
        self._sent_names.clear()
        for lane in self._reporting(lane for lane in self._lanes if lane.lane in seeds):
            self._reset(lane, seeds[lane.lane], options, self._shared.obs, infos)
        return infos

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """As `SyncVectorEnv.call`."""
        results = []
        for lane in self._reporting(self._lanes):
            attribute = lane.get_wrapper_attr(name)
            results.append(attribute(*args, **kwargs) if callable(attribute) else attribute)
        return results

    def set_attr(self, name: str, values: list[Any]) -> None:
        """As `SyncVectorEnv.set_attr`, with a value for each of this worker's environments."""
        for lane, value in zip(self._reporting(self._lanes), values, strict=True):
            lane.set_wrapper_attr(name, value)

    def send_only(self, info_keys: Collection[str] | None) -> None:
        """See `WorkerPool.send_only`."""
        self._info_keys = info_keys

    def reply(self, request: bytes) -> bytes:
        """Run a pickled `(method, arguments)`. Returns its pickled result or `Failure`, and no bytes for None."""
        self._progress[LANE] = NO_LANE
        try:
            method, arguments = pickle.loads(request)
            result = getattr(self, method)(*arguments)
            self._progress[LANE] = NO_LANE
            return b"" if result is None else bytes(cloudpickle.dumps(result))
        except Exception as error:
            return _pickled_failure(error, self._progress[LANE])

    def close(self) -> None:
        """Close every environment, even if one raises."""
        with contextlib.ExitStack() as closing:
            for lane in self._lanes:
                closing.callback(lane.close)

    def _reporting(self, lanes: Iterable[Lane]) -> Iterator[Lane]:
        """Publishes each environment's number before it runs, so that the parent can name one that crashes or hangs."""
        progress = self._progress
        for lane in lanes:
            progress[LANE] = lane.lane
            yield lane

    def _reset(self, lane: Lane, seed: int | None, options: dict[str, Any] | None, out: Nest, infos: Infos) -> None:
        obs, info = lane.reset(seed=seed, options=options)
        nest.apply(lambda leaf, row: leaf.__setitem__(lane.lane, row), out, obs)
        self._add_info(infos, info, lane.lane)

    def _add_info(self, infos: Infos, info: Info, lane: int) -> None:
        wanted = info if self._info_keys is None else self._info_keys
        sent = {key: _sendable(info[key]) for key in wanted if key in info}
        if not self._sent_names.issuperset(info):  # Other names are sent once, for messages about misspelt keys.
            self._sent_names.update(info)
            sent = dict.fromkeys(info) | sent
        if sent:
            infos.append((lane, sent))


class _ReportingLane(Lane):
    """Counts the steps of a replay, so that a long one is not taken for a hang. Other steps use `Lane.step_all`."""

    def __init__(self, env: Env, lane: int, progress: memoryview) -> None:
        super().__init__(env, lane)
        self._shared_progress = progress

    def step(self, action: object) -> Step:
        self._shared_progress[REPLAYED_STEPS] += 1
        return super().step(action)


def main(socket_descriptor: int, memory_descriptor: int) -> None:
    """Answer requests until the parent closes the socket."""
    signals = [signal.Signals[name] for name in IGNORED_SIGNALS]
    for number in signals:
        signal.signal(number, lambda *_: None)  # With SIG_IGN, an environment could not stop its own subprocesses.
        signal.siginterrupt(number, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)
    if hasattr(os, "SCHED_BATCH"):
        # Otherwise the first worker to wake may preempt the parent before the other workers have their requests.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    os.set_inheritable(socket_descriptor, False)
    connection = Connection(socket_descriptor)
    with contextlib.closing(Worker(memory_descriptor)) as worker, contextlib.suppress(EOFError, ConnectionError):
        while True:
            connection.send_bytes(worker.reply(connection.recv_bytes()))


def _stack_into(out: np.ndarray, *rows: np.ndarray) -> None:
    out[...] = rows


def _seed_globals(seed: int) -> None:
    """Makes a run repeatable even if its environments draw from the global generators."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(seed)


def _sendable(value: object) -> object:
    """A copy of an entry of `info`, which the environment may change. What cannot be pickled becomes a bare object."""
    if isinstance(value, (int, float, np.generic)):
        return value
    if isinstance(value, dict):
        return {key: _sendable(part) for key, part in value.items()}
    try:
        return copy.deepcopy(value) if is_plain(value) else pickle.loads(cloudpickle.dumps(value))
    except Exception:
        return object()


def _pickled_failure(error: Exception, lane: int) -> bytes:
    """Pickling drops the traceback, so it travels as a note."""
    place = "an environment worker" if lane == NO_LANE else f"environment {lane}, in a worker process"
    note = f"It was raised in {place}:\n{''.join(traceback.format_exception(error)).rstrip()}"
    try:
        sent: Exception = pickle.loads(cloudpickle.dumps(error))
        sent.add_note(note)
        return bytes(cloudpickle.dumps(Failure(sent)))
    except Exception:  # It holds something that cannot be pickled, or its constructor takes other arguments.
        return pickle.dumps(Failure(RunError(f"{type(error).__name__}: {error}\n{note}")))
