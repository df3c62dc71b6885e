"""Which of the Trainer's settings suit a run, and what the Trainer is told about the run's length."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch.compiler.config
from lightning import Trainer
from lightning.pytorch.strategies import DDPStrategy

from rl_data.loop.schedule import Schedule
from rl_data.settings import SettingError

_COUNTERS = r".*\.position\.(env_steps|updates_done)$"


def check(trainer: Trainer) -> None:
    """Refuse the settings that would be ignored, or would spoil the data."""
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
    """Meanwhile an unset `max_epochs` means no limit. Lightning would make it 1,000, before any hook is called."""
    own = trainer.max_epochs
    if own is None:
        trainer.fit_loop.max_epochs = -1
    try:
        yield
    finally:
        trainer.fit_loop.max_epochs = own


def start_afresh(trainer: Trainer) -> None:
    """Under Slurm, a fit with no `ckpt_path` would go on from any `hpc_ckpt_*` file in the Trainer's folder."""
    trainer._checkpoint_connector._user_managed = True


def announce_length(trainer: Trainer, schedule: Schedule) -> None:
    """Make `trainer.estimated_stepping_batches` the run's number of optimizer steps.

    Lightning takes it from `max_steps`. That must be put back before training, because it counts the steps of every
    optimizer, and would stop an agent with several early.
    """
    updates = max(schedule.total_updates - schedule.updates_done, 0)  # A second fit makes new optimizers.
    steps = -(-updates // trainer.accumulate_grad_batches)
    if trainer.accumulate_grad_batches > 1 and schedule.eval_every:
        steps += schedule.length // schedule.eval_every  # An epoch's last batch always steps.
    if steps and (trainer.max_steps == -1 or steps < trainer.max_steps):
        set_max_steps(trainer, steps)


@contextmanager
def dynamic_counters() -> Iterator[None]:
    """Meanwhile `torch.compile` takes the run's counters as variables, and does not compile again for each value."""
    config = torch.compiler.config
    before = config.dynamic_sources
    config.dynamic_sources = f"{before},{_COUNTERS}".lstrip(",")
    try:
        yield
    finally:
        config.dynamic_sources = before


def set_max_steps(trainer: Trainer, steps: int) -> None:
    """`trainer.max_steps` has no setter."""
    trainer.fit_loop.epoch_loop.max_steps = steps


def timeout(trainer: Trainer) -> timedelta | None:
    """How long ranks wait for each other, as given to `DDPStrategy`, which has no public name for it."""
    return trainer.strategy._timeout if isinstance(trainer.strategy, DDPStrategy) else None
