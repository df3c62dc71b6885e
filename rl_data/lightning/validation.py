"""Has Lightning validate on held-out batches, and `validate` and `test` play evaluation episodes, with any agent."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Protocol, runtime_checkable

import torch
from lightning import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.model_helpers import is_overridden

from rl_data.averages import scalar
from rl_data.lightning.patching import patched
from rl_data.protocols import Outputs

_HOOKS = {
    TrainerFn.VALIDATING: ("val_dataloader", "validation_step"),
    TrainerFn.TESTING: ("test_dataloader", "test_step"),
}


@runtime_checkable
class _ReferenceAgent(Protocol):
    learns_from: tuple[str, ...]

    def loss(self, batch: object, /) -> Outputs: ...

    def log(self, name: str, value: float | torch.Tensor, *, batch_size: int, sync_dist: bool) -> None: ...


@contextmanager
def held_out_loop(
    trainer: Trainer, data: LightningDataModule, batches: Callable[[], Iterable[object]]
) -> Iterator[None]:
    """Lend `batches` as the `val_dataloader`, unless there is one, and a reference agent a step that logs its loss."""
    with ExitStack() as loans:
        if trainer.state.fn in (TrainerFn.FITTING, TrainerFn.VALIDATING) and not is_overridden("val_dataloader", data):
            agent = _agent(trainer)
            if not is_overridden("validation_step", agent) and isinstance(agent, _ReferenceAgent):
                loans.enter_context(patched(agent, "validation_step", partial(_log_loss, agent)))
            if is_overridden("validation_step", agent):
                loans.enter_context(patched(data, "val_dataloader", batches))
            else:
                name = type(agent).__name__
                warnings.warn(f"{name} has no validation_step, so the held-out episodes are not used.", stacklevel=1)
        yield


@contextmanager
def idle_loop(trainer: Trainer, data: LightningDataModule) -> Iterator[None]:
    """Lightning validates or tests only with a loader and a step. Where the user has no loader, lend idle ones.

    Defining them for good would make every fit validate, or warn.
    """
    with ExitStack() as loans:
        if trainer.state.fn in _HOOKS:
            loader, step = _HOOKS[trainer.state.fn]
            if not is_overridden(loader, data):
                loans.enter_context(patched(data, loader, _one_item))
                loans.enter_context(patched(_agent(trainer), step, _idle_step))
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


def _agent(trainer: Trainer) -> LightningModule:
    """Lightning asks for a step before any hook runs, and before `trainer.lightning_module` is set."""
    selector = trainer._data_connector._datahook_selector
    assert selector is not None
    return selector.model


def _log_loss(agent: _ReferenceAgent, batch: object, batch_idx: int) -> None:
    for name, value in agent.loss(batch).items():
        if name != "priority" and (number := scalar(value)) is not None:
            agent.log(f"val/{name}", number, batch_size=1, sync_dist=True)  # All batches have the same size.


def _one_item() -> list[int]:
    return [0]


def _idle_step(batch: object, batch_idx: int) -> None:
    pass
