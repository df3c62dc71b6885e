"""A progress bar over the whole run, in environment steps."""

import sys
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

if TYPE_CHECKING:
    from rl_data.datamodule import RLDataModule

_SHOWN = {"return": "train/return", "eval": "eval/return"}


class ProgressBar:
    """Shows the steps so far, and the latest returns. It is not a callback, since each slows a small update by 2%."""

    def __init__(self, data: "RLDataModule") -> None:
        self.data = data
        schedule = data.rounds.schedule
        self.bar: Any = tqdm(
            total=schedule.length,
            initial=min(schedule.clock, schedule.length),  # The last round may overshoot.
            unit=" steps" if schedule.total_steps else " updates",
            unit_scale=True,
            dynamic_ncols=True,
            mininterval=0.2 if sys.stderr.isatty() else 10,  # A log file keeps every refresh.
        )
        data.rounds.listeners.append(self._refresh)

    def close(self) -> None:
        """Show where the run has ended."""
        self._refresh()
        self.bar.close()

    def _refresh(self) -> None:
        steps = min(self.data.rounds.schedule.clock, self.bar.total) - self.bar.n
        if steps:
            latest = self.data.metrics.latest
            self.bar.postfix = ", ".join(f"{label} {latest[key]:.1f}" for label, key in _SHOWN.items() if key in latest)
            self.bar.update(steps)
