"""A progress bar over the whole run, in environment steps."""

import sys
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Callback, LightningModule, Trainer
from tqdm import tqdm

if TYPE_CHECKING:
    from rl_data.datamodule import RLDataModule

_SHOWN = {"return": "train/return", "eval": "eval/return"}


class ProgressBar(Callback):
    """Shows the steps so far, and the latest returns."""

    def __init__(self, data: "RLDataModule") -> None:
        self.data = data
        self.bar: Any = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Open the bar, on the first rank."""
        if not trainer.is_global_zero:
            return
        schedule = self.data.rounds.schedule
        self.bar = tqdm(
            total=schedule.length,
            initial=min(schedule.clock, schedule.length),  # The last round may overshoot.
            unit=" steps" if schedule.total_steps else " updates",
            unit_scale=True,
            dynamic_ncols=True,
            mininterval=0.2 if sys.stderr.isatty() else 10,  # A log file keeps every refresh.
        )
        self.data.rounds.listeners.append(self._refresh)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Close the bar."""
        if self.bar is not None:
            self._refresh()
            self.bar.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        """Close the bar before the error is shown."""
        self.on_train_end(trainer, pl_module)

    def _refresh(self) -> None:
        steps = min(self.data.rounds.schedule.clock, self.bar.total) - self.bar.n
        if steps:
            latest = self.data.metrics.latest
            self.bar.postfix = ", ".join(f"{label} {latest[key]:.1f}" for label, key in _SHOWN.items() if key in latest)
            self.bar.update(steps)
