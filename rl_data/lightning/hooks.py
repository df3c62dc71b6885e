"""The iterable that Lightning draws from, and the callback that tells the DataModule what came of each batch."""

from typing import TYPE_CHECKING, Any, Self

from lightning.pytorch import Callback

from rl_data.lightning.checkpoint import find_state

if TYPE_CHECKING:
    from rl_data.loop.rounds import Rounds


class Loader:
    """Has a length, or Lightning would prefetch and act with stale weights. Its position lives in `Rounds`."""

    def __init__(self, rounds: "Rounds") -> None:
        self.rounds = rounds

    def __len__(self) -> int:
        return self.rounds.longest_epoch()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return self.rounds.next_batch()

    def state_dict(self) -> dict[str, Any]:
        return {}  # Tells Lightning that a resume in mid-epoch is sound.

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class Hooks(Callback):
    """First among the Trainer's callbacks, so that priorities and metrics are in place for all others."""

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        trainer.datamodule.rounds.finish_batch(outputs)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        # Epochs differ in length. Marking the last batch ends one as Lightning would, epoch schedulers included.
        if trainer.datamodule.rounds.ends_epoch():
            trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = True

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        rounds = trainer.datamodule.rounds
        rounds.metrics.publish(trainer, rounds.metrics.latest)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if type(trainer.datamodule).__qualname__ not in checkpoint:
            trainer.datamodule.load_state_dict(find_state(checkpoint))
