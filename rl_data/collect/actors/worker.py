"""What runs in a Ray actor's process: a `Source`, and a copy of the agent."""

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
from rl_data.collect.config import CollectorConfig
from rl_data.collect.placement import using_devices
from rl_data.collect.seeds import EXPLORATION, FACTORY, derive, seed_globals
from rl_data.collect.source import Source
from rl_data.protocols import Episodes, Experience, Policy, Seconds
from rl_data.settings import SettingError


class WorkerSlot(NamedTuple):
    """An actor's number among the `actors` of its rank."""

    number: int
    actors: int
    num_envs: int  # of this actor


class WorkerPolicy(Policy, Protocol):
    """The agent's copy in an actor."""

    def load_update(self, update: object) -> None:
        """Apply what `LearnerPolicy.weight_update` returned."""


class LearnerPolicy(Protocol):
    """The learner's agent, as the source of the actors' copies and their updates."""

    @property
    def module(self) -> torch.nn.Module:
        """The agent itself."""

    def replicator(self) -> Callable[[WorkerSlot, Averages], WorkerPolicy]:
        """A picklable function that builds the copy. What the copy's `act` logs goes to the `Averages`."""

    def weight_update(self) -> object:
        """The current weights and the run's progress."""

    def acting(self) -> AbstractContextManager[None]:
        """A context for the learner's own calls of `act`. Attributes changed in it are not sent to the actors."""


class WorkerConfig(NamedTuple):
    """What all of a rank's actors start from."""

    task: CollectorConfig  # of one actor
    specs: list[EnvSpec]  # The learner's program may have registered them.
    replicate: Callable[[WorkerSlot, Averages], WorkerPolicy]
    frame_stack: int
    threads: int


class WorkerResult(NamedTuple):
    """The result of `Worker.collect`."""

    chunk: Chunk
    version: int  # The learner's `updates_done` for the weights that acted.
    logged: Sums
    seconds: Seconds
    evaluation_cuts_episodes: bool  # As in `Source`.


class Worker:
    """The class of a Ray actor. Call `open` first."""

    def open(
        self, paths: Sequence[str], pickled: bytes, slot: WorkerSlot, seeds: Sequence[int], update: object
    ) -> None:
        """Build the agent and the environments. `paths` is the learner's `sys.path`."""
        sys.path.extend(path for path in paths if path not in sys.path)
        try:
            self.config: WorkerConfig = pickle.loads(pickled)
        except ImportError as error:
            raise SettingError(
                f"an actor cannot import what the run needs ({error}): install it on every node"
            ) from None
        torch.set_num_threads(self.config.threads)
        gym.registry.update({spec.id: spec for spec in self.config.specs})
        task = self.config.task
        task = replace(task, seed=derive(task.seed, task.rank, FACTORY, 2, slot.number), cores=self.config.threads)
        # Ray hides no GPUs from an actor that reserves none, so the actors spread over all of them.
        self.own_gpu = partial(using_devices, [task.rank * slot.actors + slot.number])
        seed_globals(derive(seeds[0], task.rank, EXPLORATION))
        self.averages = Averages()
        self.agent = self.config.replicate(slot, self.averages)
        self.agent.load_update(update)
        self.source = Source(task, defaultdict(float))
        with self.agent.inference(), self.own_gpu():
            self.source.open(self.agent, partial(_extended_seeds, seeds))
        self.source.restarted = True

    def collect(self, update: object, version: int, steps: int, new_seeds: Sequence[int] | None) -> WorkerResult:
        """Take `steps` vector steps. With `new_seeds`, first truncate the open episodes and reset with those seeds."""
        self.agent.load_update(update)
        self.source.seconds.clear()
        with self.agent.inference():
            if new_seeds is not None:
                self.source.restart(self.agent, partial(_extended_seeds, new_seeds))
            taken = [self.source.step(self.agent) for _ in range(steps)]
        for step in taken:
            self.averages.add_all(step.log, "env/")
        transfer.sync_pending([*self.source.pending_reads(), *self.averages.pending_reads()])
        chunk = pack([_on_host(step) for step in taken], self.config.frame_stack)
        cuts = self.config.task.evaluates and self.source.evaluation_cuts_episodes
        return WorkerResult(chunk, version, self.averages.take(), dict(self.source.seconds), cuts)

    def evaluate(self, update: object, episodes: int, seeds: Sequence[int]) -> list[Episodes]:
        """Play greedy episodes."""
        self.agent.load_update(update)
        with self.own_gpu():
            return self.source.evaluate(self.agent, episodes, partial(_extended_seeds, seeds))

    def close(self) -> None:
        """Release the environments."""
        self.source.close()

    def outlive_sigterm(self) -> None:
        """Schedulers signal every process of a job. An actor must last until the learner has saved."""
        signal.signal(signal.SIGTERM, lambda number, frame: None)  # SIG_IGN would be inherited by subprocesses.
        if sys.platform != "win32":
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})


def _extended_seeds(seeds: Sequence[int], count: int) -> list[int]:
    """`count` seeds. More are derived for a vector environment that is larger than was asked for."""
    return [*seeds[:count], *(derive(seeds[0], 0, FACTORY, number) for number in range(len(seeds), count))]


def _on_host(step: Experience) -> Experience:
    """`step`, with a simulator's tensors converted to arrays."""
    if not isinstance(step.reward, torch.Tensor):
        return step
    arrays: Experience = nest.apply(lambda leaf: nest.to_numpy(leaf) if isinstance(leaf, torch.Tensor) else leaf, step)
    return arrays
