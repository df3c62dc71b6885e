"""What a run logs: gathered cheaply as it goes, and reported over all ranks about a hundred times."""

import math
import warnings
from collections.abc import Callable, Mapping
from time import perf_counter

import numpy as np
from torch import Tensor

from rl_data import graphs
from rl_data.averages import means, scalar
from rl_data.collect.statistics import EpisodeStatistics
from rl_data.collect.stopwatch import Stopwatch
from rl_data.loop.ranks import Ranks
from rl_data.loop.schedule import Schedule
from rl_data.protocols import Outputs, State
from rl_data.settings import RunError, suggestion
from rl_data.transfer import Deferred

Report = dict[str, float]
_FED_BACK = ("priority", "write")
_OWN_NAMES = {"return", "length", "discounted_return", "success_rate", "policy_lag"}  # Under `train/`.


class Metrics:
    """`latest` holds the newest value of every metric.

    Args:
        evaluate: plays the evaluation episodes, and gives their `return` and other figures.
        publish: takes each report.
    """

    def __init__(
        self,
        schedule: Schedule,
        ranks: Ranks,
        episodes: EpisodeStatistics,
        stopwatch: Stopwatch,
        evaluate: Callable[[], Report],
        publish: Callable[[Report], None],
    ) -> None:
        self.schedule = schedule
        self.ranks = ranks
        self.episodes = episodes
        self.stopwatch = stopwatch
        self.evaluate = evaluate
        self.publish = publish
        self.latest: Report = {}
        self.evaluations = 0
        self.lag: int | None = None
        self.averages = episodes.averages
        self.warned_keys: set[str] = set()
        self.seconds = 0.0  # The run's wall time at the `perf_counter` reading `timed_at`.
        self.timed_at: float | None = None
        self.timed_steps = 0

    def start(self) -> None:
        """Start the clock."""
        self.timed_at = perf_counter()
        self.timed_steps = self.schedule.env_steps

    def observe(self, outputs: Outputs) -> None:
        """Count the scalars among `outputs` towards their means. A graph's work may call this."""
        numbers = {}
        for key, value in outputs.items():
            if key in _FED_BACK:
                continue
            number = value if type(value) is float else scalar(value)
            if number is not None:
                numbers[self._renamed(key) if key in _OWN_NAMES else f"train/{key}"] = number
            elif isinstance(value, (Tensor, np.ndarray)):
                self._note_unused(key, f"with shape {list(value.shape)}")
            elif isinstance(value, Mapping):
                self._note_unused(key, "as a dict")
        if numbers:
            self.averages.add_all(numbers)
        if type(numbers.get("train/loss")) is float:
            graphs.on_host(self.check_loss)

    def deferred(self) -> list[Deferred]:
        """The sums that are still on a device, and the check of the loss among them."""
        sums = self.averages.deferred()
        return [*self.episodes.deferred(), *([*sums, Deferred(None, lambda _: self.check_loss())] if sums else [])]

    def check_loss(self) -> None:
        """Stop a run whose loss has not been finite."""
        total, _ = self.averages.sums.get("train/loss", (0.0, 0))
        if not math.isfinite(total):
            raise RunError(
                f"the loss is NaN or infinite at or shortly before update {self.schedule.updates_done:,}. The run "
                "stops, and no checkpoint is replaced. A lower learning rate often helps"
            )

    def report(self, evaluate: bool) -> None:
        """Publish a report if one is due, or with an evaluation. All ranks must call."""
        schedule = self.schedule
        if not (evaluate or schedule.report_due):
            return
        schedule.position.reported_at = schedule.clock
        report: Report = {"env_steps": schedule.env_steps, "updates": schedule.updates_done}
        if evaluate:
            schedule.position.evaluated_at = schedule.clock
            started = perf_counter()
            report |= _under("eval", self.evaluate())
            self.stopwatch.add("evaluation", started)
            self.evaluations += 1
        report |= means(self.ranks.gather(self.averages.take()))
        if self.lag is not None:
            report["train/policy_lag"] = self.lag
        report |= _under("time", self._timing())
        self.latest |= report
        self.publish(report)

    def state_dict(self) -> State:
        """What the next report builds on."""
        running = 0.0 if self.timed_at is None else perf_counter() - self.timed_at
        return {
            "latest": dict(self.latest),
            "episodes": self.episodes.state_dict(),
            "averages": dict(self.averages.sums),
            "seconds": self.seconds + running,
            "parts": dict(self.stopwatch.seconds),
        }

    def load_state_dict(self, state: State) -> None:
        """The inverse of `state_dict`."""
        self.latest = dict(state["latest"])
        self.episodes.load_state_dict(state["episodes"])
        self.averages.load(state["averages"])
        self.seconds = state["seconds"]
        self.timed_at = None
        self.stopwatch.seconds |= state["parts"]

    def _timing(self) -> Report:
        assert self.timed_at is not None
        elapsed = perf_counter() - self.timed_at
        steps = self.schedule.env_steps - self.timed_steps
        self.seconds += elapsed
        self.start()
        return {"seconds": self.seconds, "steps_per_second": steps / elapsed, **self.stopwatch.seconds}

    def _renamed(self, key: str) -> str:
        if key not in self.warned_keys:
            self.warned_keys.add(key)
            message = f"train/{key} is the run's own metric, so the agent's {key!r} is logged as train/agent_{key}."
            warnings.warn(message, stacklevel=1)
        return f"train/agent_{key}"

    def _note_unused(self, key: str, form: str) -> None:
        if key in self.warned_keys:
            return
        self.warned_keys.add(key)
        warnings.warn(
            f"training_step returned {key!r} {form}, which rl_data neither uses nor logs."
            f"{suggestion(key, [*_FED_BACK, 'loss'])} It takes each row's error from 'priority', and logs scalars.",
            stacklevel=1,
        )


def _under(group: str, report: Report) -> Report:
    return {f"{group}/{name}": value for name, value in report.items()}
