"""The loop: collect a round of steps, then serve its batches."""

import math
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter

import numpy as np
import torch
from torch import Tensor

from rl_data import graphs, nest, transfer
from rl_data.batch import POLICY_VERSION, Served
from rl_data.collect import seeds
from rl_data.collect.envs.calls import EnvCall
from rl_data.collect.source import Source
from rl_data.loop.episodes import EpisodeHooks
from rl_data.loop.metrics import Metrics
from rl_data.loop.schedule import Position, Schedule
from rl_data.protocols import Experience, Feed, Feedback, Log, Outputs, Policy, State
from rl_data.settings import SettingError
from rl_data.transfer import PendingRead


class Rounds:
    """The training loop. It moves steps from `source` into `feed`, and serves `feed`'s batches, following `schedule`.

    It is also the source's `Sink`. Its state is that of its parts, plus the global random generators.
    """

    def __init__(self, source: Source, feed: Feed, schedule: Schedule, metrics: Metrics, seed: int) -> None:
        self.source = source
        self.feed = feed
        self.schedule = schedule
        self.metrics = metrics
        self.seed = seed
        self.policy: Policy | None = None  # Set from `start` until `close` or `load_state_dict`.
        self.loaded_random_state: State | None = None  # From a checkpoint, until `start` applies it.
        self.served_at: float | None = None  # When the current batch was served; None between batches.
        self.stamps = False  # Add `POLICY_VERSION` to each step. True when a run with Ray actors resumed without them.
        # Called where a checkpoint is exact: before each batch, and between the rounds of the warm-up.
        self.listeners: list[Callable[[], None]] = []
        self.episode_hooks: EpisodeHooks | None = None  # Set if the agent or a callback has `on_episodes`.

    @property
    def position(self) -> Position:
        """How far the run has come."""
        return self.schedule.position

    def next_batch(self, policy: Policy) -> Served | None:
        """The next batch, collecting rounds first if needed. None once the run is over."""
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
            schedule.position.batches_left = schedule.offline_round() or self._collect_round(policy)
        started = perf_counter()
        batch = self.feed.next_batch(policy, schedule)
        self.served_at = perf_counter()
        self.metrics.parts["drawing"] += self.served_at - started
        return batch

    def finish_batch(self, outputs: Outputs) -> None:
        """Process the `outputs` of `training_step`. After a round's last batch, report and evaluate if due."""
        if self.served_at is None:
            return
        metrics = self.metrics
        position = self.schedule.position
        learned = perf_counter()
        metrics.parts["learning"] += learned - self.served_at
        feedback = self.feed.feedback(outputs)  # Queued first, so that a checkpoint after Ctrl-C holds it.
        self.served_at = None
        position.updates_done += 1
        position.batches_left -= 1
        # Host values stay out of the graph: each new value would need a new capture.
        on_host = dict(outputs)
        on_device = {}
        for key, value in outputs.items():
            if isinstance(value, Tensor) and not value.is_cpu:
                on_device[key] = on_host.pop(key)
        if on_host:
            metrics.averages.observe(on_host)
            if not math.isfinite(metrics.averages.sums.get("train/loss", (0.0,))[0]):
                metrics.check_loss()
        work = []
        for each in feedback:
            if each.on_device:
                work.append(each)
            else:
                each()
        if on_device or work:
            graphs.run("feedback", self._take_on_device, on_device, work)
        metrics.parts["drawing"] += perf_counter() - learned
        if not position.batches_left:
            self.sync_pending(round_over=True)
            self._report(evaluate=self.schedule.evaluation_due)

    def add(self, experience: Experience) -> None:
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
        self.metrics.averages.add_all(figures, "env/")

    def sync_pending(self, round_over: bool = False) -> None:
        """Copy pending metrics and error flags to the CPU in one sync. The likeliest cause of an error raises first."""
        if sums := self.metrics.averages.pending_reads():
            sums.append(PendingRead(None, lambda _: self.metrics.check_loss()))
        if pending_reads := [*self.source.pending_reads(), *sums, *self.feed.pending_reads(round_over)]:
            transfer.sync_pending(pending_reads)

    def cut(self, lanes: np.ndarray | None = None) -> None:
        """Truncate unfinished episodes because new ones begin: in all lanes, or where `lanes`, `[num_envs]`, is set."""
        self.feed.cut(lanes)
        self.metrics.episodes.cut(lanes)

    def start(self, policy: Policy) -> Policy:
        """Open the environments and set the random generators. Returns its argument. All ranks must call."""
        position = self.position
        ranks = self.metrics.ranks
        if self.schedule.finished and self.loaded_random_state is None:
            raise SettingError(
                "this RLDataModule has finished its run, so another fit would learn nothing. Make a new one; to go "
                "on with the same data, give it a larger total_steps and pass a checkpoint as ckpt_path"
            )
        self.served_at = None  # A batch whose update was interrupted is served again.
        self.metrics.start()
        if self.schedule.total_steps:
            run = {"seed": self.seed, "rank": ranks.rank, "env_steps": position.env_steps}
            with policy.inference():
                episodes_go_on = self.source.open(policy, partial(seeds.for_envs, purpose=seeds.TRAIN, **run))
            if not episodes_go_on:
                self.cut()
        self._postpone_evaluation()
        self.feed.start(policy)
        if position.batches_left and not self.feed.ready():  # A memmap resume can drop overwritten steps.
            position.batches_left = 0
        # Last, because Lightning's start-up and the replay of episodes may both draw numbers.
        if (loaded := self.loaded_random_state) is not None:
            seeds.set_random_state(loaded, policy.device)
            if loaded["device_type"] != policy.device.type:
                warnings.warn(
                    f"The checkpoint was saved on {loaded['device_type']} and goes on on {policy.device.type}. Its "
                    "data is restored, but the random numbers and the arithmetic differ from a run that never stopped.",
                    stacklevel=1,
                )
        elif ranks.count > 1:
            seeds.seed_globals(seeds.derive(self.seed, ranks.rank, seeds.EXPLORATION, position.env_steps))
        self.loaded_random_state = None
        self.policy = policy
        return policy

    def close(self) -> None:
        """Close the environments. A later `start` continues the run."""
        self.policy = None
        self.source.close()

    def state_dict(self, device: torch.device, with_buffer: bool) -> State:
        """Tensors and plain values. `device` is the agent's, whose generator is saved too."""
        source = self.source.state_dict()  # First, so that background steps finish and are checked below.
        self.sync_pending()
        self.metrics.check_loss()  # Lightning can be asked to save after an exception.
        loop = {
            "position": dict(vars(self.position)),
            "source": source,
            "env_calls": [tuple(call) for call in self.source.calls],
            "metrics": self.metrics.state_dict(),
            "random": self.loaded_random_state or seeds.random_state(device),
        }
        return {"loop": nest.pack(loop), **self.feed.state_dict(with_buffer)}

    def load_state_dict(self, state: State) -> None:
        """The inverse of `state_dict`. The environments and the generators follow at `start`."""
        loop = nest.unpack(state["loop"])
        self.feed.load_state_dict(state)
        self.metrics.load_state_dict(loop["metrics"])
        self.schedule.position = Position(**loop["position"])
        self.served_at = None
        self.policy = None
        self.loaded_random_state = loop["random"]
        self.source.calls = [EnvCall(*call) for call in loop.get("env_calls", ())]
        if state["buffer"] is not None:
            self.source.load_state_dict(loop["source"])
            return
        # Without their earlier steps, the tails of the open episodes would pass for whole ones.
        self.source.load_state_dict(None)
        self.position.batches_left = 0
        self.position.filling_since = self.position.env_steps
        warnings.warn(
            "The checkpoint holds no buffer. New episodes begin and replay warms up again, so this run differs from "
            "one that never stopped.",
            stacklevel=1,
        )

    def _store(self, experience: Experience) -> None:
        self.feed.add(experience)
        if self.episode_hooks:
            self.episode_hooks.add(experience, self.metrics.episodes.open[:2])
        self.metrics.episodes.add(experience)

    def _take_on_device(self, outputs: Outputs, work: Sequence[Feedback]) -> None:
        self.metrics.averages.observe(outputs)
        for each in work:
            each()

    def _postpone_evaluation(self) -> None:
        """Evaluate only at the end if evaluation cuts episodes, or training might never see their later steps."""
        schedule = self.schedule
        if self.source.evaluation_cuts_episodes and 0 < schedule.eval_every < schedule.length:
            schedule.eval_every = schedule.length
            warnings.warn(
                "This run evaluates only at the end, because evaluation has to use the training environments and would "
                "cut their episodes. To evaluate more often, give an eval_env, or give the simulator state_dict and "
                "load_state_dict.",
                stacklevel=1,
            )

    def _report(self, evaluate: bool) -> None:
        if evaluate or self.schedule.clock >= self.schedule.next_report:
            self.metrics.report(evaluate)

    def _collect_round(self, policy: Policy) -> int:
        """Collect one round. Returns the number of batches to serve, which is 0 during the warm-up."""
        schedule = self.schedule
        with policy.inference():
            self.feed.before_collecting(policy)
            if self.source.task.group_size:
                self._collect_groups(policy)
            else:
                self._collect(policy, schedule.collect_steps)
            while self.feed.wants_more():
                self._collect(policy, 1)
            started = perf_counter()
            self.feed.after_collecting(policy, schedule)
            self.metrics.parts["drawing"] += perf_counter() - started
        if self.episode_hooks:
            self.episode_hooks.report()
        self._postpone_evaluation()  # Ray actors report on their environments with their first steps.
        is_last = schedule.position.env_steps >= schedule.total_steps
        self.source.expect(policy, 0 if is_last else schedule.collect_steps, schedule.position.updates_done)
        self.metrics.lag = self.source.lag
        if schedule.warm and self.feed.ready():
            return self.feed.batches_per_round
        self.sync_pending()
        has_learned = is_last or self.source.task.group_size  # Groups have no warm-up: `drop_equal` left nothing.
        self._report(evaluate=bool(has_learned) and schedule.evaluation_due)
        schedule.position.evaluated_at = schedule.clock
        return 0

    def _collect_groups(self, policy: Policy) -> None:
        """Play one episode in every environment. The ranks take different numbers of steps, so they add them up."""
        playing = np.ones(self.source.task.num_envs, bool)
        steps = 0
        while playing.any():
            experience = self.source.step(policy)
            self.add(experience)
            steps += int(playing.sum())
            playing &= ~np.asarray(experience.game_over)
        self.position.env_steps += sum(self.metrics.ranks.gather(steps))

    def _collect(self, policy: Policy, steps: int) -> None:
        schedule = self.schedule
        position = schedule.position
        experiences = self.source.collect(policy, steps, self)
        next_report = schedule.next_report
        for _ in range(steps):
            # Checked before each step, so a report due at the round's end comes after its updates and evaluation.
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
