"""A run's metrics. They are summed cheaply, and averaged over ranks in about a hundred reports a run."""

import math
from collections.abc import Callable
from time import perf_counter

from rl_data.averages import EpisodeStatistics, means
from rl_data.loop.ranks import Ranks
from rl_data.loop.schedule import Schedule
from rl_data.protocols import State
from rl_data.settings import RunError

Report = dict[str, float]
PARTS = ("environment", "acting", "drawing", "learning", "evaluation")


class Metrics:
    """Builds and publishes the run's reports. `latest` holds the newest value of every metric.

    Args:
        evaluate: plays the evaluation episodes, and gives their `return` and other figures.
        publish: takes each report.
    """

    def __init__(
        self,
        schedule: Schedule,
        ranks: Ranks,
        episodes: EpisodeStatistics,
        evaluate: Callable[[], Report],
        publish: Callable[[Report], None],
    ) -> None:
        self.schedule = schedule
        self.ranks = ranks
        self.episodes = episodes
        self.parts = dict.fromkeys(PARTS, 0.0)  # The seconds spent in each.
        self.evaluate = evaluate
        self.publish = publish
        self.latest: Report = {}
        self.evaluations = 0
        self.lag: int | None = None
        self.averages = episodes.averages
        self.seconds = 0.0  # The run's wall time at the `perf_counter` reading `timed_at`.
        self.timed_at: float | None = None
        self.timed_steps = 0

    def start(self) -> None:
        """Start the clock."""
        self.timed_at = perf_counter()
        self.timed_steps = self.schedule.position.env_steps

    def check_loss(self) -> None:
        """Raise `RunError` if a loss since the last report was NaN or infinite."""
        total, _ = self.averages.sums.get("train/loss", (0.0, 0))
        if not math.isfinite(total):
            raise RunError(
                f"the loss is NaN or infinite at or shortly before update {self.schedule.updates_done:,}. The run "
                "stops, and no checkpoint is replaced. A lower learning rate often helps"
            )

    def report(self, evaluate: bool) -> None:
        """Publish a report, perhaps with an evaluation. All ranks must call."""
        position = self.schedule.position
        position.reported_at = self.schedule.clock
        report: Report = {"env_steps": position.env_steps, "updates": position.updates_done}
        if evaluate:
            position.evaluated_at = position.reported_at
            started = perf_counter()
            report |= _under("eval", self.evaluate())
            self.parts["evaluation"] += perf_counter() - started
            self.evaluations += 1
        report |= means(self.ranks.gather(self.averages.take()))
        if self.lag is not None:
            report["train/policy_lag"] = self.lag
        report |= _under("time", self._timing())
        self.latest |= report
        self.publish(report)

    def state_dict(self) -> State:
        """The latest values, the sums since the last report, and the timers."""
        running = 0.0 if self.timed_at is None else perf_counter() - self.timed_at
        return {
            "latest": dict(self.latest),
            "episodes": self.episodes.state_dict(),
            "averages": dict(self.averages.sums),
            "seconds": self.seconds + running,
            "parts": dict(self.parts),
        }

    def load_state_dict(self, state: State) -> None:
        """The inverse of `state_dict`."""
        self.latest = dict(state["latest"])
        self.episodes.load_state_dict(state["episodes"])
        self.averages.load(state["averages"])
        self.seconds = state["seconds"]
        self.timed_at = None
        self.parts |= state["parts"]

    def _timing(self) -> Report:
        assert self.timed_at is not None
        elapsed = perf_counter() - self.timed_at
        steps = self.schedule.position.env_steps - self.timed_steps
        self.seconds += elapsed
        self.start()
        return {"seconds": self.seconds, "steps_per_second": steps / elapsed, **self.parts}


def _under(group: str, report: Report) -> Report:
    return {f"{group}/{name}": value for name, value in report.items()}
