"""Checks the Trainer's settings, and tells the Trainer how long the run is."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch.compiler.config
from lightning import Trainer

from rl_data.lightning import internals
from rl_data.loop.schedule import Schedule
from rl_data.settings import SettingError

_COUNTERS = r".*\.position\.(env_steps|updates_done)$"


def check(trainer: Trainer) -> None:
    """Refuse the settings that would be ignored, or would corrupt the batches."""
    if trainer.min_epochs or trainer.min_steps:
        raise SettingError("min_epochs and min_steps would override the stop at total_steps: leave them unset")
    if trainer.precision in ("16-true", "bf16-true"):
        raise SettingError(f"precision={trainer.precision} would round the returns: use bf16-mixed")
    if trainer.overfit_batches:  # type: ignore[attr-defined]
        raise SettingError(
            "overfit_batches cannot repeat batches, because each is drawn afresh. To fit fixed data, train on "
            "demonstrations alone, with total_steps=0"
        )
    limit = trainer.limit_train_batches
    if isinstance(limit, float) and 0 < limit < 1:
        raise SettingError(f"limit_train_batches={limit} cannot shorten the run: lower total_steps")
    if isinstance(limit, int) and limit and trainer.max_epochs == -1 and trainer.max_steps == -1:
        raise SettingError(
            f"limit_train_batches={limit} limits an epoch, and with max_epochs=-1 the run would be as long as before. "
            "Set max_epochs too, or lower total_steps"
        )


@contextmanager
def no_default_epoch_limit(trainer: Trainer) -> Iterator[None]:
    """Within the context, an unset `max_epochs` means no limit. Lightning would set it to 1,000 before any hook."""
    given = trainer.max_epochs
    if given is None:
        internals.set_max_epochs(trainer, -1)
    try:
        yield
    finally:
        internals.set_max_epochs(trainer, given)


def announce_length(trainer: Trainer, schedule: Schedule) -> None:
    """Make `trainer.estimated_stepping_batches` the run's number of optimizer steps.

    Lightning derives it from `max_steps`, so this sets `max_steps`. The caller must restore that before training:
    it counts the steps of every optimizer, so an agent with several optimizers would stop early.
    """
    updates = max(schedule.total_updates - schedule.updates_done, 0)  # A second fit makes new optimizers.
    steps = -(-updates // trainer.accumulate_grad_batches)
    if trainer.accumulate_grad_batches > 1 and schedule.eval_every:
        steps += schedule.length // schedule.eval_every  # The optimizer also steps at each epoch's end.
    if steps and (trainer.max_steps == -1 or steps < trainer.max_steps):
        internals.set_max_steps(trainer, steps)


@contextmanager
def dynamic_counters() -> Iterator[None]:
    """Within the context, `torch.compile` treats the run's counters as dynamic, and does not recompile for them."""
    config = torch.compiler.config
    before = config.dynamic_sources
    config.dynamic_sources = f"{before},{_COUNTERS}".lstrip(",")
    try:
        yield
    finally:
        config.dynamic_sources = before
