"""Captures Lightning's own update, from `training_step` to the optimizer's step, as a CUDA graph."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Protocol, runtime_checkable
from unittest.mock import patch

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.precision import MixedPrecision, Precision
from lightning.pytorch.profilers import PassThroughProfiler
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor
from torch.optim import Optimizer
from torch.optim import optimizer as optimizers

from rl_data import graphs
from rl_data.graphs import Graphs
from rl_data.lightning import internals
from rl_data.lightning.patching import patched
from rl_data.nest import Nest
from rl_data.protocols import Outputs, State

_HOOKS_IN_UPDATE = ("on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step")
_LOGGED_IN_UPDATE = ("training_step.", "backward.", "optimizer_step.", *_HOOKS_IN_UPDATE)
_REPORT_AFTER = 64  # By this many updates, each part is either captured or known to stay eager.


@runtime_checkable
class _WrapsUpdates(Protocol):
    def around_update(self) -> AbstractContextManager[None]:
        """Runs the Python code that must come before and after each update, also one that a graph replays."""


@contextmanager
def captured_updates(trainer: Trainer, run_graphs: Graphs) -> Iterator[None]:
    """Within the context the Trainer's updates go through `graphs.run`, and the run prints once what is captured."""
    update = _CapturedUpdate(trainer, run_graphs)
    report = _CaptureReport(run_graphs)
    with patched(update.loop, "run", update), ExitStack() as stack:
        if run_graphs.captures:
            for name in "global_step", "current_epoch":
                stack.enter_context(patch.object(Trainer, name, _guarded(vars(Trainer)[name])))
            trainer.callbacks.append(report)  # type: ignore[attr-defined]
            stack.callback(lambda: trainer.callbacks.remove(report))  # type: ignore[attr-defined]
        yield


def _guarded(counter: property) -> property:
    """`counter`, wrapped so that a graph whose code has read it is replayed only while its value is the same."""
    return property(lambda trainer: graphs.depends_on(partial(counter.__get__, trainer)))


class _BatchIndex(int):
    """The `batch_idx` of an update that may be captured. A graph would freeze it, so any use prevents capture."""


def _refusing(name: str) -> Callable[..., object]:
    def operate(*operands: int) -> object:
        graphs.refuse("it computes with batch_idx")
        return vars(int)[name](*operands)

    return operate


for _name in ("eq", "ne", "lt", "le", "gt", "ge", "bool", "float", "hash", "neg", "and"):
    setattr(_BatchIndex, f"__{_name}__", _refusing(f"__{_name}__"))
for _name in ("add", "sub", "mul", "mod", "floordiv", "truediv", "pow"):
    setattr(_BatchIndex, f"__{_name}__", _refusing(f"__{_name}__"))
    setattr(_BatchIndex, f"__r{_name}__", _refusing(f"__r{_name}__"))


class _CapturedUpdate:
    """Replaces the `run` of Lightning's automatic optimisation.

    It is used with `compile=False` too, for equal results: a learning rate rounds differently once it is a tensor.
    """

    def __init__(self, trainer: Trainer, run_graphs: Graphs) -> None:
        self.trainer = trainer
        self.graphs = run_graphs
        self.loop = internals.optimization_loop(trainer)
        self.run = self.loop.run
        self.agent = trainer.lightning_module
        self.around = self.agent.around_update if isinstance(self.agent, _WrapsUpdates) else nullcontext
        if not self.agent.automatic_optimization:
            run_graphs.note_eager("update", "the agent steps its optimizers itself")

    def __call__(self, optimizer: Optimizer, batch_idx: int, arguments: OrderedDict[str, Nest]) -> Outputs:
        if reason := self._reason_to_stay_eager(optimizer):
            self.graphs.note_eager("update", reason)
            return self.run(optimizer, batch_idx, arguments)
        # Lightning would not count a replayed update, and would count one twice if its capture fails.
        count = internals.update_counter(self.trainer)

        def work(batch: Nest) -> Outputs:
            count(0)
            values = {"batch": batch, "batch_idx": _BatchIndex(batch_idx)}
            return self._work(optimizer, batch_idx, OrderedDict((name, values[name]) for name in arguments))

        with self.around():
            outputs = graphs.run("update", work, arguments["batch"])
            count(0)
        count(1)
        return outputs

    def _work(self, optimizer: Optimizer, batch_idx: int, arguments: OrderedDict[str, Nest]) -> Outputs:
        graphs.uses(self.agent)
        graphs.depends_on(lambda: (self.trainer.gradient_clip_val, self.trainer.gradient_clip_algorithm))
        takes_tensor_lr = all(group.get("fused") and "capturable" in group for group in optimizer.param_groups)
        graphs.watches(optimizer, ignore=["lr"] if takes_tensor_lr else [])
        with ExitStack() as stack:
            for group in optimizer.param_groups if takes_tensor_lr else ():
                stack.enter_context(_rate_on_device(group, self.agent.device))
                if graphs.is_capturing():  # In an eager step, torch warns about this setting.
                    stack.callback(group.__setitem__, "capturable", group["capturable"])
                    group["capturable"] = True
            outputs = self.run(optimizer, batch_idx, arguments)
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        graphs.on_host(partial(_set_gradients, weights, [weight.grad for weight in weights]))
        return outputs

    def _reason_to_stay_eager(self, optimizer: Optimizer) -> str | None:
        trainer = self.trainer
        precision = trainer.precision_plugin
        if not graphs.declares_capture(type(self.agent)):
            return f"{type(self.agent).__name__} does not declare capturable = True"
        if type(trainer.strategy) is not SingleDeviceStrategy:
            return f"{type(trainer.strategy).__name__} takes part in the backward pass"
        if type(precision) is not Precision and not (type(precision) is MixedPrecision and precision.scaler is None):
            return f"precision={trainer.precision} takes part in the backward pass"
        if trainer.accumulate_grad_batches > 1:
            return "gradients are accumulated"
        if type(trainer.profiler) is not PassThroughProfiler:  # type: ignore[attr-defined]
            return "a profiler times its parts"
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            for hook in _HOOKS_IN_UPDATE:
                if hook in vars(callback) or getattr(type(callback), hook) is not vars(Callback)[hook]:
                    return f"{type(callback).__name__}.{hook} must see each one"
        if any(name.startswith(_LOGGED_IN_UPDATE) for name in internals.logged_keys(trainer)):
            return "it calls self.log"
        hooks = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
        if any((*hooks, optimizers._global_optimizer_pre_hooks, optimizers._global_optimizer_post_hooks)):
            return "the optimizer has hooks"
        return None


@contextmanager
def _rate_on_device(group: State, device: torch.device) -> Iterator[None]:
    """Within the context the group's `lr` is a tensor, refilled for each replay. A rate that the update sets stays."""
    before = rate = group["lr"]
    if not graphs.depends_on(lambda: isinstance(group["lr"], Tensor)):
        group["lr"] = rate = graphs.from_host(lambda: np.float32(group["lr"]), device)
    version = rate._version
    try:
        yield
    except BaseException:
        group["lr"] = before
        raise
    after = group["lr"]
    if after is rate and (rate is before or rate._version == version):
        group["lr"] = before
        if rate is before:
            graphs.depends_on(lambda: group["lr"])
    elif isinstance(after, Tensor):  # Computed on the device, as by PPO's `desired_kl`.
        group["lr"] = before
        graphs.on_host(partial(group.__setitem__, "lr"), after)
    else:
        graphs.refuse("it sets the learning rate in Python")


def _set_gradients(weights: list[Tensor], gradients: list[Tensor | None]) -> None:
    """Point `.grad` at the gradients of the graph that just ran: each graph has its own tensors."""
    for weight, gradient in zip(weights, gradients, strict=True):
        if weight.grad is not gradient:
            weight.grad = gradient


class _CaptureReport(Callback):
    def __init__(self, run_graphs: Graphs) -> None:
        self.graphs = run_graphs
        self.updates = 0

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: object, **__: object) -> None:
        self.updates += 1
        if self.updates == _REPORT_AFTER:
            pl_module.print(self.graphs.report())

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if 0 < self.updates < _REPORT_AFTER:
            pl_module.print(self.graphs.report())
