"""The loop: collect a round of steps, then serve its batches."""

import math
from collections.abc import Callable, Sequence
from time import perf_counter

import numpy as np
from torch import Tensor

from rl_data import graphs, transfer
from rl_data.batch import POLICY_VERSION, Served
from rl_data.loop.metrics import Metrics
from rl_data.loop.schedule import Position, Schedule
from rl_data.protocols import Actor, DeviceWork, Experience, Feed, Log, Outputs, Source
from rl_data.transfer import Deferred


class Rounds:
    """Steps go from `source` to `feed`, and batches from `feed` to the caller, when `schedule` says so.

    It is the source's `Sink`.
    """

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
        if self.served_at is not None:
            self.finish_batch({})
        schedule = self.schedule
        while True:
            for listener in self.listeners:
                listener()
            if schedule.position.batches_left:
                break
            if schedule.out_of_rounds:
                return None
            schedule.position.batches_left = schedule.offline_round() or self._collect_round(actor)
        started = perf_counter()
        batch = self.feed.next_batch(actor, schedule)
        self.served_at = perf_counter()
        self.metrics.parts["drawing"] += self.served_at - started
        return batch

    def finish_batch(self, outputs: Outputs) -> None:
        """Take what `training_step` gave. After a round's last batch, report and evaluate if that is due."""
        if self.served_at is None:
            return
        metrics = self.metrics
        position = self.schedule.position
        learned = perf_counter()
        metrics.parts["learning"] += learned - self.served_at
        self.served_at = None
        position.updates_done += 1
        position.batches_left -= 1
        # Numbers on the host differ at each update, and each would need a graph of its own.
        on_host = dict(outputs)
        on_device = {}
        for key, value in outputs.items():
            if isinstance(value, Tensor) and not value.is_cpu:
                on_device[key] = on_host.pop(key)
        if on_host:
            metrics.averages.observe(on_host)
            if not math.isfinite(metrics.averages.sums.get("train/loss", (0.0,))[0]):
                metrics.check_loss()
        work = self.feed.feedback(outputs)
        if on_device or work:
            graphs.run("feedback", self._take_on_device, on_device, work)
        metrics.parts["drawing"] += perf_counter() - learned
        if not position.batches_left:
            self.settle(round_over=True)
            self._report(evaluate=self.schedule.evaluation_due)

    def add(self, experience: Experience) -> None:
        """See `Sink.add`."""
        if self.stamps:
            graphs.refuse("its steps get a policy_version")
            experience.extras.setdefault(POLICY_VERSION, np.full(len(experience.reward), self.position.updates_done))
        if experience.log:
            self.log(experience.log)
        if isinstance(experience.reward, Tensor) and not experience.reward.is_cpu:
            graphs.run("store", self._store, experience._replace(log={}))
        else:
            self._store(experience)

    def log(self, figures: Log) -> None:
        """See `Sink.log`."""
        self.metrics.averages.add_all(figures, "env/")

    def settle(self, round_over: bool = False) -> None:
        """Read, with one wait, all that the parts left on a device. The likeliest cause of a fault comes first."""
        if sums := self.metrics.averages.deferred():
            sums.append(Deferred(None, lambda _: self.metrics.check_loss()))
        if deferred := [*self.source.deferred(), *sums, *self.feed.deferred(round_over)]:
            transfer.settle(deferred)

    def cut(self, lanes: np.ndarray | None = None) -> None:
        """Truncate the open episodes, because new ones begin: all, or where `lanes`, `[num_envs]`, is set."""
        self.feed.cut(lanes)
        self.metrics.episodes.cut(lanes)

    def _store(self, experience: Experience) -> None:
        self.feed.add(experience)
        self.metrics.episodes.add(experience)

    def _take_on_device(self, outputs: Outputs, work: Sequence[DeviceWork]) -> None:
        self.metrics.averages.observe(outputs)
        for each in work:
            each()

    def _report(self, evaluate: bool) -> None:
        if evaluate or self.schedule.clock >= self.schedule.next_report:
            self.metrics.report(evaluate)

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
            self.metrics.parts["drawing"] += perf_counter() - started
        is_last = schedule.position.env_steps >= schedule.total_steps
        self.source.expect(actor, 0 if is_last else schedule.collect_steps, schedule)
        self.metrics.lag = self.source.lag
        if schedule.warm and self.feed.ready():
            return schedule.batches_per_round
        self.settle()
        self._report(evaluate=is_last and schedule.evaluation_due)
        schedule.position.evaluated_at = schedule.clock
        return 0

    def _collect(self, actor: Actor, steps: int) -> None:
        schedule = self.schedule
        position = schedule.position
        experiences = self.source.collect(actor, steps, self)
        next_report = schedule.next_report
        for _ in range(steps):
            # Before a step, so that what is due at a round's end waits for its batches and its evaluation.
            if next_report <= position.env_steps < schedule.total_steps:
                self.metrics.report(evaluate=False)
                next_report = schedule.next_report
            for experience in experiences:
                if experience is None:
                    break
                started = perf_counter()
                if experience.restarted or experience.cut is not None:
                    self.cut(experience.cut)
                self.add(experience)
                self.metrics.parts["drawing"] += perf_counter() - started
                if not experience.more:
                    break
            position.env_steps += schedule.envs
