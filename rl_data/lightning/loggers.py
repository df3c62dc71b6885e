"""Hands reports to the Trainer's callbacks and loggers, all on one x axis."""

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
    """Put `report` where `EarlyStopping` and `ModelCheckpoint` look."""
    trainer.callback_metrics.update({key: torch.tensor(value) for key, value in report.items()})


@contextmanager
def one_axis(trainer: Trainer, schedule: Schedule) -> Iterator[None]:
    """Meanwhile, whoever logs does so at the schedule's clock.

    `self.log` and callbacks such as `LearningRateMonitor` count batches, and Lightning has no setting for that.
    """
    with ExitStack() as loans:
        for logger in trainer.loggers:
            loans.enter_context(patched(logger, "log_metrics", _AtClock(logger, schedule)))
        yield


class _AtClock:
    def __init__(self, logger: Logger, schedule: Schedule) -> None:
        self.log_metrics = logger.log_metrics
        self.schedule = schedule

    def __call__(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self.log_metrics(dict(metrics), step=self.schedule.clock)
