"""The loop inside the DataModule: collect a round, then serve its batches."""

import warnings
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from rl_data import batch as batches
from rl_data import nest
from rl_data.collect import acting, seeds
from rl_data.collect.collector import EpisodeStatistics
from rl_data.loop.metrics import Metrics
from rl_data.loop.schedule import Position, Schedule
from rl_data.loop.source import Source
from rl_data.moments import ObservationNormalizer

if TYPE_CHECKING:
    from rl_data.datamodule import RLDataModule


class Rounds:
    def __init__(self, data: "RLDataModule", schedule: Schedule, source: Source) -> None:
        self.data: Any = data
        self.buffer: Any = data.buffer
        self.schedule, self.source, self.position = schedule, source, schedule.position
        self.statistics = EpisodeStatistics(data.num_envs, float(getattr(data.estimator, "gamma", 1.0)))
        self.metrics = Metrics()
        self.queue: deque[Any] = deque()  # Drawn, and not yet learned from. The first may be with the agent now.
        self.in_flight = False
        self.unseen_obs: list[Any] = []  # Collected, and not yet shown to the normalisers.
        self.random_state: dict[str, Any] | None = None
        self.started = False
        self.lag: int | None = None
        # Called where a checkpoint is exact: before each batch, and between the rounds of the warm-up.
        self.listeners: list[Callable[[], None]] = []

    def longest_epoch(self) -> int:
        return self.schedule.longest_epoch(self.data.warmup_steps)

    def next_batch(self) -> Any:
        if not self.started:
            self._start()
        self.finish_batch(None)
        position = self.position
        while True:
            for listener in self.listeners:
                listener()
            if position.batches_left:
                break
            if self.schedule.out_of_rounds:
                self.data.trainer.should_stop = True
                if not position.updates_done:
                    message = (
                        f"total_steps={self.schedule.total_steps:,} ended within the warm-up: nothing was learned."
                    )
                    warnings.warn(message, stacklevel=1)
                raise StopIteration
            self._next_round()
        if not self.queue:
            self.queue.extend(self._draw())
        self.in_flight = True
        return self.queue[0]

    def ends_epoch(self) -> bool:
        if self.position.batches_left != 1:
            return False
        self.position.updates_done += 1  # An offline run's clock counts the batch that is under way.
        ends = self.schedule.evaluation_due or self.schedule.out_of_rounds
        self.position.updates_done -= 1
        return ends

    def finish_batch(self, outputs: Any) -> None:
        if not self.in_flight:
            return
        batch, position = self.queue.popleft(), self.position
        self.in_flight = False
        position.updates_done += 1
        position.batches_left -= 1
        if isinstance(outputs, dict):
            self.metrics.observe(outputs, position.updates_done)
            if outputs.get("priority") is not None and getattr(self.buffer, "sampler", None):
                try:
                    self.buffer.update_priorities(batch.index, outputs["priority"])
                except ValueError:
                    self.metrics.check_losses(position.updates_done)  # The likelier cause, which a GPU defers.
                    raise
        if not position.batches_left:
            self.check_health()
            self._report(evaluate=self.schedule.evaluation_due)
            if self.schedule.out_of_rounds:
                self.data.trainer.should_stop = True

    def check_health(self) -> None:
        self.metrics.check_losses(self.position.updates_done)
        if not self.buffer.on_policy:
            self.buffer.check_priorities()

    def state_dict(self, with_buffer: bool) -> dict[str, Any]:
        self.check_health()
        estimator, device = self.data.estimator, self.data.agent.device
        own = {
            "position": dict(vars(self.position)),
            "source": self.source.state_dict(),
            "episodes": {"open": self.statistics.open.copy(), "recent": list(self.statistics.recent)},
            "metrics": dict(self.metrics.latest),
            "unseen_obs": list(self.unseen_obs),
            "random": self.random_state or acting.random_state(device),
        }
        return {
            "loop": nest.pack(own),
            "estimator": nest.pack(estimator.state_dict()) if hasattr(estimator, "state_dict") else None,
            "buffer": self.buffer.state_dict() if with_buffer else None,
            "queue": nest.pack([batches.to_plain(batch) for batch in self.queue if with_buffer]),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        own = nest.unpack(state["loop"])
        self.position = self.schedule.position = Position(**own["position"])
        self.source.close()
        self.source.saved, self.unseen_obs, self.random_state = own["source"], own["unseen_obs"], own["random"]
        self.statistics.open[:] = own["episodes"]["open"]
        self.statistics.recent.clear()
        self.statistics.recent.extend(own["episodes"]["recent"])
        self.metrics.latest = own["metrics"]
        if state["estimator"] is not None:
            self.data.estimator.load_state_dict(nest.unpack(state["estimator"]))
        self.queue = deque(map(batches.from_plain, nest.unpack(state["queue"])))
        self.started = self.in_flight = False
        if state["buffer"] is not None:
            self.buffer.load_state_dict(state["buffer"])
        else:
            self.position.batches_left = 0
        if state["buffer"] is None and self.position.env_steps:
            self.position.serve_after = self.position.env_steps + self.data.warmup_steps

    def close(self) -> None:
        self.started = False
        self.source.close()

    def _start(self) -> None:
        data, position = self.data, self.position
        if self.schedule.out_of_rounds and not position.batches_left and not self.random_state:
            warnings.warn(
                "This RLDataModule has finished its run, so nothing is learned: make a new one.", stacklevel=1
            )
        self.agent, self.started = data.agent, True
        self.normalizers = [module for module in self.agent.modules() if isinstance(module, ObservationNormalizer)]
        if self.schedule.total_steps:
            env_seeds = seeds.for_envs(data.num_envs, data.seed, data.ranks.rank, seeds.TRAIN, position.env_steps)
            with acting.inference(self.agent):
                if not self.source.open(self.agent, env_seeds):
                    self.buffer.cut()
                    self.statistics.open[:] = 0
        if self.normalizers and not (position.env_steps or position.updates_done or self.random_state):
            self.unseen_obs = [(episode["observations"], None) for episode in self.buffer.episodes()]
            self._update_normalizers()
        # Last, because Lightning's start-up and the replay of episodes may both draw numbers.
        if self.random_state:
            acting.set_random_state(self.random_state, self.agent.device)
        elif data.ranks.count > 1:
            seed = seeds.derive(data.seed, data.ranks.rank, seeds.EXPLORATION, position.env_steps)
            acting.seed_globals(seed, self.agent.device)
        self.random_state = None

    def _next_round(self) -> None:
        data, schedule, position = self.data, self.schedule, self.position
        if schedule.offline_left:
            position.batches_left = schedule.offline_round()
            return
        background = self.source.background
        with acting.inference(self.agent):
            if self.buffer.on_policy:
                # Only now: a round is learned from under the statistics that it was acted with.
                self._update_normalizers()
            self._collect(data.collect_steps)
            if self.buffer.on_policy:
                plan = schedule.batches_per_round // data.passes, schedule.steps_per_round
                while not data.ranks.all(self.buffer.can_serve(*plan)):
                    self._collect(1)
                self.buffer.start_round(data.estimator, self.agent)
                serves = True
            else:
                self._update_normalizers()
                warm = position.env_steps > position.serve_after
                serves = warm and data.ranks.all(self.buffer.can_serve(data.batch_size))
        if background:
            self.lag = position.updates_done - background.copied_at if background.copied_at is not None else 0
            if not schedule.out_of_rounds:
                background.launch(data.collect_steps, position.updates_done)
        if serves:
            position.batches_left = schedule.batches_per_round
        else:
            self._report(evaluate=schedule.evaluation_due and schedule.out_of_rounds)
            position.evaluated_at = schedule.clock

    def _collect(self, steps: int) -> None:
        per_step = self.data.num_envs * self.data.ranks.count
        for _ in range(steps):
            # Before the step, so that what is due at a round's end waits for its batches and its evaluation.
            self._report(evaluate=False)
            record = self.source.next_record(self.agent)
            self.buffer.add_to(*record[:8])
            self.statistics.update(record)
            self.position.env_steps += per_step
            if self.normalizers:
                self.unseen_obs.append((record.obs, None if record.targets is None else record.targets >= 0))

    def _update_normalizers(self) -> None:
        if self.unseen_obs:
            obs = nest.apply(lambda *parts: torch.cat([*map(torch.as_tensor, parts)]), *(o for o, _ in self.unseen_obs))
            rows = [np.ones(len(nest.leaves(o)[0]), bool) if kept is None else kept for o, kept in self.unseen_obs]
            for normalizer in self.normalizers:
                normalizer.update(obs, torch.from_numpy(np.concatenate(rows)))
            self.unseen_obs = []

    def _draw(self) -> list[Any]:
        data, buffer = self.data, self.buffer
        if getattr(buffer, "sampler", None):
            buffer.sampler.progress = data.progress
        sizes: tuple[int, ...]
        if buffer.on_policy:
            draw, sizes = buffer.next_batch, (self.schedule.batches_per_round // data.passes,)
            calls_agent = buffer.recompute
        else:
            draw, sizes = buffer.sample_many, (self.position.batches_left, data.batch_size)
            calls_agent = not getattr(data.estimator, "fusable", False)
        if calls_agent:
            with acting.inference(self.agent):
                drawn = draw(*sizes, data.estimator, self.agent)
        else:
            drawn = draw(*sizes, data.estimator, self.agent)
        return [drawn] if buffer.on_policy else drawn

    def _report(self, evaluate: bool) -> None:
        if not (evaluate or self.schedule.report_due):
            return
        data, position = self.data, self.position
        known: dict[str, float] = {"env_steps": position.env_steps, "updates": position.updates_done}
        position.reported_at = self.schedule.clock
        if evaluate:
            position.evaluated_at = self.schedule.clock
            known["eval/return"] = data.evaluate(self.agent)
        if self.lag is not None:
            known["train/policy_lag"] = self.lag
        self.metrics.report(data.trainer, data.ranks, self.schedule.clock, list(self.statistics.recent), known)
