"""When to collect, serve, evaluate, report and stop. It counts vector steps, so ranks agree without communicating."""

import sys
from dataclasses import dataclass, field

REPORTS_PER_RUN = 100


@dataclass
class Position:
    """The schedule's counters, which a checkpoint saves."""

    env_steps: int = 0
    updates_done: int = 0
    batches_left: int = 0  # in this round
    filling_since: int = 0  # `env_steps` when the buffer was last empty
    evaluated_at: int = 0
    reported_at: int = 0


@dataclass
class Schedule:
    """A run's step and update budgets, and its `position` in them. It implements `Progress`."""

    total_steps: int
    offline_updates: int
    warmup_steps: int
    eval_every: int
    collect_steps: int
    batches_per_round: int
    envs: int  # of all ranks
    dev_run: bool = False  # a trial of a few batches, without the warm-up
    position: Position = field(default_factory=Position)

    @property
    def env_steps(self) -> int:
        """Environment steps so far, over all environments and ranks."""
        return self.position.env_steps

    @property
    def updates_done(self) -> int:
        """Updates so far, on this rank."""
        return self.position.updates_done

    @property
    def progress(self) -> float:
        """From 0 at the run's start to 1 at its end."""
        if self.total_steps:
            return min(self.position.env_steps / self.total_steps, 1.0)
        return min(self.position.updates_done / self.offline_updates, 1.0)

    @property
    def warming_up(self) -> bool:
        """Whether the run's first `warmup_steps` are still being taken."""
        return self.position.env_steps < self.warmup_steps and not self.dev_run

    @property
    def warm(self) -> bool:
        """Whether the buffer has been filling for over `warmup_steps`, and so may serve.

        This is not the opposite of `warming_up`: both are False at exactly `warmup_steps`, and while a run that was
        resumed without its buffer fills it again.
        """
        return self.dev_run or self.position.env_steps > self.position.filling_since + self.warmup_steps

    @property
    def clock(self) -> int:
        """Environment steps; updates in a run that never collects."""
        return self.position.env_steps if self.total_steps else self.position.updates_done

    @property
    def length(self) -> int:
        """The `clock` at which the run ends."""
        return self.total_steps or self.offline_updates

    @property
    def out_of_rounds(self) -> bool:
        """Whether the present round is the last."""
        return self.clock >= self.length

    @property
    def finished(self) -> bool:
        """Whether the last update of the last round is done."""
        return not self.position.batches_left and self.out_of_rounds

    @property
    def evaluation_due(self) -> bool:
        """Whether the present round ends with an evaluation."""
        return bool(self.eval_every) and self._evaluates_at(self.clock)

    @property
    def next_report(self) -> int:
        """The `clock` at which the next report is due."""
        length = self.total_steps or self.offline_updates
        since = self.position.reported_at
        period = length // REPORTS_PER_RUN or 1
        return max(min((since // period + 1) * period, length), since + 1)

    @property
    def total_updates(self) -> int:
        """Batches in the whole run. Fewer are served if rounds grow, as those of whole episodes do."""
        return self.offline_updates + self._rounds_served() * self.batches_per_round

    def offline_round(self) -> int:
        """The number of offline updates until the next report or evaluation. 0 once collection has begun."""
        if self.position.env_steps or self.updates_done >= self.offline_updates:
            return 0
        periods = [self.offline_updates // REPORTS_PER_RUN or 1, self.eval_every or self.offline_updates]
        to_next = min(period - self.updates_done % period for period in periods)
        return min(self.offline_updates - self.updates_done, to_next)

    def ends_epoch(self) -> bool:
        """Whether the current batch is the last before an evaluation or the run's end."""
        if self.position.batches_left != 1:
            return False
        after = self.position.env_steps if self.total_steps else self.position.updates_done + 1  # The `clock` by then.
        return (self.eval_every > 0 and self._evaluates_at(after)) or after >= self.length

    def longest_epoch(self) -> int:
        """An upper bound on an epoch's batches. Exact if rounds have a fixed length and there is no evaluation."""
        if not self.total_steps:
            return min(self.offline_updates, self.eval_every or self.offline_updates)
        rounds = self._rounds_served()
        if self.eval_every:
            rounds = min(rounds, self._rounds_in(self.eval_every))
        return min(self.offline_updates + max(rounds, 1) * self.batches_per_round, sys.maxsize // 2)

    def _rounds_in(self, steps: int) -> int:
        return -(-steps // (self.envs * self.collect_steps))

    def _rounds_served(self) -> int:
        warming = 0 if self.dev_run else self.warmup_steps // (self.envs * self.collect_steps)
        return max(self._rounds_in(self.total_steps) - warming, 0)

    def _evaluates_at(self, clock: int) -> bool:
        since = self.position.evaluated_at
        return clock > since and (clock // self.eval_every > since // self.eval_every or clock >= self.length)
