"""`RaySource`: collects a rank's steps from Ray actors."""

import contextlib
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from time import perf_counter

import cloudpickle
import numpy as np

from rl_data.averages import Averages
from rl_data.batch import POLICY_VERSION
from rl_data.collect.actors import chunks, cluster
from rl_data.collect.actors.actor_pool import ActorPool, ActorStatus, Ref
from rl_data.collect.actors.options import RayOptions
from rl_data.collect.actors.worker import LearnerPolicy, WorkerConfig, WorkerResult, WorkerSlot
from rl_data.collect.config import CollectorConfig
from rl_data.collect.envs.registry import find_spec
from rl_data.collect.seeds import TRAIN, derive
from rl_data.collect.source import Source
from rl_data.protocols import Episodes, Experience, Policy, Progress, Seconds, Seeds, Sink, State
from rl_data.settings import SettingError


@dataclass(frozen=True)
class LearnerInfo:
    """What a `RaySource` needs to know about the learner."""

    progress: Progress
    original: Callable[[Policy], LearnerPolicy]
    takes_lag: Callable[[Policy], bool]  # Whether the agent can learn from steps that older weights took.
    replays: bool  # With a replay buffer, fast actors may fill a round in place of slow ones.
    updates_per_round: Callable[[], int]
    frame_stack: int
    averages: Averages


class RaySource(Source):
    """Each of `actors` owns a fixed, equal share of the lanes, and collects one chunk of steps at a time.

    A round has as many chunks as there are actors: one from each or, with replay, the first ones to arrive. That
    keeps the ratio of updates to steps, and at most two rounds are in flight.

    Attributes:
        stamps: whether steps get the extra `POLICY_VERSION`. False if the buffer already holds steps without it.
    """

    def __init__(
        self, task: CollectorConfig, seconds: Seconds, actors: int, options: RayOptions, learner: LearnerInfo
    ) -> None:
        super().__init__(task, seconds)
        self.actors = actors
        self.options = options
        self.learner = learner
        self.stamps = True
        self.closing = contextlib.ExitStack()
        self._clear()

    def _clear(self) -> None:
        """Drop all references into Ray's object store."""
        self.pool: ActorPool | None = None
        self.config: Ref = None
        self.update: Ref = None  # The current weights, once they are in the object store.
        self.arrived: list[tuple[int, WorkerResult]] = []  # Unconsumed results, with their actors' numbers.
        self.needs_reset: set[int] = set()  # Actors that lost a chunk, and so must begin new episodes.

    def open(self, policy: Policy, seeds: Seeds) -> bool:
        """Start the actors. Returns False, because they always begin new episodes."""
        self.close()
        self.learner_policy = self.learner.original(policy)
        self.overlaps = self.options.max_lag > 0 and self.learner.takes_lag(policy)
        self.first_come = self.overlaps and self.learner.replays
        self.seeds = self._split_seeds(seeds)
        self.reset_counts = [0] * self.actors
        config = self._pickled_config()
        with contextlib.ExitStack() as closing:
            closing.enter_context(cluster.connected(self.options, self.actors))
            closing.callback(self._clear)
            self.pool = ActorPool(self.options, self.actors, self._open_arguments)
            closing.callback(self.pool.close)
            self.config = self.pool.put(config)
            self.pool.start()
            self.closing = closing.pop_all()
        return False

    def collect(self, policy: Policy, steps: int, sink: Sink) -> Iterator[Experience]:
        """One round of `steps` vector steps. With replay, fast actors make up for slow ones."""
        pool = self._open_pool()
        started = perf_counter()
        self.update = None
        while self._drop_stale(steps) < self.actors:
            self._request_chunks(steps, again=self.first_come)
            self._receive(for_all=not self.first_come)
        self.arrived.sort(key=lambda each: each[1].version)  # Stable, so each actor's chunks stay in order.
        taken = self.arrived[: self.actors]
        del self.arrived[: self.actors]
        if self.first_come:
            self._request_chunks(steps)
        self.learner.averages.add("actors/waited", perf_counter() - started)
        self.learner.averages.add("actors/working", len(pool.numbers(ActorStatus.IDLE, ActorStatus.BUSY)))
        self.lag = self.learner.progress.updates_done - taken[0][1].version
        by_actor: list[list[chunks.Chunk]] = [[] for _ in range(self.actors)]
        for number, result in taken:
            by_actor[number].append(self._accept(result))
        return chunks.unpack(by_actor, self.learner.frame_stack)

    def expect(self, policy: Policy, steps: int, updates_done: int) -> None:
        """Start collecting the next round during this round's updates, if the agent tolerates the lag."""
        if steps and self.overlaps and not self.first_come:
            self.update = None
            self._request_chunks(steps)

    def evaluate(self, policy: Policy, episodes: int, seeds: Seeds) -> list[Episodes]:
        """Evaluate in the actors with `ray.evaluate`, else locally. A failed actor's episodes go to an idle one."""
        pool = self.pool
        if pool is None:
            return super().evaluate(policy, episodes, seeds)
        if not self.options.evaluate or policy.module is not self.learner_policy.module:
            with self.learner_policy.acting():
                return super().evaluate(policy, episodes, seeds)
        self.update = None
        own_seeds = self._split_seeds(seeds)
        shares = [len(range(part, episodes, self.actors)) for part in range(min(self.actors, episodes))]
        played: dict[int, list[Episodes]] = {}
        playing: dict[int, int] = {}  # From an actor's number to its index in `shares`.
        while len(played) < len(shares):
            unplayed = [part for part in range(len(shares)) if part not in played and part not in playing.values()]
            for number, part in zip(pool.numbers(ActorStatus.IDLE), unplayed, strict=False):
                pool.submit(
                    number, "evaluate", self._weight_update(), shares[part], own_seeds[part], timeouts=shares[part]
                )
                playing[number] = part
            played |= {playing[number]: result for number, result in self._receive(for_all=False)}
            playing = {number: playing[number] for number in pool.numbers(ActorStatus.BUSY) if number in playing}
        return [each for part in sorted(played) for each in played[part]]

    def load_state_dict(self, state: State | None) -> None:
        """Open episodes are not saved, so a save never waits for an actor, and a resume may change `actors`."""
        self.close()

    def close(self) -> None:
        """End the actors, and the Ray that was started for them."""
        with self.closing:
            super().close()

    def _open_pool(self) -> ActorPool:
        assert self.pool is not None
        return self.pool

    def _pickled_config(self) -> bytes:
        task = self.task
        evaluates = task.evaluates and self.options.evaluate
        episodes = -(-task.eval_episodes // self.actors)
        own = replace(task, num_envs=task.num_envs // self.actors, evaluates=evaluates, eval_episodes=episodes)
        specs = [find_spec(recipe.name) for recipe in (task.recipe, task.eval_recipe) if recipe.name]
        threads = max(1, int(self.options.cpus))
        config = WorkerConfig(own, specs, self.learner_policy.replicator(), self.learner.frame_stack, threads)
        try:
            return bytes(cloudpickle.dumps(config))
        except Exception as error:
            raise SettingError(
                f"env cannot be sent to actors, because it cannot be pickled ({error}). Give an id, or a function "
                "that builds everything itself"
            ) from error

    def _open_arguments(self, number: int) -> Sequence[object]:
        self.needs_reset.discard(number)
        slot = WorkerSlot(number, self.actors, self.task.num_envs // self.actors)
        return (
            [os.path.abspath(path) for path in sys.path],
            self.config,
            slot,
            self._seeds(number),
            self._weight_update(),
        )

    def _split_seeds(self, seeds: Seeds) -> list[list[int]]:
        """The seeds of each actor's lanes. A lane gets the same seed as in a run without actors."""
        return [part.tolist() for part in np.split(np.array(seeds(self.task.num_envs)), self.actors)]

    def _seeds(self, number: int) -> list[int]:
        """Seeds for an actor's reset, which differ at each restart."""
        before = self.reset_counts[number]
        self.reset_counts[number] += 1
        return [derive(seed, 0, TRAIN, before) if before else seed for seed in self.seeds[number]]

    def _weight_update(self) -> Ref:
        if self.update is None:
            self.update = self._open_pool().put(self.learner_policy.weight_update())
        return self.update

    def _request_chunks(self, steps: int, again: bool = False) -> None:
        """Have the idle actors collect. One whose last chunk is unconsumed is included only with `again`."""
        pool = self._open_pool()
        waiting = set() if again else {number for number, _ in self.arrived}
        for number in pool.numbers(ActorStatus.IDLE):
            if number not in waiting:
                new_seeds = self._seeds(number) if number in self.needs_reset else None
                self.needs_reset.discard(number)
                pool.submit(
                    number, "collect", self._weight_update(), self.learner.progress.updates_done, steps, new_seeds
                )

    def _receive(self, for_all: bool) -> list[tuple[int, list[Episodes]]]:
        """Add the finished chunks to `arrived`, and return the finished evaluations."""
        results = self._open_pool().wait(for_all)
        self.arrived += [(number, result) for number, result in results if isinstance(result, WorkerResult)]
        return [(number, result) for number, result in results if isinstance(result, list)]

    def _drop_stale(self, steps: int) -> int:
        """Drop the chunks with too much lag, and return how many remain."""
        oldest = self.learner.progress.updates_done - self.options.max_lag * self.learner.updates_per_round()
        kept = []
        for number, result in self.arrived:
            if result.version >= oldest and len(result.chunk.active) == steps:
                kept.append((number, result))
                continue
            self.needs_reset.add(number)
            self.learner.averages.add("actors/dropped", 1.0)
            warnings.warn(
                f"Actor {number} took more than ray.max_lag={self.options.max_lag} rounds over its steps, so they are "
                "dropped and its episodes restart. If it is only slow, raise ray.max_lag.",
                stacklevel=1,
            )
        self.arrived = kept
        return len(kept)

    def _accept(self, result: WorkerResult) -> chunks.Chunk:
        """Log the result's metrics, and return its chunk."""
        averages = self.learner.averages
        averages.add("actors/lag", self.learner.progress.updates_done - result.version)
        averages.add("actors/dropped", 0.0)
        for name, (total, count) in result.logged.items():
            averages.add(name, total, count)
        for part, seconds in result.seconds.items():
            self.seconds[part] += seconds / self.actors
        self.evaluation_cuts_episodes = result.evaluation_cuts_episodes
        chunk = result.chunk
        if POLICY_VERSION in chunk.fields["extras"]:
            raise SettingError(f"actors give each step the extra {POLICY_VERSION!r} themselves: rename yours")
        if self.stamps:
            chunk.fields["extras"][POLICY_VERSION] = np.full(chunk.active.shape, result.version)
        return chunk
