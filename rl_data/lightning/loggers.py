"""Sends metrics to the Trainer's callbacks and loggers, all on one x axis."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from lightning import Trainer
from lightning.pytorch.loggers import Logger

from rl_data.lightning.patching import patched
from rl_data.loop.schedule import Schedule


def publish(trainer: Trainer, report: dict[str, float], step: int) -> None:
    """Give `report` to the callbacks and to every logger."""
    show_to_callbacks(trainer, report)
    for logger in trainer.loggers:
        logger.log_metrics(report, step=step)
        logger.save()


def show_to_callbacks(trainer: Trainer, report: dict[str, float]) -> None:
    """Put `report` into `callback_metrics`, which `EarlyStopping` and `ModelCheckpoint` read."""
    trainer.callback_metrics.update({key: torch.tensor(value) for key, value in report.items()})


@contextmanager
def one_axis(trainer: Trainer, schedule: Schedule) -> Iterator[None]:
    """Within the context, everything is logged at the schedule's clock: environment steps, or updates when offline.

    `self.log` and callbacks such as `LearningRateMonitor` would count batches, and Lightning has no setting for that.
    """
    with ExitStack() as patches:
        for logger in trainer.loggers:
            patches.enter_context(patched(logger, "log_metrics", _LogAtClock(logger, schedule)))
        yield


class _LogAtClock:
    def __init__(self, logger: Logger, schedule: Schedule) -> None:
        self.log_metrics = logger.log_metrics
        self.schedule = schedule

    def __call__(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self.log_metrics(dict(metrics), step=self.schedule.clock)
