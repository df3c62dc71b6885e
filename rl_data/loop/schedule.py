"""When to collect, serve, evaluate, report and stop. It counts vector steps, so all ranks agree without talking."""

from dataclasses import dataclass

REPORTS_PER_RUN = 100


@dataclass
class Position:
    """Everything about a schedule that a checkpoint must keep."""

    env_steps: int = 0
    updates_done: int = 0
    batches_left: int = 0  # in this round
    serve_after: int = 0  # replay serves once `env_steps` is above it
    evaluated_at: int = 0
    reported_at: int = 0


@dataclass
class Schedule:
    total_steps: int
    offline_updates: int
    eval_every: int
    batches_per_round: int
    steps_per_round: int  # of one rank
    position: Position
    ranks: int = 1

    @property
    def clock(self) -> int:
        """Environment steps; updates in a run that never collects."""
        return self.position.env_steps if self.total_steps else self.position.updates_done

    @property
    def length(self) -> int:
        return self.total_steps or self.offline_updates

    @property
    def offline_left(self) -> int:
        return max(self.offline_updates - self.position.updates_done, 0) if self.position.env_steps == 0 else 0

    @property
    def out_of_rounds(self) -> bool:
        return self.clock >= self.length

    @property
    def evaluation_due(self) -> bool:
        return bool(self.eval_every) and self._crossed(self.position.evaluated_at, self.eval_every)

    @property
    def report_due(self) -> bool:
        return self._crossed(self.position.reported_at, max(self.length // REPORTS_PER_RUN, 1))

    def offline_round(self) -> int:
        """As many batches as pass before there is something to report or evaluate."""
        periods = [max(self.offline_updates // REPORTS_PER_RUN, 1), self.eval_every or self.offline_updates]
        return min(self.offline_left, *(period - self.position.updates_done % period for period in periods))

    def longest_epoch(self, warmup_steps: int) -> int:
        """In batches. Exact where rounds have a fixed length and nothing is evaluated."""
        if not self.total_steps:
            return min(self.offline_updates, self.eval_every or self.offline_updates)
        per_round = self.steps_per_round * self.ranks
        rounds = -(-self.total_steps // per_round) - warmup_steps // per_round
        if self.eval_every:
            rounds = min(rounds, -(-self.eval_every // per_round))
        return self.offline_updates + max(rounds, 1) * self.batches_per_round

    def _crossed(self, since: int, period: int) -> bool:
        return self.clock > since and (self.clock // period > since // period or self.out_of_rounds)
