"""Keeps a number of Ray's actors at work, and replaces those that die, hang or raise."""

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

GOOD_RECORD = 100  # So many answers in a row clear an actor's failures.
_LOOK_EVERY = 0.25  # Seconds between looks at the deadlines.
_CLOSING_SECONDS = 5.0
Ref = Any  # Ray's reference to an object, or to an actor.


class ActorStatus(Enum):
    """What an actor is doing."""

    PLACING = auto()  # Ray looks for room, and starts its process.
    OPENING = auto()
    IDLE = auto()
    BUSY = auto()


@dataclass
class _Member:
    handle: Ref
    stage: ActorStatus = ActorStatus.IDLE
    job: Ref = None
    deadline: float = 0.0
    failures: int = 0
    answers: int = 0  # since the last failure

    def begin(self, stage: ActorStatus, method: str, arguments: Sequence[object], seconds: float) -> None:
        self.job = getattr(self.handle, method).remote(*arguments)
        self.stage = stage
        self.deadline = monotonic() + seconds


class ActorPool:
    """Actors by number, each with at most one job. A job that fails is lost: its actor is then `idle` again, later.

    Args:
        opening: the arguments of `Worker.open`, for an actor's number.
    """

    def __init__(self, options: RayOptions, size: int, opening: Callable[[int], Sequence[object]]) -> None:
        self.ray = require("ray", "ray")
        self.options = options
        self.size = size
        self.opening = opening
        self.members: dict[int, _Member] = {}
        self.started = False
        self.needs = f"Each of actors={size} needs ray.cpus={options.cpus:g} and ray.gpus={options.gpus:g}"
        resources = {"num_cpus": options.cpus, "num_gpus": options.gpus}
        self.kind = self.ray.remote(**resources, scheduling_strategy="SPREAD", enable_task_events=False)(Worker)

    def start(self) -> None:
        """Have every actor open. An error in that is no passing fault, and is raised at once."""
        options = self.options
        total = self.ray.cluster_resources()
        if self.size * options.cpus > total.get("CPU", 0) or self.size * options.gpus > total.get("GPU", 0):
            message = f"The run waits for more nodes. {self.needs}, and the cluster has {_amounts(total)}."
            warnings.warn(message, stacklevel=1)
        for number in range(self.size):
            self._hire(number)
        while len(self.numbers(ActorStatus.IDLE)) < self.size:
            self.wait(for_all=True)
        self.started = True

    def numbers(self, *stages: ActorStatus) -> list[int]:
        """The actors at any of `stages`."""
        return [number for number, member in self.members.items() if member.stage in stages]

    def share(self, value: object) -> Ref:
        """`value` in the object store, from which each node fetches it once. Give the result as an argument."""
        return self.ray.put(value)

    def give(self, number: int, method: str, *arguments: object, patience: int = 1) -> None:
        """Have an idle actor call a `Worker`'s `method`, within `patience` times the timeout."""
        self.members[number].begin(ActorStatus.BUSY, method, arguments, patience * self.options.timeout)

    def wait(self, for_all: bool) -> list[tuple[int, object]]:
        """The results that have come, with their actors' numbers, after a short wait if there were none.

        Unless the caller waits `for_all`, an actor that finds no room is waited for as long as any other works.
        """
        jobs = {member.job: number for number, member in self.members.items() if member.job is not None}
        done = self.ray.wait(list(jobs), num_returns=len(jobs), timeout=0)[0]
        done = done or self.ray.wait(list(jobs), timeout=_LOOK_EVERY)[0]
        results = [result for job in done for result in self._take(jobs[job])]
        self._check_deadlines(for_all)
        return results

    def close(self) -> None:
        """End all actors, after a moment in which they can close their environments."""
        opened = self.numbers(ActorStatus.IDLE, ActorStatus.BUSY)
        try:
            if closing := [self.members[number].handle.close.remote() for number in opened]:
                self.ray.wait(closing, num_returns=len(closing), timeout=_CLOSING_SECONDS)
        finally:
            while self.members:
                self._dismiss(self.members.popitem()[1])

    def _hire(self, number: int, failures: int = 0) -> None:
        self.members[number] = _Member(self.kind.remote(), failures=failures)
        self.members[number].begin(ActorStatus.PLACING, "outlive_sigterm", (), self.options.start_timeout)

    def _dismiss(self, member: _Member) -> None:
        with contextlib.suppress(self.ray.exceptions.RayError):
            self.ray.kill(member.handle)

    def _take(self, number: int) -> list[tuple[int, object]]:
        """Read an actor's finished job. Gives its result, if it has one for the caller."""
        member = self.members[number]
        try:
            result = self.ray.get(member.job)
        except self.ray.exceptions.RayTaskError as error:
            own: BaseException = error.cause
            own.add_note(f"It was raised in actor {number}:\n{error.traceback_str}")
            self._replace(number, own, f"raised {own!r}")
            return []
        except self.ray.exceptions.RayError as error:
            self._replace(number, RunError(f"actor {number} died: {error}"), "died")
            return []
        stage = member.stage
        member.job = None
        member.stage = ActorStatus.IDLE
        if stage == ActorStatus.PLACING:
            member.begin(ActorStatus.OPENING, "open", self.opening(number), self.options.start_timeout)
        if stage != ActorStatus.BUSY:
            return []
        member.answers += 1
        if member.answers == GOOD_RECORD:
            member.failures = 0
        return [(number, result)]

    def _check_deadlines(self, for_all: bool) -> None:
        now = monotonic()
        late = [number for number, each in self.members.items() if each.job is not None and now > each.deadline]
        starting = f"ray.start_timeout={self.options.start_timeout:g} seconds"
        unplaced = 0
        for number in late:
            member = self.members[number]
            if self.ray.wait([member.job], timeout=0, fetch_local=False)[0]:
                continue  # Its answer is on the way.
            if member.stage == ActorStatus.PLACING:
                unplaced += 1
                continue
            limit = f"ray.timeout={self.options.timeout:g} seconds" if member.stage == ActorStatus.BUSY else starting
            self._replace(number, RunError(f"actor {number} hangs: it gave no answer within {limit}"), "hangs")
        if unplaced and (for_all or unplaced == self.size):
            raise RunError(
                f"{unplaced} of {self.size} actors did not start within {starting}. {self.needs}, and "
                f"{_amounts(self.ray.available_resources())} are free. Add nodes, or lower one of these settings"
            )

    def _replace(self, number: int, error: BaseException, what: str) -> None:
        member = self.members.pop(number)
        self._dismiss(member)
        if isinstance(error, SettingError) or not self.started:
            raise error from None
        if member.failures == self.options.restarts:
            error.add_note(f"Actor {number} has been replaced ray.restarts={member.failures} times, so the run ends.")
            raise error from None
        warnings.warn(
            f"Actor {number} {what}. It is replaced, and its open episodes are truncated "
            f"(restart {member.failures + 1} of {self.options.restarts}).",
            stacklevel=1,
        )
        self._hire(number, member.failures + 1)


def _amounts(resources: dict[str, float]) -> str:
    return f"{resources.get('CPU', 0):g} CPUs and {resources.get('GPU', 0):g} GPUs"
