"""Makes Lightning validate on held-out batches, and makes `validate` and `test` play episodes, for any agent."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Protocol, runtime_checkable

import torch
from lightning import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.model_helpers import is_overridden

from rl_data.averages import scalar
from rl_data.lightning import internals
from rl_data.lightning.patching import patched
from rl_data.protocols import Outputs
from rl_data.settings import SettingError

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
    """Within the context, `batches` is the `val_dataloader`, unless the DataModule has its own.

    A reference agent without a `validation_step` gets one that logs the outputs of its `loss`.
    """
    with ExitStack() as patches:
        if trainer.state.fn in (TrainerFn.FITTING, TrainerFn.VALIDATING) and not is_overridden("val_dataloader", data):
            agent = internals.module_before_setup(trainer)
            if not is_overridden("validation_step", agent) and isinstance(agent, _ReferenceAgent):
                patches.enter_context(patched(agent, "validation_step", partial(_log_loss, agent)))
            if is_overridden("validation_step", agent):
                patches.enter_context(patched(data, "val_dataloader", batches))
        yield


def require_validation_step(agent: LightningModule) -> None:
    """Refuse to hold episodes out of training when nothing would validate on them."""
    if not is_overridden("validation_step", agent):
        raise SettingError(
            f"holdout keeps episodes for validation_step, which {type(agent).__name__} lacks: add it, or set holdout=0"
        )


@contextmanager
def idle_loop(trainer: Trainer, data: LightningDataModule) -> Iterator[None]:
    """Within the context, `validate` and `test` have a dummy dataloader and step, unless the user has a dataloader.

    Lightning runs neither without them. Defining them on the class would make every fit validate, or warn.
    """
    with ExitStack() as patches:
        if trainer.state.fn in _HOOKS:
            loader, step = _HOOKS[trainer.state.fn]
            if not is_overridden(loader, data):
                patches.enter_context(patched(data, loader, _one_item))
                patches.enter_context(patched(internals.module_before_setup(trainer), step, _idle_step))
        yield


class EvaluationHooks(Callback):
    """Logs the metrics from `evaluate(final)`, so that `trainer.validate` and `trainer.test` return them."""

    def __init__(self, evaluate: Callable[[bool], dict[str, float]]) -> None:
        self.evaluate = evaluate

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Play a periodic evaluation's episodes, and log them as `eval/*`."""
        self._log(pl_module, "eval", final=False)

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Play a final evaluation's episodes, and log them as `test/*`."""
        self._log(pl_module, "test", final=True)

    def _log(self, agent: LightningModule, group: str, final: bool) -> None:
        with torch.inference_mode(False):  # Tensors that are cached in inference mode cannot be trained with later.
            metrics = self.evaluate(final)
        agent.log_dict({f"{group}/{name}": value for name, value in metrics.items()}, sync_dist=True)


def _log_loss(agent: _ReferenceAgent, batch: object, batch_idx: int) -> None:
    for name, value in agent.loss(batch).items():
        if name != "priority" and (number := scalar(value)) is not None:
            agent.log(f"val/{name}", number, batch_size=1, sync_dist=True)  # All batches have the same size.


def _one_item() -> list[int]:
    return [0]


def _idle_step(batch: object, batch_idx: int) -> None:
    pass
