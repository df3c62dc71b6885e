"""What runs in an actor's process: a `Source`, and a replica of the agent."""

import pickle
import signal
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Protocol

import gymnasium as gym
import torch
from gymnasium.envs.registration import EnvSpec

from rl_data import nest, transfer
from rl_data.averages import Averages, Sums
from rl_data.collect.actors.chunks import Chunk, pack
from rl_data.collect.collector import Source
from rl_data.collect.placement import using_devices
from rl_data.collect.seeds import EXPLORATION, FACTORY, derive, seed_globals
from rl_data.collect.task import Task
from rl_data.protocols import Episodes, Experience, Policy, Seconds
from rl_data.settings import SettingError


class WorkerSlot(NamedTuple):
    """An actor's place in its rank."""

    number: int
    actors: int
    num_envs: int  # its own


class WorkerPolicy(Policy, Protocol):
    """The agent in an actor."""

    def follow(self, news: object) -> None:
        """Take what `LearnerPolicy.news` gave."""


class LearnerPolicy(Protocol):
    """The agent in the learner, as actors need it."""

    @property
    def module(self) -> torch.nn.Module:
        """The agent itself."""

    def replicator(self) -> Callable[[WorkerSlot, Averages], WorkerPolicy]:
        """A function that can be pickled. What the replica's `act` logs goes to the `Averages`."""

    def news(self) -> object:
        """The weights and the run's progress, as they are now."""

    def acting(self) -> AbstractContextManager[None]:
        """Around the learner's own calls of `act`. The attributes that these change are no news."""


class WorkerConfig(NamedTuple):
    """What all of a rank's actors start from."""

    task: Task  # of one actor
    specs: list[EnvSpec]  # The learner's program may have registered them.
    replicate: Callable[[WorkerSlot, Averages], WorkerPolicy]
    frame_stack: int
    threads: int


class WorkerResult(NamedTuple):
    """An actor's answer to `collect`."""

    chunk: Chunk
    version: int  # The updates that its weights had had.
    logged: Sums
    seconds: Seconds
    evaluation_cuts_episodes: bool  # As in `Source`.


class Worker:
    """Ray makes an actor of it. `open` comes first."""

    def open(self, paths: Sequence[str], brief: bytes, seat: WorkerSlot, seeds: Sequence[int], news: object) -> None:
        """Build the agent and the environments. `paths` are where the learner imports from."""
        sys.path.extend(path for path in paths if path not in sys.path)
        try:
            self.brief: WorkerConfig = pickle.loads(brief)
        except ImportError as error:
            raise SettingError(
                f"an actor cannot import what the run needs ({error}): install it on every node"
            ) from None
        torch.set_num_threads(self.brief.threads)
        gym.registry.update({spec.id: spec for spec in self.brief.specs})
        task = self.brief.task
        task = replace(task, seed=derive(task.seed, task.rank, FACTORY, 2, seat.number), cores=self.brief.threads)
        # Ray hides no GPUs from an actor that reserves none, so the actors spread over all of them.
        self.own_gpu = partial(using_devices, [task.rank * seat.actors + seat.number])
        seed_globals(derive(seeds[0], task.rank, EXPLORATION))
        self.averages = Averages()
        self.agent = self.brief.replicate(seat, self.averages)
        self.agent.follow(news)
        self.source = Source(task, defaultdict(float))
        with self.agent.inference(), self.own_gpu():
            self.source.open(self.agent, partial(_repeated, seeds))
        self.source.restarted = True

    def collect(self, news: object, version: int, steps: int, anew: Sequence[int] | None) -> WorkerResult:
        """Take `steps` vector steps. With the seeds `anew`, the open episodes are given up first."""
        self.agent.follow(news)
        self.source.seconds.clear()
        with self.agent.inference():
            if anew is not None:
                self.source.restart(self.agent, partial(_repeated, anew))
            taken = [self.source.step(self.agent) for _ in range(steps)]
        for step in taken:
            self.averages.add_all(step.log, "env/")
        transfer.sync_pending([*self.source.deferred(), *self.averages.deferred()])
        chunk = pack([_on_host(step) for step in taken], self.brief.frame_stack)
        cuts = self.brief.task.evaluates and self.source.evaluation_cuts_episodes
        return WorkerResult(chunk, version, self.averages.take(), dict(self.source.seconds), cuts)

    def evaluate(self, news: object, episodes: int, seeds: Sequence[int]) -> list[Episodes]:
        """Play greedy episodes."""
        self.agent.follow(news)
        with self.own_gpu():
            return self.source.evaluate(self.agent, episodes, partial(_repeated, seeds))

    def close(self) -> None:
        """Release the environments."""
        self.source.close()

    def outlive_sigterm(self) -> None:
        """Schedulers signal every process of a job. An actor must last until the learner has saved."""
        signal.signal(signal.SIGTERM, lambda number, frame: None)  # Unlike SIG_IGN, a simulator does not inherit it.
        if sys.platform != "win32":
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})


def _repeated(seeds: Sequence[int], count: int) -> list[int]:
    """`count` seeds, even for a ready vector environment that is larger than it was asked to be."""
    return [*seeds[:count], *(derive(seeds[0], 0, FACTORY, number) for number in range(len(seeds), count))]


def _on_host(step: Experience) -> Experience:
    """A simulator's tensors as arrays."""
    if not isinstance(step.reward, torch.Tensor):
        return step
    arrays: Experience = nest.apply(lambda leaf: nest.to_numpy(leaf) if isinstance(leaf, torch.Tensor) else leaf, step)
    return arrays
