"""Runs a fixed number of Ray actors, and replaces those that die, hang or raise."""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from time import monotonic
from typing import Any

from rl_data.collect.actors.options import RayOptions
from rl_data.collect.actors.worker import Worker
from rl_data.settings import RunError, SettingError, require

RESULTS_TO_RESET_FAILURES = 100  # After this many results in a row, an actor's count of failures is reset.
_POLL_SECONDS = 0.25  # How often the deadlines are checked.
_CLOSING_SECONDS = 5.0
Ref = Any  # Ray's reference to an object, or to an actor.


class ActorStatus(Enum):
    """What an actor is doing."""

    PLACING = auto()  # Ray is finding resources and starting the process.
    OPENING = auto()  # It is building the agent and the environments.
    IDLE = auto()
    BUSY = auto()


@dataclass
class _ActorState:
    handle: Ref
    status: ActorStatus = ActorStatus.IDLE
    job: Ref = None
    deadline: float = 0.0
    failures: int = 0
    results: int = 0  # since the last failure

    def submit(self, status: ActorStatus, method: str, arguments: Sequence[object], seconds: float) -> None:
        self.job = getattr(self.handle, method).remote(*arguments)
        self.status = status
        self.deadline = monotonic() + seconds


class ActorPool:
    """Numbered actors, each with at most one job. A failed job is lost; its actor is replaced and becomes idle.

    Args:
        open_arguments: from an actor's number to the arguments of its `Worker.open`.
    """

    def __init__(self, options: RayOptions, size: int, open_arguments: Callable[[int], Sequence[object]]) -> None:
        self.ray = require("ray", "ray")
        self.options = options
        self.size = size
        self.open_arguments = open_arguments
        self.actors: dict[int, _ActorState] = {}
        self.started = False
        self.resource_needs = f"Each of actors={size} needs ray.cpus={options.cpus:g} and ray.gpus={options.gpus:g}"
        resources = {"num_cpus": options.cpus, "num_gpus": options.gpus}
        self.actor_class = self.ray.remote(**resources, scheduling_strategy="SPREAD", enable_task_events=False)(Worker)

    def start(self) -> None:
        """Start all actors and wait until they are open. An error here is raised at once, without a restart."""
        options = self.options
        total = self.ray.cluster_resources()
        if self.size * options.cpus > total.get("CPU", 0) or self.size * options.gpus > total.get("GPU", 0):
            message = f"The run waits for more nodes. {self.resource_needs}, and the cluster has {_amounts(total)}."
            warnings.warn(message, stacklevel=1)
        for number in range(self.size):
            self._spawn(number)
        while len(self.numbers(ActorStatus.IDLE)) < self.size:
            self.wait(for_all=True)
        self.started = True

    def numbers(self, *statuses: ActorStatus) -> list[int]:
        """The numbers of the actors that have one of `statuses`."""
        return [number for number, actor in self.actors.items() if actor.status in statuses]

    def put(self, value: object) -> Ref:
        """Put `value` in Ray's object store, from which each node fetches it once. Pass the result to `submit`."""
        return self.ray.put(value)

    def submit(self, number: int, method: str, *arguments: object, timeouts: int = 1) -> None:
        """Start the `Worker`'s `method` on an idle actor. It must return within `timeouts` times `ray.timeout`."""
        self.actors[number].submit(ActorStatus.BUSY, method, arguments, timeouts * self.options.timeout)

    def wait(self, for_all: bool) -> list[tuple[int, object]]:
        """The finished jobs, as pairs of an actor's number and its result. Waits briefly if there are none.

        An actor for which Ray finds no resources is an error only if the caller waits `for_all`, or no actor runs.
        """
        jobs = {actor.job: number for number, actor in self.actors.items() if actor.job is not None}
        done = self.ray.wait(list(jobs), num_returns=len(jobs), timeout=0)[0]
        done = done or self.ray.wait(list(jobs), timeout=_POLL_SECONDS)[0]
        results = [result for job in done for result in self._read_result(jobs[job])]
        self._check_deadlines(for_all)
        return results

    def close(self) -> None:
        """Give the actors a few seconds to close their environments, then kill them."""
        opened = self.numbers(ActorStatus.IDLE, ActorStatus.BUSY)
        try:
            if closing := [self.actors[number].handle.close.remote() for number in opened]:
                self.ray.wait(closing, num_returns=len(closing), timeout=_CLOSING_SECONDS)
        finally:
            while self.actors:
                self._kill(self.actors.popitem()[1])

    def _spawn(self, number: int, failures: int = 0) -> None:
        self.actors[number] = _ActorState(self.actor_class.remote(), failures=failures)
        self.actors[number].submit(ActorStatus.PLACING, "outlive_sigterm", (), self.options.start_timeout)

    def _kill(self, actor: _ActorState) -> None:
        with contextlib.suppress(self.ray.exceptions.RayError):
            self.ray.kill(actor.handle)

    def _read_result(self, number: int) -> list[tuple[int, object]]:
        """Read an actor's finished job. Returns its result, unless it failed or was a part of starting the actor."""
        actor = self.actors[number]
        try:
            result = self.ray.get(actor.job)
        except self.ray.exceptions.RayTaskError as error:
            own: BaseException = error.cause
            own.add_note(f"It was raised in actor {number}:\n{error.traceback_str}")
            self._replace(number, own, f"raised {own!r}")
            return []
        except self.ray.exceptions.RayError as error:
            self._replace(number, RunError(f"actor {number} died: {error}"), "died")
            return []
        status = actor.status
        actor.job = None
        actor.status = ActorStatus.IDLE
        if status == ActorStatus.PLACING:
            actor.submit(ActorStatus.OPENING, "open", self.open_arguments(number), self.options.start_timeout)
        if status != ActorStatus.BUSY:
            return []
        actor.results += 1
        if actor.results == RESULTS_TO_RESET_FAILURES:
            actor.failures = 0
        return [(number, result)]

    def _check_deadlines(self, for_all: bool) -> None:
        now = monotonic()
        late = [number for number, each in self.actors.items() if each.job is not None and now > each.deadline]
        starting = f"ray.start_timeout={self.options.start_timeout:g} seconds"
        unplaced = 0
        for number in late:
            actor = self.actors[number]
            if self.ray.wait([actor.job], timeout=0, fetch_local=False)[0]:
                continue  # It has finished, and its result is being transferred.
            if actor.status == ActorStatus.PLACING:
                unplaced += 1
                continue
            limit = f"ray.timeout={self.options.timeout:g} seconds" if actor.status == ActorStatus.BUSY else starting
            self._replace(number, RunError(f"actor {number} hangs: it gave no answer within {limit}"), "hangs")
        if unplaced and (for_all or unplaced == self.size):
            raise RunError(
                f"{unplaced} of {self.size} actors did not start within {starting}. {self.resource_needs}, and "
                f"{_amounts(self.ray.available_resources())} are free. Add nodes, or lower one of these settings"
            )

    def _replace(self, number: int, error: BaseException, what: str) -> None:
        actor = self.actors.pop(number)
        self._kill(actor)
        if isinstance(error, SettingError) or not self.started:
            raise error from None
        if actor.failures == self.options.restarts:
            error.add_note(f"Actor {number} has been replaced ray.restarts={actor.failures} times, so the run ends.")
            raise error from None
        warnings.warn(
            f"Actor {number} {what}. It is replaced, and its open episodes are truncated "
            f"(restart {actor.failures + 1} of {self.options.restarts}).",
            stacklevel=1,
        )
        self._spawn(number, actor.failures + 1)


def _amounts(resources: dict[str, float]) -> str:
    return f"{resources.get('CPU', 0):g} CPUs and {resources.get('GPU', 0):g} GPUs"
