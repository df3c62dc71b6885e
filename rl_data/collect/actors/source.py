"""The source whose environments are stepped by Ray's actors."""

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
from rl_data.collect.collector import Source
from rl_data.collect.envs.registry import find_spec
from rl_data.collect.seeds import TRAIN, derive
from rl_data.collect.task import Task
from rl_data.protocols import Episodes, Experience, Policy, Progress, Seconds, Seeds, Sink, State
from rl_data.settings import SettingError


@dataclass(frozen=True)
class LearnerInfo:
    """What a `RaySource` must know of the run that it collects for."""

    progress: Progress
    original: Callable[[Policy], LearnerPolicy]
    takes_lag: Callable[[Policy], bool]  # Whether the agent can learn from steps that older weights took.
    replays: bool  # Any lanes may then fill a round.
    updates_per_round: Callable[[], int]
    frame_stack: int
    averages: Averages


class RaySource(Source):
    """Each of `actors` has an equal share of the lanes for good, and is asked for one chunk at a time.

    A round is as many chunks as there are actors: one from each or, for replay, those that come first. So updates and
    steps keep their ratio, and at most two rounds of steps are under way.

    Attributes:
        stamps: whether steps get the extra `POLICY_VERSION`. A buffer that began without it cannot take it.
    """

    def __init__(self, task: Task, seconds: Seconds, actors: int, options: RayOptions, learner: LearnerInfo) -> None:
        super().__init__(task, seconds)
        self.actors = actors
        self.options = options
        self.learner = learner
        self.stamps = True
        self.closing = contextlib.ExitStack()
        self._forget()

    def _forget(self) -> None:
        """Let go of all that lies in the object store."""
        self.crew: ActorPool | None = None
        self.brief: Ref = None
        self.news: Ref = None  # Of the agent as it is now, once it is shared.
        self.arrived: list[tuple[int, WorkerResult]] = []  # With their actors' numbers, and not yet asked for.
        self.broken: set[int] = set()  # Actors that lost a chunk, and so must begin new episodes.

    def open(self, actor: Policy, seeds: Seeds) -> bool:
        """Start the actors. Their episodes are always new."""
        self.close()
        self.original = self.learner.original(actor)
        self.overlaps = self.options.max_lag > 0 and self.learner.takes_lag(actor)
        self.races = self.overlaps and self.learner.replays
        self.seeds = self._shared_out(seeds)
        self.beginnings = [0] * self.actors
        brief = self._brief()
        with contextlib.ExitStack() as closing:
            closing.enter_context(cluster.connected(self.options, self.actors))
            closing.callback(self._forget)
            self.crew = ActorPool(self.options, self.actors, self._opening)
            closing.callback(self.crew.close)
            self.brief = self.crew.share(brief)
            self.crew.start()
            self.closing = closing.pop_all()
        return False

    def collect(self, actor: Policy, steps: int, sink: Sink) -> Iterator[Experience]:
        """`steps` vector steps' worth. In replay, quick actors make up for slow ones."""
        crew = self._crew()
        started = perf_counter()
        self.news = None
        while self._fresh(steps) < self.actors:
            self._ask(steps, again=self.races)
            self._receive(for_all=not self.races)
        self.arrived.sort(key=lambda each: each[1].version)  # The oldest go first, and an actor's stay in order.
        taken = self.arrived[: self.actors]
        del self.arrived[: self.actors]
        if self.races:
            self._ask(steps)
        self.learner.averages.add("actors/waited", perf_counter() - started)
        self.learner.averages.add("actors/working", len(crew.numbers(ActorStatus.IDLE, ActorStatus.BUSY)))
        self.lag = self.learner.progress.updates_done - taken[0][1].version
        by_actor: list[list[chunks.Chunk]] = [[] for _ in range(self.actors)]
        for number, delivery in taken:
            by_actor[number].append(self._accept(delivery))
        return chunks.unpack(by_actor, self.learner.frame_stack)

    def expect(self, actor: Policy, steps: int, updates_done: int) -> None:
        """Have the actors take the next round during this one's updates, if the agent can learn from that."""
        if steps and self.overlaps and not self.races:
            self.news = None
            self._ask(steps)

    def evaluate(self, actor: Policy, episodes: int, seeds: Seeds) -> list[Episodes]:
        """In the actors if that was asked for and they run. A share that one fails at goes to the next that is idle."""
        crew = self.crew
        if crew is None:
            return super().evaluate(actor, episodes, seeds)
        if not self.options.evaluate or actor.module is not self.original.module:
            with self.original.acting():
                return super().evaluate(actor, episodes, seeds)
        self.news = None
        own_seeds = self._shared_out(seeds)
        shares = [len(range(part, episodes, self.actors)) for part in range(min(self.actors, episodes))]
        played: dict[int, list[Episodes]] = {}
        playing: dict[int, int] = {}  # Each actor's part.
        while len(played) < len(shares):
            unplayed = [part for part in range(len(shares)) if part not in played and part not in playing.values()]
            for number, part in zip(crew.numbers(ActorStatus.IDLE), unplayed, strict=False):
                crew.give(number, "evaluate", self._news(), shares[part], own_seeds[part], patience=shares[part])
                playing[number] = part
            played |= {playing[number]: result for number, result in self._receive(for_all=False)}
            playing = {number: playing[number] for number in crew.numbers(ActorStatus.BUSY) if number in playing}
        return [each for part in sorted(played) for each in played[part]]

    def load_state_dict(self, state: State | None) -> None:
        """Episodes are not saved, so that a save never waits for an actor, and a resume may have any number of them."""
        self.close()

    def close(self) -> None:
        """End the actors, and the Ray that was started for them."""
        with self.closing:
            super().close()

    def _crew(self) -> ActorPool:
        assert self.crew is not None
        return self.crew

    def _brief(self) -> bytes:
        task = self.task
        evaluates = task.evaluates and self.options.evaluate
        episodes = -(-task.eval_episodes // self.actors)
        own = replace(task, num_envs=task.num_envs // self.actors, evaluates=evaluates, eval_episodes=episodes)
        specs = [find_spec(recipe.name) for recipe in (task.recipe, task.eval_recipe) if recipe.name]
        threads = max(1, int(self.options.cpus))
        brief = WorkerConfig(own, specs, self.original.replicator(), self.learner.frame_stack, threads)
        try:
            return bytes(cloudpickle.dumps(brief))
        except Exception as error:
            raise SettingError(
                f"env cannot be sent to actors, because it cannot be pickled ({error}). Give an id, or a function "
                "that builds everything itself"
            ) from error

    def _opening(self, number: int) -> Sequence[object]:
        self.broken.discard(number)
        seat = WorkerSlot(number, self.actors, self.task.num_envs // self.actors)
        return [os.path.abspath(path) for path in sys.path], self.brief, seat, self._seeds(number), self._news()

    def _shared_out(self, seeds: Seeds) -> list[list[int]]:
        """Each actor's, so that a lane has the seed that it has without actors."""
        return [part.tolist() for part in np.split(np.array(seeds(self.task.num_envs)), self.actors)]

    def _seeds(self, number: int) -> list[int]:
        """For an actor's new episodes: other ones each time."""
        before = self.beginnings[number]
        self.beginnings[number] += 1
        return [derive(seed, 0, TRAIN, before) if before else seed for seed in self.seeds[number]]

    def _news(self) -> Ref:
        if self.news is None:
            self.news = self._crew().share(self.original.news())
        return self.news

    def _ask(self, steps: int, again: bool = False) -> None:
        """Set the idle actors to work: only with `again` those too whose last chunk still waits."""
        crew = self._crew()
        waiting = set() if again else {number for number, _ in self.arrived}
        for number in crew.numbers(ActorStatus.IDLE):
            if number not in waiting:
                anew = self._seeds(number) if number in self.broken else None
                self.broken.discard(number)
                crew.give(number, "collect", self._news(), self.learner.progress.updates_done, steps, anew)

    def _receive(self, for_all: bool) -> list[tuple[int, list[Episodes]]]:
        """Keep the chunks that have come, and give the evaluations."""
        results = self._crew().wait(for_all)
        self.arrived += [(number, result) for number, result in results if isinstance(result, WorkerResult)]
        return [(number, result) for number, result in results if isinstance(result, list)]

    def _fresh(self, steps: int) -> int:
        """How many chunks have arrived, once those that came too late are dropped."""
        oldest = self.learner.progress.updates_done - self.options.max_lag * self.learner.updates_per_round()
        kept = []
        for number, delivery in self.arrived:
            if delivery.version >= oldest and len(delivery.chunk.active) == steps:
                kept.append((number, delivery))
                continue
            self.broken.add(number)
            self.learner.averages.add("actors/dropped", 1.0)
            warnings.warn(
                f"Actor {number} took more than ray.max_lag={self.options.max_lag} rounds over its steps, so they are "
                "dropped and its episodes begin anew. If it is just slow, raise that.",
                stacklevel=1,
            )
        self.arrived = kept
        return len(kept)

    def _accept(self, delivery: WorkerResult) -> chunks.Chunk:
        """Log what came with a chunk, and give the chunk."""
        averages = self.learner.averages
        averages.add("actors/lag", self.learner.progress.updates_done - delivery.version)
        averages.add("actors/dropped", 0.0)
        for name, (total, count) in delivery.logged.items():
            averages.add(name, total, count)
        for part, seconds in delivery.seconds.items():
            self.seconds[part] += seconds / self.actors
        self.evaluation_cuts_episodes = delivery.evaluation_cuts_episodes
        chunk = delivery.chunk
        if POLICY_VERSION in chunk.fields["extras"]:
            raise SettingError(f"actors give each step the extra {POLICY_VERSION!r} themselves: rename yours")
        if self.stamps:
            chunk.fields["extras"][POLICY_VERSION] = np.full(chunk.active.shape, delivery.version)
        return chunk
