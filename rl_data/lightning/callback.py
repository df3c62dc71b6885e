"""The training dataloader, and the callbacks that pass each batch's outputs back to the loop."""

import warnings
from collections.abc import Callable, Mapping
from typing import Self

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.types import STEP_OUTPUT

from rl_data.batch import Served
from rl_data.collect import seeds
from rl_data.lightning import internals, validation
from rl_data.lightning.checkpoint import find_state
from rl_data.lightning.loggers import show_to_callbacks
from rl_data.lightning.policy import ModulePolicy
from rl_data.loop.rounds import Rounds
from rl_data.protocols import Outputs, State


class Loader:
    """The training dataloader. `Rounds` keeps the position, so that a checkpoint of the DataModule is complete.

    It has a length because Lightning would otherwise prefetch a batch, and so collect with stale weights.
    """

    def __init__(self, rounds: Rounds, trainer: Callable[[], Trainer]) -> None:
        self.rounds = rounds
        self.trainer = trainer

    def __len__(self) -> int:
        return self.rounds.schedule.longest_epoch()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Served:
        # The run starts at the first fetch, because only then have all of Lightning's start-up hooks run.
        policy = self.rounds.policy or self.rounds.start(ModulePolicy(self.trainer().lightning_module))
        batch = self.rounds.next_batch(policy)
        if batch is not None:
            return batch
        self.trainer().should_stop = True
        schedule = self.rounds.schedule
        if not schedule.updates_done:
            when = "before every draw had enough steps" if schedule.warm else "within the warm-up"
            when = "with every group dropped" if self.rounds.source.task.group_size else when
            message = f"total_steps={schedule.total_steps:,} ended {when}: nothing was learned."
            warnings.warn(message, stacklevel=1)
        raise StopIteration

    def state_dict(self) -> State:
        """Empty. Having the method stops Lightning from warning about a resume in mid-epoch."""
        return {}

    def load_state_dict(self, state: State) -> None:
        """There is nothing to load."""


class FitHooks(Callback):
    """Runs first among the Trainer's callbacks, so that the others see up-to-date priorities and metrics."""

    def __init__(self, rounds: Rounds) -> None:
        self.rounds = rounds

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: State) -> None:
        """Load the DataModule's state if it was saved under another class name. Lightning would silently skip it."""
        data = trainer.datamodule  # type: ignore[attr-defined]
        if type(data).__qualname__ not in checkpoint:
            data.load_state_dict(find_state(checkpoint))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Give callbacks the metrics of a resumed run, and run the user's validation after each epoch."""
        if not trainer.ckpt_path and trainer.datamodule.held_out is not None:  # type: ignore[attr-defined]
            validation.require_validation_step(pl_module)
        show_to_callbacks(trainer, self.rounds.metrics.latest)
        if isinstance(trainer.val_check_interval, float) and trainer.val_check_interval == 1:
            internals.validate_at_epoch_end(trainer)
        if trainer.ckpt_path and self.rounds.schedule.finished:
            trainer.should_stop = True  # Lightning would run an empty epoch, whose end lacks the validation's metrics.
        if trainer.ckpt_path and internals.is_accumulating(trainer):
            warnings.warn(
                "The checkpoint was saved between two steps of the optimizer, and does not hold the gradients that "
                "accumulate_grad_batches had summed. This run differs from one that never stopped.",
                stacklevel=1,
            )

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Served, batch_idx: int) -> None:
        """End the epoch when the schedule says so. Epochs differ in length, so the loader's length cannot."""
        if self.rounds.schedule.ends_epoch():
            internals.end_epoch_after_this_batch(trainer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: STEP_OUTPUT, batch: Served, batch_idx: int
    ) -> None:
        """Pass priorities and scalars to the loop, and stop after the run's last batch."""
        self.rounds.finish_batch(_as_returned(outputs, trainer.accumulate_grad_batches))
        if self.rounds.schedule.finished:
            trainer.should_stop = True

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Warn if the user's `max_epochs` ended the run before `total_steps`."""
        schedule = self.rounds.schedule
        out_of_epochs = trainer.max_epochs not in (None, -1) and trainer.current_epoch >= (trainer.max_epochs or 0)
        if out_of_epochs and not schedule.finished and not schedule.dev_run:
            warnings.warn(
                f"The Trainer's max_epochs={trainer.max_epochs} stopped the run at {schedule.clock:,} of "
                f"{schedule.length:,}. An epoch is one evaluation interval: unset max_epochs to reach total_steps.",
                stacklevel=1,
            )


class LastFitHooks(Callback):
    """Runs last among the Trainer's callbacks, for work that must follow all the others."""

    def __init__(self, user_max_steps: int) -> None:
        self.user_max_steps = user_max_steps
        self.random_state: State | None = None  # The global generators' state after the latest batch.

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """The optimizers are configured, so restore the `max_steps` that `announce_length` replaced."""
        internals.set_max_steps(trainer, self.user_max_steps)
        if not trainer.enable_validation:  # The other hooks are not needed, and each callback slows every update.
            trainer.callbacks = [other for other in trainer.callbacks if other is not self]  # type: ignore[attr-defined]

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: STEP_OUTPUT, batch: Served, batch_idx: int
    ) -> None:
        """Save the random state here, because a `DataLoader` draws a seed before validation's first hook."""
        self.random_state = seeds.random_state(pl_module.device)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Restore the random state. A resume may skip this validation, and must still give the same run."""
        if self.random_state is not None:
            seeds.set_random_state(self.random_state, pl_module.device)
            self.random_state = None


def _as_returned(outputs: STEP_OUTPUT, accumulated: int) -> Outputs:
    """The outputs as `training_step` returned them: Lightning divides the loss by the `accumulated` batches."""
    if not isinstance(outputs, Mapping):
        return {}
    if accumulated > 1 and "loss" in outputs:
        return {**outputs, "loss": outputs["loss"] * accumulated}
    return outputs
