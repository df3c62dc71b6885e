"""The loop: collect a round of steps, then serve its batches."""

from collections.abc import Callable, Sequence
from time import perf_counter

import numpy as np
from torch import Tensor

from rl_data import graphs, transfer
from rl_data.batch import POLICY_VERSION, Served
from rl_data.loop.metrics import Metrics
from rl_data.loop.schedule import Position, Schedule
from rl_data.protocols import Actor, DeviceWork, Experience, Feed, Outputs, Source


class Rounds:
    """Steps go from `source` to `feed`, and batches from `feed` to the caller, when `schedule` says so."""

    def __init__(self, source: Source, feed: Feed, schedule: Schedule, metrics: Metrics) -> None:
        self.source = source
        self.feed = feed
        self.schedule = schedule
        self.metrics = metrics
        self.served_at: float | None = None  # While the agent has a batch.
        self.stamps = False  # Whether to add `POLICY_VERSION`, in a run that began with actors and goes on without.
        # Called where a checkpoint is exact: before each batch, and between the rounds of the warm-up.
        self.listeners: list[Callable[[], None]] = []

    @property
    def position(self) -> Position:
        """How far the run has come."""
        return self.schedule.position

    def next_batch(self, actor: Actor) -> Served | None:
        """The next batch, after as many rounds as it takes. None once the run is over."""
        self.finish_batch({})
        while True:
            for listener in self.listeners:
                listener()
            if self.position.batches_left:
                break
            if self.schedule.out_of_rounds:
                return None
            self.position.batches_left = self.schedule.offline_round() or self._collect_round(actor)
        started = perf_counter()
        batch = self.feed.next_batch(actor, self.schedule)
        self.served_at = self.metrics.stopwatch.add("drawing", started)
        return batch

    def finish_batch(self, outputs: Outputs) -> None:
        """Take what `training_step` gave. After a round's last batch, report and evaluate if that is due."""
        if self.served_at is None:
            return
        learned = self.metrics.stopwatch.add("learning", self.served_at)
        self.served_at = None
        self.position.updates_done += 1
        self.position.batches_left -= 1
        # Numbers on the host differ at each update, and each would need a graph of its own.
        on_host = dict(outputs)
        on_device = {}
        for key, value in outputs.items():
            if isinstance(value, Tensor) and not value.is_cpu:
                on_device[key] = on_host.pop(key)
        self.metrics.observe(on_host)
        work = self.feed.feedback(outputs)
        if on_device or work:
            graphs.run("feedback", self._take_on_device, on_device, work)
        self.metrics.stopwatch.add("drawing", learned)
        if not self.position.batches_left:
            self.settle(round_over=True)
            self.metrics.report(evaluate=self.schedule.evaluation_due)

    def settle(self, round_over: bool = False) -> None:
        """Read, with one wait, all that the parts left on a device. The likeliest cause of a fault comes first."""
        transfer.settle([*self.source.deferred(), *self.metrics.deferred(), *self.feed.deferred(round_over)])

    def cut(self, lanes: np.ndarray | None = None) -> None:
        """Truncate the open episodes, because new ones begin: all, or where `lanes`, `[num_envs]`, is set."""
        self.feed.cut(lanes)
        self.metrics.episodes.cut(lanes)

    def _take_on_device(self, outputs: Outputs, work: Sequence[DeviceWork]) -> None:
        self.metrics.observe(outputs)
        for each in work:
            each()

    def _collect_round(self, actor: Actor) -> int:
        """Gives the number of batches to serve: none during the warm-up."""
        schedule = self.schedule
        with actor.inference():
            self.feed.before_collecting(actor)
            self._collect(actor, schedule.collect_steps)
            while self.feed.wants_more():
                self._collect(actor, 1)
            started = perf_counter()
            self.feed.after_collecting(actor, schedule)
            self.metrics.stopwatch.add("drawing", started)
        self.source.expect(actor, 0 if schedule.out_of_rounds else schedule.collect_steps, schedule)
        self.metrics.lag = self.source.lag
        if schedule.warm and self.feed.ready():
            return schedule.batches_per_round
        self.settle()
        self.metrics.report(evaluate=schedule.evaluation_due and schedule.out_of_rounds)
        self.position.evaluated_at = schedule.clock
        return 0

    def _collect(self, actor: Actor, steps: int) -> None:
        experiences = self.source.collect(actor, steps)
        for _ in range(steps):
            # Before a step, so that what is due at a round's end waits for its batches and its evaluation.
            if not self.schedule.out_of_rounds:  # Past `total_steps`, one would be due at every step.
                self.metrics.report(evaluate=False)
            for experience in experiences:
                self._add(experience)
                if not experience.more:
                    break
            self.position.env_steps += self.schedule.envs

    def _add(self, experience: Experience) -> None:
        started = perf_counter()
        if experience.restarted or experience.cut is not None:
            self.cut(experience.cut)
        if self.stamps:
            experience.extras.setdefault(POLICY_VERSION, np.full(len(experience.reward), self.position.updates_done))
        self.feed.add(experience)
        self.metrics.episodes.add(experience)
        self.metrics.stopwatch.add("drawing", started)
