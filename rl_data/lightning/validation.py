"""Has `trainer.validate` and `trainer.test` play evaluation episodes, with any agent."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from lightning import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.model_helpers import is_overridden

from rl_data.lightning.lending import lent

_HOOKS = {
    TrainerFn.VALIDATING: ("val_dataloader", "validation_step"),
    TrainerFn.TESTING: ("test_dataloader", "test_step"),
}


@contextmanager
def idle_loop(trainer: Trainer, data: LightningDataModule) -> Iterator[None]:
    """Lightning validates or tests only with a loader and a step. Where the user has no loader, lend idle ones.

    Defining them for good would make every fit validate, or warn.
    """
    with ExitStack() as loans:
        if trainer.state.fn in _HOOKS:
            loader, step = _HOOKS[trainer.state.fn]
            if not is_overridden(loader, data):
                # Lightning asks for the step before any hook runs, and before `trainer.lightning_module` is set.
                selector = trainer._data_connector._datahook_selector
                assert selector is not None
                loans.enter_context(lent(data, loader, _one_item))
                loans.enter_context(lent(selector.model, step, _idle_step))
        yield


class EvaluationHooks(Callback):
    """Logs what `evaluate(final)` gives, so that it is part of the Trainer's result."""

    def __init__(self, evaluate: Callable[[bool], dict[str, float]]) -> None:
        self.evaluate = evaluate

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """The episodes of a periodic evaluation, as `eval/*`."""
        self._log(pl_module, "eval", final=False)

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """The episodes of a final evaluation, as `test/*`."""
        self._log(pl_module, "test", final=True)

    def _log(self, agent: LightningModule, group: str, final: bool) -> None:
        with torch.inference_mode(False):  # Or tensors that an agent or a simulator caches could not be trained with.
            figures = self.evaluate(final)
        agent.log_dict({f"{group}/{name}": value for name, value in figures.items()}, sync_dist=True)


def _one_item() -> list[int]:
    return [0]


def _idle_step(batch: object, batch_idx: int) -> None:
    pass
