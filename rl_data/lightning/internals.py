"""Every use of Lightning's private names and of its loop objects. Check this file when Lightning changes."""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any, Protocol

from lightning import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch.optim import Optimizer

CURRENT_HOOK = "_current_fx_name"  # The attribute of a LightningModule that names the hook that is running.


class OptimizationLoop(Protocol):
    """Lightning's automatic optimisation."""

    def run(self, optimizer: Optimizer, batch_idx: int, kwargs: OrderedDict[str, Any], /) -> dict[str, Any]:
        """One update: `training_step` with `kwargs`, the backward pass and the optimizer's step."""


def optimization_loop(trainer: Trainer) -> OptimizationLoop:
    """The object whose `run` the Trainer calls for each batch."""
    return trainer.fit_loop.epoch_loop.automatic_optimization


def update_counter(trainer: Trainer) -> Callable[[int], None]:
    """A function that sets `global_step` and the other counts of updates to their current values plus `updates`."""
    progress = trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer
    trackers = progress.step.total, progress.step.current, progress.zero_grad.total, progress.zero_grad.current
    counts = [dict(vars(tracker)) for tracker in trackers]

    def set_counts(updates: int) -> None:
        for tracker, before in zip(trackers, counts, strict=True):
            vars(tracker).update({name: value + updates for name, value in before.items()})

    return set_counts


def logged_keys(trainer: Trainer) -> Iterable[str]:
    """`<hook>.<name>` for each value that `self.log` has been given during training."""
    return trainer.fit_loop.epoch_loop._results


def is_accumulating(trainer: Trainer) -> bool:
    """Whether `accumulate_grad_batches` has summed gradients that the optimizer has not applied yet."""
    batches = trainer.fit_loop.epoch_loop.batch_progress
    processed = batches.current.processed  # type: ignore[attr-defined]
    return bool(processed % trainer.accumulate_grad_batches) and not batches.is_last_batch


def end_epoch_after_this_batch(trainer: Trainer) -> None:
    """Lightning then ends the epoch as usual, with its validation and its schedulers."""
    trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = True


def validate_at_epoch_end(trainer: Trainer) -> None:
    """Validate after each epoch's last batch, and not after a count of batches that comes from the loader's length."""
    trainer.val_check_batch = math.inf


def set_max_steps(trainer: Trainer, steps: int) -> None:
    """`trainer.max_steps` has no setter."""
    trainer.fit_loop.epoch_loop.max_steps = steps


def set_max_epochs(trainer: Trainer, epochs: int | None) -> None:
    """`trainer.max_epochs` has no setter."""
    trainer.fit_loop.max_epochs = epochs


def ignore_slurm_checkpoints(trainer: Trainer) -> None:
    """Under Slurm, a fit with no `ckpt_path` would otherwise resume from any `hpc_ckpt_*` in the Trainer's folder."""
    trainer._checkpoint_connector._user_managed = True


def ddp_timeout(trainer: Trainer) -> timedelta | None:
    """How long ranks wait for each other: the `timeout` of `DDPStrategy`."""
    return trainer.strategy._timeout if isinstance(trainer.strategy, DDPStrategy) else None


def module_before_setup(trainer: Trainer) -> LightningModule:
    """The module of the Trainer's current call, at a time when `trainer.lightning_module` is not set yet."""
    selector = trainer._data_connector._datahook_selector
    assert selector is not None
    return selector.model
