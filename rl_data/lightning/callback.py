"""The iterable that Lightning draws from, and the callbacks that tell the loop what came of each batch."""

import math
import warnings
from collections.abc import Callable, Mapping
from typing import Self

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.types import STEP_OUTPUT

from rl_data.batch import Served
from rl_data.collect import seeds
from rl_data.lightning import trainer_settings
from rl_data.lightning.checkpoint import find_state
from rl_data.lightning.loggers import show_to_callbacks
from rl_data.lightning.policy import ModulePolicy
from rl_data.loop.rounds import Rounds
from rl_data.protocols import Outputs, State


class Loader:
    """Has a length, or Lightning would prefetch and act with stale weights. Its position lives in the run."""

    def __init__(self, rounds: Rounds, trainer: Callable[[], Trainer]) -> None:
        self.rounds = rounds
        self.trainer = trainer

    def __len__(self) -> int:
        return self.rounds.schedule.longest_epoch()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Served:
        # Not earlier: only now have all of Lightning's start-up hooks run.
        actor = self.rounds.actor or self.rounds.start(ModulePolicy(self.trainer().lightning_module))
        batch = self.rounds.next_batch(actor)
        if batch is not None:
            return batch
        self.trainer().should_stop = True
        schedule = self.rounds.schedule
        if not schedule.updates_done:
            message = f"total_steps={schedule.total_steps:,} ended within the warm-up: nothing was learned."
            warnings.warn(message, stacklevel=1)
        raise StopIteration

    def state_dict(self) -> State:
        """Empty, but it tells Lightning that a resume in mid-epoch is sound."""
        return {}

    def load_state_dict(self, state: State) -> None:
        """There is nothing to load."""


class FitHooks(Callback):
    """First among the Trainer's callbacks, so that priorities and metrics are in place for all others."""

    def __init__(self, rounds: Rounds) -> None:
        self.rounds = rounds

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: State) -> None:
        """Lightning looks for a DataModule's state under its class's name, which a subclass or a rename changes."""
        data = trainer.datamodule  # type: ignore[attr-defined]
        if type(data).__qualname__ not in checkpoint:
            data.load_state_dict(find_state(checkpoint))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Show callbacks the metrics of a resumed run, and have a user's validation follow each epoch."""
        show_to_callbacks(trainer, self.rounds.metrics.latest)
        if isinstance(trainer.val_check_interval, float) and trainer.val_check_interval == 1:
            trainer.val_check_batch = math.inf  # Lightning then waits for the last batch, not for a count.
        batches = trainer.fit_loop.epoch_loop.batch_progress
        learned = batches.current.processed  # type: ignore[attr-defined]
        accumulating = learned % trainer.accumulate_grad_batches and not batches.is_last_batch
        if trainer.ckpt_path and accumulating:
            warnings.warn(
                "The checkpoint was saved between two steps of the optimizer, and does not hold the gradients that "
                "accumulate_grad_batches had summed. This run differs from one that never stopped.",
                stacklevel=1,
            )

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Served, batch_idx: int) -> None:
        """Epochs differ in length. Marking the last batch ends one as Lightning would, epoch schedulers included."""
        if self.rounds.schedule.ends_epoch():
            trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = True

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: STEP_OUTPUT, batch: Served, batch_idx: int
    ) -> None:
        """Hand over priorities and scalars, and stop after the run's last batch."""
        self.rounds.finish_batch(_as_returned(outputs, trainer.accumulate_grad_batches))
        if self.rounds.schedule.finished:
            trainer.should_stop = True

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Say so if the user's limit on epochs cut the run short."""
        schedule = self.rounds.schedule
        out_of_epochs = trainer.max_epochs not in (None, -1) and trainer.current_epoch >= (trainer.max_epochs or 0)
        if out_of_epochs and not schedule.finished and not schedule.dev_run:
            warnings.warn(
                f"The Trainer's max_epochs={trainer.max_epochs} stopped the run at {schedule.clock:,} of "
                f"{schedule.length:,}. An epoch is one evaluation interval: unset max_epochs to reach total_steps.",
                stacklevel=1,
            )


class LastFitHooks(Callback):
    """Last among the Trainer's callbacks, for what must wait until all others have had their turn."""

    def __init__(self, own_max_steps: int) -> None:
        self.own_max_steps = own_max_steps
        self.random_state: State | None = None  # After the latest batch, if a validation may follow it.

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """All optimizers are made, so the run's length has served its purpose."""
        trainer_settings.set_max_steps(trainer, self.own_max_steps)
        if not trainer.enable_validation:  # Nothing is left to do, and Lightning's calls cost every update.
            trainer.callbacks = [other for other in trainer.callbacks if other is not self]  # type: ignore[attr-defined]

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: STEP_OUTPUT, batch: Served, batch_idx: int
    ) -> None:
        """Note the generators now, because a `DataLoader` draws a seed before the first hook of a validation."""
        self.random_state = seeds.random_state(pl_module.device)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Undo the draws of a user's validation, which a run resumed from just before it would skip."""
        if self.random_state is not None:
            seeds.set_random_state(self.random_state, pl_module.device)
            self.random_state = None


def _as_returned(outputs: STEP_OUTPUT, accumulated: int) -> Outputs:
    """What `training_step` returned. Lightning has divided its loss by the number of batches `accumulated`."""
    if not isinstance(outputs, Mapping):
        return {}
    if accumulated > 1 and "loss" in outputs:
        return {**outputs, "loss": outputs["loss"] * accumulated}
    return outputs
